"""Steps from an iterable of unknown length."""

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
    """With a `group`, each of its workers has a stream of its own. Without, all read the same and keep a share."""

    def __init__(
        self,
        items: Iterable[Any],
        collate: Collate | None,
        progress: Progress,
        planner: Planner,
        group: WorkerGroup | None,
    ) -> None:
        self.items = items
        self._iterator, self._collate = iter(items), collate or default_collate
        self._progress, self._planner, self._group = progress, planner, group
        self._stream_count, self._stream_index = (group.size, group.rank) if group else (1, 0)
        self._buffer: list[Any] = []  # kept until a later step begins, as this one may be redone
        self._buffer_start = 0
        self._first_position = 0
        self._item_counts: list[int] = []
        self._error: Exception | None = None  # from the stream; raised within the step, where all workers learn of it

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        progress, position = self._progress, self._progress.position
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
        cuts = [self._planner.cut(found, 1) for found in self._item_counts]
        own, before = (
            consecutive(self._first_position, cuts[self._stream_index]),
            sum(map(len, cuts[: self._stream_index])),
        )
        return StepPlan(span, sum(map(len, cuts)), list(enumerate(own, before)))

    def _divide_among_streams(self, batch: int, group: WorkerGroup) -> list[int]:
        """How many items each worker gives. Those with more make up for streams that have ended."""
        counts, active = [0] * group.size, list(range(group.size))
        rotation = self._progress.position.samples
        while active and (missing := batch - sum(counts)):
            wanted = list(counts)
            for index, rank in enumerate(active):
                wanted[rank] += len(part(range(missing), len(active), (index - rotation) % len(active)))
            counts = group.gather(self._fill_buffer(wanted[group.rank]))
            active = [rank for rank in active if counts[rank] == wanted[rank]]
        return counts

    def _fill_buffer(self, count: int) -> int:
        """Have the next `count` unused items at hand, and say how many there are."""
        consumed = self._progress.stream_read[self._stream_index] - self._buffer_start
        if consumed < 0:
            self._start_again()
            consumed = self._progress.stream_read[self._stream_index]
        try:
            for _ in itertools.islice(self._iterator, max(0, consumed - len(self._buffer))):
                pass
            self._buffer, self._buffer_start = self._buffer[consumed:], self._buffer_start + consumed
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
            read + found for read, found in zip(self._progress.stream_read, self._item_counts, strict=True)
        ]

    def close(self) -> None:
        pass
