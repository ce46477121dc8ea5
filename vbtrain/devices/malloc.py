"""glibc's allocator, from which tensors on the CPU come. With another C library nothing happens."""

import ctypes
import os
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and every step then pays to fault them in again."""
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    """Hand the holes in the heap back to the kernel."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
