"""Merge the values that a step's micro-batches left in a buffer into one value."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vbtrain.errors import UsageError
from vbtrain.params.layout import as_real


@dataclass(frozen=True)
class BufferSample:
    """Holds the values that one micro-batch left in a buffer."""

    key: tuple[int, ...]  # the micro-batch's position in the step
    weight: int  # its number of samples
    values: Tensor

    def label(self, name: str) -> str:
        """Encode the buffer's name, the key and the weight as the label under which `values` is gathered."""
        return json.dumps([name, self.key, self.weight])

    @classmethod
    def from_label(cls, label: str, values: Tensor) -> tuple[str, "BufferSample"]:
        """Decode a label, and return the buffer's name with the sample."""
        name, key, weight = json.loads(label)
        return name, cls(tuple(key), weight, values)


def merge(name: str, rule: str, before: Tensor | None, samples: Sequence[BufferSample], total_weight: int) -> Tensor:
    """Return the buffer's new value under `rule`, from the `samples` of the micro-batches that changed it.

    They are merged in the step's order, so the result does not depend on which workers ran them.
    """
    samples = sorted(samples, key=lambda sample: sample.key)
    first = samples[0].values
    if rule == "first" or samples[0].weight == total_weight:
        return first
    if any(sample.values.shape != first.shape for sample in samples):
        raise UsageError(
            f"Micro-batches give the buffer '{name}' different shapes, which cannot be merged. If it is a cache, "
            "register it with persistent=False. Otherwise give it the rule `first` in `model.buffers`."
        )
    if first.is_complex():
        parts = [replace(sample, values=as_real(sample.values)) for sample in samples]
        return torch.view_as_complex(
            merge(name, rule, before if before is None else as_real(before), parts, total_weight)
        )
    values = torch.stack([sample.values for sample in samples])
    if rule in ("min", "max"):
        return values.amin(0) if rule == "min" else values.amax(0)
    if before is None or before.shape != first.shape:
        before = torch.zeros_like(first)
        total_weight = sum(sample.weight for sample in samples)
    wide_dtype = torch.float64 if first.is_floating_point() or rule == "mean" else torch.int64
    values = values.to(wide_dtype)
    start = before.to(wide_dtype)
    changed = values != start
    # A change from a value that is not finite has no size. There the new values themselves are merged, over only the
    # micro-batches that changed the element.
    origin = start.nan_to_num(0, 0, 0)
    changes = torch.where(changed, values - origin, 0)
    if rule == "mean":
        weights = values.new_tensor([sample.weight for sample in samples]).view(-1, *[1] * first.dim())
        changes = changes * weights / torch.where(start.isfinite(), total_weight, (weights * changed).sum(0))
    merged = torch.where(changed.any(0), origin + changes.sum(0), start)
    return (merged if first.is_floating_point() else merged.round()).to(first.dtype)


def weighted_change(before: Tensor, after: Tensor, samples: int, dtype: torch.dtype) -> Tensor:
    """Return `(after - before) * samples` in `dtype`. An unchanged element gives 0, even if it is infinite."""
    change = after - before if before.dtype != torch.bool else after.int() - before.int()
    return change.to(dtype).masked_fill_(after == before, 0).mul_(samples)


def add_change(before: Tensor, change: Tensor) -> Tensor:
    """Return `before + change` in the dtype of `before`. The change is rounded if that is not floating point."""
    change = change.to(before.device)
    return (before + (change if before.is_floating_point() else change.round().long())).to(before.dtype)
