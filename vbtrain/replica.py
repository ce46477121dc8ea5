"""A replica is a copy of the model with weights and optimizer state of its own. This file has its part in a step."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import byte_pieces
from vbtrain.comm.stats import Retry, StepStats
from vbtrain.devices.base import Device, Number
from vbtrain.optim.optimizers import Optimizers
from vbtrain.params.base import Weights
from vbtrain.schedule.rules import Scaling


@dataclass(frozen=True)
class StepSettings:
    """What a replica must know about a step, apart from its samples."""

    loss_scale: float  # the factor by which the losses are multiplied before the backward pass
    measures_noise: bool
    needs_norm: bool


@dataclass
class LossRecord:
    """The numbers of one backward call. They may still be on the device."""

    count: Number
    square_norm: Number
    sums: Mapping[str, Number]
    counts: Mapping[str, Number]
    share: float | None = None  # for a `whole_batch` loss, the part of its count for which this gradient stands


class Replica:
    """This worker's part of one replica. From `begin_step` to `update`, the methods are in the order of their calls."""

    def __init__(self, weights: Weights, optimizers: Optimizers, device: Device) -> None:
        self.device = device
        self.weights = weights
        self.optimizers = optimizers

    def begin_step(self, micro_batches: int, settings: StepSettings) -> None:
        """Start an attempt at a step, which has this many micro-batches over all of the replica's workers."""
        self.settings = settings
        self.stats = StepStats()  # this worker's, and after `accept` those of all the replica's workers
        self.observers = list(self.weights.observers)  # others may be added for this attempt
        self.records: list[LossRecord] = []
        self.has_gradient = False  # the mean gradient exists and is finite
        self.square_norm = 0.0  # of that gradient, if the settings ask for it
        self.optimizers.begin_step(self.stats)
        self.weights.sums.begin(micro_batches, settings.measures_noise)
        for observer in self.observers:
            observer.begin_step(self.stats)

    @torch.no_grad()
    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        """Record and undo what a micro-batch has changed in the model. A pass with 0 `samples` does not count.

        `update` applies the merged changes, so that BatchNorm's statistics, for example, move once in a step.
        """
        self.stats.samples += samples
        for observer in self.observers:
            observer.end_micro_batch(key, samples)

    @torch.no_grad()
    def rollback(self) -> None:
        """Undo what an abandoned pass has left in the model."""
        for observer in self.observers:
            observer.rollback()

    def end_backward(self, retry_reasons: Sequence[str]) -> None:
        """Finish this worker's sums and statistics. All numbers are read in one transfer, so a GPU is awaited once."""
        self.stats.retry(*retry_reasons)
        for observer in self.observers:
            observer.end_backward(self.stats)
        self.weights.sums.finish(self._expected_factor() if self.settings.needs_norm else None)
        on_device: list[Number] = []
        for record in self.records:
            on_device += (record.count, record.square_norm, *record.sums.values(), *record.counts.values())
        numbers = iter(self.device.read(on_device))
        for record in self.records:
            count = next(numbers)
            square_norm = next(numbers)
            sums = {name: next(numbers) for name in record.sums}
            counts = {name: next(numbers) for name in record.counts}
            self.stats.add_micro_batch(count, square_norm, sums, counts, record.share)
        self.weights.sums.report(self.stats)
        for observer in self.observers:
            observer.report(self.stats)

    def _expected_factor(self) -> float | None:
        """Return what `average` multiplies the sums by if this worker is alone, or None if a count is on the device."""
        counts = [record.count for record in self.records if not isinstance(record.count, Tensor)]
        if len(counts) < len(self.records):
            return None
        return 1 / ((math.fsum(counts) or 1) * self.settings.loss_scale)

    def all_reduce(self, total: StepStats) -> None:
        """Sum the gradients over the replica's workers, whose merged statistics are `total`."""
        for observer in self.observers:
            observer.gather(total)
        self.weights.reducer.reduce()

    def accept(self, total: StepStats) -> None:
        """Take the statistics of all the replica's workers. Add a reason to retry if its integer sums are not valid."""
        self.stats = total
        for observer in self.observers:
            observer.review(total)
        if not total.redo and not self.weights.sums.buffer.update_exponents(total.exponents):
            total.retry(Retry.SCALE)

    def average(self, weight: float = 1.0) -> None:
        """Divide the sums once, by the count and the loss scale, and multiply them by `weight`."""
        sums = self.weights.sums
        factor = 1 / ((self.stats.total_count or 1) * self.settings.loss_scale) * weight
        self.has_gradient = sums.average(self.stats, factor)
        if self.has_gradient and self.settings.needs_norm:
            self.square_norm = sums.square_norm()
            self.has_gradient = math.isfinite(self.square_norm)
        self.stats.not_finite = not self.has_gradient

    def update(self, scaling_for_rule: Callable[[str | None], Scaling], clip_norm: float | None) -> None:
        """Clip the mean gradient, and step the optimizers on this worker's shards."""
        factor = scaling_for_rule(None).gradient
        if clip_norm:
            factor *= min(1.0, clip_norm / (math.sqrt(self.square_norm) + 1e-6))
        self.weights.sums.scale(factor)
        for observer in self.observers:
            observer.commit(self.stats)
        self.optimizers.step(self.stats.used, scaling_for_rule)
        self.weights.after_update(self.stats.used)

    def digest(self) -> int:
        """Return a checksum of an exact step's sums and updated weights. All of the replica's workers call this."""
        # Both 64-bit checksums are summed in one integer, far enough apart that the lower cannot carry into the upper.
        of_weights = self.weights.shard_checksum()  # this read also fetches the sums' checksum
        local = self.weights.sums.checksum() % 2**64 + (of_weights % 2**64 << 128)
        total = int(self.weights.reducer.sum_over_shards(local))
        return total % 2**64 + ((total >> 128) % 2**64 << 64)

    @contextmanager
    def preserving(self, thorough: bool) -> Iterator[None]:
        """Undo the block's changes to the model, between steps. See `Observer.preserving` for `thorough`."""
        self.weights.reducer.wait()
        with ExitStack() as stack:
            for observer in self.weights.observers:
                stack.enter_context(observer.preserving(thorough))
            yield

    def checksum(self) -> str:
        """Return a checksum of an unsharded model's trained weights, its float buffers and the scales of its sums."""
        checksum = zlib.crc32(repr(self.weights.sums.buffer.exponents).encode())
        tensors: list[Tensor] = [*self.weights.trained.values(), *self.weights.buffers.floats()]
        for tensor in tensors:
            for piece in byte_pieces(tensor):
                checksum = zlib.crc32(piece, checksum)
        return f"{checksum:08x}"

    def model_state(self) -> dict[str, Any]:
        """Return the checkpoint's entries for the model, and for the scales of its sums."""
        weights = self.weights
        return weights.state_dict() | weights.sums.buffer.state_dict() | {"resized": weights.buffers.resized()}

    @torch.no_grad()
    def load_model_state(self, state: Mapping[str, Any]) -> None:
        """Load what `model_state` returned."""
        self.weights.buffers.resize_to_saved(state)
        self.weights.load_state_dict(state)
        self.weights.sums.buffer.load_state_dict(state)
