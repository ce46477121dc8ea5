"""The batches that a trace gives under `epoch_end: keep`, where the last step of each epoch takes what is left."""

import bisect

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError
from vbtrain.schedule.trace import Trace

MAX_EPOCHS = 1_000_000


class KeptTrace:
    """It has the same steps as the trace, and the same arithmetic."""

    def __init__(self, trace: Trace, dataset_size: int) -> None:
        self._trace, self._size, self.steps = trace, dataset_size, trace.steps
        self._starts = [0]  # the first step of each epoch so far

    def _start(self, epoch: int) -> int:
        if epoch > MAX_EPOCHS:
            raise InputError(
                f"`epoch_end: keep` is for at most {MAX_EPOCHS:,} epochs. Shorten the run, or use `carry`."
            )
        trace, starts = self._trace, self._starts
        while len(starts) <= epoch:
            end = trace.samples_before(starts[-1]) + self._size
            # Past a trace's end, its last row is taken to hold.
            beyond = -(-(end - trace.total) // int(trace.sizes[-1])) if trace.steps and end > trace.total else 0
            starts.append(trace.steps_to_reach(end) + beyond)
        return starts[epoch]

    def samples_before(self, step: int) -> int:
        while self._starts[-1] <= step:
            self._start(len(self._starts))
        epoch = bisect.bisect_right(self._starts, step) - 1
        return epoch * self._size + self._trace.samples_before(step) - self._trace.samples_before(self._starts[epoch])

    def size(self, step: int) -> int | None:
        return None if self._trace.size(step) is None else self.samples_before(step + 1) - self.samples_before(step)

    def steps_to_reach(self, samples: int) -> int:
        epoch, rest = divmod(samples, self._size)
        return self._trace.steps_to_reach(self._trace.samples_before(self._start(epoch)) + rest)

    def cut(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """The trace's first sizes, with the short steps in their places."""
        self.samples_before(len(sizes))
        sizes = sizes.copy()
        for start in self._starts[1 : bisect.bisect_right(self._starts, len(sizes))]:
            sizes[start - 1] = self.size(start - 1) or 0
        return sizes
