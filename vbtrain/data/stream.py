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
        self._streams, self._own = (group.size, group.rank) if group else (1, 0)
        self._held: list[Any] = []  # kept until a later step begins, as this one may be redone
        self._held_from = 0
        self._first_position = 0
        self._found: list[int] = []
        self._error: Exception | None = None  # from the stream; raised within the step, where all workers learn of it

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        progress, position = self._progress, self._progress.position
        progress.stream_read = progress.stream_read or [0] * self._streams
        if len(progress.stream_read) != self._streams:
            raise InputError(f"This run has read {len(progress.stream_read)} stream(s). Resume with as many workers.")
        self._found = self._share_out(batch, self._group) if self._group else [self._hold(batch)]
        if not any(self._found):
            progress.stream_read = []
            return None
        span = position.span(sum(self._found), None)
        self._first_position = span.start + sum(self._found[: self._own])
        if self._group is None:
            return self._planner.deal(position, span, assignment)
        cuts = [self._planner.cut(found, 1) for found in self._found]
        own, before = consecutive(self._first_position, cuts[self._own]), sum(map(len, cuts[: self._own]))
        return StepPlan(span, sum(map(len, cuts)), list(enumerate(own, before)))

    def _share_out(self, batch: int, group: WorkerGroup) -> list[int]:
        """How many items each worker gives. Those with more make up for streams that have ended."""
        found, running = [0] * group.size, list(range(group.size))
        turn = self._progress.position.samples
        while running and (missing := batch - sum(found)):
            wanted = list(found)
            for index, rank in enumerate(running):
                wanted[rank] += len(part(range(missing), len(running), (index - turn) % len(running)))
            found = group.gather(self._hold(wanted[group.rank]))
            running = [rank for rank in running if found[rank] == wanted[rank]]
        return found

    def _hold(self, count: int) -> int:
        """Have the next `count` unused items at hand, and say how many there are."""
        passed = self._progress.stream_read[self._own] - self._held_from
        if passed < 0:
            self._start_again()
            passed = self._progress.stream_read[self._own]
        try:
            for _ in itertools.islice(self._iterator, max(0, passed - len(self._held))):
                pass
            self._held, self._held_from = self._held[passed:], self._held_from + passed
            self._held += itertools.islice(self._iterator, max(0, count - len(self._held)))
        except Exception as error:
            self._error = self._error or error
        return count if self._error else min(count, len(self._held))

    def _start_again(self) -> None:
        """Read the stream from its beginning, since the run has gone back."""
        if isinstance(self.items, Iterator):
            raise InputError(
                "An iterator cannot go back. Call engine.steps() again with a fresh one, or give an iterable whose "
                "`__iter__` starts anew, such as an IterableDataset."
            )
        self._iterator = iter(self.items)
        self._held = []
        self._held_from = 0

    def fetch(self, positions: Positions) -> Any:
        if self._error:
            raise self._error
        return self._collate([self._held[position - self._first_position] for position in positions])

    def commit(self) -> None:
        self._progress.stream_read = [
            read + found for read, found in zip(self._progress.stream_read, self._found, strict=True)
        ]

    def close(self) -> None:
        pass
