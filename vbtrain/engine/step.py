"""One step as the user's loop sees it: its micro-batches, and then its report."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from vbtrain.data.sources import StepPlan
from vbtrain.errors import UsageError
from vbtrain.schedule.plan import part

Enter = Callable[[tuple[int, ...], range], AbstractContextManager[Any]]  # from a seed's key and positions to a batch
PHASES = ("data", "compute", "sync", "update")


@dataclass
class Stopwatch:
    """Seconds by phase. Each `lap` books the time since the one before."""

    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    seconds: float = 0.0
    _mark: float = field(default_factory=time.perf_counter)

    def restart(self) -> None:
        self._mark = time.perf_counter()

    def lap(self, phase: str | None) -> None:
        now = time.perf_counter()
        lap, self._mark = now - self._mark, now
        self.seconds += lap
        if phase:
            self.phases[phase] += lap

    @property
    def busy(self) -> float:
        return self.phases["data"] + self.phases["compute"]

    @property
    def overhead(self) -> float:
        return self.phases["sync"] + self.phases["update"]


class Report(dict[str, Any]):
    """The fields of a train row in metrics.jsonl, as keys and as attributes.

    `committed` is false for a step that will be yielded again; its loss and rate are then NaN.
    """

    committed = True

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Step:
    """Iterating over a step yields this worker's micro-batches. There may be none."""

    def __init__(self, number: int, plan: StepPlan, largest: int | None, enter: Enter) -> None:
        self.number, self.batch_size = number, len(plan.span)
        self._plan = plan
        self._pieces = [
            ((index, piece) if piece else (index,), part(positions, pieces, piece))
            for index, positions in plan.own
            for pieces in [-(-len(positions) // largest) if largest else 1]
            for piece in range(pieces)
        ]
        self._yielded = 0
        self._iterator = self._iterate(enter)
        self._started = False

    def __len__(self) -> int:
        return len(self._pieces)

    def __iter__(self) -> Iterator[Any]:
        if self._started:
            raise UsageError(
                "A step's micro-batches can be iterated once. Call engine.update() and take the next step."
            )
        self._started = True
        return self._iterator

    def _iterate(self, enter: Enter) -> Generator[Any, None, None]:
        for key, positions in self._pieces:
            with enter(key, positions) as batch:
                self._yielded += 1
                yield batch
