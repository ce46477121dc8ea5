"""Start a job's workers, forward signals to them, and replace workers that are killed or freeze."""

import logging
import signal
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import IO, Any

import torch
import torch._dynamo  # every optimizer imports it; here that happens once for all workers

from vbtrain.errors import FolderGone
from vbtrain.launcher.cluster import Cluster
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.worker_process import Worker, relay_events
from vbtrain.processes import handling_stop_signals
from vbtrain.run.job import Emit, Job
from vbtrain.trainer.control import Mailbox, is_locked
from vbtrain.trainer.folder import RunFolder

log = logging.getLogger(__name__)

STOP_SECONDS = 120.0  # how long workers may take to save after a signal; a second Ctrl-C ends the wait
_SUSPENDED_SECONDS = 2.0  # a longer gap between polls means that the launcher was suspended


class Supervisor(ABC):
    """A supervisor runs the workers of one launcher. Its subclasses decide what follows when one is lost."""

    def __init__(self, job: Job, workers: int, emit: Emit, cluster: Cluster | None = None) -> None:
        self.job = job
        self.count = workers
        self.emit = emit
        self.cluster = cluster or Cluster()
        self.workers: list[Worker] = []
        self.signal: int | None = None
        self.started = False  # whether any worker has started training
        self.claimed = False  # whether any worker has claimed the run folder
        self._folder = RunFolder(job.output)  # held once training has started, so that it is found if it is moved
        self._polled_at = time.monotonic()
        self._give_up_at = float("inf")
        self._restarts = 0
        self._furthest_step = 0
        self._launcher_lock: IO[bytes] | None = None

    def run(self) -> ExitResult:
        """Supervise the run to its end, clean up, and write the summary if the workers could not."""
        torch.set_num_threads(1)  # a thread pool would not survive the fork
        with handling_stop_signals(self._on_signal), ExitStack() as cleanup:
            cleanup.callback(self._release_folder)
            result = None
            try:
                result = self.supervise()
            finally:
                for worker in self.workers:
                    worker.end(patience=5 if worker.result and worker.result.summary else 0)
                self.cluster.close(result)
            is_in_other_hands = self.cluster.others_go_on or is_locked(self._folder.lock)
            if self.started and not (result.summary or is_in_other_hands or self._folder.summary.exists()):
                result.write_summary(self._folder)
        return replace(result, output=self._folder.current_path or result.output) if self.claimed else result

    def _release_folder(self) -> None:
        if self._launcher_lock:
            self._launcher_lock.close()
            Mailbox(self._folder.root).tidy_up()
        self._folder.release()

    def current_job(self) -> Job:
        """Return the job with the current path of its run folder, which may have been moved."""
        if not self.started:
            return self.job
        if (place := self._folder.current_path) is None:
            raise FolderGone(f"{self.job.output} was deleted while the run trained, so there is nothing to go on from.")
        return replace(self.job, output=place)

    @abstractmethod
    def supervise(self) -> ExitResult:
        """Start the workers, and watch them until the run ends."""

    def may_restart(self, cause: ExitResult, remedy: str) -> bool:
        """Count a restart, and return whether it is within the config's `restarts`. If so, warn of it.

        The count begins again whenever the workers have come further than at any earlier loss.
        """
        step = max(worker.pulse.step for worker in self.workers)
        self._restarts = 1 if step > self._furthest_step else self._restarts + 1
        self._furthest_step = max(self._furthest_step, step)
        allowed = self.job.config.restarts
        if self._restarts <= allowed:
            log.warning(
                f"{cause.message} {remedy} ({self._restarts} of {allowed} restarts since step {self._furthest_step:,})."
            )
        return self._restarts <= allowed

    def poll(self, seconds: float = 0.1) -> None:
        """Relay the workers' events, notice a suspension of the launcher, and forward any stop signal."""
        relay_events(self.workers, self._relay, seconds)
        self.started |= any(worker.started for worker in self.workers)
        self.claimed |= any(worker.claimed for worker in self.workers)
        self.cluster.count_steps(self.workers[0].pulse.steps_taken)
        if self.started and not self._launcher_lock:
            self.hold_folder()
        gap = time.monotonic() - self._polled_at
        self._polled_at = time.monotonic()
        if gap > _SUSPENDED_SECONDS:
            self._give_up_at += gap
            for worker in self.workers:
                worker.reset_timeouts()
        if self.signal:
            if self._give_up_at == float("inf"):
                self._give_up_at = time.monotonic() + STOP_SECONDS
                log.info(f"{signal.Signals(self.signal).name}: saving and stopping.")
            self._forward_signal(self.signal)

    def hold_folder(self, alone: bool = False) -> None:
        """Mark the run as live for as long as this launcher is. With `alone`, other launchers must do so again."""
        with suppress(OSError), self._launcher_lock or nullcontext():
            self._folder.pin()
            self._launcher_lock = Mailbox(self._folder.root).hold_for_launcher(alone)

    def _relay(self, kind: str, content: Any) -> None:
        """Pass an event on to the cluster if it is about joining, and otherwise to the user."""
        if kind in ("credentials", "settings"):
            self.cluster.report(kind, content)
        else:
            self.emit(kind, content)

    def overdue(self) -> bool:
        """Return whether the workers' time to stop after a signal has run out."""
        return time.monotonic() > self._give_up_at

    def _forward_signal(self, number: int) -> None:
        for worker in self.workers:
            if worker.result is None:
                worker.signal(number)

    def _on_signal(self, number: int, _: object) -> None:
        """Record the first stop signal. A second Ctrl-C ends the wait for the workers."""
        if number == self.signal == signal.SIGINT and self._give_up_at - time.monotonic() < STOP_SECONDS - 0.5:
            self._give_up_at = 0
        self.signal = self.signal or number
