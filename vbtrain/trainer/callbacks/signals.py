"""A signal to any one worker becomes a vote to stop, which all act on at the same step."""

import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from vbtrain import comm
from vbtrain.comm.group import WorkerGroup
from vbtrain.processes import REGROUP_SIGNAL, STOP_SIGNALS

GRACE_SECONDS = 8.0  # for the step in hand, which leaves most of torchrun's 30 s for saving
_VOTE = "stop "
_SYNC_CODE = str(Path(comm.__file__).parent)


class StepCancelled(BaseException):
    """Raised in the user's code when a stop cannot wait for it. It is no Exception, so that none swallows it."""


class Stopper:
    def __init__(self, group: WorkerGroup) -> None:
        self.number: int | None = None
        self._store = group.store
        self._grace: float | None = None  # set while the main thread may be interrupted
        self._done = threading.Event()
        for number in (*STOP_SIGNALS, REGROUP_SIGNAL):
            signal.signal(number, self._on_stop)
        signal.signal(signal.SIGRTMIN, self._on_overdue)
        self._watcher = threading.Thread(target=self._watch, name="vbtrain-stopper", daemon=True)
        self._watcher.start()

    def votes(self) -> list[str]:
        return [f"{_VOTE}{self.number}"] if self.number else []

    @staticmethod
    def agreed(votes: list[str]) -> int | None:
        """The signal that ends the run, if any worker has voted. A real stop outranks a regrouping."""
        numbers = [int(vote.removeprefix(_VOTE)) for vote in votes if vote.startswith(_VOTE)]
        return min(numbers, key=lambda number: number == REGROUP_SIGNAL, default=None)

    @contextmanager
    def droppable(self, grace: float = GRACE_SECONDS) -> Iterator[None]:
        """Within the block, a stop that has waited `grace` seconds raises Dropped."""
        self._grace = grace
        try:
            yield
        finally:
            self._grace = None

    def _on_stop(self, number: int, _: FrameType | None) -> None:
        if self.number in (None, REGROUP_SIGNAL):
            self.number = number

    def _on_overdue(self, _: int, frame: FrameType | None) -> None:
        # A message that is half sent would put the workers out of step; the watcher will try again.
        sending = any(caller.f_code.co_filename.startswith(_SYNC_CODE) for caller, _ in traceback.walk_stack(frame))
        if self._grace is not None and not sending:
            self._grace = None
            raise StepCancelled

    def _watch(self) -> None:
        """Workers that are deep in a long step learn of the stop through the store."""
        while not self.number and not self._done.wait(0.2):
            with suppress(RuntimeError):
                if self._store.check(["stop"]):
                    self._on_stop(int(self._store.get("stop")), None)
        since = time.monotonic()
        if self.number:
            with suppress(RuntimeError):
                self._store.set("stop", str(self.number))
        while not self._done.wait(0.1):
            if (grace := self._grace) is not None and time.monotonic() - since > grace:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMIN)

    def close(self) -> None:
        self._done.set()
        self._watcher.join(1)
