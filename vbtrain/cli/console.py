"""Print to the terminal. Rich's markup is off everywhere, so that users' text is printed as it is."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vbtrain.buckets.local import with_urls
from vbtrain.errors import InputError, Interrupted, TrainingError
from vbtrain.files import require_local
from vbtrain.processes import under_torchrun
from vbtrain.redaction import scrub

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_MAY_BE_URLS = ("run", "runs", "checkpoint", "source")  # the commands' parameters that name a run or a checkpoint
_STYLES = {"error": "bold red", "warning": "yellow"}
_BARS = " ▁▂▃▄▅▆▇█"


def say(kind: str, message: str) -> None:
    """Print a message to standard error, without secrets. Errors and warnings get a coloured label."""
    label = (f"{kind}: ", _STYLES[kind]) if kind in _STYLES else ""
    err.print(Text.assemble(label, scrub(with_urls(message))), soft_wrap=True)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that an expected error becomes a message and an exit status, without a traceback."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            _refuse_urls(value for name, value in kwargs.items() if name not in _MAY_BE_URLS)
            command(*args, **kwargs)
        except Interrupted as interruption:
            raise typer.Exit(128 + interruption.signal) from None
        except (InputError, TrainingError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            if under_torchrun() and os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(5)  # let the first worker report the error; torchrun kills it as soon as another exits
            else:
                say("error", str(error))
            raise typer.Exit(1 if isinstance(error, TrainingError) else 2) from None

    return run


def _refuse_urls(arguments: Iterable[Any]) -> None:
    for argument in arguments:
        if isinstance(argument, Path):
            require_local(argument)
        elif isinstance(argument, list):
            _refuse_urls(argument)


def print_lines(lines: Mapping[str, str]) -> None:
    """Print each label and its value on a line, with the values aligned."""
    width = max(map(len, lines))
    for label, value in lines.items():
        out.print(Text.assemble((label.ljust(width + 2), "bold"), scrub(with_urls(value))), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(scrub(cell)) for cell in row))
    (out if out.is_terminal else Console(width=10_000)).print(table)


def print_plot(sizes: Any, width: int = 64, height: int = 5) -> None:
    """Draw the batch sizes as a bar chart. Each column shows the largest of its steps, so that no spike is lost."""
    edges = [column * len(sizes) // width for column in range(width + 1)]
    peaks = [int(sizes[start : max(stop, start + 1)].max()) for start, stop in itertools.pairwise(edges)]
    top = max(peaks)
    bars = _BARS if out.encoding.startswith("utf") else " ....:::#"
    for row in reversed(range(height)):
        eighths = [min(8, max(0, max(1, round(peak / top * height * 8)) - row * 8)) for peak in peaks]
        if row == height - 1:
            label = f"{top}"
        elif row == 0:
            label = "0"
        else:
            label = ""
        out.print(
            Text.assemble(f"{label:>{len(str(top))}} ", ("".join(bars[n] for n in eighths), "cyan")), soft_wrap=True
        )
