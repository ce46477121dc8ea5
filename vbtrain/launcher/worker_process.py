"""A launcher forks its worker processes and receives their events through pipes. They never outlive it."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

from vbtrain.devices.malloc import keep_freed_memory
from vbtrain.launcher.logs import forward_logs
from vbtrain.launcher.result import ExitResult, result_of_error
from vbtrain.processes import STOP_SIGNALS, die_with_parent
from vbtrain.redaction import scrub
from vbtrain.run.job import Emit, Job
from vbtrain.run.meeting import RoundRequest
from vbtrain.run.regroup import Survivor
from vbtrain.run.worker import WorkerContext, run_worker

FROZEN_SECONDS = 10.0
_SIGNAL_NAMES = {int(member): member.name for member in signal.Signals}  # most real-time signals have none


@dataclass(frozen=True)
class Channel:
    """A worker's connection to its launcher."""

    emit: Emit
    beat: Callable[[], None]
    report_step: Callable[[int], None]
    from_launcher: Connection


class _Pulse(ctypes.Structure):
    """What a worker writes to memory that it shares with its launcher."""

    _fields_ = (("heartbeat_at", ctypes.c_double), ("step", ctypes.c_int64), ("steps_taken", ctypes.c_int64))


MakeContext = Callable[[Channel], WorkerContext]


def run_in_this_process(job: Job, make_context: Callable[[], WorkerContext], name: str) -> ExitResult:
    """Run one worker of the job, and return how it ended. An error becomes a result, with secrets removed."""
    keep_freed_memory()
    gc.freeze()  # a full collection would walk everything that torch imported
    try:
        context = make_context()
        summary, signal = Survivor(job, context, context.meeting).run() if context.meeting else run_worker(job, context)
    except BaseException as error:
        result = result_of_error(error, name)
        return replace(result, message=scrub(result.message))
    return ExitResult("done", summary=summary, signal=signal, output=job.output)


class Worker:
    """This is the launcher's handle on one worker process.

    The process is forked after torch is imported, so a start or restart takes a fraction of a second. Only the primary
    worker's events are shown, apart from warnings.
    """

    def __init__(
        self, name: str, job: Job, make_context: MakeContext, is_primary: bool, frozen_seconds: float = FROZEN_SECONDS
    ) -> None:
        self.name = name
        self.is_primary = is_primary
        self.result: ExitResult | None = None
        self.started = self.claimed = False
        self.round_request: RoundRequest | None = None  # set while it waits for a group
        self._is_training = False
        self._frozen_seconds = frozen_seconds
        self._stopped_since: float | None = None
        self.pulse = _Pulse.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Pulse)))
        self.pipe, child_pipe = multiprocessing.Pipe()
        arguments = (job, make_context, child_pipe, os.getpid())
        self._process = multiprocessing.get_context("fork").Process(target=self._main, args=arguments, name=name)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped the launcher's handlers
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        child_pipe.close()

    def _main(self, job: Job, make_context: MakeContext, pipe: Connection, launcher: int) -> None:
        """Run the job in the child process, and send its result as the last event."""
        die_with_parent(launcher)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        lock = threading.Lock()

        def emit(kind: str, content: Any) -> None:
            with lock:
                pipe.send((kind, content))

        forward_logs(emit, self.is_primary)
        emit(
            "ending",
            run_in_this_process(
                job, lambda: make_context(Channel(emit, self._beat, self._report_step, pipe)), self.name
            ),
        )

    def _beat(self) -> None:
        self.pulse.heartbeat_at = time.monotonic()

    def _report_step(self, step: int) -> None:
        self.pulse.step = step
        self.pulse.steps_taken += 1

    def send(self, order: object) -> None:
        """Send the worker a round, or a word about the present one. If it has died, that is noticed elsewhere."""
        with suppress(OSError):
            self.pipe.send(order)

    def reset_timeouts(self) -> None:
        """Restart the timeouts after the launcher was suspended, since this worker most likely was too."""
        self._stopped_since = None
        self._beat()

    @property
    def quiet_seconds(self) -> float:
        """Return the time since the worker's last heartbeat, or 0 while it does not train."""
        return time.monotonic() - self.pulse.heartbeat_at if self._is_training else 0.0

    def receive_events(self) -> Iterator[tuple[str, Any]]:
        """Yield the pending events, and set `result` if the worker has ended or is frozen."""
        status = self._process.exitcode
        with suppress(EOFError, OSError):
            while self.result is None and self.pipe.poll():
                kind, content = self.pipe.recv()
                if kind == "ending":
                    self.result = content
                    return
                if kind == "claimed":
                    self.claimed = True
                    continue
                if kind == "seeking":
                    self.round_request = content
                    self._is_training = False
                    continue
                if kind == "started":
                    self.started = self._is_training = True
                    self._beat()
                yield kind, content
        if self.result is None and status is not None:
            signal_name = _SIGNAL_NAMES.get(-status, f"signal {-status}")
            cause = f"was killed by {signal_name}" if status < 0 else f"exited with status {status}"
            stopped = -status in STOP_SIGNALS  # the signal came before it had anything to save
            self.result = ExitResult("done", signal=-status) if stopped else self._death(cause)
        elif self.result is None and self._frozen():
            self.result = self._death(f"has been frozen for {self._frozen_seconds:.0f} s")

    def _death(self, cause: str) -> ExitResult:
        return ExitResult("lost", f"{self.name} {cause}.", died_here=True)

    def _frozen(self) -> bool:
        """Return whether the process has been stopped, as by SIGSTOP, for more than FROZEN_SECONDS."""
        with suppress(ChildProcessError):
            if os.waitid(os.P_PID, self._process.pid or 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                self._stopped_since = self._stopped_since or time.monotonic()
                return time.monotonic() - self._stopped_since > self._frozen_seconds
        self._stopped_since = None
        return False

    def signal(self, number: int) -> None:
        if self._process.exitcode is None:
            os.kill(self._process.pid or 0, number)

    def end(self, patience: float = 0) -> None:
        """Wait up to `patience` seconds for the process to exit, then kill it."""
        self._process.join(patience)
        self._process.kill()
        self._process.join(30)
        self.pipe.close()


def relay_events(workers: list[Worker], emit: Emit, seconds: float) -> None:
    """Wait up to `seconds` for the workers' events. Emit all of the primary worker's, and the others' warnings."""
    running = [worker for worker in workers if worker.result is None]
    wait([worker.pipe for worker in running], timeout=seconds)
    for worker in running:
        for kind, content in worker.receive_events():
            if worker.is_primary or kind == "warning":
                emit(kind, content)
