"""Where a step's micro-batches come from: a data set with a length, read directly or by loader processes."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from vbtrain.data.batches import Batches
from vbtrain.data.loaders import Loader
from vbtrain.errors import InputError, UsageError, require_choice
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.plan import Position, RankAssignment, part
from vbtrain.schedule.progress import Progress

Cut = Callable[[int, int], int]  # from a batch and a number of workers to a number of micro-batches


@dataclass(frozen=True)
class StepPlan:
    """One step, as one worker sees it."""

    span: range  # the whole step's stream positions
    micro_batches: int  # over all workers
    own: list[tuple[int, range]]  # this worker's: their numbers and positions


def describe_dataset(data: Any, epoch_end: str) -> DatasetInfo:
    """Anything with a length and an index is a data set; other iterables are streams."""
    require_choice("epoch_end", epoch_end, ("carry", "drop"))
    if isinstance(data, DataLoader):
        raise UsageError("The engine makes the batches. Pass the DataLoader's `dataset`, and `collate` if it has one.")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    if indexed and not len(data):
        raise InputError("The training set is empty.")
    return DatasetInfo(len(data) if indexed else None, epoch_end == "drop", getattr(data, "tokens_per_sample", None))


def plan_step(position: Position, span: range, assignment: RankAssignment, cut: Cut) -> StepPlan:
    count = cut(len(span), assignment.size)
    return StepPlan(span, count, [(number, part(span, count, number)) for number in assignment.share(count, position)])


class Source(Protocol):
    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        """The next step, or None if the data has ended."""

    def fetch(self, positions: range) -> Any: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...


class DatasetSource:
    def __init__(self, batches: Batches, progress: Progress, cut: Cut) -> None:
        self._batches, self._progress, self._cut = batches, progress, cut

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan:
        position = self._progress.position
        return plan_step(position, position.span(batch, self._progress.drop_at), assignment, self._cut)

    def fetch(self, positions: range) -> Any:
        return self._batches[positions]

    def commit(self) -> None:
        pass

    def close(self) -> None:
        pass


class PrefetchingSource(DatasetSource):
    """Loaders run ahead on a forecast of the plan. When the forecast fails they start again from the truth."""

    def __init__(self, batches: Batches, progress: Progress, cut: Cut, loaders: int, timeout: float) -> None:
        super().__init__(batches, progress, cut)
        self._loaders = [Loader(batches, timeout) for _ in range(loaders)]
        self._turns = itertools.cycle(self._loaders)
        self._upcoming: Iterator[range] = iter(())
        self._ordered: dict[range, Future[list[Any]]] = {}

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan:
        self._assignment, self._plan = assignment, super().plan(batch, assignment)
        self._planned = {positions for _, positions in self._plan.own}
        return self._plan

    def fetch(self, positions: range) -> Any:
        if positions not in self._planned:  # cut smaller after running out of memory
            return super().fetch(positions)
        if next(iter(self._ordered), None) != positions:
            for order in self._ordered.values():
                order.cancel()
            forecast = self._forecast(self._progress.position, self._plan, self._assignment)
            self._ordered, self._upcoming = {}, itertools.dropwhile(positions.__ne__, forecast)
        for upcoming in itertools.islice(self._upcoming, 2 * len(self._loaders) + 1 - len(self._ordered)):
            self._ordered[upcoming] = next(self._turns).order(upcoming)
        fetched = self._ordered.pop(positions).result()
        return fetched[0] if fetched else super().fetch(positions)

    def _forecast(self, position: Position, plan: StepPlan, assignment: RankAssignment) -> Iterator[range]:
        progress, idle_steps = self._progress, 0
        while idle_steps < 1000:
            yield from (positions for _, positions in plan.own)
            idle_steps = 0 if plan.own else idle_steps + 1
            position = position.after(plan.span, plan.micro_batches)
            batch = progress.config.trace.size(position.step) if progress.config.trace else len(plan.span)
            if batch is None or position.step == progress.lengths.steps:
                return
            plan = plan_step(position, position.span(batch, progress.drop_at), assignment, self._cut)

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()
