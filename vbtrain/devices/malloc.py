"""Tune glibc's allocator, which allocates CPU tensors. With another C library, these functions do nothing."""

import ctypes
import os
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, unless the user has set a `MALLOC_` variable.

    By default glibc returns large blocks to the kernel, and every step then pays for the page faults again.
    """
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    """Return the heap's free memory to the kernel."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
