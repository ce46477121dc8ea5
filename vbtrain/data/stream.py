"""Read steps from an iterable of unknown length."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Collate
from vbtrain.data.plan import Planner, StepPlan
from vbtrain.errors import InputError
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import RankAssignment, consecutive, part
from vbtrain.schedule.progress import Progress


class StreamSource:
    """Reads micro-batches from a stream.

    With a `group`, each worker has a separate stream. Without one, all workers read the same stream and keep a share.
    """

    def __init__(
        self,
        items: Iterable[Any],
        collate: Collate | None,
        progress: Progress,
        planner: Planner,
        group: WorkerGroup | None,
    ) -> None:
        self.items = items
        self._iterator = iter(items)
        self._collate = collate or default_collate
        self._progress = progress
        self._planner = planner
        self._group = group
        self._stream_count = group.size if group else 1
        self._stream_index = group.rank if group else 0
        self._buffer: list[Any] = []  # items are kept until a later step begins, as this step may be retried
        self._buffer_start = 0  # the index of the buffer's first item in this worker's stream
        self._first_position = 0  # the position of that item in the run's sample stream
        self._item_counts: list[int] = []  # how many items each stream contributes to the planned step
        self._error: Exception | None = None  # the stream's error is raised in `fetch`, where all workers learn of it

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        progress = self._progress
        position = progress.position
        progress.stream_read = progress.stream_read or [0] * self._stream_count
        if len(progress.stream_read) != self._stream_count:
            raise InputError(f"This run has read {len(progress.stream_read)} stream(s). Resume with as many workers.")
        self._item_counts = (
            self._divide_among_streams(batch, self._group) if self._group else [self._fill_buffer(batch)]
        )
        if not any(self._item_counts):
            progress.stream_read = []
            return None
        span = position.span(sum(self._item_counts), None)
        self._first_position = span.start + sum(self._item_counts[: self._stream_index])
        if self._group is None:
            return self._planner.deal(position, span, assignment)
        cuts = [self._planner.cut(count, 1) for count in self._item_counts]
        local = consecutive(self._first_position, cuts[self._stream_index])
        first_number = sum(map(len, cuts[: self._stream_index]))
        return StepPlan(span, sum(map(len, cuts)), list(enumerate(local, first_number)))

    def _divide_among_streams(self, batch: int, group: WorkerGroup) -> list[int]:
        """Return how many items each worker contributes. Longer streams make up for those that have ended."""
        counts = [0] * group.size
        active = list(range(group.size))
        rotation = self._progress.position.samples
        while active and sum(counts) != batch:
            missing = batch - sum(counts)
            wanted = list(counts)
            for index, rank in enumerate(active):
                wanted[rank] += len(part(range(missing), len(active), (index - rotation) % len(active)))
            counts = group.gather(self._fill_buffer(wanted[group.rank]))
            active = [rank for rank in active if counts[rank] == wanted[rank]]
        return counts

    def _fill_buffer(self, count: int) -> int:
        """Buffer the next `count` unconsumed items, and return how many of them exist.

        After an error in the stream, return `count`, so that the step goes ahead and `fetch` raises the error.
        """
        consumed = self._progress.stream_read[self._stream_index] - self._buffer_start
        if consumed < 0:
            self._start_again()
            consumed = self._progress.stream_read[self._stream_index]
        try:
            for _ in itertools.islice(self._iterator, max(0, consumed - len(self._buffer))):
                pass
            self._buffer = self._buffer[consumed:]
            self._buffer_start += consumed
            self._buffer += itertools.islice(self._iterator, max(0, count - len(self._buffer)))
        except Exception as error:
            self._error = self._error or error
        return count if self._error else min(count, len(self._buffer))

    def _start_again(self) -> None:
        """Read the stream from its beginning, since the run has gone back."""
        if isinstance(self.items, Iterator):
            raise InputError(
                "An iterator cannot go back. Call engine.steps() again with a fresh one, or give an iterable whose "
                "`__iter__` starts anew, such as an IterableDataset."
            )
        self._iterator = iter(self.items)
        self._buffer = []
        self._buffer_start = 0

    def fetch(self, positions: Positions) -> Any:
        if self._error:
            raise self._error
        return self._collate([self._buffer[position - self._first_position] for position in positions])

    def commit(self) -> None:
        self._progress.stream_read = [
            read + count for read, count in zip(self._progress.stream_read, self._item_counts, strict=True)
        ]

    def close(self) -> None:
        pass
