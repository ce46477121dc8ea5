"""A signal to any one worker becomes a vote to stop, which all act on at the same step."""

import math
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.step import Report, Step
from vbtrain.errors import Interrupted
from vbtrain.interrupts import interruptible
from vbtrain.processes import REGROUP_SIGNAL, STOP_SIGNALS
from vbtrain.trainer.callback import BuiltinCallback, RunState

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

GRACE_SECONDS = 8.0  # for the step in hand, which leaves most of torchrun's 30 s for saving
_WAIT_SECONDS = 2.0  # for other members, as a step that is nearly done is worth a moment


class StepCancelled(BaseException):
    """Raised in the user's code when a stop cannot wait for it. It is no Exception, so that none swallows it."""


def agreed_signal(votes: Votes) -> int | None:
    """A real stop outranks a regrouping."""
    return votes.get("signal") or votes.get("regroup")


class Signals(BuiltinCallback):
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._number: int | None = None
        self._received_at = 0.0
        self._grace: float | None = None  # set while the main thread may be interrupted
        self._cancelled = False
        self._asked_at = math.inf
        self._previous: dict[int, Any] = {}
        self._done = threading.Event()

    def on_start(self, trainer: "Trainer") -> None:
        group, self._membership = trainer.engine.state.group, trainer.engine.state.membership
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (*STOP_SIGNALS, REGROUP_SIGNAL, signal.SIGRTMIN):
                self._previous[number] = signal.signal(number, self._on_signal)
        self._store, self._key = group.store, f"stop/{group.gather(secrets.token_hex(4))[0]}"
        self._membership.on_wait = self._end_long_wait
        self._watcher = threading.Thread(target=self._watch, name="vbtrain-signals", daemon=True)
        self._watcher.start()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGRTMIN:  # from the watcher, which will try again
            if self._grace is not None and interruptible():
                self._grace = None
                raise StepCancelled
        elif self._number in (None, REGROUP_SIGNAL):
            self._number, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1 and callable(self._previous[number]):
            self._previous[number](number, frame)  # a second Ctrl-C

    def _watch(self) -> None:
        """Workers that are deep in a long step learn of the stop through the store."""
        while not self._number and not self._done.wait(0.2):
            with suppress(RuntimeError):
                if self._store.check([self._key]):
                    self._number, self._received_at = int(self._store.get(self._key)), time.monotonic()
        if self._number:
            with suppress(RuntimeError):
                self._store.set(self._key, str(self._number))
        while not self._done.wait(0.1):
            if self._previous and (grace := self._grace) is not None and time.monotonic() - self._received_at > grace:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMIN)

    def end_waits(self) -> None:
        """A stop was asked for. A peer that is waiting for others takes no step at which to hear of it."""
        self._asked_at = min(self._asked_at, time.monotonic())

    def _end_long_wait(self) -> None:
        if time.monotonic() - self._asked_at > GRACE_SECONDS:
            raise Interrupted(0)
        if self._number and time.monotonic() - self._received_at > _WAIT_SECONDS:
            raise Interrupted(self._number)

    @contextmanager
    def cancellable(self, grace: float) -> Iterator[None]:
        """Within the block, a stop that has waited `grace` seconds raises StepCancelled."""
        self._grace = grace
        try:
            yield
        finally:
            self._grace = None

    @contextmanager
    def around_step(self, trainer: "Trainer", step: Step) -> Iterator[None]:
        try:
            with self.cancellable(GRACE_SECONDS):
                yield
        except StepCancelled:
            self._cancelled = True
            trainer.engine.abandon()

    def votes(self) -> Votes:
        return {"regroup" if self._number == REGROUP_SIGNAL else "signal": self._number} if self._number else {}

    def heed(self, votes: Votes) -> bool:
        """All workers have these votes. Returns whether the run is to stop."""
        self._run.signal = self._run.signal or agreed_signal(votes)
        return bool(self._run.signal)

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        if not self.heed(votes) and self._cancelled:  # the others have not heard, and may be past this step
            raise Interrupted(self._number or 0)

    def close(self) -> None:
        self._done.set()
        if hasattr(self, "_watcher"):
            self._watcher.join(1)
            self._membership.on_wait = None
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler or signal.SIG_DFL)
