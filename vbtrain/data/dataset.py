"""Provide micro-batches from a map-style data set, read in the worker or by loader processes."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from vbtrain.data.batches import Batches
from vbtrain.data.loaders import Loader
from vbtrain.data.plan import Planner, StepPlan
from vbtrain.devices.base import Device
from vbtrain.errors import Interrupted
from vbtrain.nested import signature, tensors_in
from vbtrain.params.bits import differing
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position, RankAssignment
from vbtrain.schedule.progress import Progress


@dataclass
class _NextStep:
    """What has been prepared for the next step, on the assumption that `premises` will still hold."""

    premises: tuple[object, ...]
    plan: StepPlan
    positions: Positions | None = None  # of its first micro-batch, if that has been fetched
    batch: Any = None
    finish_transfer: Callable[[], Any] = lambda: None


class DatasetSource:
    """Reads a map-style data set in the worker's own process."""

    def __init__(self, batches: Batches, progress: Progress, planner: Planner, device: Device) -> None:
        self._batches = batches
        self._progress = progress
        self._planner = planner
        self._device = device
        self._next: _NextStep | None = None
        self._early_batches = 0
        self._may_fetch_early = True

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan:
        position = self._progress.position
        if self._next and self._next.premises != self._premises(position, batch, assignment):
            self._next = None
        self._plan = self._next.plan if self._next else self._planner.plan(position, batch, assignment)
        self._batch = batch
        self._assignment = assignment
        return self._plan

    def _premises(self, position: Position, batch: int, assignment: RankAssignment) -> tuple[object, ...]:
        """Return all that a step's plan and samples depend on."""
        progress = self._progress
        return position, batch, assignment, progress.revision, progress.curriculum.skips

    def fetch(self, positions: Positions) -> Any:
        prepared = self._next
        if prepared is None or prepared.positions != positions or prepared.plan is not self._plan:
            return self._batches[positions]
        self._next = None
        self._early_batches += 1
        if self._early_batches.bit_count() > 1:
            return prepared.finish_transfer()
        # The 1st, 2nd, 4th and so on are fetched again, which finds a data set that depends on the model's weights.
        batch = self._batches[positions]
        self._may_fetch_early = _are_equal(batch, prepared.batch)
        return batch

    def prefetch(self) -> None:
        position = self._progress.position.after(self._plan.span, self._plan.micro_batches)
        batch = self._expected_batch(position)
        self._next = None
        if not batch:
            return
        try:
            plan = self._planner.plan(position, batch, self._assignment)
            self._next = _NextStep(self._premises(position, batch, self._assignment), plan)
            self._fetch_early(self._next)
        except Interrupted:
            raise
        except Exception:  # the next step meets the same error in its own time, after this one has committed
            self._next = None

    def _expected_batch(self, position: Position) -> int | None:
        """Return the batch size at a later position, or None after the end. One that the run chooses may change."""
        lengths = self._progress.lengths
        if position.step == lengths.steps:
            return None
        return lengths.timeline.size(position.step) if lengths.timeline else self._batch

    def _fetch_early(self, step: _NextStep) -> None:
        """Fetch the step's first micro-batch, and start copying it to the device."""
        if step.plan.local and self._may_fetch_early:
            _, positions = step.plan.local[0]
            step.batch = self._batches[positions]
            step.finish_transfer = self._device.prefetch(step.batch)
            step.positions = positions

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
        super().__init__(batches, progress, planner, device)
        self._loaders = [Loader(batches.read, device, timeout) for _ in range(loaders)]
        self._device_transfers: dict[Positions, Callable[[], Any]] = {}  # the next batch, if it is being copied already
        self._loader_cycle = itertools.cycle(self._loaders)
        self._upcoming: Iterator[Positions] = iter(())
        self._requests: dict[Positions, Future[list[Any]]] = {}
        self._mixture = batches.order.mixture  # under which the requests were made

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan:
        plan = super().plan(batch, assignment)
        self._planned = {positions for _, positions in plan.local}
        return plan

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
        self._start_next_transfer()
        if finish_transfer:
            return finish_transfer()
        if fetched:
            return fetched[0]
        return super().fetch(positions)  # the loader raised an error, so fetch here to surface it

    def _start_next_transfer(self) -> None:
        """Start copying the next batch to the device, if it has been loaded already."""
        for upcoming, request in itertools.islice(self._requests.items(), 1):
            is_loaded = request.done() and not request.exception() and request.result()
            if is_loaded and upcoming not in self._device_transfers:
                self._device_transfers[upcoming] = self._device.prefetch(request.result()[0])

    def _fetch_early(self, step: _NextStep) -> None:
        self._start_next_transfer()

    def _forecast(self, position: Position, plan: StepPlan, assignment: RankAssignment) -> Iterator[Positions]:
        """Yield the positions of this worker's micro-batches from `plan` on, assuming that the workers stay the same.

        A batch size that the run chooses is assumed to stay the same too.
        """
        idle_steps = 0
        while idle_steps < 1000:
            yield from (positions for _, positions in plan.local)
            idle_steps = 0 if plan.local else idle_steps + 1
            position = position.after(plan.span, plan.micro_batches)
            batch = self._expected_batch(position)
            if batch is None:
                return
            plan = self._planner.plan(position, batch, assignment)

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()


def _are_equal(first: Any, second: Any) -> bool:
    """Return whether two batches have the same bits. Those with objects of unknown types never do."""
    if signature(first) != signature(second):
        return False
    return not any(differing(*pair).any() for pair in zip(tensors_in(first), tensors_in(second), strict=True))
