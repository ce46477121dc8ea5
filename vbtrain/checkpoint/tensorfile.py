"""Write a safetensors file piece by piece. The library's own writer needs all tensors contiguous and on the host.

The format has no complex128. Such a tensor is stored as float64 with a last dimension of 2, and named in the metadata.
"""

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from vbtrain.comm.communicator import byte_pieces

_COMPLEX128 = "complex128"


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None = None,
    like: Mapping[str, Tensor] | None = None,
) -> None:
    """Write tensors to a safetensors file.

    If `like` is given, the header takes the shapes and dtypes from it. Each of `tensors` is then accessed only once,
    when it is written.
    """
    like = tensors if like is None else like
    with path.open("wb") as file:
        file.write(file_header(like, metadata))
        for name in storage_order(like):
            file.writelines(byte_pieces(tensors[name]))


def file_header(like: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """Return the bytes that come before the tensors' own, which follow in `storage_order`."""
    names = storage_order(like)
    paired = [name for name in names if like[name].dtype == torch.complex128]
    if paired:
        metadata = {**(metadata or {}), _COMPLEX128: json.dumps(paired)}
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = torch.view_as_real(like[name].resolve_conj()) if name in paired else like[name]
        start = end
        end += tensor.numel() * tensor.itemsize
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorFile:
    """An open safetensors file, whose tensors are mapped into memory."""

    def __init__(self, path: str | Path) -> None:
        self._file: Any = safe_open(path, "pt")
        self._paired = set(json.loads((self._file.metadata() or {}).get(_COMPLEX128, "[]")))

    def tensor(self, name: str) -> Tensor:
        stored = self._file.get_tensor(name)
        # The copy is for alignment: torch's kernels need 16 bytes for complex128, and the file gives 8.
        return torch.view_as_complex(stored.clone()) if name in self._paired else stored

    def tensors(self) -> dict[str, Tensor]:
        return {name: self.tensor(name) for name in self._file.offset_keys()}

    def shape(self, name: str) -> tuple[int, ...]:
        stored = tuple(self._file.get_slice(name).get_shape())
        return stored[:-1] if name in self._paired else stored


def storage_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names in the order of the file. Wider dtypes come first, so that each tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))


class LazyTensors(Mapping[str, Tensor]):
    """A mapping that makes each tensor on access and does not keep it."""

    def __init__(self, names: Collection[str], make: Callable[[str], Tensor]) -> None:
        self._names = names
        self._make = make

    def __getitem__(self, name: str) -> Tensor:
        return self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    """Return the name that safetensors gives to a dtype, by saving a small tensor and reading the header."""
    data = save({"one": torch.empty(1, dtype=dtype)})
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["one"]["dtype"]
