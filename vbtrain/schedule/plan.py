"""Where a step's samples lie in the stream, and how they are cut into micro-batches and dealt to workers."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the trace it fixes every later step, whatever the workers."""

    step: int = 0
    samples: int = 0
    offset: int = 0  # in the stream of epochs; ahead of `samples` by what `drop` has left unused
    micro_batches: int = 0

    def span(self, batch: int, drop_at: int | None) -> range:
        """The stream positions of the next step. With `drop_at`, a step never crosses an epoch of that length."""
        start = self.offset
        if drop_at and start % drop_at + batch > drop_at:
            start += drop_at - start % drop_at
        return range(start, start + batch)

    def after(self, span: range, micro_batches: int) -> "Position":
        return Position(self.step + 1, self.samples + len(span), span.stop, self.micro_batches + micro_batches)


def count_micro_batches(batch: int, micro: int, workers: int, *, exact: bool, noise: bool) -> int:
    needed = -(-batch // micro)
    if exact:
        return needed
    balanced = -(-max(needed, 2 if noise else 1) // workers) * workers
    return max(needed, min(balanced, batch // 2))


def even_sizes(batch: int, parts: int) -> list[int]:
    size, larger = divmod(batch, parts) if parts else (0, 0)
    return [size + 1] * larger + [size] * (parts - larger)


def micro_batch_sizes(batch: int, micro: int, workers: int, *, exact: bool, noise: bool, few: bool) -> list[int]:
    """With `few`, all but one are multiples of a grain near the root of `micro`, and that one is below two grains."""
    grain = 1 << (micro.bit_length() - 1) // 2 if few else 1
    remainder = min(batch, grain + batch % grain) if batch % grain else 0
    grains = (batch - remainder) // grain
    parts = count_micro_batches(grains, micro // grain, workers, exact=exact, noise=noise and not remainder)
    return [grain * size for size in even_sizes(grains, parts)] + [remainder] * bool(remainder)


def consecutive(start: int, sizes: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=start))))


def part(span: range, parts: int, index: int) -> range:
    """One of `parts` consecutive pieces whose sizes differ by at most one, the larger first."""
    size, larger = divmod(len(span), parts)
    start = span.start + index * size + min(index, larger)
    return range(start, start + size + (index < larger))


@dataclass(frozen=True)
class RankAssignment:
    """A worker's place in one step."""

    rank: int = 0
    size: int = 1
    rotate: bool = False  # deal on from where the last step ended, so that no worker starves
    speeds: tuple[float, ...] = ()  # samples a second of each worker, where shares follow speed
    replicas: int = 0  # that each take a part of the batch, and are dealt to the workers in turn

    def parts(self, span: range) -> list[range]:
        """Of the replicas."""
        sizes = shares_by_speed(len(span), self.speeds) if self.speeds else even_sizes(len(span), self.replicas)
        return consecutive(span.start, sizes)

    def share(self, micro_batches: int, position: Position) -> range:
        """The numbers of this worker's micro-batches."""
        if self.speeds:
            edges = [0, *itertools.accumulate(shares_by_speed(micro_batches, self.speeds))]
            return range(edges[self.rank], edges[self.rank + 1])
        first = (self.rank - position.micro_batches) % self.size if self.rotate else self.rank
        return range(first, micro_batches, self.size)


def shares_by_speed(micro_batches: int, speeds: tuple[float, ...]) -> list[int]:
    """The split with which the last worker finishes soonest."""
    total = sum(speeds)
    shares = [int(micro_batches * speed / total) for speed in speeds]
    for _ in range(micro_batches - sum(shares)):
        shares[min(range(len(speeds)), key=lambda rank: (shares[rank] + 1) / speeds[rank])] += 1
    return shares
