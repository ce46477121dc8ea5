"""Locate a step's samples in the sample stream, split them into micro-batches and assign those to workers."""

import itertools
from dataclasses import dataclass

from vbtrain.schedule.order import Positions
from vbtrain.schedule.skips import NO_SKIPS, Skips


@dataclass(frozen=True)
class Position:
    """The point that a run has reached. Together with the trace it determines all later steps, for any workers."""

    step: int = 0
    samples: int = 0
    offset: int = 0  # in the sample stream; exceeds `samples` by what `skip` and `epoch_end: drop` have left out
    micro_batches: int = 0

    def span(self, batch: int, drop_at: int | None, skips: Skips = NO_SKIPS) -> Positions:
        """Return the next step's stream positions. With `drop_at`, a step never crosses an epoch of that length."""
        span = skips.take(self.offset, batch)
        while drop_at and batch <= drop_at and span[0] // drop_at != span[-1] // drop_at:
            span = skips.take((span[0] // drop_at + 1) * drop_at, batch)
        return span

    def after(self, span: Positions, micro_batches: int) -> "Position":
        """Return the position after a step that consumed `span`."""
        return Position(self.step + 1, self.samples + len(span), span[-1] + 1, self.micro_batches + micro_batches)


def count_micro_batches(batch: int, micro: int, workers: int, *, exact: bool, noise: bool) -> int:
    """Return the number of micro-batches for a batch, so that none is larger than `micro`.

    Outside exact mode the number is raised to 2 if `noise` is measured, and then to a multiple of `workers`, but only
    as far as every micro-batch keeps two samples.
    """
    needed = -(-batch // micro)
    if exact:
        return needed
    balanced = -(-max(needed, 2 if noise else 1) // workers) * workers
    return max(needed, min(balanced, batch // 2))


def even_sizes(batch: int, parts: int) -> list[int]:
    """Split `batch` into `parts` sizes that differ by at most one, the larger first."""
    size, larger = divmod(batch, parts) if parts else (0, 0)
    return [size + 1] * larger + [size] * (parts - larger)


def micro_batch_sizes(batch: int, micro: int, workers: int, *, exact: bool, noise: bool, few: bool) -> list[int]:
    """Return the sizes of a batch's micro-batches.

    `few` limits the number of distinct sizes. All but one are then multiples of a grain, a power of two near the square
    root of `micro`, and the remaining one is smaller than two grains.
    """
    grain = 1 << ((micro.bit_length() - 1) // 2) if few else 1
    remainder = min(batch, grain + batch % grain) if batch % grain else 0
    grains = (batch - remainder) // grain
    parts = count_micro_batches(grains, micro // grain, workers, exact=exact, noise=noise and not remainder)
    sizes = [grain * size for size in even_sizes(grains, parts)]
    if remainder:
        sizes.append(remainder)
    return sizes


def consecutive(start: int, sizes: list[int]) -> list[range]:
    """Return adjacent ranges of the given sizes, beginning at `start`."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=start))))


def pieces(span: Positions, sizes: list[int]) -> list[Positions]:
    """Cut `span` into adjacent pieces of the given sizes."""
    return [span[cut.start : cut.stop] for cut in consecutive(0, sizes)]


def part(span: range, parts: int, index: int) -> range:
    """Return piece `index` of `parts` consecutive pieces of `span`, whose sizes differ by at most one, larger first."""
    size, larger = divmod(len(span), parts)
    start = span.start + index * size + min(index, larger)
    return range(start, start + size + (index < larger))


@dataclass(frozen=True)
class RankAssignment:
    """A worker's rank in one step, and the rule by which that step's work is divided."""

    rank: int = 0
    size: int = 1
    rotate: bool = False  # continue the round-robin where the last step ended, so that every worker gets work
    speeds: tuple[float, ...] = ()  # each worker's samples per second, if the work is split by speed
    replicas: int = 0  # model replicas that each take a part of the batch; they are assigned to workers round-robin

    def parts(self, span: Positions) -> list[Positions]:
        """Split a step's span into one part for each replica."""
        sizes = shares_by_speed(len(span), self.speeds) if self.speeds else even_sizes(len(span), self.replicas)
        return pieces(span, sizes)

    def share(self, micro_batches: int, position: Position) -> range:
        """Return the indices of this worker's micro-batches."""
        if self.speeds:
            edges = [0, *itertools.accumulate(shares_by_speed(micro_batches, self.speeds))]
            return range(edges[self.rank], edges[self.rank + 1])
        first = (self.rank - position.micro_batches) % self.size if self.rotate else self.rank
        return range(first, micro_batches, self.size)


def shares_by_speed(micro_batches: int, speeds: tuple[float, ...]) -> list[int]:
    """Return the number of micro-batches for each worker with which the last one finishes soonest."""
    total = sum(speeds)
    shares = [int(micro_batches * speed / total) for speed in speeds]
    for _ in range(micro_batches - sum(shares)):
        shares[min(range(len(speeds)), key=lambda rank: (shares[rank] + 1) / speeds[rank])] += 1
    return shares
