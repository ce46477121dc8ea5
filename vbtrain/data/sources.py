"""Provide micro-batches from a map-style data set, read directly or by loader processes, or from a stream."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Batches, Collate
from vbtrain.data.copies import require_same_dataset
from vbtrain.data.given import GivenSource
from vbtrain.data.loaders import Loader, refuse_connections
from vbtrain.data.plan import Planner, Source, StepPlan
from vbtrain.data.stream import StreamSource
from vbtrain.data.weights import SampleWeights, sample_weights
from vbtrain.devices.base import Device
from vbtrain.errors import InputError, UsageError, require_choice
from vbtrain.schedule.config import EPOCH_ENDS, DatasetInfo
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position, RankAssignment
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.schedule.tokens import TokenIndex


def describe_dataset(
    data: Any,
    epoch_end: str,
    seed: int = 0,
    shuffle: bool = True,
    split: str = "training",
    weights: SampleWeights = None,
    given: bool = False,
) -> DatasetInfo:
    """Return the `DatasetInfo` of `data`. Anything with a length and an index is a data set; the rest are streams.

    With `given`, its items are steps, and it counts as a stream in any case.
    """
    require_choice("epoch_end", epoch_end, EPOCH_ENDS)
    if isinstance(data, DataLoader):
        raise UsageError("The engine makes the batches. Pass the DataLoader's `dataset`, and `collate` if it has one.")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    indexed &= not given
    if indexed and not len(data):
        raise InputError(f"The {split} set is empty.")
    info = DatasetInfo.of(len(data) if indexed else None, epoch_end, getattr(data, "tokens_per_sample", None))
    if not indexed:
        if weights is not None:
            raise InputError("`weights` needs a data set with a length and an index. A stream has its own order.")
        return info
    order = SampleOrder(data, seed, shuffle, None if weights is None else sample_weights(data, weights, seed, shuffle))
    return replace(info, order=order, index=TokenIndex(data, order) if TokenIndex.possible(data) else None)


class Sources:
    """Opens the source for each call of `Engine.steps`. A partly read stream continues where it stopped."""

    def __init__(self, progress: Progress, group: WorkerGroup, device: Device, seed: int, planner: Planner) -> None:
        self._progress = progress
        self._group = group
        self._device = device
        self._seed = seed
        self._planner = planner
        self._stream: StreamSource | None = None
        self._given: GivenSource | None = None

    def open(self, data: Any, shuffle: bool | None, collate: Collate | None, loaders: int, shared: bool) -> Source:
        """Return a source for `data`. `shared` means that every worker's stream yields the same items."""
        progress = self._progress
        group = self._group
        if progress.data_info.size:
            batches = Batches(data, self._seed, shuffle is not False, collate, progress.data_info.order)
            require_same_dataset(group, batches, "training")
            if loaders:
                refuse_connections(data)
                return PrefetchingSource(batches, progress, self._planner, self._device, loaders, group.timeout)
            return DatasetSource(batches, progress, self._planner)
        if shuffle:
            raise InputError("A stream is read in its own order. Drop `shuffle`, and shuffle within the stream.")
        if not progress.config.is_given:
            return self.stream(data, collate, loaders, shared)
        if loaders:
            raise InputError("Given batches are never read ahead, so they have no use for `loaders`. Remove that.")
        if not (self._given and self._given.items is data and self._given.passes == progress.streams.passes):
            self._given = GivenSource(
                data, collate, progress, self._planner, group, self._device, seed=self._seed, shared=shared
            )
        return self._given

    def stream(self, data: Any, collate: Collate | None, loaders: int, shared: bool) -> StreamSource:
        """Return the source of a stream, which is the last one if that has not ended."""
        progress = self._progress
        group = self._group
        if loaders:
            refuse_connections(data)
        if not (self._stream and self._stream.items is data and progress.streams.read):
            self._stream = StreamSource(
                data, collate, progress, self._planner, group, seed=self._seed, shared=shared, prefetch=loaders > 0
            )
        return self._stream


