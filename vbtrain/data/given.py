"""Take steps whose samples the caller gives: each item of the stream is one step's samples."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Batches, Collate, Collator
from vbtrain.data.copies import checksum, describe_difference
from vbtrain.data.plan import Planner, StepPlan
from vbtrain.data.reader import StreamReader
from vbtrain.data.window import Window
from vbtrain.devices.base import Device, seed_host
from vbtrain.errors import InputError, TrainingError
from vbtrain.schedule.order import Positions, derive_seed
from vbtrain.schedule.plan import RankAssignment, consecutive
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.skips import Skips, joined

log = logging.getLogger(__name__)

_MOST_EMPTY_ITEMS = 1000  # in a row
_NOT_REPEATED = (
    "Item {index:,} of the sampler is not the one that this run took there before, so some samples of this pass will "
    "be seen twice and others never. Let it shuffle with torch's, NumPy's or `random`'s global generator, or seed it "
    "by the epoch."
)
_DIFFERENT = (
    "Item {index:,} of the stream is not the same on all workers: {difference}. Each must give the whole step, so "
    "draw random numbers from torch, NumPy or `random`, or from a generator with a seed. If each worker gives only "
    "its own part, declare that: in a script, pass `shared=False`; in a config, let the data function take `rank` "
    "and `workers`."
)


class GivenItems:
    """Gets the items of one pass by their index, from a function, a sequence or any other iterable.

    The global generators are seeded for each item, so an item does not depend on how the earlier ones were made.
    `rank` is given if the items are this worker's own parts.
    """

    def __init__(self, items: Any, seed: int, device: Device, passes: int = 0, rank: int | None = None) -> None:
        self._items = items
        self._seed_item = lambda index: device.seed(derive_seed("given", seed, passes, rank, index))
        self._window = None
        if hasattr(items, "__iter__") and not isinstance(items, Sequence):
            self._window = Window(StreamReader(items, seed, passes, rank, before_item=self._seed_item))
        elif inspect.isgeneratorfunction(items):
            raise InputError(f"`{items.__name__}` is a generator function. Call it, and pass what that returns.")
        elif not callable(items) and not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise InputError(f"A {type(items).__name__} is neither an iterable of steps nor a function that gives one.")

    def is_read_again(self, index: int) -> bool:
        """Return whether getting this item makes the one before it anew, as after a resume."""
        return self._window is not None and 0 < index != self._window.next_index

    def get(self, index: int) -> Any:
        """Return an item as something with a length and an index, or None if the stream has ended."""
        self._seed_item(index)
        if self._window:
            self._window.items = {}
            self._window.jump_to(index)
            if not self._window.hold(range(index, index + 1)):
                return None
            item = self._window.items.pop(index)
        elif hasattr(self._items, "__getitem__"):
            if index >= len(self._items):
                return None
            item = self._items[index]
        elif (item := self._items(index)) is None:
            return None
        if isinstance(item, Dataset) and isinstance(item, Sized):
            return item
        if isinstance(item, Mapping | str | bytes) or not hasattr(item, "__len__") or getattr(item, "ndim", 1) == 0:
            raise InputError(
                f"Item {index:,} of the stream is a {type(item).__name__}. With given batches, each item is a list of "
                "one step's samples, which the engine then collates."
            )
        if isinstance(item, tuple) and len({(type(each), getattr(each, "ndim", None)) for each in item}) > 1:
            raise InputError(
                f"Item {index:,} of the stream looks like inputs and targets. With given batches, each item is a list "
                "of one step's samples, such as `list(zip(inputs, targets))`."
            )
        return list(item)


@dataclass
class GivenStep:
    """The item that a step takes."""

    index: int
    parts: list[range]  # the positions of each stream's part of the item, including those that are skipped


def locate_item(index: int, offset: int, skips: Skips, sizes: Callable[[int], list[int] | None]) -> GivenStep:
    """Find the first item from `index` on that has a sample to train on. If there is none, `parts` is empty.

    `sizes(index)` reads an item, and returns the size of each stream's part, or None once all streams have ended.
    """
    empty = 0
    while (counts := sizes(index)) is not None:
        if skips.count_kept(offset, offset + sum(counts)):
            return GivenStep(index, consecutive(offset, counts))
        empty = 0 if any(counts) else empty + 1
        if empty == _MOST_EMPTY_ITEMS:
            raise TrainingError(
                f"The stream has given {empty:,} steps without a sample in a row, up to item {index:,}."
            )
        offset += sum(counts)
        index += 1
    return GivenStep(index, [])


def batch_of(item: Any, first: int, positions: Positions, seed: int, collate: Collate | None) -> Any:
    """Return the batch at these positions, of an item whose first sample has the position `first`."""
    rows = np.array(positions) - first
    if isinstance(item, Dataset):  # it is read only now, and only where it is needed
        return Batches(item, seed, False, collate).read(positions, rows)
    batch_seed = derive_seed("stream's batch", seed, positions[0])
    seed_host(batch_seed)
    return Collator(collate)([item[row] for row in rows.tolist()], batch_seed)


def _checksum_of_indices(item: Any) -> int:
    """Return a checksum of a sampler's item, or 0 for any other, which may depend on the model."""
    indices = item.indices if isinstance(item, Subset) else item
    are_indices = isinstance(item, Subset) or (isinstance(item, list) and all(isinstance(i, Integral) for i in item))
    return checksum(list(map(int, indices))) if are_indices else 0


