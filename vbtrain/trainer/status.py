"""What a run folder says of its run, live or not. Nothing here imports torch, and nothing is written."""

import socket
from typing import Any

from vbtrain.errors import InputError
from vbtrain.trainer.control import BEAT_SECONDS, Mailbox, is_locked
from vbtrain.trainer.folder import RunFolder, read_summary
from vbtrain.trainer.logs import last_row, read_rows

_SILENT_SECONDS = 10 * BEAT_SECONDS  # on another host, whose lock may not show here
_FROZEN_SECONDS = 120.0  # it holds its lock, and its heartbeat has stopped


def is_live(folder: RunFolder) -> bool:
    mailbox = Mailbox(folder.path)
    beat = mailbox.last_beat()
    if is_locked(folder.lock) or mailbox.has_launcher:
        return beat is None or beat["age"] < _FROZEN_SECONDS or not is_locked(folder.lock)
    return bool(beat and beat["host"] != socket.gethostname() and beat["age"] < _SILENT_SECONDS)


def read_status(folder: RunFolder) -> dict[str, Any]:
    live = is_live(folder)  # first, as a run that ends writes its summary before it lets go
    if not (live or folder.holds_run):
        raise InputError(f"{folder.path} holds no run, or none yet. Name a run's `output` folder.")
    summary = {} if live else read_summary(folder)
    row, evaluation = last_row(folder.metrics, "train"), last_row(folder.metrics, "eval")
    events, beat = list(read_rows(folder.events)), Mailbox(folder.path).last_beat() or {}
    counts = [len(each["members"]) if "members" in each else each.get("workers") for each in events]
    return {
        "status": "running" if live else summary.get("status", "lost"),
        "step": row.get("step", summary.get("steps", 0)),
        "steps": summary["steps"] if summary.get("status") == "finished" else beat.get("steps"),
        "samples": row.get("samples", summary.get("samples", 0)),
        "batch_size": row.get("batch_size"),
        **{key: row[key] for key in ("batch_tokens", "tokens") if key in row},
        "workers": next(filter(None, reversed(counts)), None),
        **{key: row.get(key) for key in ("loss", "lr")},
        "val_step": evaluation.get("step"),
        **{key: value for key, value in evaluation.items() if key.startswith("val_")},
        "changes": [{key: each[key] for key in ("step", "set")} for each in events if each["kind"] == "change"],
        **({"error": summary["error"]} if summary.get("error") else {}),
    }
