"""When a periodic job is due."""

import math
import time

from vbtrain.comm.stats import Votes
from vbtrain.engine.state import TrainingState
from vbtrain.schedule.duration import Duration


class Interval:
    """Steps, samples, tokens and epochs are counted alike everywhere. Clocks differ, so time is put to a vote."""

    def __init__(self, name: str, state: TrainingState) -> None:
        """`name` is its key in the config."""
        self._name, self._steering, self._progress = name, state.steering, state.progress
        self.restart()

    @property
    def _every(self) -> Duration:
        return self._steering.intervals[self._name]

    def restart(self) -> None:
        self._since = time.monotonic()
        self.begin_step()

    def begin_step(self) -> None:
        """Steps that a swarm took without this peer make nothing due."""
        self._before = self._count()

    def _count(self) -> int:
        unit = self._every.unit
        done = 0 if unit == "seconds" else getattr(self._progress, "step" if unit == "steps" else unit)
        return math.floor(done / self._every.amount + 1e-9)

    def votes(self) -> Votes:
        late = self._every.unit == "seconds" and time.monotonic() - self._since >= self._every.amount
        return {self._name: 1} if late else {}

    def crossed(self) -> bool:
        return self._count() > self._before

    def take(self, votes: Votes) -> bool:
        if due := self._name in votes or self.crossed():
            self.restart()
        return due
