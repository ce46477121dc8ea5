"""The engine's record of one attempt at a step, on one worker."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from vbtrain.comm.stats import Retry, StepStats
from vbtrain.data.plan import Source, StepPlan
from vbtrain.errors import UsageError
from vbtrain.replica import Replica, StepSettings
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.base import MicroBatch, Reduction, Strategy

FILLER: tuple[int, ...] = ()  # the key of a pass that counts for nothing, and only keeps workers in lockstep


@dataclass
class Pass:
    """One forward and backward pass over a micro-batch."""

    replica: Replica
    key: tuple[int, ...]
    positions: Positions
    is_last: bool  # no pass follows for this replica on this worker
    contexts: ExitStack = field(default_factory=ExitStack)  # those of the forward pass, such as autocast
    counts: list[float] = field(default_factory=list)  # one for each call of `backward`

    @property
    def samples(self) -> int:
        """The number of samples that this pass adds to the step."""
        return 0 if self.key == FILLER else len(self.positions)


class Attempt:
    """An attempt either commits its step, or changes nothing."""

    batches: Generator[Any, None, None]  # what the user's loop iterates over

    def __init__(
        self,
        strategy: Strategy,
        source: Source,
        assignment: RankAssignment,
        plan: StepPlan,
        micro_batches: list[MicroBatch],
        settings: StepSettings,
    ) -> None:
        self._strategy = strategy
        self.source = source
        self.assignment = assignment  # this worker's place among the members
        self.plan = plan
        self.micro_batches = micro_batches
        self.settings = settings
        self.current: Pass | None = None
        self.has_run_all = not micro_batches
        self.backward_calls = 0
        self.gradient_is_exposed = False  # the mean gradient is in `.grad`, where the user may edit it
        self.reset()

    def reset(self) -> None:
        """Go back to before `begin`, for another attempt with the same plan."""
        self.shares = self._strategy.assign(self.micro_batches, self.plan)
        self.replicas = [share.replica for share in self.shares]
        self.stats = StepStats()  # what this worker tells the others, and after the reduction what all have told
        self.reduction: Reduction | None = None
        self._has_begun = False
        self._active: Replica | None = None

    def activate(self, replica: Replica | None) -> None:
        """Put this replica's weights in the model, or with None those that it holds between steps."""
        self._active = replica
        self._strategy.activate(replica or self._strategy.context.replica)

    def begin(self) -> None:
        """Get the replicas ready for their first forward pass. A second call does nothing."""
        if self._has_begun:
            return
        self._has_begun = True
        for share in self.shares:
            self.activate(share.replica)
            share.replica.begin_step(share.total, self.settings)
            self.stats.retry(*share.replica.stats.retry_reasons)

    def abandon(self) -> None:
        """Stop the passes, undo what the running one has changed, and keep this attempt from committing."""
        self.batches.close()
        if self._active and not self.reduction:
            self._active.rollback()
            self.activate(None)
        self.stats.retry(Retry.ABANDONED)

    def end_backward(self) -> None:
        """Finish the replicas' sums, after checking that the user's loop has done its part."""
        if not self.stats.redo:
            if not self.has_run_all:
                raise UsageError("Go through all of `for batch in step` first; engine.update() comes after that loop.")
            if self.micro_batches and not self.backward_calls:
                raise UsageError("This step has no gradient. Call engine.backward(loss, count), not loss.backward().")
        self.begin()  # a worker without a micro-batch may never have iterated over the step
        self.activate(None)
        for replica in self.replicas:
            replica.end_backward(self.stats.retry_reasons)

    def replicas_with_gradient(self) -> Iterator[Replica]:
        """Yield each replica that has a mean gradient, while its weights are in the model."""
        for replica in self.replicas:
            if replica.has_gradient:
                self.activate(replica)
                yield replica
        self.activate(None)

    @property
    def largest_divisible(self) -> int:
        """The size of this worker's largest micro-batch that has several samples, in the unit of `micro`; or 0."""
        divisible = [(key, positions) for key, positions in self.micro_batches if key != FILLER and len(positions) > 1]
        return max((len(positions) * self.plan.widths.get(key[0], 1) for key, positions in divisible), default=0)
