"""Take one worker through group after group. It keeps its process, its model and data, and the last committed step."""

import gc
import logging
import signal
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import FolderTaken, InputError, Interrupted, LeaseLost, PeerLost, Regroup, TrainingError
from vbtrain.processes import STOP_SIGNALS
from vbtrain.run.check_config import thread_count
from vbtrain.run.credentials import job_credentials
from vbtrain.run.job import Job
from vbtrain.run.kept_task import KeptTask
from vbtrain.run.meeting import Meeting, Round, RoundRequest
from vbtrain.run.worker import WorkerContext, select_device, train
from vbtrain.trainer.claim import Claim, claim_folder
from vbtrain.trainer.handover import Handover, Source, agree_on_values, choose_source, save_held, share_shards
from vbtrain.trainer.lease import LeaseRequest

log = logging.getLogger(__name__)

_MOST_FAILED_ROUNDS = 10  # in a row, without a step; then the worker saves what it holds, and is replaced
_MOST_REFUSALS = 3  # of a newcomer's claim, as the node that has the folder may be one that it has not met yet


@dataclass
class Survivor:
    """A worker that outlives its groups."""

    job: Job
    context: WorkerContext
    meeting: Meeting

    def __post_init__(self) -> None:
        self._handover = Handover(self.meeting.regroup_is_wanted, has_other_nodes=self.meeting.checks_newcomers)
        self._kept = KeptTask()
        self._failed_rounds = 0
        self._refusals = 0
        self._fatal: Exception | None = None  # raised once the state that this worker holds is saved

    def run(self) -> tuple[dict[str, Any], int | None]:
        """Train until the run ends. Return the summary, and the signal that stopped the run if one did."""
        torch.set_num_threads(thread_count(self.job.config, self.context.local_size))
        if self.meeting.checks_newcomers:  # the slow part of joining comes first, while the others train on
            device = select_device(self.job.config, self.context.local_rank, self.context.local_size)
            task = self._kept.build(self.job, device)
            if self.context.local_rank == 0:
                self.context.emit("credentials", job_credentials(self.job, task, self._kept.code(self.job)))
        while True:
            request = RoundRequest(self._handover.is_unsaved, bool(self._fatal), self._handover.leaving_signal)
            place = self.meeting.next_round(request)
            self._handover.has_begun = False
            try:
                result = self._take_part(place)
            except Exception as error:
                self._recover(error, place)
                result = None
            if result:
                return result
            self.meeting.leave()
            self._free_memory()
            if self._fatal and not (self._handover.is_unsaved and place.trains):
                raise self._fatal

    def _recover(self, error: Exception, place: Round) -> None:
        """Decide whether to ask for another group after this error, and raise it if not."""
        held = self._handover.held
        if isinstance(error, LeaseLost) and not place.nodes:  # only elastic nodes can join the new writer
            raise FolderTaken(str(error))
        if isinstance(error, PeerLost):
            has_advanced = isinstance(error, Regroup) or (self._handover.has_begun and self._handover.has_stepped)
            self._failed_rounds = 0 if has_advanced else self._failed_rounds + 1
            if self._failed_rounds >= _MOST_FAILED_ROUNDS:
                self._fatal = PeerLost(f"The workers could not regroup. {error}")
        elif isinstance(error, FolderTaken):
            self._refusals += 1
            is_new = self.meeting.checks_newcomers and not place.restarted
            if place.trains and not (is_new and self._refusals < _MOST_REFUSALS):
                raise error
            self._handover.held = held and replace(held, is_saved=True)  # the run is in other hands
        elif held and place.restarted and not self._handover.has_begun and not isinstance(error, Interrupted):
            # A new process may get past an error that comes from rebuilding in this one, such as a lack of memory.
            is_expected = isinstance(error, InputError | TrainingError)
            self._fatal = error if is_expected else PeerLost(f"Regrouping has failed with {error!r}.")
        else:
            raise error

    def _take_part(self, place: Round) -> tuple[dict[str, Any], int | None] | None:
        """Join the round's group, and train in it. Return None if it only saves the state."""
        job = self.job = replace(self.job, output=place.output)
        handover = self._handover
        group = self.meeting.connect(job.config.sync.timeout.amount)
        offer = handover.held.offer() if handover.held else None
        restarted, claimed, predecessors, offers = zip(
            *group.gather([place.restarted, place.claimed, place.predecessors, offer]), strict=True
        )
        source = choose_source(offers)
        if not (source or place.trains):
            handover.held = None
            return None
        request = LeaseRequest(
            place.name,
            [name for names in predecessors for name in names],
            reclaims=any(claimed),
            elastic=bool(place.nodes),
            is_patient=place.trains,
        )
        resume = any(restarted) or job.checkpoint or job.resume
        held_step = source.step if source else None
        claim = claim_folder(job.output, group, resume, any(restarted), request, held_step, place.claimed)
        hands_over = place.trains or bool(place.nodes)  # a launcher's own round to save in is its last
        try:
            self.context.emit("claimed", None)
            claim = self._with_state(group, replace(claim, handover=handover), source, place.trains)
            if not place.trains:
                return None
            context = replace(self.context, group=group, restarted=any(restarted), nodes=place.nodes)
            result = train(job, context, claim, self._kept)
            hands_over = False
            return result
        except Exception as error:
            hands_over = isinstance(error, PeerLost)
            raise
        finally:
            claim.folder.release(hand_over=hands_over)

    def _with_state(self, group: WorkerGroup, claim: Claim, source: Source | None, trains: bool) -> Claim:
        """Return the claim with the checkpoint to go on from, which is in memory if the members hold a later one."""
        handover = self._handover
        handover.carryover = {}
        if source is None or claim.checkpoint:
            handover.held = None
            if claim.restarted and trains:
                step = claim.checkpoint.step if claim.checkpoint else 0
                log.warning(f"Going on from the last checkpoint, at step {step:,}.")
            return claim
        held = agree_on_values(group, source, handover.held)
        handover.carryover = held.carryover
        # No worker of a sharded model has room for all shards, so they pass through the disk.
        if trains and self.job.config.model.shards == 1:
            handover.held = share_shards(group, source, held)
            log.info(f"Going on from step {source.step:,}, which was held in memory.")
            return replace(claim, checkpoint=handover.held.as_checkpoint(claim.folder.path / "checkpoints"))
        if claim.newest_step < source.step:
            save_held(group, source, held, claim.folder)
            log.info(f"Step {source.step:,}, which was held in memory, is saved.")
        handover.held = handover.held and replace(handover.held, is_saved=True)
        return claim.with_newest_checkpoint(group) if trains else claim

    def _free_memory(self) -> None:
        """Drop what the last group's engine has left, so that the next has room."""
        for number in STOP_SIGNALS:  # the launcher repeats a signal, and lets this worker save before it ends it
            signal.signal(number, signal.SIG_IGN)
        if self.job.config.model.shards != 1 and dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
