"""A checkpoint that is held in memory, from which the survivors of a lost worker go on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from vbtrain.checkpoint.manifest import FORMAT, TRACE_TENSOR, Manifest
from vbtrain.checkpoint.slices import TensorSlice

Tensors = dict[str, Tensor | TensorSlice]


class MemoryPart:
    """One shard's tensors, which are read like a `TensorFile`."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def tensor(self, name: str) -> Tensor:
        value = self._tensors[name]
        return value.data if isinstance(value, TensorSlice) else value

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensor(name).shape)


@dataclass(frozen=True)
class MemoryCheckpoint(Manifest):
    """This is read like a checkpoint on disk. Its `folder` is where it would be saved, and need not exist."""

    parts: dict[str, MemoryPart]

    @classmethod
    def of(
        cls, folder: Path, header: Mapping[str, Any], values: Mapping[str, Any], shards: Mapping[int, Tensors]
    ) -> "MemoryCheckpoint":
        """Return the checkpoint with this header, these JSON values, and the tensors of each shard."""
        places: dict[str, list[dict[str, Any]]] = {}
        for shard, tensors in sorted(shards.items()):
            for name, value in tensors.items():
                places.setdefault(name, []).append({"file": str(shard), **place_of(value)})
        content = {"format": FORMAT, **header, "files": {}, "states": [values], "tensors": places}
        return cls(folder, content, {str(shard): MemoryPart(tensors) for shard, tensors in shards.items()})

    def free(self) -> None:
        self.parts.clear()

    def trace_sizes(self) -> Any:
        return self.parts["0"].tensor(TRACE_TENSOR).numpy()


def place_of(value: Tensor | TensorSlice) -> dict[str, Any]:
    """Return where a slice lies in its tensor, as JSON values. For a whole tensor this is empty."""
    if isinstance(value, TensorSlice):
        return {"shape": list(value.shape), "order": list(value.order), "start": value.start}
    return {}
