"""Describe a worker's slice of a tensor, and join the slices of all workers."""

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
    """Join consecutive flat slices into a tensor of `shape` whose dimensions lie in memory in `order`."""
    stored = torch.cat(list(slices)).view([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])


def gather_whole(
    state: Mapping[str, Tensor | TensorSlice], gather: Callable[[Mapping[str, Tensor]], list[dict[str, Tensor]]]
) -> dict[str, Tensor]:
    """Gather the workers' states and return every tensor in full, whether they hold it in slices or unsliced."""
    # `gather` carries only named tensors, so each slice's position is encoded in its name.
    labelled = {}
    for name, value in state.items():
        if isinstance(value, TensorSlice):
            labelled[json.dumps([name, value.start, value.shape, value.order])] = value.data
        else:
            labelled[json.dumps([name])] = value
    pieces = {label: tensor for tensors in gather(labelled) for label, tensor in tensors.items()}
    parts_by_name: dict[str, list[tuple[list[list[int]], Tensor]]] = {}
    for label in sorted(pieces, key=json.loads):
        name, *place = json.loads(label)
        parts_by_name.setdefault(name, []).append((place[1:], pieces[label]))
    joined = {}
    for name, parts in parts_by_name.items():
        shape_and_order, first = parts[0]
        joined[name] = join_slices([tensor for _, tensor in parts], *shape_and_order) if shape_and_order else first
    return joined
