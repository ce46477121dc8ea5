"""This module defines the interface that every membership implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment


class MemberState(Protocol):
    """This is one worker's training state. A membership compares it with others and sends it to new members."""

    @property
    def step(self) -> int: ...
    def settings(self, before_live_changes: bool = False) -> dict[str, Any]: ...
    def checksum(self) -> str: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Membership(ABC):
    """A membership tracks the members, which are the workers that take each step together.

    `group` holds those members that were launched together with this worker.
    """

    group: WorkerGroup
    on_wait: Callable[[], None] | None = None  # called often while waiting for members; it may raise to end the wait
    description: Mapping[str, str] = {}  # the lines that this membership adds to the plan of a dry run
    metrics: Mapping[str, Any] = {}  # further fields for the report of the last step

    @abstractmethod
    def check(self, requirements: Requirements) -> None:
        """Raise InputError for requirements that this membership cannot meet. This does not communicate."""

    @abstractmethod
    def connect(self, given: ProcessGroup | WorkerGroup | None, device: Device) -> None:
        """Set `group`, from the caller's process group if one is given."""

    @abstractmethod
    def make_reducer(self, device: Device, requirements: Requirements) -> Reducer:
        """Return a reducer that sums gradients over the members during `exchange`."""

    def join(self, state: MemberState) -> None:  # noqa: B027
        """Join the other members. It is called once the data, and so all that affects the result, is known."""

    @abstractmethod
    def assign(self) -> RankAssignment:
        """Return this worker's rank assignment for the next step. It may first load a member's newer state."""

    def heartbeat(self) -> None:  # noqa: B027
        """Signal that this worker has made progress within a step."""

    @abstractmethod
    def exchange(self, stats: StepStats, sum_tensors: Callable[[StepStats], None]) -> StepStats:
        """Merge the members' statistics and return them. Unless they say `redo`, call `sum_tensors` with them first.

        This is a transaction: either the sums are complete, or the result says `redo`.
        """

    @abstractmethod
    def transact(self, work: Callable[[Communicator | None], None]) -> bool:
        """Run `work` on all members, before or after a step's `exchange`. It communicates only CPU tensors.

        `work` gets None if there is only one member. Return False if it did not commit. The caller must then
        call `assign` again.
        """

    def members(self) -> list[dict[str, Any]]:
        """Return each node's or peer's name, workers and speed, and whether it is a straggler. Any thread may ask."""
        return []

    def finish(self) -> None:  # noqa: B027
        """At the end of the run, send the final state to any member that joined too late to take a step."""

    def close(self) -> None:
        self.group.close()
