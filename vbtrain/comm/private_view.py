"""Let a worker read memory that it shares with others, while its own writes stay with it."""

import mmap
import os
import resource

import numpy as np
import torch
from torch import Tensor

# Bits of a page's entry in /proc/self/pagemap.
_IN_USE = np.uint64(3 << 62)  # present or swapped
_OF_A_FILE = np.uint64(1 << 61)


class PrivateView:
    """A copy-on-write view of a shared tensor. It follows that tensor, except in the pages that were written to."""

    def __init__(self, mapping: mmap.mmap, offset: int, like: Tensor) -> None:
        """Take a private mapping of the shared file, in which a tensor like `like` begins at the byte `offset`."""
        self._mapping = mapping
        self.tensor = torch.frombuffer(mapping, dtype=like.dtype, count=like.numel(), offset=offset)
        start = self.tensor.data_ptr()
        self._faults_when_unwritten = 0
        self._pages = range(start // mmap.PAGESIZE, -(-(start + like.nbytes) // mmap.PAGESIZE))

    def is_written(self) -> bool:
        """Return False if no page has been written to.

        The first write to a page causes a page fault, so the answer stays False for as long as the process has none.
        """
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults = usage.ru_minflt + usage.ru_majflt
        if faults and faults == self._faults_when_unwritten:  # a sandbox may count none
            return False
        is_written = self._has_private_page()
        self._faults_when_unwritten = 0 if is_written else faults
        return is_written

    def _has_private_page(self) -> bool:
        """Ask the page table, which is faster than reading the tensor."""
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as table:
                entries = np.frombuffer(
                    os.pread(table.fileno(), 8 * len(self._pages), 8 * self._pages.start), np.uint64
                )
        except OSError:  # a sandbox may hide it
            return True
        return bool((((entries & _IN_USE) != 0) & ((entries & _OF_A_FILE) == 0)).any())

    def discard(self) -> None:
        """Drop what was written, so that the view equals the shared tensor again."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
