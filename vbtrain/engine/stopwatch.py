"""Measures where a run's time goes."""

import time
from collections.abc import Mapping
from typing import Any

PHASES = ("data", "compute", "sync", "update")


class Stopwatch:
    """Counts seconds by phase. Each `lap` adds the time since the lap before it to one phase."""

    def __init__(self) -> None:
        self.phases = dict.fromkeys(PHASES, 0.0)
        self.seconds = 0.0
        self.redone = 0  # tries at a step that did not commit
        self.redone_seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self._mark = time.perf_counter()
        self._split = self._busy_and_overhead()
        self._try_began = self.seconds

    def end_try(self, committed: bool) -> None:
        if not committed:
            self.redone += 1
            self.redone_seconds += self.seconds - self._try_began
        self._try_began = self.seconds

    def lap(self, phase: str | None) -> None:
        now = time.perf_counter()
        lap = now - self._mark
        self._mark = now
        self.seconds += lap
        if phase is None:  # between steps
            self._try_began = self.seconds
        if phase:
            self.phases[phase] += lap

    def split(self) -> tuple[float, float]:
        """Return the seconds since the last call spent on data and compute, and those spent on sync and update."""
        before = self._split
        self._split = self._busy_and_overhead()
        return self._split[0] - before[0], self._split[1] - before[1]

    def _busy_and_overhead(self) -> tuple[float, float]:
        return self.phases["data"] + self.phases["compute"], self.phases["sync"] + self.phases["update"]

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "phases": dict(self.phases), "redone": [self.redone, self.redone_seconds]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seconds = state["seconds"]
        self.phases = dict(state["phases"])
        self.redone, self.redone_seconds = state.get("redone", (0, 0.0))
