"""Turn a log of times and device counts into a trace (André, Strati and Klimovic 2022)."""

import math
import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from vbtrain.errors import InputError
from vbtrain.schedule.spot_logs import is_bamboo, read_bamboo, read_skypilot
from vbtrain.schedule.table import Table, column_name, parse_count
from vbtrain.schedule.trace import MAX_ROWS, Trace

_TIME = re.compile(r"time|date|^seconds$|^ts?$")
_DEVICES = re.compile(r"gpu|tpu|core|device|node|worker|instance|machine|avail|count")
_LATEST_EPOCH_SECOND = 1e11


def find_availability_columns(table: Table) -> tuple[int, int, int] | None:
    """Return the header's line number, the time column and the device column, or None if there are none."""
    for line, cells in table.head:
        names = [column_name(cell) for cell in cells]
        times = [index for index, name in enumerate(names) if _TIME.search(name)]
        others = [index for index, name in enumerate(names) if name and index not in times]
        devices = [index for index in others if _DEVICES.search(names[index])] or others
        if len(times) == 1 and len(devices) == 1:
            return line, times[0], devices[0]
    return None


def read_availability(path: str | Path) -> tuple[list[float], list[int]]:
    """Read an availability log, and return its times in seconds and the device count from each time on."""
    table = Table(path, "availability log")
    if table.text.lstrip().startswith(("{", "[")):
        times, devices = read_skypilot(path, table.text)
    elif is_bamboo(table):
        times, devices = read_bamboo(table)
    else:
        times, devices = _read_counts(table)
    if len(times) < 2:
        raise InputError(f"{path}: needs at least two rows of different times, as each count holds until the next.")
    return times, devices


def _read_counts(table: Table) -> tuple[list[float], list[int]]:
    """Read a CSV log that has one column of times and one of device counts."""
    path = table.path
    columns = find_availability_columns(table)
    if columns is None:
        raise InputError(f"{path}: needs a header with one column of times and one of counts, like `time,devices`.")
    header_line, time_column, device_column = columns
    width = len(dict(table.head)[header_line])
    times: list[float] = []
    devices: list[int] = []
    for line, cells in table.rows(after=header_line):
        cells += [""] * (width - len(cells))
        try:
            if "".join(cells[width:]).strip():
                raise ValueError(f"{len(cells)} values where {width} fit. Remove any commas inside numbers.")
            time = _parse_time(cells[time_column].strip())
            count = parse_count(cells[device_column])
            if times and time < times[-1]:
                raise ValueError("the time is before the row above. Sort the log by time.")
        except ValueError as problem:
            table.add_error(line, problem)
        else:
            times.append(time)
            devices.append(count)
    table.raise_errors()
    if len(times) > 1 and 30_000 < times[0] < 60_000 and np.median(np.diff(times)) < 1:
        raise InputError(f"{path}: times like {times[0]} look like a spreadsheet's days. Save them as ISO dates.")
    return times, devices


def convert(times: list[float], devices: list[int], samples_per_device: int, seconds_per_step: float) -> Trace:
    """Return a trace with one step every `seconds_per_step`, sized by the devices that are available when it starts.

    Periods without devices produce no steps. The log's last row is taken to last for the median interval between rows.
    """
    elapsed = np.array(times) - times[0]
    edges = np.append(elapsed, elapsed[-1] + np.median(np.diff(elapsed)))
    steps = np.diff(np.ceil(np.round(edges / seconds_per_step, 4)))
    steps[np.array(devices) == 0] = 0
    if not 0 < steps.sum() <= MAX_ROWS:
        raise InputError(f"That gives {steps.sum():,.0f} steps; a trace has 1 to {MAX_ROWS:,}. Check the step's time.")
    return Trace(np.repeat(np.array(devices) * samples_per_device, steps.astype(np.int64)))


def _parse_time(text: str) -> float:
    """Parse a number of seconds or an ISO date (UTC by default) into seconds."""
    try:
        seconds = float(text if re.fullmatch(r"\d{1,3},\d{3}", text) else text.replace(",", "."))
    except ValueError:
        try:
            date = datetime.fromisoformat(text.removesuffix(" UTC"))
        except ValueError:
            raise ValueError(f"'{text[:40]}' is not a time. Write seconds, or 2022-05-13T09:34:24.") from None
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if not math.isfinite(seconds):
        raise ValueError("the time is missing. Fill it in or delete the row.")
    if abs(seconds) > _LATEST_EPOCH_SECOND:
        raise ValueError(f"'{text[:40]}' is too large for seconds. If it is in milliseconds, divide by 1000.")
    return seconds
