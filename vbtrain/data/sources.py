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
from vbtrain.schedule.config import Extent
from vbtrain.schedule.plan import Position, Seat, part
from vbtrain.schedule.progress import Course

Cut = Callable[[int, int], int]  # from a batch and a number of workers to a number of micro-batches


@dataclass(frozen=True)
class Work:
    """One step, as one worker sees it."""

    span: range  # the whole step's stream positions
    micro_batches: int  # over all workers
    own: list[tuple[int, range]]  # this worker's: their numbers and positions


def extent_of(data: Any, epoch_end: str) -> Extent:
    """Anything with a length and an index is a data set; other iterables are streams."""
    require_choice("epoch_end", epoch_end, ("carry", "drop"))
    if isinstance(data, DataLoader):
        raise UsageError("The engine makes the batches. Pass the DataLoader's `dataset`, and `collate` if it has one.")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    if indexed and not len(data):
        raise InputError("The training set is empty.")
    return Extent(len(data) if indexed else None, epoch_end == "drop", getattr(data, "tokens_per_sample", None))


def plan_work(position: Position, span: range, seat: Seat, cut: Cut) -> Work:
    count = cut(len(span), seat.size)
    return Work(span, count, [(number, part(span, count, number)) for number in seat.share(count, position)])


class Source(Protocol):
    def plan(self, batch: int, seat: Seat) -> Work | None:
        """The next step, or None if the data has ended."""

    def fetch(self, positions: range) -> Any: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...


class DatasetSource:
    def __init__(self, batches: Batches, course: Course, cut: Cut) -> None:
        self._batches, self._course, self._cut = batches, course, cut

    def plan(self, batch: int, seat: Seat) -> Work:
        position = self._course.position
        return plan_work(position, position.span(batch, self._course.drop_at), seat, self._cut)

    def fetch(self, positions: range) -> Any:
        return self._batches[positions]

    def commit(self) -> None:
        pass

    def close(self) -> None:
        pass


class PrefetchingSource(DatasetSource):
    """Loaders run ahead on a forecast of the plan. When the forecast fails they start again from the truth."""

    def __init__(self, batches: Batches, course: Course, cut: Cut, loaders: int, timeout: float) -> None:
        super().__init__(batches, course, cut)
        self._loaders = [Loader(batches, timeout) for _ in range(loaders)]
        self._turns = itertools.cycle(self._loaders)
        self._upcoming: Iterator[range] = iter(())
        self._ordered: dict[range, Future[list[Any]]] = {}

    def plan(self, batch: int, seat: Seat) -> Work:
        self._seat, self._work = seat, super().plan(batch, seat)
        self._planned = {positions for _, positions in self._work.own}
        return self._work

    def fetch(self, positions: range) -> Any:
        if positions not in self._planned:  # cut smaller after running out of memory
            return super().fetch(positions)
        if next(iter(self._ordered), None) != positions:
            for order in self._ordered.values():
                order.cancel()
            forecast = self._forecast(self._course.position, self._work, self._seat)
            self._ordered, self._upcoming = {}, itertools.dropwhile(positions.__ne__, forecast)
        for upcoming in itertools.islice(self._upcoming, 2 * len(self._loaders) + 1 - len(self._ordered)):
            self._ordered[upcoming] = next(self._turns).order(upcoming)
        fetched = self._ordered.pop(positions).result()
        return fetched[0] if fetched else super().fetch(positions)

    def _forecast(self, position: Position, work: Work, seat: Seat) -> Iterator[range]:
        course, idle_steps = self._course, 0
        while idle_steps < 1000:
            yield from (positions for _, positions in work.own)
            idle_steps = 0 if work.own else idle_steps + 1
            position = position.after(work.span, work.micro_batches)
            batch = course.recipe.trace.size(position.step) if course.recipe.trace else len(work.span)
            if batch is None or position.step == course.lengths.steps:
                return
            work = plan_work(position, position.span(batch, course.drop_at), seat, self._cut)

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()
