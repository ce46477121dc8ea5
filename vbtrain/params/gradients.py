"""Accumulate this worker's gradient sums over micro-batches, in floating point or in order-independent fixed point."""

import importlib.util
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vbtrain.checkpoint.migrate import exponents_by_slot
from vbtrain.comm.stats import Fixed, to_fixed
from vbtrain.params.layout import Layout
from vbtrain.params.norms import LONG_CHUNK, exact_square_norm, square_norm


class GradBuffer:
    """Holds floating-point sums. A slot's first term is copied in, so nothing is zeroed between steps."""

    def __init__(self, layout: Layout, flat: Tensor, dtype: torch.dtype) -> None:
        self.layout = layout
        self.flat = flat
        self.means = flat if flat.dtype == dtype else torch.zeros_like(flat, dtype=dtype)
        self._views = [slot.real.view(flat) for slot in layout.slots]
        self._mean_views: dict[tuple[int, int], Tensor] = {}
        self._filled = [False] * len(layout.slots)
        self.exponents: list[int] = []  # exact mode: the binary exponent expected of each slot's largest element
        self.shifts: list[int] = []  # exact mode: each slot's terms are multiplied by 2 to this power
        self.extremes: list[tuple[int, float]] = []  # exact mode: a slot and an extreme value, for this worker's terms

    def begin(self, micro_batches: int) -> None:
        """Start new sums for a step that has this many micro-batches over all workers."""
        self._filled = [False] * len(self._filled)

    def add(self, terms: Mapping[int, Tensor]) -> None:
        """Add real terms, keyed by slot. They are batched, since on a GPU a launch costs more than its work."""
        self.accumulate(terms)

    def scale_in_place(self, terms: Mapping[int, Tensor]) -> None:
        """Do the first half of `add`, for terms that are summed over the workers before `accumulate`."""

    def accumulate(self, terms: Mapping[int, Tensor]) -> None:
        """Do the second half of `add`: add terms that are already scaled to their slots."""
        first = [index for index in terms if not self._filled[index]]
        if first:
            torch._foreach_copy_([self._views[index] for index in first], [terms[index] for index in first])
        if len(first) < len(terms):
            later = [index for index in terms if self._filled[index]]
            cast = [terms[index].to(self.flat.device, self.flat.dtype) for index in later]
            torch._foreach_add_([self._views[index] for index in later], cast)
        for index in first:
            self._filled[index] = True

    def complete(self, indices: Sequence[int]) -> None:
        """Zero those of these slots that got no term."""
        if empty := [index for index in indices if not self._filled[index]]:
            torch._foreach_zero_([self._views[index] for index in empty])
        for index in empty:
            self._filled[index] = True

    def extreme_values(self) -> tuple[Sequence[int], Tensor] | None:
        """Return slots' indices with extreme values of their terms, still on the device. Only exact sums have these.

        A value is NaN if any element of its term was.
        """
        return None

    def peaks_of(self, extremes: Iterable[tuple[int, float]]) -> list[int]:
        """Return the binary exponent of the largest element added to each slot, from the `extreme_values`."""
        return []

    def finite(self, peaks: list[int]) -> bool:
        """Return False if the sums are already known not to be finite."""
        return True

    def update_exponents(self, peaks: list[int]) -> bool:
        """Adapt the scales to `peaks`, and return whether this step's sums fit the old scales.

        If not, the step must be retried, and will then fit. Sums that are not finite count as fitting, because a retry
        would give the same result.
        """
        return True

    def fits(self, peaks: list[int]) -> bool:
        """Return what `update_exponents` would, without changing the scales."""
        return True

    def divide(self, spans: Sequence[slice], factor: float) -> None:
        """Fill these spans of `means` with the sums times `factor`."""
        for values in self._means_in(spans):  # float sums are divided in place
            values.mul_(factor)

    def _means_in(self, spans: Sequence[slice]) -> list[Tensor]:
        """Return these spans of `means`. The views are kept, as making one costs as much as a small operation."""
        keys = [(span.start, span.stop) for span in spans]
        for start, stop in keys:
            if (start, stop) not in self._mean_views:
                self._mean_views[start, stop] = self.means[start:stop]
        return [self._mean_views[key] for key in keys]

    def square_norm(self, spans: Sequence[slice]) -> Fixed:
        """Return the squared norm of these spans of `means`."""
        return to_fixed(float(square_norm(self._means_in(spans), LONG_CHUNK)))

    def state_dict(self) -> dict[str, Any]:
        return {"exponents": list(self.exponents), "slots": [slot.name for slot in self.layout.slots]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the exponents by slot name, so that they may come from any layout."""
        names = [slot.name for slot in self.layout.slots]
        if self.exponents and (saved := exponents_by_slot(state, names)):
            self.exponents = [saved.get(name, 0) for name in names]


# These two stand in for the peak of a slot that has no binary exponent.
_ZERO = -9999
_NOT_FINITE = 9999
_MAX_SHIFT = 80  # the largest power of two that is applied in one multiplication
# A tensor's largest element may grow or shrink by this many powers of two from one step to the next.
_MAX_GROWTH = 10
_MAX_SHRINKAGE = 12


class ExactGradBuffer(GradBuffer):
    """Holds int64 sums, which are the same in any order of addition.

    Each tensor's scale follows from its largest element in the previous step, which all workers know. With K
    micro-batches the largest element keeps at least 40 - log2(K) bits. A step that would overflow or keep fewer bits is
    retried.
    """

    def __init__(self, layout: Layout, flat: Tensor, dtype: torch.dtype) -> None:
        super().__init__(layout, flat, dtype)
        self.exponents = [0] * len(layout.slots)
        self._extreme_values: list[tuple[int, Tensor]] = []  # a slot index, and an extreme value of one of its terms
        self._pieces: dict[tuple[int, int], dict[int, Tensor]] = {}

    def begin(self, micro_batches: int) -> None:
        super().begin(micro_batches)
        bits = 63 - micro_batches.bit_length() - _MAX_GROWTH
        self.shifts = [bits - exponent for exponent in self.exponents]
        self._extreme_values = []

    def add(self, terms: Mapping[int, Tensor]) -> None:
        terms = {index: term for index, term in terms.items() if term.numel()}
        if not terms:
            return
        values = list(terms.values())
        if len(values) == 1 and values[0].is_cpu:  # a lone term is usually large, so save passes over memory
            (index,) = terms
            slot = self.layout.slots[index].real
            shift = self.shifts[index]
            flat = slot.flatten(values[0])
            self._extreme_values += [(index, end) for end in torch.aminmax(flat)]
            if not self._filled[index] and abs(shift) <= _MAX_SHIFT:
                with np.errstate(all="ignore"):  # NumPy scales and rounds in one pass, and torch in two
                    np.multiply(flat.numpy(), 2.0**shift, out=slot.flat(self.flat).numpy(), casting="unsafe")
                self._filled[index] = True
                return
        else:
            self._extreme_values += zip(terms, torch._foreach_max(torch._foreach_abs(values)), strict=True)
        # Not in place: autograd may give two parameters one tensor as their gradient.
        scaled = _scale(values, 1.0, [self.shifts[index] for index in terms], in_place=False)
        self.accumulate(dict(zip(terms, scaled, strict=True)))

    def scale_in_place(self, terms: Mapping[int, Tensor]) -> None:
        terms = {index: term for index, term in terms.items() if term.numel()}
        if terms:
            self._extreme_values += [
                (index, end) for index, term in terms.items() for end in (term.amin(), term.amax())
            ]
            _scale(list(terms.values()), 1.0, [self.shifts[index] for index in terms], in_place=True)

    def extreme_values(self) -> tuple[Sequence[int], Tensor] | None:
        if not self._extreme_values:
            return None
        indices, values = zip(*self._extreme_values, strict=True)
        return indices, torch.stack(values)

    def peaks_of(self, extremes: Iterable[tuple[int, float]]) -> list[int]:
        self.extremes = list(extremes)
        peaks = [_ZERO] * len(self.exponents)
        for index, value in self.extremes:
            if value:
                peaks[index] = max(peaks[index], math.frexp(value)[1] if math.isfinite(value) else _NOT_FINITE)
        return peaks

    def finite(self, peaks: list[int]) -> bool:
        return _NOT_FINITE not in peaks

    def update_exponents(self, peaks: list[int]) -> bool:
        fits = self.fits(peaks)
        if self.finite(peaks):
            self.exponents = [old if peak == _ZERO else peak for old, peak in zip(self.exponents, peaks, strict=True)]
        return fits

    def fits(self, peaks: list[int]) -> bool:
        if not self.finite(peaks):
            return True
        pairs = zip(self.exponents, peaks, strict=True)
        return all(peak == _ZERO or -_MAX_SHRINKAGE <= peak - old <= _MAX_GROWTH for old, peak in pairs)

    def divide(self, spans: Sequence[slice], factor: float) -> None:
        means = []
        shifts = []
        for span in spans:
            self.means[span].copy_(self.flat[span])
            for index, piece in self._pieces_in(span.start, span.stop).items():
                means.append(piece)
                shifts.append(-self.shifts[index])
        if means:
            _scale(means, factor, shifts, in_place=True)

    def _pieces_in(self, start: int, stop: int) -> dict[int, Tensor]:
        """Return each slot's part of this span of `means`, by slot index. The result is cached."""
        if (start, stop) not in self._pieces:
            ends = [(max(slot.span.start, start), min(slot.span.stop, stop)) for slot in self.layout.slots]
            self._pieces[start, stop] = {index: self.means[a:b] for index, (a, b) in enumerate(ends) if a < b}
        return self._pieces[start, stop]

    def square_norm(self, spans: Sequence[slice]) -> Fixed:
        return exact_square_norm(self._means_in(spans))


def kernel_sums(sums: Tensor, dtype: torch.dtype) -> type[ExactGradBuffer] | None:
    """Return the class that adds with a Triton kernel, or None if it cannot run here."""
    device_supported = sums.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    if not (device_supported and dtype == torch.float32 and importlib.util.find_spec("triton")):
        return None
    from vbtrain.params.kernel import KernelGradBuffer

    return KernelGradBuffer


def _scale(tensors: list[Tensor], factor: float, shifts: Sequence[int], in_place: bool) -> list[Tensor]:
    """Multiply each tensor by factor * 2**shift, in stages if that number is outside float32's range."""
    stages = [max(-_MAX_SHIFT, min(_MAX_SHIFT, shift)) for shift in shifts]
    factors = [math.ldexp(factor, stage) for stage in stages]
    if in_place:
        torch._foreach_mul_(tensors, factors)
    else:
        tensors = list(torch._foreach_mul(tensors, factors))
    rest = [shift - stage for shift, stage in zip(shifts, stages, strict=True)]
    return _scale(tensors, 1.0, rest, in_place=True) if any(rest) else tensors
