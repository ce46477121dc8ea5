"""Compressors for Choco and DeepSqueeze. Each turns one tensor into bytes of a size that both ends know."""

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
    """`key` is a seed that the sender and its neighbours share."""

    @abstractmethod
    def size(self, like: Array) -> int: ...

    @abstractmethod
    def encode(self, values: Array, key: int) -> Bytes: ...

    @abstractmethod
    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None: ...


class Identity(Compressor):
    def size(self, like: Array) -> int:
        return like.nbytes

    def encode(self, values: Array, key: int) -> Bytes:
        return _pack(values)

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        out += weight * message.view(out.dtype).reshape(out.shape)


class Sign(Compressor):
    """The mean magnitude, and one bit for each value."""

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
    ratio: float = 0.01

    def kept(self, like: Array) -> int:
        return max(1, math.floor(self.ratio * like.size + 1e-9))


class TopK(_Sparse):
    def size(self, like: Array) -> int:
        return self.kept(like) * (4 + like.itemsize)

    def encode(self, values: Array, key: int) -> Bytes:
        flat, kept = values.reshape(-1), self.kept(values)
        places = np.argpartition(np.abs(flat), -kept)[-kept:]
        return _pack(places.astype(np.uint32), flat[places])

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        edge = 4 * self.kept(out)
        out.reshape(-1)[message[:edge].view(np.uint32)] += weight * message[edge:].view(out.dtype)


class RandomK(_Sparse):
    """The positions follow from the key, so only values travel."""

    def size(self, like: Array) -> int:
        return self.kept(like) * like.itemsize

    def _places(self, like: Array, key: int) -> Array:
        return np.random.default_rng(key).choice(like.size, self.kept(like), replace=False, shuffle=False)

    def encode(self, values: Array, key: int) -> Bytes:
        return _pack(values.reshape(-1)[self._places(values, key)])

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        out.reshape(-1)[self._places(out, key)] += weight * message.view(out.dtype)


@dataclass(frozen=True)
class SVD(Compressor):
    rank: int = 1

    def _shape(self, like: Array) -> tuple[int, int, int]:
        rows, columns = matrix_shape(like.shape)
        return rows, columns, min(self.rank, rows, columns)

    def size(self, like: Array) -> int:
        rows, columns, rank = self._shape(like)
        return rank * (rows + columns) * like.itemsize

    def encode(self, values: Array, key: int) -> Bytes:
        rows, columns, rank = self._shape(values)
        left, strengths, right = torch.linalg.svd(torch.from_numpy(values).view(rows, columns), full_matrices=False)
        return _pack((left[:, :rank] * strengths[:rank]).numpy(), right[:rank].numpy())

    def add_decoded(self, message: Bytes, key: int, weight: float, out: Array) -> None:
        rows, columns, rank = self._shape(out)
        left, right = torch.from_numpy(message.view(out.dtype).copy()).split([rows * rank, rank * columns])
        torch.from_numpy(out).view(rows, columns).addmm_(left.view(rows, rank), right.view(rank, columns), alpha=weight)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0] if shape else 1), math.prod(shape[1:])


def make_compressor(given: str | Mapping[str, Any]) -> Compressor:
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
    return np.concatenate([np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays])
