"""Keep gradient sums on an XLA device, with a tensor for each slot, as a view there does not follow its buffer.

A single worker also averages them on the device. For a sum over hosts, or in exact mode, they are copied to the host as
one tensor, and from there take the same way as any other sums.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.xla import XlaDevice
from vbtrain.params.base import ParamShard
from vbtrain.params.gradients import GradBuffer
from vbtrain.params.sums import GradientSum


class XlaGradientSum(GradientSum):
    """The sums of a model on XLA. `buffer` is on the host, or on the meta device if the sums never go there."""

    def __init__(self, shards: Sequence[ParamShard], buffer: GradBuffer, reducer: Reducer, device: XlaDevice) -> None:
        super().__init__([shard.weights for shard in shards], buffer, reducer, [slice(0, buffer.layout.weights_size)])
        self._shards = shards
        self._device = device
        self._on_host = not buffer.flat.is_meta
        self._dtype = buffer.means.dtype
        slots = buffer.layout.slots
        self._sums = [torch.zeros(slot.shape, dtype=buffer.flat.dtype).to(device.torch_device) for slot in slots]
        self._peaks = torch.zeros(len(slots), dtype=self._dtype).to(device.torch_device)
        self._is_clear = True

    @torch.no_grad()
    def begin(self, micro_batches: int, measures_noise: bool) -> None:
        super().begin(micro_batches, measures_noise)
        if not self._is_clear:  # the last attempt made no update, so its sums are still there
            self.clear()
        self._device.synchronize()  # keeps operations that callbacks have traced out of the micro-batch's graph
        self._is_clear = False
        if self._is_exact:  # each scale is split into two factors, as it may be outside float32's range
            halves = [[2.0 ** (shift // 2), 2.0 ** (shift - shift // 2)] for shift in self.buffer.shifts]
            self._scales = torch.tensor(halves, dtype=self._dtype).to(self._device.torch_device)

    @torch.no_grad()
    def add(self, terms: Mapping[int, Tensor]) -> None:
        if self._is_exact and terms:
            self._track_peaks(terms)
            terms = {
                index: (term * self._scales[index, 0] * self._scales[index, 1]).long() for index, term in terms.items()
            }
        for index, term in terms.items():
            self._sums[index].add_(term)

    def _track_peaks(self, terms: Mapping[int, Tensor]) -> None:
        """Record each slot's largest absolute value. NaN counts as infinite, since XLA's maximum may drop it."""
        largest = [
            terms[index].abs().max() if index in terms and terms[index].numel() else peak
            for index, peak in enumerate(self._peaks)
        ]
        has_nan = [terms[index].isnan().any() if index in terms else peak < 0 for index, peak in enumerate(self._peaks)]
        self._peaks = torch.maximum(self._peaks, torch.stack(largest).masked_fill(torch.stack(has_nan), math.inf))

    def finish(self, expected_factor: float | None) -> None:
        if self._on_host:
            flat = torch.cat([sums.flatten() for sums in self._sums])
            self._read_sums = self._device.read_later(self._device.sum_within_host(flat))
            self._read_peaks = self._device.read_later(self._peaks)
        else:
            self._sums_square_norm = self._device.read_later(square_norm_on_device(self._sums[: len(self._shards)]))

    def report(self, stats: StepStats) -> None:
        super().report(stats)
        if self._on_host:
            flat = self._read_sums()
            peaks = self._read_peaks()
            slots = self.buffer.layout.slots
            parts = flat.split([len(slot.span) for slot in slots])
            self.buffer.accumulate({index: part.view(slots[index].shape) for index, part in enumerate(parts)})
            stats.exponents = self.buffer.peaks_of(enumerate(peaks.tolist()))

    def average(self, stats: StepStats, factor: float) -> bool:
        self._is_edited = False
        if self._on_host:
            if not super().average(stats, factor):
                return False
            means = self.buffer.means.to(self._device.torch_device)
            self.means = [slot.flat(means).view(slot.shape) for slot in self.buffer.layout.slots]
            return True
        self._factor = factor
        of_weights = self._device.scalar(factor, self._dtype)
        of_buffers = self._device.scalar(1 / (stats.samples or 1), self._dtype)
        count = len(self._shards)
        self.means = [sums * (of_weights if index < count else of_buffers) for index, sums in enumerate(self._sums)]
        return True

    def square_norm(self) -> float:
        if self._is_edited:
            return self._device.read([square_norm_on_device(self.means[: len(self._shards)])])[0]
        return super().square_norm()

    def copy_from_grad(self) -> int:
        self._is_edited = True
        return super().copy_from_grad()

    def scale(self, factor: float) -> None:
        multiplier = self._device.scalar(factor, self._dtype)
        for shard in self._shards:
            shard.gradient = self.means[shard.index] * multiplier

    def clear(self) -> None:
        """Zero the sums, and drop the mean gradient, which would otherwise be an output of the update's graph."""
        self.means = []
        for shard in self._shards:
            shard.gradient = shard.weights
        for tensor in (*self._sums, self._peaks):
            tensor.zero_()
        self._is_clear = True


def square_norm_on_device(tensors: Sequence[Tensor]) -> Tensor:
    """Return the squared norm of all these tensors together, without reading it."""
    return torch.stack([tensor.detach().square().sum() for tensor in tensors]).sum() if tensors else torch.zeros(())
