"""Combine the batch sizes of the completed steps with those that the current trace will give."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError
from vbtrain.schedule.history import BatchHistory
from vbtrain.schedule.plan import Position
from vbtrain.schedule.skips import NO_SKIPS, Skips
from vbtrain.schedule.trace import Trace

MAX_EPOCHS = 1_000_000


@dataclass(frozen=True)
class Start:
    """The state of a run at the moment when its durations are resolved."""

    history: BatchHistory = field(default_factory=BatchHistory)
    position: Position = field(default_factory=Position)
    shift: int = 0  # add this to a step to get its row in the source trace
    workers: int = 1
    skips: Skips = NO_SKIPS


class Timeline:
    """The batch size of every step of a run, past and future, with the same queries as a `Trace`.

    With `keep_at`, each epoch of that length ends with a step that takes only the remaining samples.
    """

    def __init__(self, source: Trace, start: Start, keep_at: int | None = None) -> None:
        self._source = source
        self._history = start.history
        self._shift = start.shift
        self._keep_at = keep_at
        self._step = start.position.step
        self._samples = start.position.samples
        self.steps = None if source.steps is None else max(self._step, source.steps - start.shift)
        self._offset = start.position.offset
        self._skips = start.skips
        self._epoch_starts = [self._step]  # the current step, then the first step of each later epoch; grown on demand

    def _source_samples_before(self, step: int) -> int:
        return self._source.samples_before(step + self._shift)

    def _samples_until_epoch(self, epoch: int) -> int:
        """Return the number of samples from the current step to `_epoch_starts[epoch]`."""
        if not (epoch and self._keep_at):
            return 0
        return self._skips.count_kept(self._offset, (self._offset // self._keep_at + epoch) * self._keep_at)

    def _epoch_start(self, epoch: int) -> int:
        """Return the first step of an epoch, counting epochs from the current one."""
        if epoch > MAX_EPOCHS:
            raise InputError(f"`epoch_end: keep` is for at most {MAX_EPOCHS:,} epochs. Stop sooner, or use `carry`.")
        source = self._source
        starts = self._epoch_starts
        while len(starts) <= epoch:
            known = len(starts)
            end = (
                self._source_samples_before(starts[-1])
                + self._samples_until_epoch(known)
                - self._samples_until_epoch(known - 1)
            )
            # Beyond the end of a trace, its last batch size is assumed to continue.
            beyond = -(-(end - source.total) // int(source.sizes[-1])) if source.steps and end > source.total else 0
            starts.append(source.steps_to_reach(end) + beyond - self._shift)
        return starts[epoch]

    def samples_before(self, step: int) -> int:
        """Return the number of samples in the first `step` steps."""
        if step < self._step:
            return self._history.samples_before(step)
        while self._keep_at and self._epoch_starts[-1] <= step:
            self._epoch_start(len(self._epoch_starts))
        epoch = bisect.bisect_right(self._epoch_starts, step) - 1
        return (
            self._samples
            + self._samples_until_epoch(epoch)
            + self._source_samples_before(step)
            - self._source_samples_before(self._epoch_starts[epoch])
        )

    def size(self, step: int) -> int | None:
        """Return a step's batch size, or None if the run has ended by then."""
        if self.steps is not None and step >= self.steps:
            return None
        if step >= self._step and not self._keep_at:
            return self._source.size(step + self._shift)
        return self.samples_before(step + 1) - self.samples_before(step)

    def steps_to_reach(self, samples: int) -> int:
        """Return the fewest steps that take at least `samples`, or all steps if they take fewer."""
        if samples <= self._samples:
            return self._history.steps_within(samples - 1) + 1 if samples > 0 else 0
        epoch = 0
        if self._keep_at:
            end = self._skips.next_kept(self._offset, samples - self._samples)[-1].stop
            epoch = end // self._keep_at - self._offset // self._keep_at
        source_samples = (
            self._source_samples_before(self._epoch_start(epoch))
            + samples
            - self._samples
            - self._samples_until_epoch(epoch)
        )
        return max(self._step, self._source.steps_to_reach(source_samples) - self._shift)

    def epoch_ends(self, dataset_size: int) -> Iterator[int]:
        """Yield the number of completed steps at the end of each epoch, under `epoch_end: drop`."""
        step = 0
        for first in itertools.count(0, dataset_size):
            if step == self.steps:
                return
            kept = self._skips.count_kept(first, first + dataset_size)
            limit = self.samples_before(step) + kept
            end = self.steps_to_reach(limit)
            if self.samples_before(end) > limit:
                end -= 1
            step = max(step + 1, end) if kept == dataset_size else end  # skips may leave too few for a step
            yield step

    def cut(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return a copy of `sizes` with each epoch's last step shortened. The run must not have begun."""
        self.samples_before(len(sizes))  # extends `_epoch_starts` far enough
        sizes = sizes.copy()
        for start in self._epoch_starts[1 : bisect.bisect_right(self._epoch_starts, len(sizes))]:
            sizes[start - 1] = self.size(start - 1) or 0
        return sizes
