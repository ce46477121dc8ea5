"""Provide micro-batches from a map-style data set, read in the worker or by loader processes."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from vbtrain.data.batches import Batches
from vbtrain.data.loaders import Loader
from vbtrain.data.plan import Planner, StepPlan
from vbtrain.devices.base import Device
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position, RankAssignment
from vbtrain.schedule.progress import Progress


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
