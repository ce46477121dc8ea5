"""Predicts the memory of a pass on many samples from the tensors that passes on a few allocate.

Two peaks would not be enough to extrapolate from. In a small pass the parameters' gradients hide the activations, and
the square matrices of a contrastive loss are too small to notice.
"""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vbtrain.nested import tensors_in


@dataclass
class Allocation:
    """One tensor's memory. Times count the allocations that were made before."""

    operation: str
    size: int  # in bytes
    freed_at: int | None = None


class AllocationRecorder(TorchDispatchMode):
    """Records the tensors that are allocated within the block, and when each is freed."""

    supports_higher_order_operators = True

    def __init__(self, samples: int) -> None:
        super().__init__()
        self.samples = samples
        self.allocations: list[Allocation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _storages([args, kwargs])
        for key, storage in _storages(result).items():
            if key not in inputs:
                self.allocations.append(Allocation(str(func), storage.nbytes()))
                weakref.finalize(storage, self._note_freed, self.allocations[-1]).atexit = False
        return result

    def _note_freed(self, allocation: Allocation) -> None:
        allocation.freed_at = len(self.allocations)


def _storages(nest: Any) -> dict[int, torch.UntypedStorage]:
    plain = [each for each in tensors_in(nest) if type(each) in (Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in plain if tensor.layout == torch.strided]
    return {id(storage): storage for storage in storages}


class Footprint:
    """The memory of a pass, for any number of samples.

    Each allocation of the `larger` pass is taken to stay fixed, or to grow with a power of the samples, according to
    the allocations of the `smaller` pass. With `keeps_all`, those that grow are never freed, which is a bound for
    training where only a pass without gradients could be tried.
    """

    def __init__(self, larger: AllocationRecorder, smaller: AllocationRecorder | None, keeps_all: bool = False) -> None:
        allocations = larger.allocations
        self._samples = larger.samples
        self._sizes = np.array([allocation.size for allocation in allocations], np.float64)
        self._powers = np.array(_powers(larger, smaller) if smaller else [1] * len(allocations))
        never = len(allocations)
        self._freed_at = np.array([allocation.freed_at or never for allocation in allocations], np.int64)
        if keeps_all:
            self._freed_at[self._powers > 0] = never

    def peak(self, samples: int) -> float:
        """Return the most bytes that a pass on this many samples holds at once."""
        sizes = self._sizes * (samples / self._samples) ** self._powers
        freed = np.bincount(self._freed_at, sizes, minlength=len(sizes) + 1)[:-1]
        return float((sizes - freed).cumsum().max(initial=0))


def _powers(larger: AllocationRecorder, smaller: AllocationRecorder) -> list[int]:
    """Return the power of the number of samples with which each allocation grows. In doubt, that is 1."""
    in_larger, in_smaller = (
        Counter((allocation.operation, allocation.size) for allocation in each.allocations)
        for each in (larger, smaller)
    )

    def power_of(operation: str, size: int) -> int:
        for power in (0, 1, 2, 3):
            expected, remainder = divmod(size * smaller.samples**power, larger.samples**power)
            if not remainder and in_smaller[operation, expected] >= in_larger[operation, size]:
                return power
        return 1

    return [power_of(allocation.operation, allocation.size) for allocation in larger.allocations]
