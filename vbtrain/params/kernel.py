"""Accumulate exact sums in one Triton kernel. It gives the same integers as `ExactGradBuffer`, its reference."""

import math
from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from vbtrain.params.gradients import ExactGradBuffer
from vbtrain.params.layout import ALIGN, Layout

_ROWS = 16  # each Triton program handles this many rows of ALIGN elements


@triton.jit
def _add(terms, sums, peaks, slots, scales, first, end, ROWS: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Add rows `first` to `end` of `terms` to `sums` as scaled integers, zero them, and update their `peaks`.

    A row lies within one slot.
    """
    rows = first + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = rows < end
    offsets = rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = inside[:, None]
    values = tl.load(terms + offsets, mask, 0.0)
    scale = tl.load(scales + tl.load(slots + rows, inside, 0))
    rounded = (values.to(tl.float64) * scale[:, None]).to(tl.int64)
    tl.store(sums + offsets, tl.load(sums + offsets, mask, 0) + rounded, mask)
    tl.store(terms + offsets, tl.zeros_like(values), mask)
    # With the sign bit cleared, floats have the same order as their bits, and NaN is the largest.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    tl.store(peaks + rows, tl.maximum(largest, tl.load(peaks + rows, inside, 0)), inside)


class KernelGradBuffer(ExactGradBuffer):
    """Adds exact sums with a Triton kernel. Terms are staged in `means`, which is unused until `divide`."""

    def __init__(self, layout: Layout, flat: Tensor, dtype: torch.dtype) -> None:
        super().__init__(layout, flat, dtype)
        self._staged = [slot.real.view(self.means) for slot in layout.slots]
        self._rows = [slice(slot.span.start // ALIGN, -(-slot.span.stop // ALIGN)) for slot in layout.slots]
        self._slots, self._peaks = flat.new_zeros(2, len(flat) // ALIGN, dtype=torch.int32)
        for index, rows in enumerate(self._rows):
            self._slots[rows] = index
        self._peaks_by_slot = {i: self._peaks[rows] for i, rows in enumerate(self._rows) if rows.start < rows.stop}

    def begin(self, micro_batches: int) -> None:
        super().begin(micro_batches)
        for tensor in (self.flat, self.means, self._peaks):
            tensor.zero_()
        scales = torch.tensor([math.ldexp(1, shift) for shift in self.shifts], dtype=torch.float64, device="cpu")
        self._scales = scales.to(self.means.device, non_blocking=True)

    def add(self, terms: Mapping[int, Tensor]) -> None:
        if terms:
            torch._foreach_copy_([self._staged[index] for index in terms], list(terms.values()))
        # Each launch stays within one bucket, because the next bucket may already be in transfer.
        buckets: dict[int, list[slice]] = {}
        for index in terms:
            buckets.setdefault(self.layout.slots[index].bucket, []).append(self._rows[index])
        for rows in buckets.values():
            first = min(span.start for span in rows)
            end = max(span.stop for span in rows)
            with torch.cuda.device_of(self.flat):
                launch = _add[(triton.cdiv(end - first, _ROWS),)]
                launch(self.means, self.flat, self._peaks, self._slots, self._scales, first, end, _ROWS, ALIGN)

    def complete(self, indices: Sequence[int]) -> None:
        """Do nothing, because `begin` has zeroed the sums."""

    def extreme_values(self) -> tuple[Sequence[int], Tensor]:
        largest = torch.stack(torch._foreach_max(list(self._peaks_by_slot.values())))
        return list(self._peaks_by_slot), largest.view(torch.float32)
