"""Writes a safetensors file a piece at a time. The library's own writer needs all of it contiguous and on the host."""

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from vbtrain.comm.communicator import byte_pieces


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None = None,
    like: Mapping[str, Tensor] | None = None,
) -> None:
    """With `like`, which has their shapes and types, each of `tensors` is asked for once, when its turn comes."""
    like = tensors if like is None else like
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    names, end = storage_order(like), 0
    for name in names:
        tensor, start = like[name], end
        end += tensor.numel() * tensor.itemsize
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(byte_pieces(tensors[name]))


def storage_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Wider types first, so that each tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))


class Lazily(Mapping[str, Tensor]):
    """Each tensor is made when it is asked for, and not kept."""

    def __init__(self, names: Collection[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Tensor:
        return self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    data = save({"one": torch.empty(1, dtype=dtype)})
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["one"]["dtype"]
