"""Squared norms that neither overflow nor vanish, and a form that does not depend on the sharding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vbtrain.comm.stats import POINT, Fixed
from vbtrain.params.layout import BLOCK, memory_order

_DOT = 1 << 20  # a longer sum in float32 would keep fewer than five digits
_CHUNK, _DEVICE_CHUNK = 1 << 17, 1 << 24  # one stays in a CPU's cache, and the other needs few launches


def square_norm(tensors: Sequence[Tensor]) -> float | Tensor:
    """On CUDA the result is a tensor, so that the host need not wait for it."""
    if tensors and tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float64)).square().sum()
    total = 0.0
    for tensor in tensors:
        flat = tensor if tensor.dim() == 1 else tensor.permute(memory_order(tensor.stride())).reshape(-1)
        for chunk in flat.split(_DOT) if len(flat) > _DOT else [flat]:
            square = float(torch.dot(chunk, chunk))
            if not 1e-25 < square < math.inf:
                square = float(chunk.double().square().sum())
            total += square
    return total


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
