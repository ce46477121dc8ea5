"""Read steps from an iterable of unknown length."""

import logging
from collections.abc import Iterable
from typing import Any

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Collate, Collator
from vbtrain.data.copies import begin_alike, checksum, require_same_stream, sketch
from vbtrain.data.plan import Planner, StepPlan
from vbtrain.data.reader import PrefetchingReader, StreamReader
from vbtrain.devices.base import seed_host
from vbtrain.errors import InputError
from vbtrain.schedule.order import Positions, derive_seed
from vbtrain.schedule.plan import RankAssignment, consecutive, part
from vbtrain.schedule.progress import Progress

log = logging.getLogger(__name__)

_ITEMS_TO_SHOW_COPIES = 8
_NOT_REPEATED = (
    "Item {index:,} of the stream is not the one that this run read there before. If the data is unchanged, its order "
    "comes from the time, the process, a set or a folder listing, and some samples will be seen twice and others never."
)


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
        self._reader: StreamReader | PrefetchingReader | None = None
        self._buffer: list[Any] = []  # items are kept until a later step begins, as this step may be retried
        self._buffer_start = 0  # the index of the buffer's first item in this worker's stream
        self._first_position = 0  # the position of that item in the run's sample stream
        self._item_counts: list[int] = []  # how many items each stream contributes to the planned step
        self._error: Exception | None = None  # the stream's error is raised in `fetch`, where all workers learn of it

    @property
    def _stream_index(self) -> int:
        return 0 if self._shared else self._group.rank

    def peek(self, count: int) -> list[Any]:
        """Return up to `count` of this worker's next items, which the next step still gets. All workers call this."""
        self._settle_sharing()
        self._fill_buffer(count)
        return self._buffer[:count]

    def _settle_sharing(self) -> None:
        """Decide whether the workers read one stream, and check that the run has read as many as there are."""
        progress = self._progress
        if not self._shared and not any(progress.stream_read):
            self._share_if_copies()
        elif not self._shared and len(progress.stream_read) == 1:  # an earlier launch found them to be copies
            self._shared = True
        stream_count = 1 if self._shared else self._group.size
        progress.stream_read = progress.stream_read if any(progress.stream_read) else [0] * stream_count
        if len(progress.stream_read) != stream_count:
            raise InputError(f"This run has read {len(progress.stream_read)} stream(s). Resume with as many workers.")

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        progress = self._progress
        position = progress.position
        self._settle_sharing()
        self._item_counts = [self._fill_buffer(batch)] if self._shared else self._divide_among_streams(batch)
        if self._shared and self._group.size > 1:
            items = None if self._error else self._buffer[: self._item_counts[0]]
            require_same_stream(self._group, items, self._buffer_start)
        if not any(self._item_counts):
            progress.stream_read = []
            return None
        span = position.span(sum(self._item_counts), None)
        self._first_position = span.start + sum(self._item_counts[: self._stream_index])
        if self._shared:
            return self._planner.deal(position, span, assignment)
        cuts = [self._planner.cut(count, 1) for count in self._item_counts]
        local = consecutive(self._first_position, cuts[self._stream_index])
        first_number = sum(map(len, cuts[: self._stream_index]))
        return StepPlan(span, sum(map(len, cuts)), list(enumerate(local, first_number)))

    def _share_if_copies(self) -> None:
        """Share streams that begin alike on all workers, since every sample would otherwise be seen on each."""
        self._progress.stream_read = [0] * self._group.size
        self._fill_buffer(_ITEMS_TO_SHOW_COPIES)
        if begin_alike(self._group, self._buffer) and self._reader:
            log.info("The workers' streams begin with the same items, so they are read as one shared stream.")
            self._shared = True
            self._reader.share()

    def _divide_among_streams(self, batch: int) -> list[int]:
        """Return how many items each worker contributes. Longer streams make up for those that have ended."""
        group = self._group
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
        reader = self._reader or self._open_reader()
        start = self._progress.stream_read[self._stream_index]
        if start < self._buffer_start:  # the run has gone back
            reader.rewind()
            self._buffer = []
            self._buffer_start = 0
        try:
            unread = start - self._buffer_start - len(self._buffer)
            self._buffer = self._buffer[start - self._buffer_start :]
            self._buffer_start = start
            if unread > 0:  # the run has been resumed, or has caught up with a swarm
                reader.skip(unread - 1)
                self._check_repeats(reader.take(1))
            self._buffer += reader.take(max(0, count - len(self._buffer)))
        except Exception as error:
            self._error = self._error or error
        return count if self._error else min(count, len(self._buffer))

    def _open_reader(self) -> StreamReader | PrefetchingReader:
        start = self._progress.samples - sum(self._progress.stream_read)
        reader = StreamReader(self.items, self._seed, start, None if self._shared else self._group.rank)
        self._reader = PrefetchingReader(reader, self._group.timeout) if self._prefetch else reader
        return self._reader

    def _check_repeats(self, last_skipped: list[Any]) -> None:
        """Warn if the last item that was skipped is not the last that the run has used.

        This is no error, because the data may have been changed on purpose, and the run could then never go on.
        """
        recorded = self._progress.last_stream_item
        if recorded and self._stream_index == 0 and [checksum(sketch(item)) for item in last_skipped] != [recorded]:
            log.warning(_NOT_REPEATED.format(index=self._buffer_start - 1))

    def fetch(self, positions: Positions) -> Any:
        if self._error:
            raise self._error
        seed = derive_seed("stream's batch", self._seed, positions[0])
        seed_host(seed)
        return self._collator([self._buffer[position - self._first_position] for position in positions], seed)

    @property
    def items_read(self) -> list[Any]:
        """The items that this worker has read for the planned step."""
        return self._buffer

    def commit(self) -> None:
        progress = self._progress
        progress.stream_read = [
            read + count for read, count in zip(progress.stream_read, self._item_counts, strict=True)
        ]
        if self._stream_index == 0 and self._buffer and self._item_counts[0]:
            progress.last_stream_item = checksum(sketch(self._buffer[self._item_counts[0] - 1]))

    def close(self) -> None:
        if isinstance(self._reader, PrefetchingReader):
            self._reader.close()
