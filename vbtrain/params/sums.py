"""Take a step's gradient from sums over micro-batches to the mean over the batch, however the weights are held."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Fixed, StepStats, from_fixed
from vbtrain.devices.base import Reading
from vbtrain.params.bits import total
from vbtrain.params.dtensor import is_sharded, local_shard
from vbtrain.params.gradients import GradBuffer
from vbtrain.params.norms import block_squares, device_square_norm, sum_exactly


class GradientSum:
    """One worker's gradient sums for one replica. The methods are listed in the order in which a step calls them.

    There is a slot for each trained parameter, and after those come the slots for the changes to the model's buffers.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        buffer: GradBuffer,
        reducer: Reducer,
        owned: Sequence[slice],
        *,
        needs_all_shards: bool = False,
        shard_square_norm: Callable[[Sequence[Tensor]], Fixed] | None = None,
    ) -> None:
        """Take the sums in `buffer`, of which this worker updates the `owned` spans.

        With `needs_all_shards` it updates other spans too. `shard_square_norm` replaces the way in which this worker's
        part of the squared norm is computed from the parameters' mean gradients.
        """
        self.buffer = buffer
        self._parameters = parameters
        self._reducer = reducer
        self._owned = owned
        self._factor = 1.0  # by which the sums were last multiplied
        self._needs_all_shards = needs_all_shards
        self._shard_square_norm = shard_square_norm
        self._is_exact = not buffer.flat.is_floating_point()
        self._weights_span = slice(0, buffer.layout.weights_size)
        self._buffers_span = slice(buffer.layout.weights_size, buffer.layout.size)
        self.means = [slot.view(buffer.means) for slot in buffer.layout.slots]  # valid after `average`

    @property
    def buffer_means(self) -> Sequence[Tensor]:
        """The mean change for each slot of the model's buffers."""
        return self.means[len(self._parameters) :]

    def begin(self, micro_batches: int, measures_noise: bool) -> None:
        """Start new sums, for a step that has this many micro-batches over all of the replica's workers."""
        self.buffer.begin(micro_batches)
        self.micro_batches = micro_batches
        self.measures_noise = measures_noise  # whether each backward pass returns its gradient's squared norm
        self.used = 0  # a bit mask of the parameters that got a gradient on this worker
        # These are on their way from the device.
        self._checksum: Reading | None = None
        self._extremes: tuple[Sequence[int], Reading] | None = None
        self._sums_square_norm: Reading | None = None
        self._block_squares: Reading | None = None

    def add(self, terms: Mapping[int, Tensor]) -> None:
        """Add one micro-batch's terms, keyed by slot."""
        self.buffer.add(terms)

    def add_buffer_changes(self, changes: Mapping[int, Tensor]) -> None:
        """Add one micro-batch's changes to the model's buffers, keyed by their slot among the buffers."""
        if changes:
            self.add({len(self._parameters) + slot: change for slot, change in changes.items()})

    def finish(self, expected_factor: float | None) -> None:
        """Complete this worker's sums, and queue what `report` and `square_norm` will read from the device.

        `expected_factor` is what `average` will probably be given, if that is known and the norm will be needed.
        """
        buffer = self.buffer
        device = self._reducer.device
        buffer.complete(range(len(self.means)))
        if extremes := buffer.extreme_values():
            self._extremes = (extremes[0], device.read_later(extremes[1]))
        if buffer.flat.is_cpu or not self._reducer.is_local:
            return
        # These sums are final, so their norm can be read with the losses, which saves a wait for the device.
        if not self._is_exact:
            self._sums_square_norm = device.read_later(device_square_norm([buffer.flat[span] for span in self._owned]))
        elif expected_factor and not self._shard_square_norm:  # the exact norm is that of the rounded means
            self._divide(expected_factor)
            self._block_squares = device.read_later(block_squares([buffer.means[span] for span in self._owned]))

    def report(self, stats: StepStats) -> None:
        """Add to `stats` what the other workers must know about these sums."""
        stats.used = self.used
        slots, read_values = self._extremes or ((), None)
        stats.exponents = self.buffer.peaks_of(zip(slots, read_values().tolist() if read_values else (), strict=True))

    def _divide(self, factor: float) -> None:
        """Fill this worker's spans of the means, unless `finish` has done so with the same factor."""
        if not (self._block_squares and factor == self._factor):
            self._block_squares = None
            self._factor = factor
            self.buffer.divide(self._owned, factor)

    def average(self, stats: StepStats, factor: float) -> bool:
        """Multiply the sums over all workers by `factor`. Return False if they are known not to be finite."""
        buffer = self.buffer
        if not buffer.finite(stats.exponents):
            return False
        if self._is_exact:
            spans = [*self._owned, self._buffers_span] if self._reducer.shard == 0 else self._owned
            self._checksum = self._reducer.device.read_later(total([buffer.flat[span] for span in spans]))
        self._averaged = self._owned
        self._divide(factor)
        if stats.samples and buffer.layout.size > buffer.layout.weights_size:
            buffer.divide([self._buffers_span], 1 / stats.samples)
        if self._needs_all_shards:
            self._gather_other_shards()
        return True

    def _gather_other_shards(self) -> None:
        """Fetch the mean gradient of the spans that other shards own."""
        if self._reducer.shards > 1 and self._averaged != [self._weights_span]:
            self._averaged = [self._weights_span]
            self._reducer.all_gather_sums()
            if self._is_exact:  # float sums were divided in place by their owners, and integers were not
                self.buffer.divide(self._averaged, self._factor)

    def square_norm(self) -> float:
        """Return the squared norm of the whole mean gradient. All shards call this."""
        if self._sums_square_norm:
            return float(self._sums_square_norm()) * self._factor**2
        if self._block_squares:
            of_shard = sum_exactly(self._block_squares())
        elif self._shard_square_norm:
            of_shard = self._shard_square_norm(self.means[: len(self._parameters)])
        else:
            of_shard = self.buffer.square_norm(self._owned)
        return from_fixed(self._reducer.sum_over_shards(of_shard))

    def copy_to_grad(self, used: int) -> None:
        """Put the mean gradient into `.grad` of each parameter in the mask `used`. All shards call this."""
        self._gather_other_shards()
        for index, (parameter, mean) in enumerate(zip(self._parameters, self.means, strict=False)):
            if not used >> index & 1:
                parameter.grad = None
            elif is_sharded(parameter):
                parameter.grad = torch.empty_like(parameter)
                local_shard(parameter.grad).copy_(mean)
            else:
                parameter.grad = mean.to(parameter.device)

    def copy_from_grad(self) -> int:
        """Read the mean gradient back from `.grad`, where the user may have edited, replaced or dropped it.

        Return the mask of the parameters that still had a gradient.
        """
        self._sums_square_norm = None
        self._block_squares = None
        used = 0
        for index, (parameter, mean) in enumerate(zip(self._parameters, self.means, strict=False)):
            if parameter.grad is None:
                mean.zero_()
            else:
                mean.copy_(local_shard(parameter.grad))
                used |= 1 << index
            parameter.grad = None
        return used

    def checksum(self) -> int:
        """Return exact mode's checksum of this shard's sums over all workers, or 0 if they were not averaged."""
        return int(self._checksum()) if self._checksum else 0

    def scale(self, factor: float) -> None:
        """Multiply the mean gradient by `factor`, just before the optimizers read it."""
        if factor != 1:
            for span in self._averaged:
                self.buffer.means[span].mul_(factor)
