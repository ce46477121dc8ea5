"""Record the batch sizes of the completed steps."""

import bisect
from array import array

import numpy as np
from numpy.typing import ArrayLike, NDArray


class BatchHistory:
    """The batch sizes of the completed steps, run-length encoded. Steps are counted from 0."""

    def __init__(self, runs: ArrayLike = (), steps: int = 0) -> None:
        """Build the record of `steps` steps from `runs`, which are pairs of a first step and a batch size."""
        starts, sizes = np.array(runs, np.int64).reshape(-1, 2).T
        lengths = np.diff(starts, append=steps)
        totals = np.cumsum(sizes * lengths)
        nonempty = lengths > 0
        self._starts = array("q", starts[nonempty].tobytes())
        self._sizes = array("q", sizes[nonempty].tobytes())
        self._samples_before_run = array("q", (totals - sizes * lengths)[nonempty].tobytes())
        self.steps = int(lengths.sum())
        self.samples = int(totals[-1]) if len(totals) else 0

    def append(self, size: int) -> None:
        if not self._sizes or self._sizes[-1] != size:
            self._starts.append(self.steps)
            self._sizes.append(size)
            self._samples_before_run.append(self.samples)
        self.steps += 1
        self.samples += size

    @classmethod
    def of(cls, sizes: ArrayLike) -> "BatchHistory":
        """Build the record from one batch size per step."""
        sizes = np.asarray(sizes, np.int64)
        starts = np.flatnonzero(np.diff(sizes, prepend=-1))
        return cls(np.stack([starts, sizes[starts]], 1), len(sizes))

    def runs(self) -> NDArray[np.int64]:
        """Return the first step and the batch size of each run of equal batches."""
        return np.stack([np.array(self._starts), np.array(self._sizes)], 1)

    def size(self, step: int) -> int:
        return self._sizes[bisect.bisect_right(self._starts, step) - 1]

    def samples_before(self, step: int) -> int:
        run = bisect.bisect_right(self._starts, step) - 1
        return self._samples_before_run[run] + (step - self._starts[run]) * self._sizes[run] if step else 0

    def steps_within(self, samples: int) -> int:
        """Return the most steps that together took at most `samples`, which must be less than the total."""
        run = bisect.bisect_right(self._samples_before_run, samples) - 1
        return self._starts[run] + (samples - self._samples_before_run[run]) // self._sizes[run]
