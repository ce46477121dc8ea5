"""Read and write the CSV form of a trace."""

import itertools
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError
from vbtrain.schedule.availability import find_availability_columns, read_availability
from vbtrain.schedule.table import Row, Table, column_name, parse_count
from vbtrain.schedule.trace import Trace

_TOKEN_COLUMNS = {"tokens", "batchtokens", "tokensperstep"}
# The names that the column of batch sizes may have, in order of preference.
_SIZE_COLUMNS = ({"batchsize", "batchsizes", "globalbatchsize", "globalbatch"}, {"batch", "bs", "size"}, _TOKEN_COLUMNS)


def read_trace(path: str | Path, end: str = "stop") -> tuple[Trace, list[str]]:
    """Read a trace from a CSV file or its URL, and return it with any warnings about the file."""
    table = Table(path, "trace")
    warnings: list[str] = []
    header_line, column, width = _find_header(table) or _guess_layout(table, warnings)
    counts = table.plain_counts(header_line, width)
    if counts is not None:
        sizes = counts[:, column]
        lines = np.arange(len(counts)) + header_line + 1
    else:
        sizes, lines = _read_rows(table, header_line, column, width)
    if not sizes.any():
        raise InputError(f"{path}: there is no batch size above 0. Write one per row under a `batchsize` header.")
    pauses = lines[sizes == 0]
    if len(pauses):
        warnings.append(f"{path}: dropped {len(pauses)} row(s) of 0 as pauses, the first on line {pauses[0]}.")
    titles = [cells[column] for line, cells in table.head if line == header_line and column < len(cells)]
    in_tokens = any(column_name(title) in _TOKEN_COLUMNS for title in titles)
    return Trace(sizes[sizes > 0], end, str(path), lines[sizes > 0], in_tokens=in_tokens), warnings


def _read_rows(table: Table, header_line: int, column: int, width: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the batch sizes and their line numbers, parsing row by row to allow for irregular formatting."""
    sizes = array("q")
    lines = array("q")
    parsed: dict[str, int] = {}  # traces repeat a few values, so each spelling is parsed once
    for line, cells in table.rows(after=header_line):
        if len(cells) > width and "".join(cells[width:]).strip():
            table.add_error(line, f"{len(cells)} values where {width} fit. Remove any commas inside numbers.")
            continue
        cell = cells[column] if column < len(cells) else ""
        size = parsed.get(cell)
        if size is None:
            try:
                size = parsed[cell] = int(cell) if len(cell) < 10 and cell.isdecimal() else parse_count(cell)
            except ValueError as problem:
                table.add_error(line, problem)
                continue
        sizes.append(size)
        lines.append(line)
    table.raise_errors()
    return np.array(sizes, np.int64), np.array(lines, np.int64)


def header(in_tokens: bool) -> str:
    """Return the header line of a trace file."""
    return "step,tokens\n" if in_tokens else "step,batchsize\n"


def trace_lines(trace: Trace) -> Iterator[str]:
    """Yield the lines of the trace's CSV file."""
    yield header(trace.in_tokens)
    for step, size in enumerate(trace.sizes.tolist(), 1):
        yield f"{step},{size}\n"


def _find_header(table: Table) -> tuple[int, int, int] | None:
    """Return the header's line number, the batch-size column and the number of columns, or None without a header."""
    for names in _SIZE_COLUMNS:
        for line, cells in reversed(list(itertools.takewhile(_is_text, table.head))):
            matches = [index for index, cell in enumerate(cells) if column_name(cell) in names]
            if len(matches) > 1:
                raise InputError(f"{table.path}, line {line}: two columns hold a batch size. Keep one.")
            if matches:
                return line, matches[0], len(cells)
    if find_availability_columns(table):
        extent = ""
        with suppress(InputError):
            _, devices = read_availability(table.path)
            extent = f" of {len(devices):,} rows, {min(devices)} to {max(devices)} devices"
        raise InputError(
            f"{table.path}: this is an availability trace{extent}, and holds no batch sizes. Convert it: "
            "vbtrain trace convert FILE --samples-per-device N --seconds-per-step S"
        )
    return None


def _guess_layout(table: Table, warnings: list[str]) -> tuple[int, int, int]:
    """Return the same values as `_find_header`, for a file in which no column has a known name."""
    titles = list(itertools.takewhile(_is_text, table.head))
    body = table.head[len(titles) :]
    last_title = titles[-1][0] if titles else 0
    columns = sorted({index for _, cells in body for index, cell in enumerate(cells) if cell.strip()})
    labels_only = bool(titles) and column_name("".join(titles[-1][1])) in ("step", "steps", "epoch", "index")
    if labels_only or (len(columns) > 1 and (titles or len(columns) > 2 or not _is_step_counter(body, *columns))):
        line, cells = titles[-1] if titles else next(row for row in body if len(row[1]) > 1)
        raise InputError(
            f"{table.path}, line {line}: cannot tell which of {cells[:8]} is the batch size. "
            "Name its column `batchsize` in a header row, and write numbers without separators."
        )
    if titles:
        warnings.append(f"{table.path}: no column is named `batchsize`; took line {last_title} as a title.")
    column = columns[-1] if columns else 0
    return last_title, column, column + 1


def _is_text(row: Row) -> bool:
    """Return whether the row's first non-empty cell does not look like a number."""
    first = next(cell.strip() for cell in row[1] if cell.strip())
    return not re.fullmatch(r"[-+'.]?\d\S*|(?i:nan|inf)|[\d\s.,]+", first)


def _is_step_counter(rows: list[Row], step_column: int, size_column: int) -> bool:
    """Return whether an unnamed first column counts steps, and is not the thousands of a number like `1,024`."""
    try:
        steps = [int(cells[step_column]) for _, cells in rows]
        padded = any(re.match(r"0\d", cells[size_column]) for _, cells in rows)
    except (ValueError, IndexError):
        return False
    consecutive = all(b in (a + 1, steps[0]) for a, b in itertools.pairwise(steps))
    return consecutive and not padded and steps[:2] in ([0], [0, 1], [1, 2])
