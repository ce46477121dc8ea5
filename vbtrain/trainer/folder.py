"""The run folder: one writer at a time, and logs in which each step stands once. Nothing here imports torch."""

import fcntl
import json
import logging
import math
import mmap
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vbtrain.checkpoint.manifest import list_steps
from vbtrain.errors import InputError, TrainingError
from vbtrain.files import flush_to_disk, write_text
from vbtrain.schedule.tracefile import HEADER

log = logging.getLogger(__name__)

TRACE_TENSOR = "run/trace"  # in a checkpoint


@contextmanager
def writing_run_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write the run's files: {error}. Checkpoints are whole; make room and resume."
        ) from None


def strict_json(row: dict[str, Any], indent: int | None = None) -> str:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    return json.dumps(finite, indent=indent) + "\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.summary, self.model = path / "config.yaml", path / "summary.json", path / "model.safetensors"
        self.metrics, self.trace, self.events = path / "metrics.jsonl", path / "trace.csv", path / "events.jsonl"
        self.checkpoints, self.lock = path / "checkpoints", path / ".lock"
        self.history = path / "history.json"
        self._lock_file: BinaryIO | None = None
        self._made = self.is_open = False
        self.traced_steps = 0

    @property
    def holds_run(self) -> bool:
        return self.metrics.exists() or bool(list_steps(self.checkpoints))

    def require_free(self, resume: bool) -> None:
        if self.holds_run and not resume:
            raise InputError(
                f"{self.path} already holds a run. Continue it with `vbtrain resume {shlex.quote(str(self.path))}` "
                "or --resume, or choose another `output`."
            )
        for file in () if self.holds_run else (self.config, self.trace, self.model, self.summary):
            if file.exists():
                raise InputError(f"A run in {self.path} would overwrite {file.name}. Choose another `output`.")
        nearest = next(each for each in (self.path.absolute(), *self.path.absolute().parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot write to {self.path}: {nearest} is no writable folder. Choose another `output`.")

    def claim(self, patience: float) -> str:
        """Lock the folder until `release`. Returns a token by which other hosts can tell that they see it."""
        deadline = time.monotonic() + patience
        try:
            self._made = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.fdopen(os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    lock.close()
                    raise InputError(f"Another run is writing to {self.path}. Stop it, or choose another `output`.")
                time.sleep(0.05)
            self._lock_file, token = lock, secrets.token_hex(8)
            lock.write(token.encode())
            os.fsync(lock.fileno())
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another `output`.") from None
        return token

    def shows(self, token: str) -> bool:
        for _ in range(50):  # a network file system may take a moment
            with suppress(OSError):
                if self.lock.read_text() == token:
                    return True
            time.sleep(0.1)
        return False

    def release(self) -> None:
        """A folder that never came to hold a run is left as it was found."""
        if self.is_open:
            self.is_open = False
            self._metrics.close()
            self._trace.close()
        lock, self._lock_file = self._lock_file, None
        if lock is None:
            return
        if not self.holds_run:
            self.lock.unlink(missing_ok=True)
            if self._made:
                with suppress(OSError):
                    self.path.rmdir()
        fcntl.flock(lock, fcntl.LOCK_UN)  # a forked process may hold the file too
        lock.close()

    @writing_run_files()
    def open(self, step: int, evaluated: bool, origin: "RunFolder | None") -> None:
        """Prepare to log what follows `step`. A new folder inherits the logs of its `origin`."""
        if origin and not self.metrics.exists():
            for source, target in ((origin.metrics, self.metrics), (origin.events, self.events)):
                if source.exists():
                    shutil.copyfile(source, target)
        self._metrics = self.metrics.open("ab", buffering=0)
        self.summary.unlink(missing_ok=True)
        self._set_aside_checkpoints_after(step)
        _cut_after(self.metrics, step + evaluated / 2, _place_in_metrics)
        self.traced_steps = int(_cut_after(self.trace, step, lambda line: int(line.split(b",")[0])))
        self._trace = self.trace.open("ab", buffering=0)
        self.is_open = True
        if not self.traced_steps:
            _append(self._trace, HEADER)

    def _set_aside_checkpoints_after(self, step: int) -> None:
        for leftover in self.checkpoints.glob(".*.tmp-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        later = [folder for number, folder in list_steps(self.checkpoints).items() if number > step]
        if later:
            aside = self.path / "set-aside" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            aside.mkdir(parents=True)
            for folder in later:
                folder.rename(aside / folder.name)
            log.warning(f"Moved {len(later)} checkpoint(s) later than step {step} to {aside}.")

    @writing_run_files()
    def write_config(self, text: str) -> None:
        write_text(self.config, text)

    @writing_run_files()
    def log(self, row: dict[str, Any]) -> None:
        _append(self._metrics, strict_json(row))

    @writing_run_files()
    def log_batches(self, first: int, steps: int, batch_of: Callable[[int], int]) -> None:
        """Bring trace.csv up to `steps`, also over steps that a swarm took without this peer."""
        missing = range(max(first, self.traced_steps), steps)
        _append(self._trace, "".join(f"{step + 1},{batch_of(step)}\n" for step in missing))
        self.traced_steps = steps

    @writing_run_files()
    def write_history(self, history: dict[str, Any]) -> None:
        write_text(self.history, json.dumps(history))

    @writing_run_files()
    def log_event(self, kind: str, step: int, **fields: Any) -> None:
        with self.events.open("a") as file:
            file.write(strict_json({"kind": kind, "step": step, **fields}))

    def flush_logs(self) -> None:
        if self.metrics.exists():
            flush_to_disk(self.metrics)

    @writing_run_files()
    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary, strict_json(summary, indent=2))

    def mark_ended(self, status: str, error: str | None, diverged: bool = False) -> None:
        """The summary of a run whose workers could not write their own."""
        with suppress(OSError, TrainingError):
            last = last_row(self.metrics, "train") or {"step": 0, "samples": 0}
            unknown = dict.fromkeys(("val_loss", "val_accuracy", "weights_sha256"))
            summary = {"status": status, "steps": last["step"], "samples": last["samples"], **unknown, "error": error}
            self.write_summary(summary | ({"diverged": True} if diverged else {}))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Of a log that may be missing, or end in half a line."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and {"kind", "step"} <= row.keys():
                    yield row


def last_row(path: Path, kind: str) -> dict[str, Any]:
    """Empty if there is none. The log is read from its end."""
    mark, size = f'{{"kind": "{kind}"'.encode(), 1 << 16
    with suppress(OSError), path.open("rb") as file:
        while True:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            for line in reversed(file.readlines()):
                with suppress(ValueError):
                    if line.startswith(mark):
                        return json.loads(line)
            if not start or size >= 1 << 26:
                break
            size *= 32
    return {}


def describe_change(values: dict[str, Any]) -> str:
    """As the arguments of `vbtrain set`."""
    batch = {
        f"batch.{key}": value for key, value in values.get("batch", {}).items() if key not in ("micro", "trace_end")
    }
    flat = batch | {key: value for key, value in values.items() if key != "batch"}
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flat.items())


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _append(file: BinaryIO, text: str) -> None:
    data = text.encode()
    while data:  # a full disk first takes a part, and only then raises
        data = data[file.write(data) :]


def _place_in_metrics(line: bytes) -> float:
    row = json.loads(line)
    return row["step"] + (row["kind"] == "eval") / 2


def _cut_after(path: Path, step: float, step_of: Callable[[bytes], float]) -> float:
    """Drop the rows after `step` and any torn one, reading from the end. Returns the last step that is left."""
    if not path.exists() or not path.stat().st_size:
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
