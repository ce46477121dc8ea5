"""Reuse the buffers of FSDP's collectives. On a CPU each new buffer would cost a page fault for every 4 kB."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Recycler:
    """Allocates CPU tensors from a pool, which keeps no more blocks than have been in use at once."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return an uninitialised tensor in the smallest free block that fits, or else in a new block."""
        needed = math.prod(size) * dtype.itemsize
        if device.type != "cpu" or not needed:  # CUDA's allocator already caches blocks
            return torch.empty(size, dtype=dtype, device=device)
        self._free.sort(key=len)
        best_fit = next((index for index, block in enumerate(self._free) if len(block) >= needed), -1)
        block = self._free.pop(best_fit) if self._free else np.empty(0, np.uint8)
        if len(block) < needed:
            block = np.empty(needed, np.uint8)
        view = block[:needed]
        weakref.finalize(view, self._free.append, block)  # runs when the last view of the tensor is freed
        return torch.from_numpy(view).view(dtype).view(size)
