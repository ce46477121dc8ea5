"""The batches that a run has taken."""

import bisect
import itertools
from collections.abc import Iterable, Sequence


class Past:
    """Kept as runs of equal batches. Steps are counted from 0."""

    def __init__(self, runs: Iterable[Sequence[int]] = (), steps: int = 0) -> None:
        """`runs` has the first step and the batch of each."""
        self._starts: list[int] = []
        self._sizes: list[int] = []
        self._before: list[int] = []
        self.steps = self.samples = 0
        for (start, size), (stop, _) in itertools.pairwise([*runs, (steps, 0)]):
            self.append(size, stop - start)

    def append(self, size: int, steps: int = 1) -> None:
        if steps and (not self._sizes or self._sizes[-1] != size):
            self._starts.append(self.steps)
            self._sizes.append(size)
            self._before.append(self.samples)
        self.steps += steps
        self.samples += steps * size

    @classmethod
    def of(cls, sizes: Iterable[int]) -> "Past":
        past = cls()
        for size in sizes:
            past.append(size)
        return past

    def runs(self) -> list[list[int]]:
        return list(map(list, zip(self._starts, self._sizes, strict=True)))

    def size(self, step: int) -> int:
        return self._sizes[bisect.bisect_right(self._starts, step) - 1]

    def samples_before(self, step: int) -> int:
        run = bisect.bisect_right(self._starts, step) - 1
        return self._before[run] + (step - self._starts[run]) * self._sizes[run] if step else 0

    def steps_within(self, samples: int) -> int:
        """The most steps that took no more than `samples`, which are fewer than all."""
        run = bisect.bisect_right(self._before, samples) - 1
        return self._starts[run] + (samples - self._before[run]) // self._sizes[run]
