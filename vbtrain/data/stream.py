"""Read steps from an iterable of unknown length."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Collate, Collator
from vbtrain.data.copies import begin_alike, checksum, require_same_stream, sketch
from vbtrain.data.plan import Planner, StepPlan
from vbtrain.data.reader import PrefetchingReader, StreamReader
from vbtrain.data.window import Window
from vbtrain.devices.base import seed_host
from vbtrain.schedule.order import Positions, derive_seed
from vbtrain.schedule.plan import RankAssignment, part, pieces
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.skips import Skips, joined

log = logging.getLogger(__name__)

_ITEMS_TO_SHOW_COPIES = 8
_NOT_REPEATED = (
    "Item {index:,} of the stream is not the one that this run read there before. If the data is unchanged, its order "
    "comes from the time, the process, a set or a folder listing, and some samples will be seen twice and others never."
)


@dataclass
class StreamStep:
    """Where a step's samples lie in the streams, and in the run's sample stream."""

    runs: list[range]  # the positions that it takes
    indices: list[list[int]]  # for each stream, the items that it takes
    read: list[int]  # for each stream, the items that are behind the run after this step
    end: int  # the position at which the search has ended


def locate_step(
    offset: int, batch: int, skips: Skips, read: list[int], count: Callable[[list[range], bool], list[int]]
) -> StreamStep:
    """Find the next step's items. Positions go to the streams in turn, and longer ones make up for those that end.

    `count(indices, is_taken)` says how many of these items each stream has.
    """
    step = StreamStep([], [[] for _ in read], read, offset)
    for run in skips.next_kept(offset, batch):
        skipped = _divide(range(step.end, run.start), read, False, count)
        read = [indices.stop for indices in skipped]
        step.end += sum(map(len, skipped))
        taken = _divide(run, read, True, count)
        read = [indices.stop for indices in taken]
        found = sum(map(len, taken))
        if found:
            step.runs.append(run[:found])
            step.read = read
            step.end += found
            for indices, more in zip(step.indices, taken, strict=True):
                indices += more
        if found < len(run):
            break
    return step


def _divide(
    positions: range, read: list[int], is_taken: bool, count: Callable[[list[range], bool], list[int]]
) -> list[range]:
    """Return the items of each stream that have these positions."""
    counts = [0] * len(read)
    active = list(range(len(read)))
    while active and sum(counts) != len(positions):
        missing = len(positions) - sum(counts)
        wanted = list(counts)
        for turn, stream in enumerate(active):
            wanted[stream] += len(part(range(missing), len(active), (turn - positions.start) % len(active)))
        counts = count([range(first, first + more) for first, more in zip(read, wanted, strict=True)], is_taken)
        active = [stream for stream in active if counts[stream] == wanted[stream]]
    return [range(first, first + more) for first, more in zip(read, counts, strict=True)]


class StreamSource:
    """Reads micro-batches from a stream.

    If it is `shared`, all workers read the same stream and keep a share. If not, each worker has a separate stream,
    unless those turn out to be copies of one.
    """

    def __init__(
        self,
        items: Iterable[Any],
        collate: Collate | None,
        progress: Progress,
        planner: Planner,
        group: WorkerGroup,
        *,
        seed: int,
        shared: bool,
        prefetch: bool,
    ) -> None:
        self.items = items
        self._collator = Collator(collate)
        self._progress = progress
        self._planner = planner
        self._group = group
        self._seed = seed
        self._shared = shared or group.size == 1
        self._prefetch = prefetch
        self._window: Window | None = None
        self._window_start = 0  # the index at which the window's last step began
        self._step = StreamStep([], [], [], 0)  # the planned one
        self._samples: dict[int, Any] = {}  # the planned step's items on this worker, by position
        self._error: Exception | None = None  # the stream's error is raised in `fetch`, where all workers learn of it

    @property
    def _stream_index(self) -> int:
        return 0 if self._shared else self._group.rank

    def peek(self, count: int) -> list[Any]:
        """Return up to `count` of this worker's next items, which the next step still gets. All workers call this."""
        self._settle_sharing()
        step = self._locate(count * len(self._progress.streams.read))
        return self._items_of(step)[:count]

    def _settle_sharing(self) -> None:
        """Decide whether the workers read one stream, and check that the run has read as many as there are."""
        progress = self._progress
        if not self._shared and not any(progress.streams.read):
            self._share_if_copies()
        elif not self._shared and len(progress.streams.read) == 1:  # an earlier launch found them to be copies
            self._shared = True
        progress.streams.expect(1 if self._shared else self._group.size)

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        progress = self._progress
        position = progress.position
        self._settle_sharing()
        self._step = step = self._locate(batch)
        items = self._items_of(step)
        if self._shared and self._group.size > 1:
            require_same_stream(self._group, None if self._error else items, next(iter(step.indices[0]), step.read[0]))
        if not step.runs:
            progress.streams.end_pass()
            progress.position = replace(position, offset=step.end)  # past any items that were skipped at the end
            return None
        span = joined(step.runs)
        counts = [len(indices) for indices in step.indices]
        own = pieces(span, counts)[self._stream_index]
        self._samples = dict(zip(own, items, strict=False))
        if self._shared:
            return self._planner.deal(position, span, assignment)
        return self._planner.keep_parts(span, counts, self._stream_index)

    def _share_if_copies(self) -> None:
        """Share streams that begin alike on all workers, since every sample would otherwise be seen on each."""
        self._progress.streams.read = [0] * self._group.size
        window = self._move_window()
        self._read(range(_ITEMS_TO_SHOW_COPIES), is_taken=True)
        if begin_alike(self._group, list(window.items.values())):
            log.info("The workers' streams begin with the same items, so they are read as one shared stream.")
            self._shared = True
            window.reader.share()

    def _locate(self, batch: int) -> StreamStep:
        """Read the items of a next step of this size. All workers call this."""
        progress = self._progress
        self._move_window()

        def count(indices: list[range], is_taken: bool) -> list[int]:
            found = self._read(indices[self._stream_index], is_taken)
            return [found] if self._shared else self._group.gather(found)

        return locate_step(progress.position.offset, batch, progress.curriculum.skips, progress.streams.read, count)

    def _items_of(self, step: StreamStep) -> list[Any]:
        assert self._window
        held = self._window.items
        return [held[index] for index in step.indices[self._stream_index] if index in held]

    def _read(self, indices: range, is_taken: bool) -> int:
        """Read these items of this worker's stream, and return how many of them exist.

        After an error in the stream they all count, so that the step goes ahead and `fetch` raises the error.
        """
        assert self._window
        try:
            if not self._error:
                return self._window.hold(indices) if is_taken else self._window.pass_over(indices)
        except Exception as error:
            self._error = error
        return len(indices)

    def _move_window(self) -> Window:
        """Bring the window to the first item that the run has not consumed."""
        window = self._window = self._window or Window(self._open_reader())
        start = self._progress.streams.read[self._stream_index]
        if start < self._window_start:  # the run has gone back
            window.items = {}
            window.jump_to(0)
        self._window_start = start
        window.release_before(start)
        try:
            if start > window.next_index:  # the run has been resumed, or has caught up with a swarm
                window.jump_to(start - 1)
                window.hold(range(start - 1, start))
                self._check_repeats(window.items, start - 1)
        except Exception as error:
            self._error = self._error or error
        return window

    def _open_reader(self) -> StreamReader | PrefetchingReader:
        start = self._progress.position.offset - sum(self._progress.streams.read)
        reader = StreamReader(self.items, self._seed, start, None if self._shared else self._group.rank)
        return PrefetchingReader(reader, self._group.timeout) if self._prefetch else reader

    def _check_repeats(self, items: dict[int, Any], index: int) -> None:
        """Warn if the item at `index` is not the last that the run has used.

        This is no error, because the data may have been changed on purpose, and the run could then never go on.
        """
        recorded = self._progress.streams.last_item
        if recorded and self._stream_index == 0 and checksum(sketch(items.get(index))) != recorded:
            log.warning(_NOT_REPEATED.format(index=index))

    def fetch(self, positions: Positions) -> Any:
        if self._error:
            raise self._error
        seed = derive_seed("stream's batch", self._seed, positions[0])
        seed_host(seed)
        return self._collator([self._samples[position] for position in positions], seed)

    def first_samples(self, count: int) -> list[Any]:
        return list(self._samples.values())[:count]

    def prefetch(self) -> None:
        """Do nothing, since reading an item early could change it."""

    def commit(self) -> None:
        progress = self._progress
        progress.streams.read = list(self._step.read)
        if self._stream_index == 0 and self._window:
            last = self._step.read[0] - 1
            if last in self._window.items:
                progress.streams.last_item = checksum(sketch(self._window.items[last]))
            elif last >= self._window_start:  # it was skipped
                progress.streams.last_item = 0

    def close(self) -> None:
        if self._window and isinstance(self._window.reader, PrefetchingReader):
            self._window.reader.close()
