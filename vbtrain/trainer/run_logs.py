"""The three logs that a run appends to: metrics.jsonl, trace.csv and events.jsonl. Nothing here imports torch."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from vbtrain.files import Guard, write_text
from vbtrain.schedule.tracefile import header
from vbtrain.trainer.logs import Log, read_rows, row_position, strict_json, truncate_after


class RunLogs:
    """Writes a run's logs. They are truncated to the step that the run continues from, so no row appears twice."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.is_open = False
        self._traced_steps = 0  # the last step in trace.csv

    def truncate(self, metrics: Path, trace: Path, events: Path, step: int, evaluated: bool) -> None:
        """Drop incomplete rows, and the metrics, batch sizes and live changes after `step`.

        The evaluation of `step` itself is kept only if `evaluated`. Other events than those and rollbacks are kept.
        """
        truncate_after(metrics, step + evaluated / 2, row_position, self._guard)
        truncate_after(events, math.inf, row_position, self._guard)
        _drop_changes_after(events, step, self._guard)
        self._traced_steps = int(truncate_after(trace, step, lambda line: int(line.split(b",")[0]), self._guard))

    def open(self, metrics: Path, trace: Path, events: Path, in_tokens: bool) -> None:
        """Start appending to the files. This creates the metrics file, which marks the folder as holding a run."""
        self._metrics = Log(metrics, self._guard)
        self._trace = Log(trace, self._guard)
        self._events = Log(events, self._guard)
        self.is_open = True
        self._metrics.append("")
        self._trace.append("" if self._traced_steps else header(in_tokens))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._metrics.close()
            self._trace.close()
            self._events.close()

    def append_missing(self, metrics: Path, rows: Sequence[dict[str, Any]]) -> None:
        """Append those of `rows` that come after the last in the file, as its writer was lost before it stored them."""
        last = truncate_after(metrics, math.inf, row_position, self._guard)
        lines = [line for line in map(strict_json, rows) if row_position(line.encode()) > last]
        with closing(Log(metrics, self._guard)) as log:
            log.append("".join(lines))

    def log_row(self, row: dict[str, Any]) -> None:
        """Append a train or eval row to metrics.jsonl."""
        self._metrics.append(strict_json(row))

    def log_batches(self, first: int, steps: int, batch_of: Callable[[int], int]) -> None:
        """Extend trace.csv to `steps` steps, including those that a swarm took without this peer.

        The `first` steps of the run are left out, because their batch sizes are only estimates.
        """
        missing = range(max(first, self._traced_steps), steps)
        self._trace.append("".join(f"{step + 1},{batch_of(step)}\n" for step in missing))
        self._traced_steps = steps

    def log_event(self, kind: str, step: int, **fields: Any) -> None:
        """Append a row to events.jsonl."""
        self._events.append(strict_json({"kind": kind, "step": step, **fields}))


def _drop_changes_after(events: Path, step: int, guard: Guard) -> None:
    """Drop the live changes and rollbacks of later steps.

    A further try of a rollback may name an earlier step. It is dropped with the first, so both return in their order.
    """
    rows = list(read_rows(events))
    kept = []
    has_dropped_rollback = False
    for row in rows:
        is_rollback = row["kind"] == "rollback"
        has_dropped_rollback |= is_rollback and row["step"] > step
        is_later_change = row["kind"] == "change" and row["step"] > step
        if not (is_later_change or (is_rollback and has_dropped_rollback)):
            kept.append(row)
    if len(kept) < len(rows):
        write_text(events, "".join(map(strict_json, kept)), guard)
