"""Show a run's progress: as a live panel on a terminal, and as plain lines elsewhere."""

import math
import shlex
import time
from collections import deque
from pathlib import Path
from typing import Any, Self

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vbtrain.buckets.local import with_urls
from vbtrain.cli.console import err, print_lines, say

_LINE_SECONDS = 10.0


class Display:
    """A display shows the events that it is called with. It starts no thread, as workers fork from this process."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._live: Live | None = None
        self._shown_warnings: set[str] = set()
        self._recent: deque[dict[str, Any]] = deque(maxlen=30)
        self._steps: int | None = None
        self._eval = ""
        self._batch_norm: str | None = None  # what was last said about it
        self._last_line_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, kind: str, content: Any) -> None:
        if kind == "warning":
            if content not in self._shown_warnings:  # restarted workers repeat their warnings
                self._shown_warnings.add(content)
                say(kind, content)
        elif self._quiet:
            return
        elif kind == "note":
            say(kind, content)
        elif kind == "started":
            self._start(content)
        elif kind == "eval":
            self._eval = f"step {content['step']:,}: {describe_metrics(content) or 'val_loss is not finite'}"
            if not self._live:
                say(kind, self._eval)
        elif kind == "progress":
            self._steps = content["steps"]
            self._recent.append(content)
        if self._live and self._recent:
            self._live.update(self._panel(), refresh=True)
        elif kind == "progress" and time.monotonic() - self._last_line_at > _LINE_SECONDS:
            self._last_line_at = time.monotonic()
            say(
                kind,
                "  ".join([self._position(), *(f"{label} {value}" for label, value in self._statistics().items())]),
            )

    def _start(self, run: dict[str, Any]) -> None:
        """Announce the run, and start the live panel if this is a terminal."""
        self._steps = run["steps"]
        self._recent.clear()
        model, data = (name.rpartition("/")[2] for name in (run["model"], run["data"]))
        workers = "as a peer" if run["backend"] == "dht" else f"with {run['workers']} worker(s)"
        trained = f", {run['trained']:,} of them trainable" if run["trained"] != run["parameters"] else ""
        since = f", from step {run['step']:,}" if run["step"] else ""
        say(
            "note",
            f"Training {model} ({run['parameters']:,} parameters{trained}) on {data} {workers} "
            f"({run['device']}, {run['backend']}){since}, in micro-batches of at most {run['micro']}.",
        )
        if run["batch_norm"] and run["batch_norm"] != self._batch_norm:
            self._batch_norm = run["batch_norm"]
            say("note", f"BatchNorm takes its statistics {run['batch_norm']}.")
        if err.is_terminal and not self._live:
            self._live = Live(
                console=err, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()

    def _position(self) -> str:
        row = self._recent[-1]
        return f"step {row['step']:,}" + (f"/{self._steps:,}" if self._steps else "") + f"  epoch {row['epochs']:.2f}"

    def _statistics(self) -> dict[str, str]:
        """Return the formatted numbers to show, by label. Speeds are averaged over the recent rows."""
        first = self._recent[0]
        row = self._recent[-1]
        figures = {"batch": f"{row['batch_size']:,}", "rate": f"{row['lr']:.3g}", "loss": f"{row['loss']:.4g}"}
        if "batch_tokens" in row:
            figures["batch"] = f"{row['batch_tokens']:,} tokens"
        figures |= {name: f"{row[name]:.3g}" for name in ("gain", "noise_scale") if name in row}
        seconds = row["seconds"] - first["seconds"]
        if seconds > 0:
            unit = "tokens" if "tokens" in row and "tokens" in first else "samples"
            figures[f"{unit}/s"] = speed((row[unit] - first[unit]) / seconds)
            if row["peak_speed"]:
                figures["MFU"] = f"{(row['samples'] - first['samples']) / seconds / row['peak_speed']:.0%}"
            figures["memory"] = decimal(row["peak_memory"])
            if row["done"] > first["done"]:
                figures["left"] = format_duration(seconds * max(0, 1 - row["done"]) / (row["done"] - first["done"]))
        return figures

    def _panel(self) -> RenderableType:
        row = self._recent[-1]
        top = Table.grid(padding=(0, 2))
        top.add_row(ProgressBar(1, row["done"], width=32), Text(f"{min(1, row['done']):.0%}  {self._position()}"))
        figures = Text("  ").join(
            Text.assemble((f"{label} ", "dim"), value) for label, value in self._statistics().items()
        )
        lines: list[RenderableType] = [top, figures]
        if self._eval:
            lines.append(Text.assemble(("evaluated at ", "dim"), self._eval))
        for name, share in (row["members"] or {}).items():
            lines.append(Text.assemble(("member ", "dim"), f"{name}  {share:.0%} of the batch"))
        return Group(*lines)


def speed(per_second: float) -> str:
    """Format a rate as a whole number, or with three significant digits if it is below 100."""
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def format_duration(seconds: float) -> str:
    """Format seconds as H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def describe_metrics(row: dict[str, Any]) -> str:
    """Format the finite validation metrics of a row on one line."""
    values = {key: value for key, value in row.items() if key.startswith("val_") and key != "val_step"}
    shown = {key: value for key, value in values.items() if value is not None and math.isfinite(value)}
    return "  ".join(
        f"{key} {value:.2%}" if key in ("val_accuracy", "val_ema_accuracy") else f"{key} {value:.4g}"
        for key, value in shown.items()
    )


def print_summary(summary: dict[str, Any], output: Path) -> None:
    duration = format_duration(summary["total_seconds"])
    lines = {summary["status"]: f"{summary['steps']:,} steps, {summary['samples']:,} samples in {duration}"}
    if metrics := describe_metrics(summary):
        lines["validation"] = metrics
        if summary["val_step"] != summary["steps"]:
            lines["validation"] += f" (at step {summary['val_step']:,})"
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in summary["seconds"].items())
    units = [unit for unit in ("samples", "tokens") if f"{unit}_per_second" in summary]
    speeds = [f"{speed(summary[f'{unit}_per_second'])} {unit}/s" for unit in units]
    if "mfu" in summary:
        speeds.append(f"MFU {summary['mfu']:.1%}")
    lines["speed"] = f"{', '.join(speeds)} ({phases})"
    lines["memory"] = f"{decimal(summary['peak_memory_bytes'])} at most in one worker"
    if summary["restarts"] or summary["redone_steps"] > 2 + summary["steps"] / 100:
        lines["goodput"] = (
            f"{summary['goodput']:.1%}: {format_duration(summary['lost_seconds'])} lost to "
            f"{summary['restarts']:,} restart(s) and {summary['redone_steps']:,} redone step(s)"
        )
        if summary.get("rollbacks"):
            lines["goodput"] += f", and to {summary['rollbacks']:,} rollback(s)"
    if "compilations" in summary:
        lines["compilations"] = f"{summary['compilations']:,}"
    if "weights_sha256" in summary:
        lines["weights"] = summary["weights_sha256"]
    lines["files"] = f"{output}: model.safetensors, metrics.jsonl, summary.json, trace.csv, checkpoints/"
    if summary["status"] == "stopped":
        lines["to go on"] = f"vbtrain resume {shlex.quote(with_urls(output))}"
    print_lines(lines)
