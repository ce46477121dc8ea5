"""The engine's record of one attempt at a step, on one worker."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from vbtrain.comm.stats import Retry, StepStats, Votes
from vbtrain.data.plan import Source, StepPlan
from vbtrain.engine.gradient_cache import GradientCache
from vbtrain.engine.passes import FILLER, Pass
from vbtrain.engine.whole_batch import WholeBatch
from vbtrain.errors import UsageError
from vbtrain.replica import Replica, StepSettings
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.base import MicroBatch, Reduction, Strategy


class Attempt:
    """An attempt either commits its step, or leaves the weights, the optimizers and the progress as they were."""

    batches: Generator[Any, None, None]  # what the user's loop iterates over

    def __init__(
        self,
        strategy: Strategy,
        source: Source,
        assignment: RankAssignment,
        plan: StepPlan,
        micro_batches: list[MicroBatch],
        settings: StepSettings,
        make_cache: Callable[[Replica], GradientCache],
    ) -> None:
        self._make_cache = make_cache
        self._strategy = strategy
        self.source = source
        self.assignment = assignment  # this worker's place among the members
        self.plan = plan
        self.micro_batches = micro_batches
        self.settings = settings
        self.current: Pass | None = None
        self.votes: Votes = {}  # this worker's requests to the others
        self.orders: dict[str, Any] = {}
        self.gradient_is_exposed = False  # the mean gradient is in `.grad`, where the user may edit it
        self.reset()

    def reset(self) -> None:
        """Go back to before `begin`, for another attempt with the same plan."""
        self.shares = self._strategy.assign(self.micro_batches, self.plan)
        self.replicas = [share.replica for share in self.shares]
        self.stats = StepStats()  # what this worker tells the others, and after the reduction what all have told
        self.reduction: Reduction | None = None
        self.caches: dict[Replica, GradientCache] = {}  # if the loss is known to return `whole_batch`
        self.has_run_all = not self.micro_batches
        self.backward_calls = 0
        self._has_begun = False
        self._active: Replica | None = None

    def activate(self, replica: Replica | None) -> None:
        """Put this replica's weights in the model, or with None those that it holds between steps."""
        self._active = replica
        self._strategy.activate(replica or self._strategy.context.replica)

    def begin(self, whole_batch: bool) -> None:
        """Get the replicas ready for their first forward pass. A second call does nothing."""
        if self._has_begun:
            return
        self._has_begun = True
        for share in self.shares:
            self.activate(share.replica)
            share.replica.begin_step(share.total, self.settings)
            self.stats.retry(*share.replica.stats.retry_reasons)
            if whole_batch:
                self.add_cache(share.replica)

    def add_cache(self, replica: Replica) -> None:
        """Prepare this replica for a loss that returns `whole_batch`."""
        self.caches[replica] = self._make_cache(replica)

    def passes(self) -> Iterator[Pass]:
        """Yield this worker's passes, each with its replica in the model, until there is a reason to retry."""
        for replica, micro_batches, _ in self.shares:
            self.activate(replica)
            for number, (key, positions) in enumerate(micro_batches, 1):
                if self.stats.redo:
                    return
                yield Pass(replica, key, positions, is_last=number == len(micro_batches))
            if replica in self.caches:
                yield from self.caches[replica].second_passes()
        self.activate(None)
        self.has_run_all = True

    def backward_whole_batch(self, current: Pass, loss: WholeBatch) -> None:
        """Hand a `whole_batch` loss to its replica's cache.

        The first time, other workers of the replica do not expect to gather rows, and a retry tells them.
        """
        current.add_call(None)
        replica = current.replica
        if replica not in self.caches and replica.weights.reducer.is_local:
            self.add_cache(replica)
        if replica in self.caches:
            self.caches[replica].backward(current, loss)
        else:
            self.stats.retry(Retry.WHOLE_BATCH)

    def abandon(self) -> None:
        """Stop the passes, undo what the running one has changed, and keep this attempt from committing."""
        if self.reduction and not self.stats.redo:
            raise UsageError("A step cannot be abandoned after engine.reduce(), as the other workers will commit it.")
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
        self.activate(None)
        for cache in self.caches.values():
            cache.finish(self.stats.redo, bool(self.micro_batches))
        self.stats.votes = dict(self.votes)
        self.stats.orders = dict(self.orders)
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
