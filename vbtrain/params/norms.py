"""Compute squared norms without overflow or underflow, including one that does not depend on the sharding."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vbtrain.comm.stats import POINT, Fixed
from vbtrain.params.layout import BLOCK, memory_order

LONG_CHUNK = 1 << 20  # a longer sum in float32 would keep fewer than five digits
_CPU_CHUNK = 1 << 17  # small enough to stay in a CPU's cache
_DEVICE_CHUNK = 1 << 24  # large enough to need few kernel launches


def square_norm(tensors: Sequence[Tensor], chunk: int = _CPU_CHUNK) -> float | Tensor:
    """Return the sum of the squares of all elements. On CUDA it is a tensor, so that the host need not wait."""
    if tensors and tensors[0].is_cuda:
        return device_square_norm(tensors)
    return sum_in_order([part for tensor in tensors for part in square_parts(tensor, chunk)])


def device_square_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum of the squares of all elements in a few operations, and leave it on the device."""
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float64)).square().sum()


def square_parts(tensor: Tensor, chunk: int = _CPU_CHUNK) -> list[Any]:
    """Return the terms that one tensor adds to a `square_norm`.

    If noise is measured, the bits of an exact run depend on how the tensor is split here.
    """
    if not tensor.is_cpu:
        return [torch.linalg.vector_norm(tensor, dtype=torch.float64).square()]
    flat = tensor if tensor.dim() == 1 else tensor.permute(memory_order(tensor.stride())).reshape(-1)
    parts = []
    for piece in flat.split(chunk) if flat.numel() > chunk else [flat]:
        square = float(torch.dot(piece, piece))
        parts.append(square if 1e-25 < square < math.inf else float(piece.double().square().sum()))
    return parts


def sum_in_order(parts: Sequence[Any]) -> float | Tensor:
    """Sum floats from left to right, or tensors in one operation. Python's `sum` rounds differently from 3.12 on."""
    if parts and isinstance(parts[0], Tensor):
        return torch.stack(list(parts)).sum()
    return functools.reduce(operator.add, parts, 0.0)


def exact_square_norm(slices: Sequence[Tensor]) -> Fixed:
    """Return a squared norm that does not depend on how the blocks are divided among slices or workers.

    Each block is summed by a fixed tree of elementwise additions, and the blocks' sums are added as integers.
    """
    return sum_exactly(block_squares(slices).cpu())


def block_squares(slices: Sequence[Tensor]) -> Tensor:
    """Return the sum of the squares in each block."""
    blocks = []
    for values in slices:
        for chunk in values.split(_CPU_CHUNK if values.is_cpu else _DEVICE_CHUNK):
            squares = chunk.view(-1, BLOCK).to(torch.float64, copy=True).square_()
            while squares.shape[1] > 1:
                half = squares.shape[1] // 2
                squares = squares[:, :half] + squares[:, half:]
            blocks.append(squares[:, 0])
    return torch.cat(blocks)


def sum_exactly(blocks: Tensor) -> Fixed:
    """Add the blocks' sums as integers, on the host."""
    sums = blocks.numpy()
    if not np.isfinite(sums).all():
        return math.nan
    mantissas, exponents = np.frexp(sums)
    by_shift = np.zeros(2 * POINT, np.int64)
    np.add.at(by_shift, np.clip(exponents + POINT - 32, 0, 2 * POINT - 1), np.ldexp(mantissas, 32).astype(np.int64))
    return sum(int(by_shift[shift]) << int(shift) for shift in np.flatnonzero(by_shift))
