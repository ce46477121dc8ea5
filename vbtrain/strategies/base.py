"""The strategy seam. Its defaults are those of one model that all workers update together."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.membership.base import Membership
from vbtrain.optim.optimizers import Optimizers
from vbtrain.params.base import Parameters
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment

if TYPE_CHECKING:
    from vbtrain.engine.state import TrainingState

# Keys of a strategy's state that others read, as a run may go on under another strategy.
HISTORY = "backend/history"  # what `history` returns
WEIGHTS_STEP = "backend/weights_step"  # where replicas work in rounds: the last step that the model's weights include


@dataclass(frozen=True)
class Outcome:
    """What a committed step means for the schedule, which all replicas keep alike."""

    count: float | None  # what the loss counted in the whole batch; None if this replica does not learn it
    updated: bool


class Learner(Protocol):
    params: Parameters
    optimizers: Optimizers


class Strategy:
    """A replica is a copy of the model with weights of its own. The methods stand in the order of their calls."""

    replica, replicas = 0, 1  # a checkpoint holds each replica's state
    in_rounds = False  # the model that is evaluated changes only at some steps

    def check(self, requirements: Requirements, workers: int | None) -> None:
        """Refuse what this strategy cannot give, without speaking to anyone. The workers may not be known yet."""

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        """Lines for the plan of a dry run."""
        return {}

    def make_reducer(self, membership: Membership, device: Device, requirements: Requirements) -> Reducer:
        """Among whom gradients are summed. By default they stay with the worker."""
        return Reducer(device)

    def bind(self, state: "TrainingState") -> None:
        """For a strategy that needs more of the engine than the parameters."""

    def settings(self) -> dict[str, Any]:
        """What the result depends on."""
        return {"diloco": None}

    def attach(self, params: Parameters, membership: Membership, seed: int) -> None:
        """Called again whenever the parameters have a new layout."""
        self.params, self.membership = params, membership

    def begin_step(self, done: int, assignment: RankAssignment) -> RankAssignment:
        """Called before every try at a step, with the number of steps that are done.

        With `replicas` in the result, each of those takes a part of the batch, and steps on its own gradient.
        """
        return assignment

    def turn_to(self, replica: int | None) -> Learner:
        """Put that replica into the model, or with None the weights that all share."""
        raise NotImplementedError

    def reduce(self, stats: StepStats) -> StepStats:
        """Sum the gradients of this replica's workers. Returns their statistics, with the votes that all have seen."""
        raise NotImplementedError

    def gradient_weight(self, stats: StepStats, batch: int) -> float | None:
        """What multiplies this replica's mean gradient. With None it makes no update."""
        return 1.0 if stats.total_count else None

    def replica_stepped(self, replica: int, stats: StepStats, updated: bool) -> None:
        """With the statistics of its own part."""

    def digest(self) -> int:
        """For the fingerprint of an exact step. All workers call this after the update."""
        return self.params.digest()

    def end_step(self, stats: StepStats, updated: bool) -> Outcome:
        """The step has committed, and the optimizer has stepped if `updated`."""
        return Outcome(stats.total_count, updated)

    def after_step(self, last: bool) -> None:
        """The run's clocks have moved on. It may be called again for the `last` step."""

    def report(self) -> dict[str, Any]:
        """More fields for the reports and the summary."""
        return {}

    def history(self) -> dict[str, Any]:
        """What it has decided from the run's length, which an audit does not know."""
        return {}

    def replay(self, history: Mapping[str, Any]) -> None:
        """Decide as that run did."""

    def batch_loss(self, stats: StepStats) -> float:
        """The mean loss of the whole batch of the step that has just committed. All workers ask, or none."""
        return stats.means().get("loss", math.nan)

    def agree(self, steps: Sequence[StepStats], now: bool) -> Sequence[StepStats]:
        """The whole batch's statistics and votes for each step since the last agreement, or nothing to put it off.

        All workers get the same answer. `now` is the same on all, and insists.
        """
        return steps

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        """Within the block the model is the one to evaluate and publish. Yields metrics about it."""
        yield {}

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Over the replicas, of tensors that each has its own of. All workers call this."""
        return tensors

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, under `backend/`; or under `replica/`, if only this worker has them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called only with the state of this very replica, which another strategy may have written."""

    def restore(self, state: Mapping[str, Any], from_member: bool) -> None:
        """Called last, with any state that the engine has loaded."""

    def close(self) -> None:
        pass
