"""Squared norms that neither overflow nor vanish, and a form that does not depend on the sharding."""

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
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 24  # one stays in a CPU's cache, and the other needs few launches


def square_norm(tensors: Sequence[Tensor], chunk: int = _CPU_CHUNK) -> float | Tensor:
    """On CUDA the result is a tensor, so that the host need not wait for it."""
    if tensors and tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float64)).square().sum()
    return sum_in_order([part for tensor in tensors for part in square_parts(tensor, chunk)])


def square_parts(tensor: Tensor, chunk: int = _CPU_CHUNK) -> list[Any]:
    """What one tensor adds to a `square_norm`. With noise measured, an exact run's bits depend on this very cut."""
    if not tensor.is_cpu:
        return [torch.linalg.vector_norm(tensor, dtype=torch.float64).square()]
    flat = tensor if tensor.dim() == 1 else tensor.permute(memory_order(tensor.stride())).reshape(-1)
    parts = []
    for piece in flat.split(chunk) if len(flat) > chunk else [flat]:
        square = float(torch.dot(piece, piece))
        parts.append(square if 1e-25 < square < math.inf else float(piece.double().square().sum()))
    return parts


def sum_in_order(parts: Sequence[Any]) -> float | Tensor:
    """From left to right. Python's own `sum` rounds otherwise from 3.12 on."""
    if parts and isinstance(parts[0], Tensor):
        return torch.stack(list(parts)).sum()
    return functools.reduce(operator.add, parts, 0.0)


def exact_square_norm(slices: Sequence[Tensor]) -> Fixed:
    """Each block is summed by one fixed tree of elementwise additions, and the blocks as integers."""
    blocks = []
    for values in slices:
        for chunk in values.split(_CPU_CHUNK if values.is_cpu else _DEVICE_CHUNK):
            squares = chunk.view(-1, BLOCK).to(torch.float64, copy=True).square_()
            while (half := squares.shape[1] // 2) > 0:
                squares = squares[:, :half] + squares[:, half:]
            blocks.append(squares[:, 0])
    sums = torch.cat(blocks).cpu().numpy()
    if not np.isfinite(sums).all():
        return math.nan
    mantissas, exponents = np.frexp(sums)
    by_shift = np.zeros(2 * POINT, np.int64)
    np.add.at(by_shift, np.clip(exponents + POINT - 32, 0, 2 * POINT - 1), np.ldexp(mantissas, 32).astype(np.int64))
    return sum(int(by_shift[shift]) << int(shift) for shift in np.flatnonzero(by_shift))
