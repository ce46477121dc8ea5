"""The commands compare and report show the results of several runs side by side."""

import math
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from vbtrain.buckets.pull import runs_below
from vbtrain.buckets.url import is_url
from vbtrain.cli.console import out, print_table, say
from vbtrain.cli.training import ConfigPath, make_display
from vbtrain.files import require_local

_COLUMNS = {  # by title: the summary's key, a factor and a format
    "accuracy %": ("val_accuracy", 100, ".2f"),
    "val loss": ("val_loss", 1, ".4f"),
    "steps": ("steps", 1, ",.0f"),
    "samples": ("samples", 1, ",.0f"),
    "seconds": ("total_seconds", 1, ".1f"),
    "bytes": ("bytes_sent", 1, ".3g"),
}


def compare(
    config: ConfigPath,
    grid: Annotated[
        list[str],
        typer.Argument(metavar="KEY=A,B,C ...", help="The values to try for each key. Every combination is run."),
    ],
) -> None:
    """Train with each combination of settings, and compare them.

    The table gives the mean and the standard deviation over the values of `seed`. The same command continues a grid
    that was interrupted.
    """
    from vbtrain.launcher.grid import make_grid, run_cell
    from vbtrain.report.page import require_replaceable, write_report

    make_display()
    cells, folder = make_grid(config, grid)
    require_replaceable(folder / "report.html")
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    keys = [key for key in cells[0].choices if key != "seed"]
    for number, cell in enumerate(cells, 1):
        say("note", f"Run {number} of {len(cells)}: {cell.label}")
        with make_display() as display:
            summaries = groups.setdefault(tuple(cell.choices[key] for key in keys), [])
            summaries.append(run_cell(cell, display))
    print_table(
        [*keys, "runs", *_COLUMNS], [[*choices, *_table_row(summaries)] for choices, summaries in groups.items()]
    )
    if runs := [cell.job.output for cell in cells if (cell.job.output / "metrics.jsonl").exists()]:
        write_report(runs, folder / "report.html")
        out.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
    if all(summary["status"] == "failed" for summaries in groups.values() for summary in summaries):
        raise typer.Exit(1)


def _table_row(summaries: list[dict[str, Any]]) -> list[str]:
    """Return the number of runs, then each column's mean and standard deviation over those that finished."""
    finished = [summary for summary in summaries if summary["status"] == "finished"]
    failed = len(summaries) - len(finished)
    cells = [f"{len(summaries)}" + (f" ({failed} failed)" if failed else "")]
    for key, factor, form in _COLUMNS.values():
        values = [
            factor * summary[key] for summary in finished if summary[key] is not None and math.isfinite(summary[key])
        ]
        spread = f" ± {statistics.stdev(values):{form}}" if len(set(values)) > 1 else ""
        cells.append(f"{statistics.fmean(values):{form}}{spread}" if values else "-")
    return cells


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN ...", help="Run folders, or folders that hold them. The runs may be live."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Plot one or more runs in a single HTML file."""
    from vbtrain.report.page import write_report

    folders = []
    for run in runs:
        if is_url(run):
            folders += runs_below(run)
            continue
        require_local(run)
        nested_runs = sorted(file.parent for file in run.glob("*/metrics.jsonl"))
        folders += nested_runs or [run]
    write_report(folders, output)
    out.print(f"Wrote {output}", soft_wrap=True)
