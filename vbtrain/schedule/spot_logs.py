"""Read the availability logs that two studies of spot instances published, SkyPilot and Bamboo."""

import itertools
import json
import math
import re
from pathlib import Path

from vbtrain.errors import InputError
from vbtrain.schedule.table import Table, parse_count

Log = tuple[list[float], list[int]]  # times in seconds, and the number of machines from each time on

_ACTIONS = ("add", "remove")


def read_skypilot(path: str | Path, text: str) -> Log:
    """Read SkyPilot's JSON format (Wu et al. 2024), which has one machine count every `gap_seconds`."""
    format_hint = 'A log in JSON is like {"metadata": {"gap_seconds": 300}, "data": [0, 5, 16]}.'
    try:
        content = json.loads(text)
        gap = content["metadata"]["gap_seconds"]
        counts = content["data"]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}). {format_hint}") from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{path}: needs `metadata.gap_seconds` and `data`. {format_hint}") from None
    if isinstance(gap, bool) or not isinstance(gap, int | float) or not 0 < gap < 1e9:
        raise InputError(f"{path}: `gap_seconds` is a positive number of seconds, not {json.dumps(gap)[:40]}.")
    if not isinstance(counts, list):
        raise InputError(f"{path}: `data` is a list of counts. {format_hint}")
    machines = []
    for number, count in enumerate(counts, 1):
        try:
            machines.append(parse_count(str(count)))
        except ValueError as problem:
            raise InputError(f"{path}, item {number} of `data`: {problem}") from None
    return [gap * number for number in range(len(machines))], machines


def is_bamboo(table: Table) -> bool:
    return any(len(cells) >= 3 and cells[1].strip().lower() in _ACTIONS for _, cells in table.head)


def read_bamboo(table: Table) -> Log:
    """Read Bamboo's CSV format (Thorpe et al. 2023): a time in milliseconds, `add` or `remove`, and a machine name."""
    machines: set[str] = set()
    counts: dict[float, int] = {}
    # Skip any header, which is the leading rows with no digit in their first cell.
    rows = itertools.dropwhile(lambda row: not any(map(str.isdigit, row[1][0])), table.rows())
    for line, cells in rows:
        time, action, name = (cell.strip() for cell in [*cells, "", ""][:3])
        try:
            seconds = _milliseconds(time) / 1000
            if action.lower() not in _ACTIONS or not name:
                raise ValueError("a row is like `60000,remove,node1`, with `add` or `remove` and a machine's name.")
            if seconds < next(reversed(counts), seconds):
                raise ValueError("the time is before the row above. Sort the log by time.")
            if (action.lower() == "add") == (name in machines):
                raise ValueError(f"'{name[:40]}' is {'already' if name in machines else 'not'} there. Delete the row.")
        except ValueError as problem:
            table.add_error(line, problem)
        else:
            machines ^= {name}  # adds or removes it, as checked above
            counts[seconds] = len(machines)
    table.raise_errors()
    return list(counts), list(counts.values())


def _milliseconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e15:
        raise ValueError(f"'{text[:40]}' is not a time. Write milliseconds.")
    if re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise ValueError(f"'{text}' is ambiguous: a fraction, or a number with a separator? Write whole milliseconds.")
    return value
