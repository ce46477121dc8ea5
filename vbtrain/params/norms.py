"""Squared norms that neither overflow nor vanish, and a form that does not depend on the sharding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vbtrain.comm.stats import POINT, Fixed
from vbtrain.params.layout import BLOCK, memory_order

_ROW = 4096
_CHUNK, _DEVICE_CHUNK = 1 << 17, 1 << 24  # one stays in a CPU's cache, and the other needs few launches


def square_norm(tensors: Sequence[Tensor]) -> float | Tensor:
    """On CUDA the result is a tensor, so that the host need not wait for it."""
    if tensors and tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float64)).square().sum()
    total = 0.0
    for tensor in tensors:
        flat = tensor if tensor.dim() == 1 else tensor.permute(memory_order(tensor.stride())).reshape(-1)
        square = _in_own_precision(flat)
        if not 1e-25 < square < math.inf:
            square = sum(float(chunk.to(torch.float64, copy=True).square_().sum()) for chunk in flat.split(_CHUNK))
        total += square
    return total


def _in_own_precision(flat: Tensor) -> float:
    """One long sum in float32 would lose digits, so a long tensor is taken in rows."""
    if len(flat) <= _CHUNK:
        return float(torch.dot(flat, flat))
    rows, rest = flat.split([len(flat) // _ROW * _ROW, len(flat) % _ROW])
    norms = torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1).double()
    return float(torch.dot(norms, norms) + torch.dot(rest, rest))


def exact_square_norm(slices: Sequence[Tensor]) -> Fixed:
    """Each block is summed by one fixed tree of elementwise additions, and the blocks as integers."""
    blocks = []
    for values in slices:
        for chunk in values.split(_CHUNK if values.is_cpu else _DEVICE_CHUNK):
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
