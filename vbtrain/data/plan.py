"""One step's samples as one worker sees them, and what provides them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from vbtrain.schedule.plan import Position, RankAssignment, part

Cut = Callable[[int, int], list[int]]  # from a batch and a number of workers to the sizes of its micro-batches


@dataclass(frozen=True)
class StepPlan:
    span: range  # the whole step's positions in the stream of samples
    micro_batches: int  # over all workers
    own: list[tuple[int, range]]  # this worker's: their numbers and positions

    def split(self, largest: int | None) -> list[tuple[tuple[int, ...], range]]:
        """This worker's micro-batches, each cut further if it is above `largest`, with the keys of their seeds."""
        return [
            ((number, piece) if piece else (number,), part(positions, pieces, piece))
            for number, positions in self.own
            for pieces in [-(-len(positions) // largest) if largest else 1]
            for piece in range(pieces)
        ]


def plan_step(position: Position, span: range, assignment: RankAssignment, cut: Cut) -> StepPlan:
    pieces = consecutive(span.start, cut(len(span), assignment.size))
    return StepPlan(span, len(pieces), [(number, pieces[number]) for number in assignment.share(len(pieces), position)])


def consecutive(start: int, sizes: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=start))))


class Source(Protocol):
    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        """The next step, or None if the data has ended."""

    def fetch(self, positions: range) -> Any: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...
