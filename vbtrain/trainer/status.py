"""Read the status of a run, live or not, from its folder. Nothing here imports torch or writes a file."""

import socket
from typing import Any

from vbtrain.buckets.local import url_of
from vbtrain.buckets.pull import pull
from vbtrain.errors import InputError
from vbtrain.trainer.control import BEAT_SECONDS, Mailbox, is_locked
from vbtrain.trainer.folder import RunFolder, read_summary
from vbtrain.trainer.logs import last_row, read_rows

# A lock taken on another host may not be visible here, so a run there is live while its heartbeat is this recent.
_SILENT_SECONDS = 10 * BEAT_SECONDS
# A run that holds its lock counts as frozen once its heartbeat is this old.
_FROZEN_SECONDS = 120.0


def is_live(folder: RunFolder) -> bool:
    """Return whether the run is in progress, judging by its locks and its heartbeat.

    A run in a bucket is judged by its lease, and its local copy is brought up to date.
    """
    if url_of(folder.path):
        index, version = pull(folder.path) or (None, None)
        return bool(index and version and index.is_held(version))
    mailbox = Mailbox(folder.path)
    beat = mailbox.last_beat()
    if is_locked(folder.lock) or mailbox.has_launcher:
        return beat is None or beat["age"] < _FROZEN_SECONDS or not is_locked(folder.lock)
    return bool(beat and beat["host"] != socket.gethostname() and beat["age"] < _SILENT_SECONDS)


def read_status(folder: RunFolder) -> dict[str, Any]:
    """Return the fields that `vbtrain status` shows."""
    live = is_live(folder)  # checked first, as a run writes its summary before it releases its lock
    if not (live or folder.holds_run):
        raise InputError(f"{folder.path} holds no run, or none yet. Name a run's `output` folder.")
    summary = {} if live else read_summary(folder)
    row = last_row(folder.metrics, "train")
    evaluation = last_row(folder.metrics, "eval")
    events = list(read_rows(folder.events))
    beat = Mailbox(folder.path).last_beat() or {}
    worker_counts = [len(event["members"]) if "members" in event else event.get("workers") for event in events]
    return {
        "status": "running" if live else summary.get("status", "lost"),
        "step": row.get("step", summary.get("steps", 0)),
        "steps": summary["steps"] if summary.get("status") == "finished" else beat.get("steps"),
        "samples": row.get("samples", summary.get("samples", 0)),
        "batch_size": row.get("batch_size"),
        **{key: row[key] for key in ("batch_tokens", "tokens") if key in row},
        "workers": next(filter(None, reversed(worker_counts)), None),
        **({"nodes": beat["nodes"]} if live and beat.get("nodes") else {}),
        **{key: row.get(key) for key in ("loss", "lr")},
        "val_step": evaluation.get("step"),
        **{key: value for key, value in evaluation.items() if key.startswith("val_")},
        "changes": [{key: event[key] for key in ("step", "set")} for event in events if event["kind"] == "change"],
        **({"error": summary["error"]} if summary.get("error") else {}),
    }
