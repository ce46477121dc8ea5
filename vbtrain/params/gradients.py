"""This worker's running sums over micro-batches: in floating point, or in order-free fixed point."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vbtrain.comm.stats import Fixed, to_fixed
from vbtrain.params.layout import Layout
from vbtrain.params.norms import exact_square_norm, square_norm


class GradBuffer:
    """Floating-point sums. A slot's first term is copied in, so nothing is zeroed between steps."""

    def __init__(self, layout: Layout, flat: Tensor, dtype: torch.dtype) -> None:
        self.layout, self.flat = layout, flat
        self.means = flat if flat.dtype == dtype else torch.zeros_like(flat, dtype=dtype)
        self._views = [slot.view(flat) for slot in layout.slots]
        self._filled = [False] * len(layout.slots)
        self.exponents: list[int] = []

    def begin(self, micro_batches: int) -> None:
        self._filled = [False] * len(self._filled)

    def add(self, index: int, term: Tensor) -> None:
        if self._filled[index]:
            self._views[index].add_(term.to(self.flat.device, self.flat.dtype))
        else:
            self._views[index].copy_(term)
            self._filled[index] = True

    def complete(self, indices: Sequence[int]) -> None:
        """Slots without a term count as zeros."""
        for index in indices:
            if not self._filled[index]:
                self._views[index].zero_()
                self._filled[index] = True

    def peaks(self) -> list[int]:
        return []

    def finite(self, peaks: list[int]) -> bool:
        """False if the sums are already known to be spoilt."""
        return True

    def fit(self, peaks: list[int]) -> bool:
        """Whether the sums can be used. If not, the next try at the step will fit."""
        return True

    def divide(self, spans: Sequence[slice], factor: float) -> None:
        """Fill these spans of `means` with the sums times `factor`."""
        for span in spans:
            self.flat[span].mul_(factor)

    def square_norm(self, spans: Sequence[slice]) -> Fixed:
        return to_fixed(float(square_norm([self.means[span] for span in spans])))


_ZERO, _NOT_FINITE = -9999, 9999
_GROWTH, _SHRINKAGE = 10, 12  # powers of two by which a tensor may differ from the step before


class ExactGradBuffer(GradBuffer):
    """Sums of int64, which are the same in any order.

    Each tensor's unit follows from its largest element in the step before, which all workers know. With K
    micro-batches the largest element keeps at least 40 - log2(K) bits; a step that would overflow or keep
    fewer is done again.
    """

    def __init__(self, layout: Layout, flat: Tensor, dtype: torch.dtype) -> None:
        super().__init__(layout, flat, dtype)
        self.exponents = [0] * len(layout.slots)
        self._shifts: list[int] = []
        self._largest: dict[int, Tensor] = {}

    def begin(self, micro_batches: int) -> None:
        super().begin(micro_batches)
        bits = 63 - micro_batches.bit_length() - _GROWTH
        self._shifts = [bits - exponent for exponent in self.exponents]
        self._largest = {}

    def add(self, index: int, term: Tensor) -> None:
        if not term.numel():
            return
        flat = self.layout.slots[index].flatten(term)
        low, high = torch.aminmax(flat)  # both are NaN if any element is
        largest = torch.maximum(-low, high)
        self._largest[index] = torch.maximum(self._largest[index], largest) if index in self._largest else largest
        # Not in place: autograd may give two parameters one tensor as their gradient.
        super().add(index, _scaled(term, 1.0, self._shifts[index], torch.empty_like(term)))

    def peaks(self) -> list[int]:
        peaks = [_ZERO] * len(self.exponents)
        if self._largest:
            for index, value in zip(self._largest, torch.stack(list(self._largest.values())).tolist(), strict=True):
                if value:
                    peaks[index] = math.frexp(value)[1] if math.isfinite(value) else _NOT_FINITE
        return peaks

    def finite(self, peaks: list[int]) -> bool:
        return _NOT_FINITE not in peaks

    def fit(self, peaks: list[int]) -> bool:
        used = self.exponents
        self.exponents = [old if peak == _ZERO else peak for old, peak in zip(used, peaks, strict=True)]
        return all(-_SHRINKAGE <= new - old <= _GROWTH for old, new in zip(used, self.exponents, strict=True))

    def divide(self, spans: Sequence[slice], factor: float) -> None:
        for slot, shift in zip(self.layout.slots, self._shifts, strict=True):
            for span in spans:
                start, stop = max(slot.span.start, span.start), min(slot.span.stop, span.stop)
                if start < stop:
                    means = self.means[start:stop].copy_(self.flat[start:stop])
                    _scaled(means, factor, -shift, means)

    def square_norm(self, spans: Sequence[slice]) -> Fixed:
        return exact_square_norm([self.means[span] for span in spans])


def _scaled(values: Tensor, factor: float, shift: int, out: Tensor) -> Tensor:
    """Multiply by factor * 2**shift, in stages where that number is outside float32's range."""
    stage = max(-80, min(80, shift))
    torch.mul(values, math.ldexp(factor, stage), out=out)
    return out if stage == shift else _scaled(out, 1.0, shift - stage, out)
