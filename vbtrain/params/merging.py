"""The rules that make one value of the values that micro-batches left in a buffer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vbtrain.errors import UsageError


@dataclass(frozen=True)
class BufferSample:
    """What one micro-batch left in a buffer."""

    key: tuple[int, ...]  # the micro-batch's place in the step
    weight: int
    values: Tensor

    def label(self, name: str) -> str:
        return json.dumps([name, self.key, self.weight])

    @classmethod
    def from_label(cls, label: str, values: Tensor) -> tuple[str, "BufferSample"]:
        name, key, weight = json.loads(label)
        return name, cls(tuple(key), weight, values)


def merge(name: str, rule: str, before: Tensor | None, samples: Sequence[BufferSample], total_weight: int) -> Tensor:
    """`samples` are of the micro-batches that changed the buffer. Their order is the step's, on any workers."""
    samples = sorted(samples, key=lambda sample: sample.key)
    first = samples[0].values
    if rule == "first" or samples[0].weight == total_weight:
        return first
    if any(sample.values.shape != first.shape for sample in samples):
        raise UsageError(
            f"Micro-batches give the buffer '{name}' different shapes, which cannot be merged. If it is a cache, "
            "register it with persistent=False. Otherwise give it the rule `first` in `model.buffers`."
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
    # A change from an infinity has no size, so there the new values themselves count, of those that have one.
    origin = start.nan_to_num(0, 0, 0)
    changes = torch.where(changed, values - origin, 0)
    if rule == "mean":
        weights = values.new_tensor([sample.weight for sample in samples]).view(-1, *[1] * first.dim())
        changes = changes * weights / torch.where(start.isfinite(), total_weight, (weights * changed).sum(0))
    merged = torch.where(changed.any(0), origin + changes.sum(0), start)
    return (merged if first.is_floating_point() else merged.round()).to(first.dtype)
