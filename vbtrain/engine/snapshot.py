"""A copy of one worker's training state in the host's memory, which can be loaded any number of times."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vbtrain.checkpoint.slices import TensorSlice, join_slices

Gather = Callable[[Mapping[str, Tensor | TensorSlice]], dict[str, Tensor]]


class Snapshot(Mapping[str, Any]):
    """What `Engine.snapshot` returns. Only `step` is public.

    It maps the keys of a state_dict to fresh copies of their values, since loading may keep what it is given.
    """

    def __init__(self, step: int, owner: object, state: Mapping[str, Any]) -> None:
        self.step = step
        self.owner = owner  # identifies the engine, whose layout of shards the slices have
        self._state = {key: copy_to_host(value) for key, value in state.items()}

    def add_from_other_shards(self, gather: Gather, whole_weights: bool) -> None:
        """Add the tensors that only another shard saves, although this one needs them too. All workers call this.

        With `whole_weights`, those include the other slices of the model's parameters.
        """
        shared = {
            key: value
            for key, value in self._state.items()
            if isinstance(value, Tensor)
            or (whole_weights and isinstance(value, TensorSlice) and key.startswith("model/"))
        }
        self._state |= gather(shared)

    def __getitem__(self, key: str) -> Any:
        value = self._state[key]
        return _in_whole_tensor(value) if isinstance(value, TensorSlice) else copy_to_host(value)

    def __contains__(self, key: object) -> bool:
        return key in self._state

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return f"Snapshot(step={self.step})"


def copy_to_host(value: Any) -> Any:
    """Return a copy of one value of a state, in the host's memory."""
    if isinstance(value, TensorSlice):
        return replace(value, data=copy_to_host(value.data))
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def _in_whole_tensor(piece: TensorSlice) -> Tensor:
    """Return a tensor of the whole shape with this slice in its place. Loading reads no other part of it."""
    flat = torch.zeros(math.prod(piece.shape), dtype=piece.data.dtype)
    flat[piece.start : piece.start + piece.data.numel()] = piece.data.reshape(-1)
    return join_slices([flat], piece.shape, piece.order)
