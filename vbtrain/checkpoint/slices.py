"""A worker's slice of a tensor, and joining all workers' slices."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorSlice:
    """A flat slice of a tensor whose dimensions lie in memory in `order`."""

    data: Tensor
    shape: tuple[int, ...]
    order: tuple[int, ...]
    start: int


def join_slices(slices: Sequence[Tensor], shape: Sequence[int], order: Sequence[int]) -> Tensor:
    stored = torch.cat(list(slices)).view([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])


def gather_whole(
    state: Mapping[str, Tensor | TensorSlice], gather: Callable[[Mapping[str, Tensor]], list[dict[str, Tensor]]]
) -> dict[str, Tensor]:
    """Every tensor of which any worker holds a slice, or all."""
    labelled = {}
    for name, value in state.items():
        place = [value.start, value.shape, value.order] if isinstance(value, TensorSlice) else []
        labelled[json.dumps([name, *place])] = value.data if isinstance(value, TensorSlice) else value
    found: dict[str, list[tuple[list[list[int]], Tensor]]] = {}
    pieces = {label: tensor for tensors in gather(labelled) for label, tensor in tensors.items()}
    for label in sorted(pieces, key=json.loads):
        name, *place = json.loads(label)
        found.setdefault(name, []).append((place[1:], pieces[label]))
    return {
        name: join_slices([tensor for _, tensor in parts], *parts[0][0]) if parts[0][0] else parts[0][1]
        for name, parts in found.items()
    }
