"""Starts a job's workers, passes signals on, and replaces workers that are killed or freeze."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import IO

import torch
import torch._dynamo  # every optimizer imports it; here that happens once for all workers

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import FolderGone
from vbtrain.launcher.cluster import Cluster, Round
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.worker_process import Worker, relay_events
from vbtrain.processes import REGROUP_SIGNAL, STOP_SIGNALS
from vbtrain.run.job import Emit, Job
from vbtrain.run.worker import WorkerContext
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.folder import RunFolder

log = logging.getLogger(__name__)

STOP_SECONDS = 120.0  # after a signal, for saving; a second Ctrl-C ends the wait
_ERROR_GRACE_SECONDS = 1.0
_SUSPENDED_SECONDS = 3.0  # a longer gap in the launcher's own loop


class Supervisor:
    def __init__(self, job: Job, workers: int, emit: Emit, cluster: Cluster | None = None) -> None:
        self.job, self.count, self.emit, self.cluster = job, workers, emit, cluster or Cluster()
        self.workers: list[Worker] = []
        self.signal: int | None = None
        self.started = self.claimed = False
        self._folder = RunFolder(job.output)  # held from the first claim on
        self._polled_at = time.monotonic()
        self._give_up_at = float("inf")
        self._restarts = 0
        self._launcher_lock: IO[bytes] | None = None

    def run(self) -> ExitResult:
        torch.set_num_threads(1)  # a thread pool would not survive the fork
        with self._catching_signals(), ExitStack() as cleanup:
            cleanup.callback(self._release_folder)
            try:
                result = self.supervise()
            finally:
                for worker in self.workers:
                    worker.end(patience=5 if worker.result and worker.result.summary else 0)
                self.cluster.close()
            if self.started and not result.summary and self.workers[0].is_primary and self.cluster.owns_folder:
                result.write_summary(self._folder)
        return replace(result, output=self._folder.place or result.output) if self.claimed else result

    def _release_folder(self) -> None:
        if self._launcher_lock:
            self._launcher_lock.close()
            Mailbox(self._folder.root).tidy_up()
        self._folder.release()

    def current_job(self) -> Job:
        """Its folder may have been moved."""
        if not self.started:
            return self.job
        if (place := self._folder.place) is None:
            raise FolderGone(f"{self.job.output} was deleted while the run trained, so there is nothing to go on from.")
        return replace(self.job, output=place)

    def supervise(self) -> ExitResult:
        while True:
            formation = self.cluster.join(self.count, lambda: self.signal)
            self.workers, job = [], self.current_job()
            for local in range(self.count):
                make_context = partial(self._make_context, formation, local, self.started)
                self.workers.append(Worker(f"Worker {formation.first_rank + local}", job, make_context, local == 0))
            result = self.cluster.conclude(self._watch(), bool(self.signal))
            if self.signal and result.kind in ("lost", "regroup"):
                return ExitResult("done", result.message, signal=self.signal)
            if result.kind == "regroup":
                log.warning(result.message)
            elif result.kind != "lost" or not self.may_restart(result):
                return result
            for worker in self.workers:
                worker.end()

    def may_restart(self, result: ExitResult) -> bool:
        self._restarts += 1
        if self._restarts <= self.job.config.restarts:
            log.warning(
                f"{result.message} Going on from the last checkpoint "
                f"({self._restarts} of {self.job.config.restarts} restarts)."
            )
        return self._restarts <= self.job.config.restarts

    def _make_context(
        self, formation: Round, local: int, restarted: bool, emit: Emit, beat: Callable[[], None]
    ) -> WorkerContext:
        rank, host, timeout = (
            formation.first_rank + local,
            str(formation.first_rank),
            self.job.config.sync.timeout.amount,
        )
        group = WorkerGroup(formation.open_store(), rank, formation.size, host, formation.address, timeout)
        return WorkerContext(group, local, self.count, emit, beat, restarted, self.claimed, watched=True)

    def _watch(self) -> ExitResult:
        """Until all workers are done, or one is not and the others have had a moment to say why."""
        deadline, timeout, regrouping = float("inf"), self.job.config.sync.timeout.amount, False
        verdict: ExitResult | None = None
        while not all(worker.result for worker in self.workers) and time.monotonic() < deadline:
            self.poll()
            news = self.cluster.membership_change()
            if news == "joining" and not regrouping and all(worker.started for worker in self.workers):
                regrouping = True
                self._forward_signal(REGROUP_SIGNAL)
            if news == "lost":
                verdict = ExitResult("lost", "Another node is gone.")
            elif self.overdue():
                verdict = ExitResult("lost", "The workers did not stop in time and were killed.")
            elif min(worker.quiet_seconds for worker in self.workers) > timeout + 2:
                verdict = ExitResult("lost", f"No worker has made progress within `sync.timeout` ({timeout:g} s).")
            if verdict or any(worker.result and not worker.result.summary for worker in self.workers):
                deadline = min(deadline, time.monotonic() + _ERROR_GRACE_SECONDS)
        results = [worker.result for worker in self.workers if worker.result]
        if verdict and len(results) < len(self.workers):
            results.append(verdict)
        for worker in self.workers:
            if worker.result is None:
                worker.end()
        return min(results, key=_cause_priority)

    def poll(self) -> None:
        relay_events(self.workers, self.emit)
        self.started |= any(worker.started for worker in self.workers)
        self.claimed |= any(worker.claimed for worker in self.workers)
        if self.started and not self._launcher_lock:
            with suppress(OSError):
                self._folder.hold()
                self._launcher_lock = Mailbox(self._folder.root).hold_for_launcher()
        gap, self._polled_at = time.monotonic() - self._polled_at, time.monotonic()
        if gap > _SUSPENDED_SECONDS:
            self._give_up_at += gap
            self.cluster.reset_timeouts()
            for worker in self.workers:
                worker.reset_timeouts()
        if self.signal:
            if self._give_up_at == float("inf"):
                self._give_up_at = time.monotonic() + STOP_SECONDS
                self.cluster.announce_leaving()
                log.info(f"{signal.Signals(self.signal).name}: saving and stopping.")
            self._forward_signal(self.signal)

    def overdue(self) -> bool:
        return time.monotonic() > self._give_up_at

    def _forward_signal(self, number: int) -> None:
        for worker in self.workers:
            if worker.result is None:
                worker.signal(number)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def on_signal(number: int, _: FrameType | None) -> None:
            if number == self.signal == signal.SIGINT and self._give_up_at - time.monotonic() < STOP_SECONDS - 0.5:
                self._give_up_at = 0
            self.signal = self.signal or number

        before = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _cause_priority(result: ExitResult) -> float:
    """Causes before their effects: a worker that lost its peer says the least."""
    if result.kind in ("refused", "failed"):
        return 0.5 if result.secondhand else 0
    if result.kind == "done":
        return 4 if result.summary else 1
    return 2 if result.died_here else 3