class DatasetSource:
    """Reads a map-style data set in the worker's own process."""

    def __init__(self, batches: Batches, progress: Progress, planner: Planner) -> None:
        self._batches = batches
        self._progress = progress
        self._planner = planner

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan:
        return self._planner.plan(self._progress.position, batch, assignment)

    def fetch(self, positions: Positions) -> Any:
        return self._batches[positions]

    def first_samples(self, count: int) -> list[Any]:
        return []

    def commit(self) -> None:
        pass

    def close(self) -> None:
        pass


class PrefetchingSource(DatasetSource):
    """Reads a map-style data set in loader processes, which run ahead on a forecast of the coming steps.

    When the forecast turns out wrong, the pending requests are dropped and a new one starts from the actual plan.
    """

    def __init__(
        self, batches: Batches, progress: Progress, planner: Planner, device: Device, loaders: int, timeout: float
    ) -> None:
        super().__init__(batches, progress, planner)
        self._loaders = [Loader(batches.read, device, timeout) for _ in range(loaders)]
        self._device = device
        self._device_transfers: dict[Positions, Callable[[], Any]] = {}  # the next batch, if it is being copied already
        self._loader_cycle = itertools.cycle(self._loaders)
        self._upcoming: Iterator[Positions] = iter(())
        self._requests: dict[Positions, Future[list[Any]]] = {}
        self._mixture = batches.order.mixture  # under which the requests were made

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan:
        self._plan = super().plan(batch, assignment)
        self._batch = batch
        self._assignment = assignment
        self._planned = {positions for _, positions in self._plan.local}
        return self._plan

    def fetch(self, positions: Positions) -> Any:
        if positions not in self._planned:  # a micro-batch that was split after running out of memory
            return super().fetch(positions)
        order = self._batches.order
        # The forecast was wrong, there is none yet, or its positions now hold other samples.
        if next(iter(self._requests), None) != positions or order.mixture is not self._mixture:
            self._mixture = order.mixture
            self._device_transfers = {}
            for request in self._requests.values():
                request.cancel()
            forecast = self._forecast(self._progress.position, self._plan, self._assignment)
            self._requests = {}
            self._upcoming = itertools.dropwhile(lambda candidate: candidate != positions, forecast)
        for upcoming in itertools.islice(self._upcoming, 2 * len(self._loaders) + 1 - len(self._requests)):
            self._requests[upcoming] = next(self._loader_cycle).request(upcoming, order(upcoming))
        fetched = self._requests.pop(positions).result()
        finish_transfer = self._device_transfers.get(positions)
        self._device_transfers = {}
        # If the next batch has been loaded already, start copying it to the device.
        for upcoming, request in itertools.islice(self._requests.items(), 1):
            if request.done() and not request.exception() and request.result():
                self._device_transfers[upcoming] = self._device.prefetch(request.result()[0])
        if finish_transfer:
            return finish_transfer()
        if fetched:
            return fetched[0]
        return super().fetch(positions)  # the loader raised an error, so fetch here to surface it

    def _forecast(self, position: Position, plan: StepPlan, assignment: RankAssignment) -> Iterator[Positions]:
        """Yield the positions of this worker's micro-batches from `plan` on, assuming that the workers stay the same.

        A batch size that the run chooses is assumed to stay the same too.
        """
        progress = self._progress
        idle_steps = 0
        while idle_steps < 1000:
            yield from (positions for _, positions in plan.local)
            idle_steps = 0 if plan.local else idle_steps + 1
            position = position.after(plan.span, plan.micro_batches)
            batch = progress.lengths.timeline.size(position.step) if progress.lengths.timeline else self._batch
            if batch is None or position.step == progress.lengths.steps:
                return
            plan = self._planner.plan(position, batch, assignment)

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()
