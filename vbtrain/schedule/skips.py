"""Describe the positions of the sample stream that a run passes over."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.schedule.order import Positions

MAX_POSITION = 1 << 60  # above any that can be parsed
_FORM = "a list of pairs of positions, like [[4000, 6000]], whose ends are excluded"


@dataclass(frozen=True)
class Skips:
    """A set of positions, as sorted pairs of a start and an excluded end. No two pairs touch."""

    ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, pairs: Iterable[Iterable[int]]) -> "Skips":
        """Return the union of these pairs, which may overlap or be empty."""
        merged: list[tuple[int, int]] = []
        for start, end in sorted(map(tuple, pairs)):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            elif start < end:
                merged.append((start, end))
        return cls(tuple(merged))

    @classmethod
    def parse(cls, value: Any) -> "Skips":
        """Check what a user has given as `skip`."""
        return cls.of(parse_pairs(value))

    def plain(self) -> list[list[int]]:
        return [list(pair) for pair in self.ranges]

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __or__(self, other: "Skips") -> "Skips":
        return Skips.of(self.ranges + other.ranges)

    def __sub__(self, other: "Skips") -> "Skips":
        return Skips.of((run.start, run.stop) for pair in self.ranges for run in other.kept(*pair))

    def within(self, start: int, end: int = MAX_POSITION) -> "Skips":
        return Skips.of((max(first, start), min(last, end)) for first, last in self.ranges)

    def kept(self, start: int, end: int = 2 * MAX_POSITION) -> Iterator[range]:
        """Yield the stretches between `start` and `end` that are not skipped."""
        passed = bisect.bisect_right(self.ranges, start, key=operator.itemgetter(1))
        for first, last in self.ranges[passed:]:
            if first >= end:
                break
            if start < first:
                yield range(start, first)
            start = last
        if start < end:
            yield range(start, end)

    def count_kept(self, start: int, end: int) -> int:
        return sum(map(len, self.kept(start, end)))

    def next_kept(self, start: int, count: int) -> list[range]:
        """Return the stretches that hold the first `count` positions from `start` on that are not skipped."""
        runs = []
        for run in self.kept(start):
            if count <= 0:
                break
            runs.append(run[:count])
            count -= len(run)
        return runs

    def take(self, start: int, count: int) -> Positions:
        """Return the first `count` positions from `start` on that are not skipped."""
        return joined(self.next_kept(start, count))


def joined(runs: list[range]) -> Positions:
    """Return the positions of these stretches, as a range if there is only one."""
    return runs[0] if len(runs) == 1 else tuple(itertools.chain(*runs))


def parse_pairs(value: Any) -> list[list[int]]:
    """Check what a user has given as `skip`, and return its pairs in their order."""
    if not isinstance(value, list | tuple | None):
        raise InputError(f"`skip` is {_FORM}, and not {value!r:.60}.")
    return [_parse_pair(pair) for pair in value or ()]


def _parse_pair(pair: Any) -> list[int]:
    ends = [pair.start, pair.stop] if isinstance(pair, range) and pair.step == 1 else pair
    counts = []
    with suppress(InputError):
        if isinstance(ends, list | tuple):
            counts = [Duration.parse(end, bare="samples") for end in ends]  # which takes 4k and 1e6 too
    if [count.unit for count in counts] != ["samples", "samples"]:
        raise InputError(f"`skip` is {_FORM}, and {pair!r:.60} is no such pair.")
    start, end = (int(count.amount) for count in counts)
    if start >= end:
        raise InputError(f"[{start}, {end}] would skip nothing. The end is excluded, so it must be above the start.")
    return [start, end]


NO_SKIPS = Skips()
