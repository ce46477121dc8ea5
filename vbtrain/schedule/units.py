"""Convert durations in steps, epochs, samples or tokens to the unit of a run's schedule."""

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.schedule.timeline import Start, Timeline

if TYPE_CHECKING:
    from vbtrain.schedule.config import DatasetInfo


@dataclass(frozen=True)
class DurationConverter:
    """Converts durations for one data set and one sequence of batch sizes."""

    data_info: "DatasetInfo"
    timeline: Timeline | None  # None if the run chooses its batch sizes as it goes
    start: Start
    adascale_batch: int | None  # on AdaScale's clock: the reference batch, which is what one step stands for

    def to_tokens(self, duration: Duration) -> float:
        """Return the duration in tokens, for a run whose batch is in tokens.

        A step seldom fills its batch exactly, so future steps are measured by planning each one.
        """
        skips = self.start.skips
        if duration.unit != "steps":
            return self.data_info.as_tokens(duration, skips).amount
        timeline = self.timeline
        history = self.start.history
        if self.adascale_batch is not None or timeline is None or duration.amount <= history.steps:
            return self.to_samples(duration)
        tokens = history.samples
        offset = self.start.position.offset
        for step in range(history.steps, int(duration.amount)):
            budget = timeline.samples_before(step + 1) - timeline.samples_before(step)
            span, taken = self.data_info.tokens.take(offset, budget, skips)
            tokens += taken
            offset = span[-1] + 1
        return tokens

    def to_samples(self, duration: Duration) -> float:
        """Return the duration in samples. Steps are converted to the batch's own unit, which may be tokens."""
        amount = duration.amount
        timeline = self.timeline
        if duration.unit == "samples":
            return amount
        if duration.unit == "tokens":
            return amount / (self.data_info.tokens_per_sample or 1)
        if duration.unit == "steps":
            if self.adascale_batch is not None:
                return amount * self.adascale_batch
            if timeline is None and amount <= self.start.history.steps:
                return self.start.history.samples_before(int(amount))
            if timeline is None:
                raise InputError(f"Without a trace '{duration}' has no known length. Give it in samples or epochs.")
            return timeline.samples_before(int(amount))
        size = self.data_info.size
        if size is None:
            raise InputError(f"A stream has no epochs, so '{duration}' has no length. Give it in steps or samples.")
        if self.adascale_batch is not None:
            return amount * (size // self.adascale_batch * self.adascale_batch or size)
        if not (self.data_info.drop and timeline):
            return self.data_info.samples_in(amount, self.start.skips)
        ends = [0, *itertools.islice(timeline.epoch_ends(size), math.ceil(amount))]
        if len(ends) <= math.ceil(amount):  # the trace ends before that many epochs
            return amount * size
        before = timeline.samples_before(ends[-2])
        after = timeline.samples_before(ends[-1])
        return before + (amount - (len(ends) - 2)) * (after - before)
