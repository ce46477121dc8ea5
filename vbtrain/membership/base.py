"""The membership seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment


class Replica(Protocol):
    """This worker's training state, as a membership compares it and hands it to a newcomer."""

    @property
    def step(self) -> int: ...
    def settings(self, founding: bool = False) -> dict[str, Any]: ...
    def checksum(self) -> str: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Membership(ABC):
    """The members take the steps together. `group` is those of them that were launched with this worker."""

    group: WorkerGroup
    on_wait: Callable[[], None] | None = None  # called often while waiting for members; it may raise to end the wait

    @abstractmethod
    def check(self, requirements: Requirements) -> None:
        """Refuse what this membership cannot give, without speaking to anyone."""

    def describe(self) -> dict[str, str]:
        """Lines for the plan of a dry run."""
        return {}

    @abstractmethod
    def connect(self, given: ProcessGroup | WorkerGroup | None, device: Device) -> None:
        """Set `group`."""

    @abstractmethod
    def make_reducer(self, device: Device, requirements: Requirements) -> Reducer:
        """One that sums among the members, when `exchange` calls for it."""

    def join(self, replica: Replica) -> None:  # noqa: B027
        """The data is known, and with it all that the result depends on."""

    @abstractmethod
    def assign(self) -> RankAssignment:
        """This worker's place in the next step. The replica may be brought forward first."""

    def heartbeat(self) -> None:  # noqa: B027
        """This worker has made progress within a step."""

    @abstractmethod
    def exchange(self, stats: StepStats, sum_tensors: Callable[[StepStats], None]) -> StepStats:
        """Merge the members' statistics and, unless they say `redo`, call `sum_tensors` with them. A transaction."""

    @abstractmethod
    def transact(self, work: Callable[[Communicator | None], None]) -> bool:
        """Between steps: all members run `work` on the host's tensors. If it returns False, call `assign` again."""

    def report(self) -> dict[str, Any]:
        """More fields for the report of the last step."""
        return {}

    def finish(self) -> None:  # noqa: B027
        """The run is at its end. Hand the state to any member that has come too late for a step."""

    def close(self) -> None:
        self.group.close()
