"""Measure goodput: the share of a run's time that went into steps that were kept."""

import time
from contextlib import suppress
from typing import Any

from vbtrain.engine.stopwatch import Stopwatch
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import last_row, read_rows


def work_lost_by_restart(folder: RunFolder, step: int, seconds: float, restarted: bool) -> dict[str, Any]:
    """Return the steps and seconds that are lost by continuing from `step`, which ended at `seconds`.

    Call this before the logs are truncated to that step. The downtime counts only after an automatic restart, and not
    when the user resumes a run.
    """
    last = last_row(folder.metrics, "train")
    downtime = 0.0
    if restarted:
        with suppress(OSError):
            downtime = max(0.0, time.time() - folder.metrics.stat().st_mtime)
    redone = max(0, last.get("step", 0) - step)
    lost = downtime + (max(0.0, (last.get("seconds") or 0) - seconds) if redone else 0)
    return {"redone_steps": redone, "lost_seconds": round(lost, 3)}


def goodput(watch: Stopwatch, folder: RunFolder | None) -> dict[str, Any]:
    """Return the summary's fields on restarts, redone steps, lost time and goodput."""
    events = [row for row in read_rows(folder.events) if "lost_seconds" in row] if folder else []
    lost = watch.redone_seconds + sum(event["lost_seconds"] for event in events)
    useful = watch.seconds - watch.redone_seconds
    return {
        "redone_steps": watch.redone + sum(event["redone_steps"] for event in events),
        "restarts": len(events),
        "restarts_from_memory": sum(event.get("from_memory", False) for event in events),
        "lost_seconds": round(lost, 3),
        "goodput": round(useful / (useful + lost), 4) if useful + lost else 1.0,
    }
