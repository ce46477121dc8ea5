"""This module defines the interface of a strategy. The defaults suit one model that all workers update together."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.membership.base import Membership
from vbtrain.optim.optimizers import Optimizers
from vbtrain.params.base import Weights
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.parts import EngineParts

# Other code reads these keys of a strategy's state, because a run may be resumed with another strategy.
HISTORY = "backend/history"  # the result of `Strategy.history`
WEIGHTS_STEP = "backend/weights_step"  # with `in_rounds`: the last step that the model's weights include


@dataclass(frozen=True)
class Outcome:
    """An outcome says how a committed step advances the schedule, which must stay the same on all replicas."""

    count: float | None  # the loss's count over the whole batch, or None if this replica does not know it
    updated: bool


class Learner(Protocol):
    """A learner holds the parameters and the optimizers of one replica."""

    params: Weights
    optimizers: Optimizers


class Strategy:
    """A strategy decides how gradients and weights are synchronized among workers.

    A replica is a copy of the model with its own weights. The methods are listed in the order in which they are called.
    """

    replica = 0  # the index of this worker's replica
    replicas = 1  # the number of replicas whose state a checkpoint holds
    in_rounds = False  # whether the weights that are evaluated change only at the end of a round

    def check(self, requirements: Requirements, workers: int | None) -> None:
        """Raise InputError for requirements that this strategy cannot meet.

        This does not communicate. `workers` is None if the number of workers is not known yet.
        """

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        """Return the lines that this strategy adds to the plan of a dry run."""
        return {}

    def make_reducer(self, membership: Membership, device: Device, requirements: Requirements) -> Reducer:
        """Return the reducer that sums gradients among workers. By default, gradients stay on their worker."""
        return Reducer(device)

    def bind(self, state: EngineParts) -> None:
        """Receive the engine's state. Override this if the strategy needs more than the parameters."""

    def settings(self) -> dict[str, Any]:
        """Return this strategy's settings that affect the result."""
        return {"diloco": None}

    def attach(self, params: Weights, membership: Membership, seed: int) -> None:
        """Receive the parameters and the membership. It is called again whenever the parameters get a new layout."""
        self.weights = params
        self.membership = membership

    def begin_step(self, done: int, assignment: RankAssignment) -> RankAssignment:
        """Return the rank assignment to use. It is called before every attempt at a step, after `done` steps.

        If the result sets `replicas`, each of that many replicas takes a part of the batch, and steps on its own
        gradient.
        """
        return assignment

    def turn_to(self, replica: int | None) -> Learner:
        """Point the model at the weights of `replica`, or at the shared weights if that is None."""
        raise NotImplementedError

    def reduce(self, stats: StepStats) -> StepStats:
        """Sum the gradients of this replica's workers.

        Return their merged statistics, with only those votes that all workers have seen.
        """
        raise NotImplementedError

    def gradient_weight(self, stats: StepStats, batch: int) -> float | None:
        """Return the factor for this replica's mean gradient, or None to skip the update."""
        return 1.0 if stats.total_count else None

    def replica_stepped(self, replica: int, stats: StepStats, updated: bool) -> None:
        """Record a replica's local step. `stats` covers only its own part of the batch."""

    def digest(self) -> int:
        """Return a checksum of the weights for an exact run's fingerprint. All workers call it after the update."""
        return self.weights.digest()

    def end_step(self, stats: StepStats, updated: bool) -> Outcome:
        """Finish a committed step and return its outcome. `updated` says whether the optimizer has stepped."""
        return Outcome(stats.total_count, updated)

    def after_step(self, last: bool) -> None:
        """Do the work that follows a step, once the run's counters have advanced.

        After the `last` step, this may be called more than once.
        """

    def report(self) -> dict[str, Any]:
        """Return extra fields for the step reports and the summary."""
        return {}

    def history(self) -> dict[str, Any]:
        """Return the decisions that depended on the run's length, which an audit does not know."""
        return {}

    def replay(self, history: Mapping[str, Any]) -> None:
        """Repeat the decisions that `history` returned in an earlier run."""

    def batch_loss(self, stats: StepStats) -> float:
        """Return the mean loss over the whole batch of the last step. Either all workers call this, or none does."""
        return stats.means().get("loss", math.nan)

    def agree(self, steps: Sequence[StepStats], now: bool) -> Sequence[StepStats]:
        """Return the whole batch's statistics and votes for each of `steps`, the steps since the last agreement.

        An empty result postpones the agreement, which `now` forbids. `now` is the same on all workers, and all get the
        same result.
        """
        return steps

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        """Within the block, give the model the weights to evaluate and publish. Yield metrics about them."""
        yield {}

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the mean over the replicas of tensors that differ among them. All workers call this."""
        return tensors

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and JSON values. Keys start with `backend/`, or `replica/` if only this worker has them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state that this same replica saved, possibly under another strategy. It is not called for others."""

    def restore(self, state: Mapping[str, Any], from_member: bool) -> None:
        """Finish loading a state. The engine calls this for every state, after it has loaded its own parts."""

    def close(self) -> None:
        pass
