"""Assign each trained parameter its position in the flat buffers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vbtrain.comm.reducer import Bucket

# Shards start at multiples of BLOCK, and tensors at multiples of ALIGN. An element therefore has the same vector lane,
# and the same neighbours in a norm, in every layout.
BLOCK = 256
ALIGN = 64
_BUCKET_ELEMENTS = (1 << 16, 1 << 23)  # the lower and upper limit of a bucket's target size
_TARGET_BUCKETS = 8


@dataclass(frozen=True)
class Slot:
    """Describes where one tensor lies in the flat buffers. Those are real, so a complex element takes two places."""

    name: str
    span: range
    bucket: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_complex: bool = False

    @property
    def real(self) -> "Slot":
        """Return the slot that `as_real` of the tensor has."""
        if not self.is_complex:
            return self
        return Slot(self.name, self.span, self.bucket, (*self.shape, 2), (*(2 * step for step in self.strides), 1))

    def elements(self, values: Tensor) -> Tensor:
        """Return a 1-D part of this slot's span as elements of the tensor, which are complex if it is."""
        return values.view(values.dtype.to_complex()) if self.is_complex else values

    @property
    def order(self) -> tuple[int, ...]:
        """Return the dimensions in memory order, outermost first."""
        return memory_order(self.strides)

    def flat(self, buffer: Tensor) -> Tensor:
        """Return this slot's part of a flat buffer, as a 1-D view."""
        return buffer[self.span.start : self.span.stop]

    def view(self, buffer: Tensor) -> Tensor:
        """Return this slot's part of a flat buffer, with the tensor's shape and strides."""
        return self.elements(self.flat(buffer)).as_strided(self.shape, self.strides)

    def flatten(self, tensor: Tensor) -> Tensor:
        """Flatten a tensor of this slot's shape into the element order of the flat buffer."""
        return tensor.permute(self.order).reshape(-1)


class Layout:
    """Places the parameters in buckets that divide evenly among `shards`, then the buffers in one more bucket."""

    def __init__(self, parameters: dict[str, Tensor], fp32: set[str], buffers: Mapping[str, int], shards: int) -> None:
        self.buckets: list[Bucket] = []
        self._end = 0
        total = sum(as_real(parameter).numel() for parameter in parameters.values())
        target = min(max(total // _TARGET_BUCKETS, _BUCKET_ELEMENTS[0]), _BUCKET_ELEMENTS[1])
        slots = {}
        for low_precision in (False, True):
            for name, parameter in parameters.items():
                if (name not in fp32) == low_precision:
                    shape = tuple(parameter.shape)
                    slots[name] = self._add_slot(name, shape, _dense_strides(parameter), parameter.is_complex())
                    if self._end - self._bucket_start >= target:
                        self._close_bucket(shards, low_precision=low_precision)
            self._close_bucket(shards, low_precision=low_precision)
        self.weights_size = self._end
        self.slots = [slots[name] for name in parameters]
        self.slots += [self._add_slot(name, (size,), (1,)) for name, size in buffers.items()]
        self._close_bucket(1, low_precision=False, sharded=False)
        self.size = self._end

    def owned_by(self, shard: int, shards: int) -> list[slice]:
        """Return the slices of the weights that one shard updates, with adjacent slices joined."""
        slices: list[slice] = []
        for owned in (bucket.owned(shard, shards) for bucket in self.buckets if bucket.sharded):
            if slices and slices[-1].stop == owned.start:
                slices[-1] = slice(slices[-1].start, owned.stop)
            else:
                slices.append(owned)
        return slices

    @property
    def _bucket_start(self) -> int:
        return self.buckets[-1].span.stop if self.buckets else 0

    def _add_slot(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...], is_complex: bool = False) -> Slot:
        size = math.prod(shape) * (2 if is_complex else 1)
        start = self._end
        self._end += _round_up(size, ALIGN)
        return Slot(name, range(start, start + size), len(self.buckets), shape, strides, is_complex)

    def _close_bucket(self, shards: int, *, low_precision: bool, sharded: bool = True) -> None:
        """End the current bucket, unless it is empty, and pad it so that each shard gets whole blocks."""
        if self._end > self._bucket_start:
            self._end = self._bucket_start + _round_up(self._end - self._bucket_start, BLOCK * shards)
            self.buckets.append(Bucket(range(self._bucket_start, self._end), sharded, low_precision))


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex tensor as a real one with a last dimension of 2, and any other tensor as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions in memory order, outermost first."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the tensor's strides if they leave no gaps, which keeps `channels_last`, or else contiguous ones."""
    dense = tensor.permute(memory_order(tensor.stride())).is_contiguous()
    return tensor.stride() if dense else tensor.contiguous().stride()


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
