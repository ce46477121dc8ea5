"""This module defines the interface of a strategy. The defaults suit one replica that all workers update together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from vbtrain.comm.stats import StepStats
from vbtrain.data.plan import StepPlan
from vbtrain.errors import InputError
from vbtrain.membership.base import Membership
from vbtrain.names import under
from vbtrain.options.engine import EngineOptions
from vbtrain.replica import Replica
from vbtrain.requirements import Requirements
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import RankAssignment
from vbtrain.schedule.progress import Progress

# Other code reads these keys of a strategy's state, because a run may be resumed with another strategy.
HISTORY = "backend/history"  # `Strategy.history`
WEIGHTS_STEP = "backend/weights_step"  # with DiLoCo: the last step that the model's weights include

MicroBatch = tuple[tuple[int, ...], Positions]  # the key of its random seed, and the positions of its samples


@dataclass(frozen=True)
class StrategyContext:
    """What a strategy works with."""

    model: nn.Module
    replica: Replica  # the one whose weights are in the model between steps
    membership: Membership
    progress: Progress
    options: EngineOptions
    requirements: Requirements


class Share(NamedTuple):
    """The micro-batches that this worker runs for one replica in a step."""

    replica: Replica
    micro_batches: list[MicroBatch]
    total: int  # their number over all of the replica's workers


@dataclass(frozen=True)
class Reduction:
    """The result of `Strategy.reduce`."""

    stats: StepStats
    has_update: bool  # some replica has a mean gradient to step on
    square_norm: float  # of that gradient; for several replicas, the mean of theirs
    covers_batch: bool = True  # False if this worker has not heard from the others, and knows only its own part


@dataclass(frozen=True)
class StateOrigin:
    """Where a state that is being loaded comes from."""

    from_member: bool = False  # another member of a swarm has sent it
    same_replicas: bool = True  # it was saved with as many replicas, and this is this worker's one of them
    may_lose_steps: bool = False  # it is loaded only to be evaluated or audited


class Strategy(ABC):
    """A strategy decides how gradients and weights are synchronized among workers.

    The methods are listed in the order in which they are called. docs/extending.md has a whole example.
    """

    reduces_gradients = True  # set it to False if each worker steps a copy of its own, with its own gradient
    shards_optimizer = False  # whether the workers that sum their gradients may each update a slice of the weights
    workers_hold_copies = False  # whether all workers have one state, so that the survivors of a loss can go on from it
    evaluates_in_rounds = False  # whether the weights that are evaluated change only at the end of a round
    # If the model differs among the workers between steps, set these in `bind`, and override `eval_model` and `mean`.
    # Checkpoints then hold each worker's whole state. Workers may be at different steps, so an error saves nothing.
    replica_index = 0
    replica_count = 1

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {"diloco": None}  # those that affect the result, which a resume compares
        self.metrics: dict[str, Any] = {}  # further fields for the steps' reports and the summary
        self.history: dict[str, Any] = {}  # the decisions that depended on the run's length, for an audit to repeat
        self.audited_history: Mapping[str, Any] | None = None  # in an audit, that of the audited run

    def check(self, requirements: Requirements, workers: int | None) -> None:  # noqa: B027
        """Raise InputError for requirements that this strategy cannot meet.

        It is called before the workers connect, with `workers` None, and again with the data and on live changes.
        """

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        """Return the lines that this strategy adds to the plan of a dry run."""
        return {}

    def bind(self, context: StrategyContext) -> None:
        """Receive what to work with. This is called again whenever the trained parameters change."""
        self.context = context

    def begin_step(self, assignment: RankAssignment) -> RankAssignment:
        """Return the rule by which the batch is divided among the workers. This is called before every attempt.

        Setting the rule's `replicas` cuts the batch into that many consecutive parts first, one for each replica.
        """
        return assignment

    def assign(self, micro_batches: list[MicroBatch], plan: StepPlan) -> list[Share]:
        """Give this worker's micro-batches of the planned step to replicas."""
        return [Share(self.context.replica, micro_batches, plan.micro_batches)]

    def activate(self, replica: Replica) -> None:  # noqa: B027
        """Point the user's model at this replica's weights, if a worker holds several replicas."""

    @abstractmethod
    def reduce(self, stats: StepStats, replicas: Sequence[Replica]) -> Reduction:
        """Agree with the other workers on whether to retry, and if not, give the `replicas` their mean gradients.

        `stats` has this worker's votes and reasons to retry, and each replica has statistics of its own. The result has
        them all merged, with only those votes that every worker has seen. For replicas that step on their own
        gradient, `reduce_locally` does all this.
        """

    def digest(self) -> int:
        """Return a checksum of the updated weights, for an exact run's fingerprint. All workers call this."""
        return self.context.replica.digest()

    def after_update(self, last: bool) -> None:  # noqa: B027
        """Do the work that follows a committed step, such as averaging weights. `progress` has advanced by then.

        `last` says that the run has finished, and not merely stopped. That call may be repeated without a step between.
        """

    def agree(self, steps: Sequence[StepStats], now: bool) -> Sequence[StepStats]:
        """Return the whole batch's statistics and votes for each of `steps`, if `reduce` did not cover the batch.

        An empty result postpones the agreement, which `now` forbids. `now` is the same on all workers, and all get the
        same result.
        """
        return steps

    @contextmanager
    def eval_model(self) -> Iterator[dict[str, float]]:
        """Within the block, give the model the weights to evaluate and publish. Yield metrics about them.

        Afterwards, the model must have this worker's own weights again.
        """
        yield {}

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the mean over the replicas of tensors that differ among the workers. All workers call this."""
        return tensors

    def state_dict(self) -> dict[str, Any]:
        """Return what the strategy keeps beside the model and the optimizers, as tensors and JSON values.

        Keys start with `backend/`. Tensors that only this worker has start with `replica/` instead.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any], origin: StateOrigin) -> None:
        """Finish loading a state, which another strategy may have saved. The model and the optimizers have theirs."""
        # Overrides call this too. After DiLoCo, the run goes on with the first replica's optimizer state.
        if WEIGHTS_STEP in state:
            self.context.replica.optimizers.load_parameter_state(under("replica/0/", state))
            require_round_ended(state, self.context.progress.step, origin, "Without DiLoCo")

    def close(self) -> None:  # noqa: B027
        """Free threads and connections."""


def require_round_ended(state: Mapping[str, Any], step: int, origin: StateOrigin, change: str) -> None:
    """Refuse a `change` that drops the replicas' own weights, if the state's shared ones stop before `step`."""
    included = state[WEIGHTS_STEP]
    if included < step and not origin.may_lose_steps:
        raise InputError(
            f"The checkpoint is from the middle of a round. {change}, what was learnt in steps {included + 1:,} "
            f"to {step:,} would be lost. Resume as before with --stop-after at the end of a round, and make "
            "the change then. Or start a new run from its model.safetensors, with `model.weights`."
        )