class GivenSource:
    """Reads one item for each step, when that step begins. Unless `shared`, each worker's item is its own part."""

    def __init__(
        self,
        items: Any,
        collate: Collate | None,
        progress: Progress,
        planner: Planner,
        group: WorkerGroup,
        device: Device,
        *,
        seed: int,
        shared: bool,
    ) -> None:
        self.items = items
        self.passes = progress.streams.passes
        self._collate = collate
        self._progress = progress
        self._planner = planner
        self._group = group
        self._seed = seed
        self._shared = shared or group.size == 1
        self._given = GivenItems(items, seed, device, self.passes, None if self._shared else group.rank)
        self._step: GivenStep | None = None  # kept until it commits, as it may be retried
        self._planned_at: object = None
        self._item: Any = None
        self._own: Positions = ()  # the positions that this worker's item gives to the step
        self._error: Exception | None = None  # it is raised in `fetch`, where all workers learn of it

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        progress = self._progress
        position = progress.position
        skips = progress.curriculum.skips
        progress.streams.expect(1 if self._shared else self._group.size)
        if self._step is None or self._planned_at != (position, skips):
            self._planned_at = (position, skips)
            self._step = locate_item(progress.streams.read[0], position.offset, skips, self._read)
        if self._error:
            self._own = ()
            return self._planner.deal(position, position.span(2 * assignment.size, None), assignment)
        if not self._step.parts:
            progress.streams.end_pass()
            return None
        parts = [joined(list(skips.kept(part.start, part.stop))) for part in self._step.parts]
        span = joined(list(skips.kept(self._step.parts[0].start, self._step.parts[-1].stop)))
        progress.begin_given_step(len(span))
        self._own = parts[self._stream_index]
        if self._shared:
            return self._planner.deal(position, span, assignment)
        return self._planner.keep_parts(span, list(map(len, parts)), self._stream_index)

    @property
    def _stream_index(self) -> int:
        return 0 if self._shared else self._group.rank

    def _read(self, index: int) -> list[int] | None:
        """Read an item, and return the size of each stream's part. Return None at the end, or after any error."""
        try:
            self._check_repeats(index)
            self._item = self._given.get(index)
        except Exception as error:
            self._error = error
        size = None if self._item is None else len(self._item)
        sizes = self._group.gather(repr(self._error) if self._error else size)
        if failed := [rank for rank, each in enumerate(sizes) if isinstance(each, str)]:
            self._error = self._error or TrainingError(f"The stream failed on worker {failed[0]}: {sizes[failed[0]]}")
            return None
        if self._shared and self._group.size > 1:
            self._require_same(index, sizes)
        if all(each is None for each in sizes):
            return None
        return [each or 0 for each in sizes[: 1 if self._shared else None]]

    def _check_repeats(self, index: int) -> None:
        """Warn if a sampler that is read again does not give the indices that the run has last taken from it."""
        recorded = self._progress.streams.last_item
        is_checked = recorded and self._stream_index == 0 and self._given.is_read_again(index)
        if is_checked and _checksum_of_indices(self._given.get(index - 1)) != recorded:
            log.warning(_NOT_REPEATED.format(index=index - 1))

    def _require_same(self, index: int, sizes: list[int | None]) -> None:
        if len(set(sizes)) > 1:
            difference = f"its numbers of samples are {', '.join('none' if n is None else str(n) for n in sizes)}"
        elif isinstance(self._item, Subset):
            difference = describe_difference(self._group, [int(row) for row in self._item.indices], 0, "sample")
        else:
            difference = describe_difference(
                self._group, self._item if isinstance(self._item, list) else [], 0, "sample"
            )
        if difference:
            raise InputError(_DIFFERENT.format(index=index, difference=difference))

    def fetch(self, positions: Positions) -> Any:
        if self._error:
            raise self._error
        return batch_of(self._item, self._first_position, positions, self._seed, self._collate)

    @property
    def _first_position(self) -> int:
        assert self._step
        return self._step.parts[self._stream_index].start

    def first_samples(self, count: int) -> list[Any]:
        """Return up to `count` of the samples that this worker has for the planned step."""
        return [self._item[position - self._first_position] for position in self._own[:count]]

    def prefetch(self) -> None:
        """Do nothing, since reading an item early could change it."""

    def commit(self) -> None:
        assert self._step
        progress = self._progress
        progress.streams.read = [self._step.index + 1] * len(progress.streams.read)
        progress.position = replace(progress.position, offset=self._step.parts[-1].stop)  # its end may be skipped
        if self._stream_index == 0:
            progress.streams.last_item = _checksum_of_indices(self._item)
        self._step = None
        self._item = None

    def close(self) -> None:
        pass
