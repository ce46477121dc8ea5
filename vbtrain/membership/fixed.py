"""This module holds the membership whose workers stay the same for the life of an engine."""

import logging
from collections.abc import Callable
from functools import cached_property

from torch.distributed import ProcessGroup

from vbtrain.comm.allreduce.reducer import AllReducer
from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup, find_group
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.devices.placement import sharing_note
from vbtrain.errors import InputError
from vbtrain.membership.base import Membership
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment

log = logging.getLogger(__name__)


class FixedMembership(Membership):
    """The members are the workers of one group. If one is lost, the engine raises PeerLost."""

    def __init__(self, overlap: bool | None = None) -> None:
        self._overlap = overlap

    def check(self, requirements: Requirements) -> None:
        if requirements.timed:
            raise InputError(
                "A batch set by seconds (`batch.seconds`) needs the dht backend, which measures its members' speeds."
            )
        if requirements.own_streams and requirements.model_shards != 1:
            raise InputError("A sharded model needs every worker to read the same stream. Pass shared=True.")
        if requirements.own_streams and requirements.exact and self.group.size > 1:
            raise InputError("Exact mode needs every worker to read the same stream. Pass shared=True.")

    def connect(self, given: ProcessGroup | WorkerGroup | None, device: Device) -> None:
        self.group = given if isinstance(given, WorkerGroup) else find_group(given)
        self.group.accelerators = self.group.gather(device.accelerator_id)
        gpu_ids = list(filter(None, self.group.accelerators))
        if len(set(gpu_ids)) < len(gpu_ids):
            log.info(sharing_note(len(gpu_ids), len(set(gpu_ids))))

    def make_reducer(self, device: Device, requirements: Requirements) -> Reducer:
        return AllReducer(self.group, device, requirements, self._overlap)

    def assign(self) -> RankAssignment:
        return RankAssignment(self.group.rank, self.group.size)

    def heartbeat(self) -> None:
        self.group.check()  # the rest of the step's passes would be in vain

    def exchange(self, stats: StepStats, sum_tensors: Callable[[StepStats], None]) -> StepStats:
        if self.group.size == 1:
            return stats
        total = StepStats.merge(self.group.gather(stats.pack()))
        if not total.redo:
            sum_tensors(total)
        return total

    def transact(self, work: Callable[[Communicator | None], None]) -> bool:
        work(self._communicator)
        return True

    @cached_property
    def _communicator(self) -> Communicator | None:
        """Return a communicator over all workers, or None if there is only one."""
        return self.group.communicator("members", range(self.group.size)) if self.group.size > 1 else None
