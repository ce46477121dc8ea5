"""Mark code that a signal handler must not raise in.

An urgent stop interrupts the user's code, but never a message that is half sent.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_guards = threading.local()


@contextmanager
def uninterruptible() -> Iterator[None]:
    """Make `interruptible` return False on this thread within the block. Blocks may nest."""
    _guards.depth = getattr(_guards, "depth", 0) + 1
    try:
        yield
    finally:
        _guards.depth -= 1


def interruptible() -> bool:
    """Return whether a signal handler may raise in the code that it has interrupted."""
    return not getattr(_guards, "depth", 0)
