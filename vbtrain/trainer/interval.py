"""Decides when a periodic job, such as saving or evaluating, is due."""

import math
import time
from collections.abc import Callable

from vbtrain.comm.stats import Votes
from vbtrain.duration import Duration
from vbtrain.schedule.progress import Progress


class Interval:
    """The period of a job, in steps, samples, tokens, epochs or seconds.

    All workers count the first four alike. Their clocks differ, so a period in seconds is decided by a vote.
    """

    def __init__(self, name: str, progress: Progress, every: Callable[[], Duration], starts: dict[str, float]) -> None:
        """`name` is the interval's key in the config. `every` returns its length, which may change during the run.

        `starts` records when each interval's present period began. It may have done so in an earlier group of workers.
        """
        self._name = name
        self._progress = progress
        self._every = every
        self._starts = starts
        starts.setdefault(name, time.monotonic())
        self.begin_step()

    def restart(self) -> None:
        """Start a new period now."""
        self._starts[self._name] = time.monotonic()
        self.begin_step()

    def begin_step(self) -> None:
        """Record the count before a step, so that steps which a swarm took without this peer make nothing due."""
        self._count_before_step = self._count()

    def _count(self) -> int:
        """Return the number of whole periods that the run has completed, or 0 for a period in seconds."""
        every = self._every()
        if every.unit == "seconds":
            return 0
        done = getattr(self._progress, "step" if every.unit == "steps" else every.unit)
        return math.floor(done / every.amount + 1e-9)

    def votes(self) -> Votes:
        """Return a vote for the job if its period is in seconds and has elapsed on this worker's clock."""
        every = self._every()
        elapsed = every.unit == "seconds" and time.monotonic() - self._starts[self._name] >= every.amount
        return {self._name: 1} if elapsed else {}

    def crossed(self) -> bool:
        """Return whether the run has completed a counted period since `begin_step`."""
        return self._count() > self._count_before_step

    def take(self, votes: Votes) -> bool:
        """Return whether the job is due, by the agreed votes or by count. If it is, start a new period."""
        due = self._name in votes or self.crossed()
        if due:
            self.restart()
        return due
