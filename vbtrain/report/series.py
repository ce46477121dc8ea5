"""Reduce a run folder's logs to curves that are short enough to draw."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from vbtrain import yamlfile
from vbtrain.errors import InputError
from vbtrain.files import read_text
from vbtrain.redaction import hide_secrets, scrub
from vbtrain.trainer.folder import RunFolder, describe_change
from vbtrain.trainer.rollback.journal import describe_decision

POINTS = 1000
_AXES = ("step", "samples", "seconds")
_TRAIN = (*_AXES, "loss", "batch_size", "lr", "gain", "noise_scale")
Column = NDArray[np.float64]


def read_run(path: Path) -> dict[str, Any]:
    """Return a run's curves, the marks of its events, its summary and its flattened config."""
    folder = RunFolder(path)
    if not folder.metrics.is_file():
        raise InputError(f"{path} is not a run folder: it has no metrics.jsonl.")
    train, evaluations = _read_metrics(folder.metrics)
    steps = train["step"]

    def curve(at: Any, values: Any) -> dict[str, Any]:
        """Return the finite values as "y", with their place on each x axis. `at` has their steps."""
        at = np.array(at, float)
        values = np.array(values, float)
        kept = np.isfinite(values)
        if not kept.any() or not len(steps):
            return {}
        axes = {axis: np.interp(at[kept], steps, train[axis]).round(3).tolist() for axis in _AXES}
        return axes | {"y": [float(f"{value:.6g}") for value in values[kept]]}

    def validation_curve(name: str) -> dict[str, Any]:
        points = np.array([(row["step"], row.get(name)) for row in evaluations], float).reshape(-1, 2)
        return curve(*_extremes(points[:, 0], points[:, 1]))

    events = [row for rows in _rows(folder.events) for row in rows] if folder.events.exists() else []
    traffic = dict(sorted({row["step"]: row["bytes_sent"] for row in events if row["kind"] == "traffic"}.items()))
    edges = np.unique(np.linspace(0, len(steps) - 1, 101).astype(int)) if len(steps) else np.zeros(0, int)
    with np.errstate(all="ignore"):
        throughput = np.diff(train["samples"][edges]) / np.diff(train["seconds"][edges])
    curves = {
        "loss": curve(*_means(steps, train["loss"])),
        **{name: curve(*_extremes(steps, train[name])) for name in ("batch_size", "lr", "gain", "noise_scale")},
        **{name: validation_curve(name) for name in ("val_loss", "val_accuracy")},
        "throughput": curve(steps[edges[1:]], throughput),
        "traffic": curve(*_extremes(np.array(list(traffic), float), np.array(list(traffic.values()), float))),
    }
    marks = [row for row in events if row["kind"] in ("restart", "resume", "members", "change", "rollback")][-POINTS:]
    summary = {"status": "in progress", "steps": int(steps[-1]) if len(steps) else 0, **(evaluations or [{}])[-1]}
    with suppress(OSError, ValueError):
        summary |= json.loads(folder.summary.read_text())
    config = _read_config(folder.config)
    if isinstance(summary.get("error"), str):
        summary["error"] = scrub(summary["error"])
    return {
        "curves": {name: points for name, points in curves.items() if points},
        "marks": curve([row["step"] for row in marks], [0] * len(marks)) | {"text": list(map(_mark_text, marks))},
        "rollbacks": [describe_decision(row) for row in marks if row["kind"] == "rollback"],
        "summary": summary,
        "config": config,
    }


def _rows(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield a log's rows in chunks, each parsed by one call.

    Lines that do not parse are skipped, as the log of a run in progress may end in half a line.
    """
    with path.open("rb") as file:
        while lines := file.readlines(1 << 22):
            try:
                yield from_json(b"[" + b",".join(lines) + b"]")
            except ValueError:
                for line in lines:
                    with suppress(ValueError):
                        yield [from_json(line)]


def _read_metrics(path: Path) -> tuple[dict[str, Column], list[dict[str, Any]]]:
    """Return the training rows as columns, and the evaluation rows."""
    columns: dict[str, list[Column]] = {name: [np.zeros(0)] for name in _TRAIN}
    evaluations = []
    for rows in _rows(path):
        train = [row for row in rows if row.get("kind") == "train"]
        evaluations += [row for row in rows if row.get("kind") == "eval"]
        for name, parts in columns.items():
            parts.append(np.array([row.get(name, np.nan) for row in train], float))
    return {name: np.concatenate(parts) for name, parts in columns.items()}, evaluations


def _buckets(steps: Column, values: Column) -> list[tuple[Column, Column]]:
    """Split the finite values, with their steps, into at most POINTS consecutive buckets."""
    kept = np.isfinite(values)
    count = min(POINTS, int(kept.sum()))
    if not count:
        return []
    return list(zip(np.array_split(steps[kept], count), np.array_split(values[kept], count), strict=True))


def _means(steps: Column, values: Column) -> tuple[list[float], list[float]]:
    """Return the last step and the mean value of each bucket."""
    buckets = _buckets(steps, values)
    return [at[-1] for at, _ in buckets], [part.mean() for _, part in buckets]


def _extremes(steps: Column, values: Column) -> tuple[list[float], list[float]]:
    """Return the lowest, highest and last point of each bucket, so that no spike is lost."""
    points = {
        at[index]: part[index] for at, part in _buckets(steps, values) for index in (part.argmin(), part.argmax(), -1)
    }
    return sorted(points), [points[step] for step in sorted(points)]


def _mark_text(event: dict[str, Any]) -> str:
    if event["kind"] == "change":
        return describe_change(event["set"])
    if event["kind"] == "rollback":
        return f"rollback: {event['cause']}"
    if event["kind"] == "members":
        return f"{len(event['members'])} member(s)"
    return f"{event['kind']} with {event['workers']} worker(s)"


def _read_config(path: Path) -> dict[str, str]:
    """Return a config's values as text by dotted key, with secrets hidden. Return {} if it cannot be read."""

    def flatten(prefix: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from flatten(f"{prefix}.{key}" if prefix else str(key), item)
        else:
            yield prefix, value if isinstance(value, str) else json.dumps(value)

    with suppress(InputError):  # it is missing, or cut short
        config, _ = yamlfile.parse(read_text(path, "config", yamlfile.MAX_BYTES), str(path))
        return dict(flatten("", hide_secrets(config)))
    return {}
