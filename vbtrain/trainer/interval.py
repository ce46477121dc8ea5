"""When a periodic job is due."""

import math
import time
from collections.abc import Callable

from vbtrain.comm.stats import Votes
from vbtrain.duration import Duration
from vbtrain.schedule.progress import Progress


class Interval:
    """Steps, samples, tokens and epochs are counted alike everywhere. Clocks differ, so time is put to a vote."""

    def __init__(self, name: str, progress: Progress, every: Callable[[], Duration]) -> None:
        """`name` is its key in the config. `every` returns its length, which may change while the run trains."""
        self._name, self._progress, self._every = name, progress, every
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()
        self.begin_step()

    def begin_step(self) -> None:
        """Steps that a swarm took without this peer make nothing due."""
        self._before = self._count()

    def _count(self) -> int:
        every = self._every()
        if every.unit == "seconds":
            return 0
        done = getattr(self._progress, "step" if every.unit == "steps" else every.unit)
        return math.floor(done / every.amount + 1e-9)

    def votes(self) -> Votes:
        every = self._every()
        late = every.unit == "seconds" and time.monotonic() - self._since >= every.amount
        return {self._name: 1} if late else {}

    def crossed(self) -> bool:
        return self._count() > self._before

    def take(self, votes: Votes) -> bool:
        if due := self._name in votes or self.crossed():
            self.restart()
        return due
