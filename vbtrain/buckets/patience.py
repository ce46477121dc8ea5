"""Keep trying while a store fails, and tell the user when that lasts."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from vbtrain.buckets.errors import BucketError, Conflict
from vbtrain.errors import FROM_ANY_RANK, TrainingError

T = TypeVar("T")

log = logging.getLogger(__name__)

WARN_AFTER_SECONDS = 30.0
_WARN_EVERY_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 10.0

_warned_at: float | None = None  # one warning serves all threads of a process


class GaveUp(TrainingError):
    """The store has failed for longer than anyone can wait."""


class Patience:
    """Retries work that fails in the store.

    In the background it has no time limit. Once a caller waits for the work, it gives up after `seconds`.
    """

    def __init__(self, seconds: float, waited_for: bool = False) -> None:
        self.seconds = seconds
        self._waited_for_since = time.monotonic() if waited_for else None
        self.cancelled = threading.Event()
        self._has_given_up = False

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` until it raises no error of the store's. Even refused credentials may be renewed."""
        global _warned_at
        started = time.monotonic()
        pause = 0.25
        has_failed = False
        while True:
            try:
                result = work()
            except Conflict:
                raise
            except BucketError as error:
                has_failed = True
                self._on_failure(error, started)
                self.cancelled.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            if _warned_at and started < _warned_at and has_failed:
                _warned_at = None
                log.info("The store works again.")
            return result

    def _on_failure(self, error: BucketError, started: float) -> None:
        global _warned_at
        now = time.monotonic()
        self._has_given_up |= self.seconds_waited(started) > self.seconds
        if self._has_given_up or self.cancelled.is_set():
            raise GaveUp(
                f"{error} It has failed for {now - started:.0f} s, so the newest results are not in the bucket. "
                "Its earlier checkpoints are whole; resume when it works again."
            ) from error
        if now - started > WARN_AFTER_SECONDS and (_warned_at is None or now - _warned_at > _WARN_EVERY_SECONDS):
            _warned_at = now
            log.warning(
                f"The store has failed for {now - started:.0f} s. The run keeps trying, but a crash would lose all "
                f"steps since the last checkpoint that has reached it. {error}",
                extra=FROM_ANY_RANK,
            )

    def seconds_waited(self, started: float) -> float:
        """Return for how long somebody has waited for work that was started at this time."""
        since = self._waited_for_since
        return 0.0 if since is None else time.monotonic() - max(started, since)

    @contextmanager
    def waiting(self, seconds: float | None = None) -> Iterator[None]:
        """Within the block, give up on work that keeps failing. `seconds` replaces the time limit for good."""
        self.seconds = self.seconds if seconds is None else seconds
        self._waited_for_since = time.monotonic()
        try:
            yield
        finally:
            self._waited_for_since = None
            self._has_given_up = False

    def cancel(self) -> None:
        """Make the next failure final."""
        self.cancelled.set()


def wait_for(future: Future[T], beat: Callable[[], None]) -> T:
    """Return the result of work on another thread. `beat` is called every second, to show that this is no hang."""
    while not wait([future], timeout=1).done:
        beat()
    return future.result()
