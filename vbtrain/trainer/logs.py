"""Reads log files even if they are damaged, and writes them without ever stopping the run."""

import json
import logging
import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vbtrain.files import Guard

log = logging.getLogger(__name__)

_MAX_BUFFERED_BYTES = 64 << 20
_ROW_START = b'{"kind": "'


class Log:
    """An append-only text file. Text that cannot be written is buffered, up to a limit, until the next append."""

    def __init__(self, path: Path, guard: Guard) -> None:
        self._path = path
        self._guard = guard
        self._buffer = bytearray()
        self._warned = False
        self._file: BinaryIO | None = None

    def append(self, text: str) -> None:
        if len(self._buffer) < _MAX_BUFFERED_BYTES:
            self._buffer += text.encode()
        try:
            self._file = self._file or self._open()
            while self._buffer:  # on a full disk, a write is first partial, and only the next one raises
                written = self._file.write(self._buffer)
                del self._buffer[:written]
        except OSError as error:
            self.close()
            if not self._warned:
                self._warned = True
                _warn(self._path, error)

    def _open(self) -> BinaryIO:
        """Open the file, and only then ask the guard. A later writer continues in a copy, so the file stays ours."""
        with ExitStack() as on_error:
            file = on_error.enter_context(self._path.open("ab", buffering=0))
            self._guard()
            on_error.pop_all()
        return file

    def close(self) -> None:
        file = self._file
        self._file = None
        with suppress(OSError):
            if file:
                file.close()


@contextmanager
def warn_on_write_error(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a warning about `path`. Use this for files that the run can do without."""
    try:
        yield
    except OSError as error:
        _warn(path, error)


def _warn(path: Path, error: OSError) -> None:
    log.warning(f"Cannot write {os.path.realpath(path.parent)}/{path.name}: {error.strerror}. Training goes on.")


def strict_json(row: dict[str, Any], indent: int | None = None) -> str:
    """Return `row` as JSON and a newline. Top-level NaNs and infinities, which JSON lacks, become null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    return json.dumps(finite, indent=indent) + "\n"


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the valid rows of a log, which may be missing or end in an incomplete line."""
    with suppress(OSError), path.open("rb") as file:
        if not path.is_file():  # a device such as /dev/full would never end
            return
        for line in file:
            with suppress(ValueError):
                row = json.loads(line)
                if isinstance(row, dict) and {"kind", "step"} <= row.keys():
                    yield row


def is_run_log(path: Path) -> bool:
    """Return whether a run has started this metrics.jsonl, rather than another program that uses the same name."""
    with suppress(OSError), path.open("rb") as file:
        return _ROW_START.startswith(file.read(len(_ROW_START))) if path.is_file() else True
    return False


def last_row(path: Path, kind: str) -> dict[str, Any]:
    """Return the last row of this kind, or an empty dictionary if there is none. The log is read from its end."""
    prefix = f'{{"kind": "{kind}"'.encode()
    tail_bytes = 1 << 16
    with suppress(OSError), path.open("rb") as file:
        while path.is_file():
            end = file.seek(0, os.SEEK_END)
            start = file.seek(max(0, end - tail_bytes))
            for line in reversed(file.readlines()):
                with suppress(ValueError):
                    if line.startswith(prefix):
                        return json.loads(line)
            if not start or tail_bytes >= 1 << 26:
                break
            tail_bytes *= 32
    return {}


def row_position(line: bytes) -> float:
    """Return a row's position in the log: its step, plus a half for an evaluation, which follows that step."""
    row = json.loads(line)
    return row["step"] + (row["kind"] == "eval") / 2


def truncate_after(path: Path, step: float, step_of: Callable[[bytes], float], guard: Guard) -> float:
    """Drop the rows after `step` and any incomplete one, reading from the end. Return the last step left, or 0."""
    if not path.is_file() or not path.stat().st_size:
        return 0
    last = 0.0
    with path.open("r+b") as file:
        guard()
        with mmap.mmap(file.fileno(), 0) as data:
            end = data.rfind(b"\n") + 1
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    row_step = step_of(data[start:end])
                    if row_step <= step:
                        last = row_step
                        break
                end = start
        file.truncate(end)
    return last
