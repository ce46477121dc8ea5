"""Turn a signal to any one worker into a vote to stop, so that all workers stop at the same step."""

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
from vbtrain.processes import STOP_SIGNALS
from vbtrain.trainer.callback import BuiltinCallback, RunState

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

GRACE_SECONDS = 8.0  # for the current step to finish; this leaves most of torchrun's 30 s for saving
_WAIT_SECONDS = 2.0  # how long to keep waiting for other members, in case the step is nearly done


class StepCancelled(BaseException):
    """This is raised inside the user's code when a stop cannot wait for it.

    It is not an Exception, so that `except Exception` does not swallow it.
    """


class Signals(BuiltinCallback):
    """This callback handles stop signals, and cancels a step that takes too long after one."""

    def __init__(self, run: RunState, shares_signal: bool) -> None:
        """Without `shares_signal`, other workers learn of a signal only from the vote, and keep their long step."""
        self._shares_signal = shares_signal
        self._run = run
        self._signal: int | None = None
        self._received_at = 0.0
        self._grace: float | None = None  # set while the main thread may be interrupted
        self._cancelled = False
        self._stop_requested_at = math.inf
        self._previous_handlers: dict[int, Any] = {}
        self._done = threading.Event()

    def on_start(self, trainer: "Trainer") -> None:
        group = trainer.engine.state.group
        self._membership = trainer.engine.state.membership
        if threading.current_thread() is threading.main_thread():  # only this thread can set handlers
            for number in (*STOP_SIGNALS, signal.SIGRTMIN):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        self._store = group.store
        self._key = f"stop/{group.gather(secrets.token_hex(4))[0]}"
        self._membership.on_wait = self._end_long_wait
        self._watcher = threading.Thread(target=self._watch, name="vbtrain-signals", daemon=True)
        self._watcher.start()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGRTMIN:  # sent by the watcher thread, which repeats it until it takes effect
            if self._grace is not None and interruptible():
                self._grace = None
                raise StepCancelled
        elif self._signal is None:
            self._record_signal(number)
        elif (
            number == signal.SIGINT
            and time.monotonic() - self._received_at > 1
            and callable(self._previous_handlers[number])
        ):
            self._previous_handlers[number](number, frame)  # a second Ctrl-C

    def _record_signal(self, number: int) -> None:
        self._received_at = time.monotonic()  # set first, as another thread reads it once it sees the signal
        self._signal = number

    def _watch(self) -> None:
        """Share a signal through the store, and interrupt the main thread once its grace period is over.

        The store reaches workers that are in the middle of a long step, and would see no vote until its end.
        """
        while not self._signal and not self._done.wait(0.2):
            with suppress(RuntimeError):
                if self._shares_signal and self._store.check([self._key]):
                    self._record_signal(int(self._store.get(self._key)))
        if self._signal and self._shares_signal:
            with suppress(RuntimeError):
                self._store.set(self._key, str(self._signal))
        while not self._done.wait(0.1):
            grace = self._grace
            if self._previous_handlers and grace is not None and time.monotonic() - self._received_at > grace:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMIN)

    def end_waits(self) -> None:
        """Limit any wait for other members after a stop request, since a waiting peer takes no step to see it."""
        self._stop_requested_at = min(self._stop_requested_at, time.monotonic())

    def _end_long_wait(self) -> None:
        """Raise Interrupted if a wait for other members has lasted too long after a stop request or a signal."""
        if time.monotonic() - self._stop_requested_at > GRACE_SECONDS:
            raise Interrupted(0)
        if self._signal and time.monotonic() - self._received_at > _WAIT_SECONDS:
            raise Interrupted(self._signal)

    @contextmanager
    def cancellable(self, grace: float) -> Iterator[None]:
        """Raise StepCancelled within the block once a stop signal is `grace` seconds old."""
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
        return {"signal": self._signal} if self._signal else {}

    @property
    def was_received(self) -> bool:
        """Whether this worker has been signalled itself."""
        return bool(self._signal)

    def record_agreed_signal(self, votes: Votes) -> bool:
        """Record the signal in the votes, which all workers share, and return whether the run must stop."""
        self._run.signal = self._run.signal or votes.get("signal")
        return bool(self._run.signal)

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        if (
            not self.record_agreed_signal(votes) and self._cancelled
        ):  # the others missed the vote, and may be past this step
            raise Interrupted(self._signal or 0)

    def close(self) -> None:
        self._done.set()
        if hasattr(self, "_watcher"):
            self._watcher.join(1)
            self._membership.on_wait = None
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler or signal.SIG_DFL)
