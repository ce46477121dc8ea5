"""A stop that cannot wait interrupts the user's code, but never a message that is half sent."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_guards = threading.local()


@contextmanager
def uninterruptible() -> Iterator[None]:
    _guards.depth = getattr(_guards, "depth", 0) + 1
    try:
        yield
    finally:
        _guards.depth -= 1


def interruptible() -> bool:
    """For a signal handler: whether it may raise in the code that it has interrupted."""
    return not getattr(_guards, "depth", 0)
