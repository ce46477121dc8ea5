"""A run's logs: reading them whatever state they are in, and writing them without ever stopping the run."""

import json
import logging
import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

log = logging.getLogger(__name__)

_MOST_HELD_BYTES = 64 << 20
_ROW_START = b'{"kind": "'


class Log:
    """A file of lines. What the disk refuses is held, and offered again with the next line."""

    def __init__(self, path: Path) -> None:
        self._path, self._held, self._told = path, bytearray(), False
        self._file: BinaryIO | None = None

    def append(self, text: str) -> None:
        if len(self._held) < _MOST_HELD_BYTES:
            self._held += text.encode()
        try:
            self._file = self._file or self._path.open("ab", buffering=0)
            while self._held:  # a full disk first takes a part, and only then raises
                del self._held[: self._file.write(self._held)]
        except OSError as error:
            self.close()
            if not self._told:
                self._told = True
                _warn(self._path, error)

    def close(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):
            if file:
                file.close()


@contextmanager
def forgiving(path: Path) -> Iterator[None]:
    """For a file that the run can do without."""
    try:
        yield
    except OSError as error:
        _warn(path, error)


def _warn(path: Path, error: OSError) -> None:
    log.warning(f"Cannot write {os.path.realpath(path.parent)}/{path.name}: {error.strerror}. Training goes on.")


def strict_json(row: dict[str, Any], indent: int | None = None) -> str:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    return json.dumps(finite, indent=indent) + "\n"


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Of a log that may be missing, or end in half a line."""
    with suppress(OSError), path.open("rb") as file:
        for line in file if path.is_file() else ():
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and {"kind", "step"} <= row.keys():
                    yield row


def is_our_log(path: Path) -> bool:
    """Return whether a run has begun this metrics.jsonl, and not another program that uses the same name."""
    with suppress(OSError), path.open("rb") as file:
        return _ROW_START.startswith(file.read(len(_ROW_START))) if path.is_file() else True
    return False


def last_row(path: Path, kind: str) -> dict[str, Any]:
    """Empty if there is none. The log is read from its end."""
    mark, size = f'{{"kind": "{kind}"'.encode(), 1 << 16
    with suppress(OSError), path.open("rb") as file:
        while path.is_file():
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            for line in reversed(file.readlines()):
                with suppress(ValueError):
                    if line.startswith(mark):
                        return json.loads(line)
            if not start or size >= 1 << 26:
                break
            size *= 32
    return {}


def place_in_metrics(line: bytes) -> float:
    row = json.loads(line)
    return row["step"] + (row["kind"] == "eval") / 2


def cut_after(path: Path, step: float, step_of: Callable[[bytes], float]) -> float:
    """Drop the rows after `step` and any torn one, reading from the end. Returns the last step that is left."""
    if not path.is_file() or not path.stat().st_size:
        return 0
    last = 0.0
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as data:
            end = data.rfind(b"\n") + 1
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    if (number := step_of(data[start:end])) <= step:
                        last = number
                        break
                end = start
        file.truncate(end)
    return last
