"""Supervise workers that train as one group: hand them round after round, and replace those that are lost."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from vbtrain.comm.group import WorkerGroup
from vbtrain.launcher.cluster import RunOver
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.supervisor import Supervisor
from vbtrain.launcher.worker_process import Channel, Worker
from vbtrain.run.meeting import Meeting, Round
from vbtrain.run.worker import WorkerContext

_ERROR_GRACE_SECONDS = 1.0  # after a failure, how long the other workers get to report their errors
_HUNG_SECONDS = 5.0  # a worker that has not left its group this long after it was cut off is the one that hangs
_FROZEN_SECONDS = 3.0
_LAST_SAVE_SECONDS = 120.0
_REMEMBERED_ROUNDS = 32
_FORMING_POLL_SECONDS = 0.005  # while a group is likely to form at any moment


class GroupSupervisor(Supervisor):
    """This supervisor keeps the workers that survive a loss, since they hold the state in their memory."""

    def supervise(self) -> ExitResult:
        self._round: Round | None = None  # until all workers have left it
        self._rounds: list[str] = []
        self._round_ended_at = time.monotonic()
        self._told: set[str] = set()  # what the workers have been told about this round
        self._hung_at = math.inf
        self._failed_at = math.inf
        self.workers = [self._start(index) for index in range(self.count)]
        try:
            while not (result := self._outcome()):
                is_forming = not self._round and time.monotonic() - self._round_ended_at < 2
                self.poll(_FORMING_POLL_SECONDS if is_forming else 0.1)
                self._watch_round()
                self._form_round()
        except RunOver as over:
            result = over.result
        self._save_what_is_held(result)
        return result

    def _start(self, index: int) -> Worker:
        name = f"Worker {index}"
        return Worker(name, self.current_job(), partial(self._make_context, index), index == 0, _FROZEN_SECONDS)

    def _make_context(self, index: int, channel: Channel) -> WorkerContext:
        meeting = Meeting(channel.from_launcher, channel.emit, self.cluster.checks_newcomers)
        return WorkerContext(
            WorkerGroup(),
            index,
            self.count,
            channel.emit,
            channel.beat,
            watched=True,
            meeting=meeting,
            report_step=channel.report_step,
        )

    def _relay(self, kind: str, content: Any) -> None:
        if kind == "started" and self._round and self._round.nodes:
            self.hold_folder()  # the round's first node has replaced the file
        super()._relay(kind, content)

    def _outcome(self) -> ExitResult | None:
        """Return the result that ends this launcher, if there is one. Otherwise replace the workers that are lost."""
        results = [worker.result for worker in self.workers if worker.result]
        self.signal = self.signal or next(
            (worker.round_request.signal for worker in self.workers if worker.round_request), None
        )
        all_have_left = all(worker.result or worker.round_request for worker in self.workers)
        if any(result.kind in ("refused", "failed") for result in results):
            self._failed_at = min(self._failed_at, time.monotonic())
        if (all_have_left and any(result.kind != "lost" for result in results)) or self._has_waited_for_errors():
            return min(results, key=_cause_priority)
        if self.signal and (all_have_left or self.overdue()):
            message = "This node has left the run." if self.cluster.others_go_on else ""
            if not all_have_left:
                message = "The workers did not stop in time and were killed."
            return ExitResult("done", results[0].message if results else message, signal=self.signal)
        if results and all(result.kind == "lost" for result in results) and not self.signal:
            return self._replace_lost_workers(all_have_left)
        return None

    def _has_waited_for_errors(self) -> bool:
        return time.monotonic() - self._failed_at > _ERROR_GRACE_SECONDS

    def _replace_lost_workers(self, others_have_left: bool) -> ExitResult | None:
        """Start new workers in place of the lost ones. Return the cause instead if no restarts are left."""
        lost = [worker for worker in self.workers if worker.result]
        for worker in lost:
            worker.end()  # a frozen one has kept its sockets open until now
        self.cluster.withdraw()
        if self._round and not others_have_left:  # workers that are lost together count as one restart
            return None
        cause = min((worker.result for worker in lost if worker.result), key=_cause_priority)
        if not self.may_restart(cause, "Replacing it"):
            return cause
        self._leave_round()
        self.workers = [self._start(index) if worker.result else worker for index, worker in enumerate(self.workers)]
        return None

    def _watch_round(self) -> None:
        """Tell the workers if their group is broken or should grow, and end a worker that hangs."""
        running = [worker for worker in self.workers if not (worker.result or worker.round_request)]
        if not (self._round and running):
            return
        timeout = self.job.config.sync.timeout.amount
        if min(worker.quiet_seconds for worker in running) > timeout + 2:
            self._hung_at = min(self._hung_at, time.monotonic())
        if time.monotonic() - self._hung_at > _HUNG_SECONDS:
            for worker in running:
                worker.result = ExitResult(
                    "lost", f"{worker.name} has made no progress within `sync.timeout` ({timeout:g} s)."
                )
        has_left = [worker.round_request or (worker.result and not worker.result.summary) for worker in self.workers]
        message = "lost" if any(has_left) or self._hung_at < math.inf else self.cluster.change()
        if message and message not in self._told:
            self._told.add(message)
            for worker in running:
                worker.send(message)

    def _leave_round(self) -> None:
        if self._round:
            self._round_ended_at = time.monotonic()
        self._round = None
        self._told.clear()
        self._hung_at = math.inf

    def _form_round(self) -> None:
        """Once all workers wait for a group, ask the cluster for one."""
        requests = [worker.round_request for worker in self.workers if worker.round_request and not worker.result]
        if len(requests) < self.count or self.signal or any(request.signal for request in requests):
            return
        self._leave_round()
        is_unsaved = any(request.is_unsaved for request in requests)
        if formed := self.cluster.next_round(self.count, is_unsaved, any(request.must_save for request in requests)):
            self._begin(formed, self.workers)

    def _begin(self, formed: Round, workers: list[Worker]) -> None:
        """Send the workers their places in a round, with what this launcher knows of the run."""
        self._round = formed
        if self.started and formed.nodes and formed.first_rank == 0:
            self.hold_folder(alone=True)
        place = replace(
            formed,
            output=self.current_job().output,
            predecessors=tuple(self._rounds),
            restarted=self.started,
            claimed=self.claimed,
        )
        self._rounds = [*self._rounds[-_REMEMBERED_ROUNDS:], formed.name]
        for number, worker in enumerate(workers):
            worker.round_request = None
            worker.send(replace(place, rank=formed.first_rank + number))

    def _save_what_is_held(self, result: ExitResult) -> None:
        """Before the workers are ended, let those that hold unsaved steps save them, if they have a whole copy."""
        survivors = [worker for worker in self.workers if worker.round_request and not worker.result]
        is_unsaved = any(worker.round_request and worker.round_request.is_unsaved for worker in survivors)
        # Nodes that are all signalled together each see the others alive, so none may rely on them.
        if not is_unsaved or result.diverged or (self.cluster.others_go_on and not self.signal):
            return
        self._begin(self.cluster.local_round(len(survivors), trains=False), survivors)
        deadline = time.monotonic() + _LAST_SAVE_SECONDS
        while not all(worker.round_request or worker.result for worker in survivors) and time.monotonic() < deadline:
            if self.overdue():
                return
            self.poll(0.1)


def _cause_priority(result: ExitResult) -> float:
    """Return a sort key that puts causes before their effects.

    A worker that has merely lost its peer is the least informative failure.
    """
    if result.kind in ("refused", "failed"):
        return 0.5 if result.from_other_worker else 0
    if result.kind == "done":
        return 1.5 if result.summary else 1
    return 2 if result.died_here else 3
