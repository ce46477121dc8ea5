"""The end of a step: reduce, unscale, measure noise, clip, update, advance."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.reducer import Backend
from vbtrain.comm.stats import REDO, StepStats, from_fixed
from vbtrain.optim.loss_scale import LossScale
from vbtrain.optim.sharded import ShardedOptimizer
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import GradBuffer
from vbtrain.schedule.noise import estimate
from vbtrain.schedule.progress import Progress

NOT_FINITE = "not finite"  # in a tally's votes: the gradient was not finite


@dataclass
class Reduced:
    """A step whose gradient is known."""

    stats: StepStats
    batch: int
    usable: bool = False
    used: int = 0
    square_norm: float | None = None
    whole: bool = False  # every shard's gradient is here, and the user may have edited it


class Updater:
    def __init__(
        self,
        progress: Progress,
        backend: Backend,
        sums: GradBuffer,
        buffers: Buffers,
        optimizer: ShardedOptimizer,
        clip_norm: float | None,
    ) -> None:
        self._progress, self._backend, self._sums, self._buffers = progress, backend, sums, buffers
        self._optimizer, self._clip_norm = optimizer, clip_norm
        self.loss_scale = LossScale() if backend.requirements.fp16 else None
        if (
            backend.requirements.gradient_dtype == torch.float16
        ):  # sums outgrow it too; a low start skips no step to find out
            self.loss_scale = self.loss_scale or LossScale(16.0)
        buckets = sums.layout.buckets
        self._owned = _joined([bucket.owned(backend.shard, backend.shards) for bucket in buckets if bucket.sharded])
        self._buffer_stretch = [bucket.whole for bucket in buckets if not bucket.sharded]
        self._parameter_count = len(sums.layout.slots) - len(buffers.sizes)

    def backward_scale(self, batch: int) -> float:
        """Losses are sums, so dividing by a power of two near the batch keeps the scale valid as that changes."""
        return self.loss_scale.value / (1 << (batch.bit_length() - 1)) if self.loss_scale else 1.0

    @torch.no_grad()
    def average(self, stats: StepStats, batch: int, whole: bool) -> Reduced:
        """Turn the reduced sums into the mean gradient."""
        backend, sums, reduced = self._backend, self._sums, Reduced(stats, batch, whole=whole)
        finite = sums.finite(stats.peaks)
        if REDO not in stats.votes and (stats.late or (finite and not sums.fit(stats.peaks))):
            stats.votes.append(REDO)
        if REDO in stats.votes or (backend.replicas_equal and not stats.count):
            return reduced
        if finite:
            factor, reduced.used = 1 / (max(stats.count, 1) * self.backward_scale(batch)), stats.used
            if not backend.replicas_equal:  # weight the local mean so that the replicas' mean follows the whole batch
                factor *= backend.group.size * stats.samples / batch
                reduced.used = (1 << self._parameter_count) - 1
            if whole:
                backend.spread()
            sums.divide([slice(0, sums.layout.weights_size)] if whole else self._owned, factor)
            if not backend.requirements.exact or backend.requirements.noise or self._clip_norm:
                reduced.square_norm = self._square_norm()
                finite = math.isfinite(reduced.square_norm)
        reduced.usable = finite
        if not finite:
            stats.votes.append(NOT_FINITE)
        return reduced

    def _square_norm(self) -> float:
        backend = self._backend
        own = self._sums.square_norm(self._owned)
        if backend.shards == 1:
            return from_fixed(own)
        return from_fixed(sum(dict(backend.group.gather([backend.shard, own])).values()))  # each shard counts once

    @torch.no_grad()
    def update(self, reduced: Reduced) -> dict[str, Any]:
        """Apply the step if it is usable, and return its fields for the metrics."""
        progress, stats, batch = self._progress, reduced.stats, reduced.batch
        if reduced.usable and self._backend.requirements.noise and stats.micro_batches > 1:
            squares = from_fixed(stats.squares) / self.backward_scale(batch) ** 2
            estimates = estimate(squares, reduced.square_norm or 0.0, stats.count, stats.micro_batches)
            progress.observe_noise(*estimates, batch, stats.count)
        scaling = progress.scaling(batch, stats.count)
        fields: dict[str, Any] = {"lr": float(self._optimizer.optimizer.param_groups[0]["lr"]) * scaling.effective_rate}
        if progress.config.rule == "adascale":
            fields["gain"] = progress.gain(batch, stats.count)
        if self._backend.requirements.noise:
            fields["noise_scale"] = progress.noise_scale
        if reduced.usable:
            factor = scaling.gradient
            if self._clip_norm:
                fields["grad_norm"] = math.sqrt(self._square_norm() if reduced.whole else reduced.square_norm or 0.0)
                factor *= min(1.0, self._clip_norm / (fields["grad_norm"] + 1e-6))
            for stretch in self._owned if factor != 1 else ():
                self._sums.means[stretch].mul_(factor)
            self._optimizer.step(reduced.used, scaling)
            if self._buffer_stretch and stats.samples:
                self._sums.divide(self._buffer_stretch, 1 / stats.samples)
                self._buffers.apply(self._buffer_changes())
        if self.loss_scale:
            fields["loss_scale"] = self.loss_scale.value
            if stats.count:
                self.loss_scale.update(reduced.usable)
        return fields

    def _buffer_changes(self) -> list[Tensor]:
        return [slot.flat(self._sums.means) for slot in self._sums.layout.slots[self._parameter_count :]]


def _joined(stretches: list[slice]) -> list[slice]:
    joined: list[slice] = []
    for stretch in stretches:
        if joined and joined[-1].stop == stretch.start:
            joined[-1] = slice(joined[-1].start, stretch.stop)
        else:
            joined.append(stretch)
    return joined
