"""How much of a run's time went into steps that count."""

import time
from contextlib import suppress
from typing import Any

from vbtrain.engine.stopwatch import Stopwatch
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import last_row, read_rows


def loss_by_restart(folder: RunFolder, step: int, seconds: float, restarted: bool) -> dict[str, Any]:
    """For the event of going on from `step`, before the logs are cut there. A pause of the user's is no loss."""
    last, pause = last_row(folder.metrics, "train"), 0.0
    with suppress(OSError):
        pause = max(0.0, time.time() - folder.metrics.stat().st_mtime) if restarted else 0.0
    redone = max(0, last.get("step", 0) - step)
    lost = pause + (max(0.0, (last.get("seconds") or 0) - seconds) if redone else 0)
    return {"redone_steps": redone, "lost_seconds": round(lost, 3)}


def goodput(watch: Stopwatch, folder: RunFolder | None) -> dict[str, Any]:
    """The summary's fields."""
    events = [row for row in read_rows(folder.events) if "lost_seconds" in row] if folder else []
    lost = watch.redone_seconds + sum(event["lost_seconds"] for event in events)
    useful = watch.seconds - watch.redone_seconds
    return {
        "redone_steps": watch.redone + sum(event["redone_steps"] for event in events),
        "restarts": len(events),
        "lost_seconds": round(lost, 3),
        "goodput": round(useful / (useful + lost), 4) if useful + lost else 1.0,
    }
