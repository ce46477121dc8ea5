"""These compressors serve Choco and DeepSqueeze. Each encodes one tensor as bytes whose length both ends know."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vbtrain.errors import InputError, require_choice

Array = NDArray[Any]
Bytes = NDArray[np.uint8]


class Compressor(ABC):
    """A compressor encodes one tensor. `key` is a random seed that the sender and its neighbours share."""

    @abstractmethod
    def size(self, like: Array) -> int:
        """Return the length in bytes of the message for such an array."""

    @abstractmethod
    def encode(self, values: Array, key: int) -> Bytes:
        """Return the message for `values`."""

    @abstractmethod
    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        """Decode `message`, and add it times `weight` to `out` in place."""


class Identity(Compressor):
    """This compressor sends the values unchanged."""

    def size(self, like: Array) -> int:
        return like.nbytes

    def encode(self, values: Array, key: int) -> Bytes:
        return _pack(values)

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        out += weight * message.view(out.dtype).reshape(out.shape)


class Sign(Compressor):
    """This compressor sends the mean magnitude, and one sign bit for each value."""

    _SIGNS = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)

    def size(self, like: Array) -> int:
        return like.itemsize + -(-like.size // 8)

    def encode(self, values: Array, key: int) -> Bytes:
        return _pack(np.abs(values).mean(keepdims=True), np.packbits(values < 0))

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        table = self._SIGNS * (weight * message[: out.itemsize].view(out.dtype))
        out += table.take(message[out.itemsize :], axis=0).reshape(-1)[: out.size].reshape(out.shape)


@dataclass(frozen=True)
class _Sparse(Compressor):
    """A sparse compressor sends only the fraction `ratio` of the values."""

    ratio: float = 0.01

    def kept(self, like: Array) -> int:
        """Return how many values of such an array are sent."""
        return max(1, math.floor(self.ratio * like.size + 1e-9))


class TopK(_Sparse):
    """This compressor sends the values of the largest magnitude, with their indices."""

    def size(self, like: Array) -> int:
        return self.kept(like) * (4 + like.itemsize)

    def encode(self, values: Array, key: int) -> Bytes:
        flat = values.reshape(-1)
        kept = self.kept(values)
        indices = np.argpartition(np.abs(flat), -kept)[-kept:]
        return _pack(indices.astype(np.uint32), flat[indices])

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        index_bytes = 4 * self.kept(out)
        out.reshape(-1)[message[:index_bytes].view(np.uint32)] += weight * message[index_bytes:].view(out.dtype)


class RandomK(_Sparse):
    """This compressor sends a random subset of the values. Their indices follow from the key, and are not sent."""

    def size(self, like: Array) -> int:
        return self.kept(like) * like.itemsize

    def _indices(self, like: Array, key: int) -> Array:
        return np.random.default_rng(key).choice(like.size, self.kept(like), replace=False, shuffle=False)

    def encode(self, values: Array, key: int) -> Bytes:
        return _pack(values.reshape(-1)[self._indices(values, key)])

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        out.reshape(-1)[self._indices(out, key)] += weight * message.view(out.dtype)


@dataclass(frozen=True)
class SVD(Compressor):
    """This compressor sends the two factors of a truncated singular value decomposition."""

    rank: int = 1

    def _shape(self, like: Array) -> tuple[int, int, int]:
        """Return the rows and columns of the array as a matrix, and the rank that is sent."""
        rows, columns = matrix_shape(like.shape)
        return rows, columns, min(self.rank, rows, columns)

    def size(self, like: Array) -> int:
        rows, columns, rank = self._shape(like)
        return rank * (rows + columns) * like.itemsize

    def encode(self, values: Array, key: int) -> Bytes:
        rows, columns, rank = self._shape(values)
        left, singular_values, right = torch.linalg.svd(
            torch.from_numpy(values).view(rows, columns), full_matrices=False
        )
        return _pack((left[:, :rank] * singular_values[:rank]).numpy(), right[:rank].numpy())

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        rows, columns, rank = self._shape(out)
        left, right = torch.from_numpy(message.view(out.dtype).copy()).split([rows * rank, rank * columns])
        torch.from_numpy(out).view(rows, columns).addmm_(left.view(rows, rank), right.view(rank, columns), alpha=weight)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the shape as a matrix, with all dimensions after the first flattened into one."""
    return (shape[0] if shape else 1), math.prod(shape[1:])


def make_compressor(given: str | Mapping[str, Any]) -> Compressor:
    """Build a compressor from its name, or from a mapping with its `name` and options."""
    kinds: dict[str, Any] = {"identity": Identity, "sign": Sign, "top-k": TopK, "random-k": RandomK, "svd": SVD}
    options: dict[str, Any] = {"name": given} if isinstance(given, str) else dict(given)
    name = options.pop("name", "sign")
    require_choice("compressor", name, kinds)
    for option in sorted(options.keys() - getattr(kinds[name], "__dataclass_fields__", {}).keys()):
        raise InputError(f"The compressor {name} has no `{option}`. Remove it.")
    if not 0 < options.get("ratio", 1) <= 1 or options.get("rank", 1) < 1:
        raise InputError("A compressor's `ratio` is above 0 and at most 1, and its `rank` at least 1.")
    return kinds[name](**options)


def _pack(*arrays: Array) -> Bytes:
    """Concatenate the bytes of the arrays."""
    return np.concatenate([np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays])
