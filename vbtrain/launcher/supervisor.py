"""Start a job's workers, forward signals to them, and replace workers that are killed or freeze."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import IO

import torch
import torch._dynamo  # every optimizer imports it; here that happens once for all workers

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import FolderGone
from vbtrain.launcher.cluster import Cluster, Round
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.worker_process import Worker, relay_events
from vbtrain.processes import REGROUP_SIGNAL, handling_stop_signals
from vbtrain.run.job import Emit, Job
from vbtrain.run.worker import WorkerContext
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.folder import RunFolder

log = logging.getLogger(__name__)

STOP_SECONDS = 120.0  # how long workers may take to save after a signal; a second Ctrl-C ends the wait
_ERROR_GRACE_SECONDS = 1.0  # after a failure, how long the other workers get to report their errors
_SUSPENDED_SECONDS = 3.0  # a longer gap between polls means that the launcher was suspended


class Supervisor:
    """A supervisor runs the workers of one launcher, and restarts them all if one is lost."""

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
        self._launcher_lock: IO[bytes] | None = None

    def run(self) -> ExitResult:
        """Supervise the run to its end, clean up, and write the summary if the workers could not."""
        torch.set_num_threads(1)  # a thread pool would not survive the fork
        with handling_stop_signals(self._on_signal), ExitStack() as cleanup:
            cleanup.callback(self._release_folder)
            try:
                result = self.supervise()
            finally:
                for worker in self.workers:
                    worker.end(patience=5 if worker.result and worker.result.summary else 0)
                self.cluster.close()
            if self.started and not result.summary and self.workers[0].is_primary and self.cluster.owns_folder:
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

    def supervise(self) -> ExitResult:
        """Run rounds of workers until one ends with neither a regrouping nor a restart."""
        while True:
            current_round = self.cluster.join(self.count, lambda: self.signal)
            job = self.current_job()
            self.workers = []
            for local_rank in range(self.count):
                make_context = partial(self._make_context, current_round, local_rank, self.started)
                self.workers.append(
                    Worker(f"Worker {current_round.first_rank + local_rank}", job, make_context, local_rank == 0)
                )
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
        """Count a restart, and return whether it is within the config's `restarts`. If so, warn of it."""
        self._restarts += 1
        if self._restarts <= self.job.config.restarts:
            log.warning(
                f"{result.message} Going on from the last checkpoint "
                f"({self._restarts} of {self.job.config.restarts} restarts)."
            )
        return self._restarts <= self.job.config.restarts

    def _make_context(
        self, current_round: Round, local_rank: int, restarted: bool, emit: Emit, beat: Callable[[], None]
    ) -> WorkerContext:
        rank = current_round.first_rank + local_rank
        host = str(current_round.first_rank)
        timeout = self.job.config.sync.timeout.amount
        group = WorkerGroup(current_round.open_store(), rank, current_round.size, host, current_round.address, timeout)
        return WorkerContext(group, local_rank, self.count, emit, beat, restarted, self.claimed, watched=True)

    def _watch(self) -> ExitResult:
        """Wait for the round to end, and return the result that best explains its end.

        It ends when all workers are done, or when one has failed and the others have had a moment to report.
        """
        deadline = float("inf")
        timeout = self.job.config.sync.timeout.amount
        regrouping = False
        failure: ExitResult | None = None
        while not all(worker.result for worker in self.workers) and time.monotonic() < deadline:
            self.poll()
            change = self.cluster.membership_change()
            if change == "joining" and not regrouping and all(worker.started for worker in self.workers):
                regrouping = True
                self._forward_signal(REGROUP_SIGNAL)
            if change == "lost":
                failure = ExitResult("lost", "Another node is gone.")
            elif self.overdue():
                failure = ExitResult("lost", "The workers did not stop in time and were killed.")
            elif min(worker.quiet_seconds for worker in self.workers) > timeout + 2:
                failure = ExitResult("lost", f"No worker has made progress within `sync.timeout` ({timeout:g} s).")
            if failure or any(worker.result and not worker.result.summary for worker in self.workers):
                deadline = min(deadline, time.monotonic() + _ERROR_GRACE_SECONDS)
        results = [worker.result for worker in self.workers if worker.result]
        if failure and len(results) < len(self.workers):
            results.append(failure)
        for worker in self.workers:
            if worker.result is None:
                worker.end()
        return min(results, key=_cause_priority)

    def poll(self) -> None:
        """Relay the workers' events, notice a suspension of the launcher, and forward any stop signal."""
        relay_events(self.workers, self.emit)
        self.started |= any(worker.started for worker in self.workers)
        self.claimed |= any(worker.claimed for worker in self.workers)
        if self.started and not self._launcher_lock:
            with suppress(OSError):
                self._folder.pin()
                self._launcher_lock = Mailbox(self._folder.root).hold_for_launcher()
        gap = time.monotonic() - self._polled_at
        self._polled_at = time.monotonic()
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


def _cause_priority(result: ExitResult) -> float:
    """Return a sort key that puts causes before their effects.

    A worker that has merely lost its peer is the least informative failure.
    """
    if result.kind in ("refused", "failed"):
        return 0.5 if result.from_other_worker else 0
    if result.kind == "done":
        return 4 if result.summary else 1
    return 2 if result.died_here else 3
