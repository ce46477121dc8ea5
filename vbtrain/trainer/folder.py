"""The run folder: one writer at a time, and logs in which each step stands once. Nothing here imports torch."""

import fcntl
import json
import logging
import math
import os
import re
import secrets
import shlex
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vbtrain.checkpoint.manifest import best_step, list_steps
from vbtrain.errors import InputError, TrainingError
from vbtrain.files import flush_to_disk, replacing, write_text
from vbtrain.options.engine import CUT_KEYS
from vbtrain.redaction import scrub
from vbtrain.schedule.tracefile import header
from vbtrain.sharedfs import make_shared_folder, visibility_delay, wait_until_visible
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.logs import (
    Log,
    cut_after,
    forgiving,
    is_our_log,
    last_row,
    place_in_metrics,
    read_rows,
    strict_json,
)

log = logging.getLogger(__name__)

TRACE_TENSOR = "run/trace"  # in a checkpoint
_LOCK_SECONDS = 240.0  # NFS keeps a dead client's lock for about 90, and twice that if its server has restarted


@contextmanager
def writing_run_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write the run's files: {error.strerror or error}. Checkpoints are whole; make room and resume."
        ) from None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._name_files(path)
        self._lock_file: BinaryIO | None = None
        self._descriptor: int | None = None
        self._made = self.is_open = False
        self.traced_steps = 0

    def _name_files(self, root: Path) -> None:
        self.root, self.checkpoints, self.lock = root, root / "checkpoints", root / ".lock"
        self.config, self.summary, self.model = root / "config.yaml", root / "summary.json", root / "model.safetensors"
        self.metrics, self.trace, self.events = root / "metrics.jsonl", root / "trace.csv", root / "events.jsonl"
        self.history, self.best_model, self.ema_model = (
            root / "history.json",
            root / "best.safetensors",
            root / "ema.safetensors",
        )

    def hold(self) -> None:
        """From now on, reach the files through the open folder. If it is moved they follow, and if it is deleted they
        cannot land in another of its name."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            self._name_files(Path(f"/proc/self/fd/{self._descriptor}"))

    @property
    def place(self) -> Path | None:
        """Where the folder is now. None if it has been deleted."""
        with suppress(OSError):
            for path in (self.path, Path(os.path.realpath(self.root))):
                if path.exists() and path.samefile(self.root):
                    return path
        return None

    @property
    def holds_run(self) -> bool:
        return is_our_log(self.metrics) or bool(list_steps(self.checkpoints)) or (self.checkpoints / "best").is_dir()

    def require_free(self, resume: bool) -> None:
        if self.holds_run and not resume:
            raise InputError(
                f"{self.path} already holds a run. Continue it with `vbtrain resume {shlex.quote(str(self.path))}` "
                "or --resume, or choose another `output`."
            )
        if foreign := self._foreign_files():
            raise InputError(f"A run in {self.path} would overwrite {foreign[0].name}. Choose another `output`.")
        nearest = next(each for each in (self.path.absolute(), *self.path.absolute().parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot write to {self.path}: {nearest} is no writable folder. Choose another `output`.")

    def _foreign_files(self) -> list[Path]:
        """Return the files that have the names of a run's, although no run has written them."""
        if self.holds_run:
            return []
        logs = (self.metrics, self.config, self.trace, self.summary, self.history, self.events)
        of_a_peer = (self.root / name for name in ("members.txt", "peer.txt", "peer.key"))
        return [
            file for file in (*logs, self.model, self.best_model, self.ema_model, *of_a_peer) if os.path.lexists(file)
        ]

    def claim(self, restarted: bool) -> str:
        """Lock the folder until `release`. Returns a token by which other hosts can tell that they see it."""
        try:
            self._made = not self.path.exists()
            make_shared_folder(self.path)
            lock = os.fdopen(os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
            if not re.fullmatch(rb"[0-9a-f\0]{0,16}", os.pread(lock.fileno(), 100, 0)):
                lock.close()
                raise InputError(f"A run in {self.path} would overwrite {self.lock.name}. Choose another `output`.")
            if not self._await_lock(lock, restarted):
                lock.close()
                raise InputError(f"Another run is writing to {self.path}. Stop it, or choose another `output`.")
            self._lock_file, token = lock, secrets.token_hex(8)
            lock.write(token.encode())
            os.fsync(lock.fileno())
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another `output`.") from None
        return token

    def _await_lock(self, lock: BinaryIO, restarted: bool) -> bool:
        """A dead host's lock outlasts it, so the heartbeat tells whether to wait. A launcher also holds the folder."""
        mailbox, started, said = Mailbox(self.path), time.monotonic(), False
        first = mailbox.last_beat()
        elsewhere = first is not None and first.get("host") != socket.gethostname()
        while (mailbox.has_launcher and not restarted) or not _try_lock(lock):
            waited, beat = time.monotonic() - started, mailbox.last_beat()
            alive = not restarted and not (elsewhere and first and beat and beat.get("beat") == first.get("beat"))
            if waited > _LOCK_SECONDS or (alive and waited > 2):
                return False
            if waited > 10 and not said:
                said = True
                log.info(f"Waiting for the lock that an earlier worker has left on {self.path}.")
            time.sleep(0.05)
        return True

    def shows(self, token: str) -> bool:
        return wait_until_visible(self.lock, visibility_delay(self.path), lambda lock: lock.read_text() == token)

    def release(self) -> None:
        """A folder that never came to hold a run is left as it was found."""
        self.close_logs()
        if self._descriptor is not None:
            self.path = self.place or self.path
            gone = self.place is None
            os.close(self._descriptor)
            self._descriptor = None
            self._name_files(self.path)
            if gone and self._lock_file:  # its name may be another run's now
                self._lock_file.close()
                self._lock_file = None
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

    def close_logs(self) -> None:
        if self.is_open:
            self.is_open = False
            self._metrics.close()
            self._trace.close()
            self._events.close()

    def open(self, step: int, evaluated: bool, origin: "RunFolder | None", in_tokens: bool = False) -> None:
        """Prepare to log what follows `step`. A new folder inherits the logs of its `origin`."""
        if origin and not self.metrics.exists():
            for source, target in ((origin.events, self.events), (origin.metrics, self.metrics)):
                with forgiving(target):
                    if source.exists():
                        with replacing(target) as scratch:
                            shutil.copyfile(source, scratch)
        with writing_run_files():
            for leftover in self.checkpoints.glob(".*.tmp-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            if aside := self.set_aside_after(step):
                self._set_aside_results(aside)
        with forgiving(self.metrics):
            self.summary.unlink(missing_ok=True)
            cut_after(self.metrics, step + evaluated / 2, place_in_metrics)
            cut_after(self.events, math.inf, place_in_metrics)
            self._forget_changes_after(step)
            self.traced_steps = int(cut_after(self.trace, step, lambda line: int(line.split(b",")[0])))
        self._metrics, self._trace, self._events = Log(self.metrics), Log(self.trace), Log(self.events)
        self.is_open = True
        self._metrics.append("")
        self._trace.append("" if self.traced_steps else header(in_tokens))

    def _forget_changes_after(self, step: int) -> None:
        events = list(read_rows(self.events))
        if len(kept := [row for row in events if row["kind"] != "change" or row["step"] <= step]) < len(events):
            write_text(self.events, "".join(map(strict_json, kept)))

    def set_aside_after(self, step: int) -> Path | None:
        """Move the checkpoints of later steps out of the run's way. Returns their new folder, if there were any."""
        later = [folder for number, folder in list_steps(self.checkpoints).items() if number > step]
        best_is_later = best_step(self.checkpoints) > step
        if not (later or best_is_later):
            return None
        aside = self.root / "set-aside" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        aside.mkdir(parents=True)
        if best_is_later:
            later.append(self.checkpoints / "best")
            with suppress(FileNotFoundError):
                self.best_model.rename(aside / self.best_model.name)
        for folder in later:
            folder.rename(aside / folder.name)
        log.warning(f"Moved {len(later)} checkpoint(s) later than step {step} to {os.path.realpath(aside)}.")
        return aside

    def _set_aside_results(self, aside: Path) -> None:
        """Keep the models and the log of the steps that the run has gone back on."""
        for model in (self.model, self.ema_model):
            with suppress(FileNotFoundError):
                model.rename(aside / model.name)
        with suppress(FileNotFoundError):
            shutil.copyfile(self.metrics, aside / self.metrics.name)

    def write(self, path: Path, text: str) -> None:
        """A file that the run can do without."""
        with forgiving(path):
            write_text(path, text)

    def log(self, row: dict[str, Any]) -> None:
        self._metrics.append(strict_json(row))

    def log_batches(self, first: int, steps: int, batch_of: Callable[[int], int]) -> None:
        """Bring trace.csv up to `steps`, also over steps that a swarm took without this peer."""
        missing = range(max(first, self.traced_steps), steps)
        self._trace.append("".join(f"{step + 1},{batch_of(step)}\n" for step in missing))
        self.traced_steps = steps

    def log_event(self, kind: str, step: int, **fields: Any) -> None:
        self._events.append(strict_json({"kind": kind, "step": step, **fields}))

    def flush_logs(self) -> None:
        with suppress(OSError):
            flush_to_disk(self.metrics)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write(self.summary, strict_json(summary, indent=2))

    def mark_ended(self, status: str, error: str | None, diverged: bool = False) -> None:
        """The summary of a run whose workers could not write their own."""
        with suppress(OSError, TrainingError):
            last = last_row(self.metrics, "train") or {"step": 0, "samples": 0}
            unknown = dict.fromkeys(("val_loss", "val_accuracy", "weights_sha256"))
            summary = {"status": status, "steps": last["step"], "samples": last["samples"], **unknown}
            summary["error"] = error and scrub(error)
            self.write_summary(summary | ({"diverged": True} if diverged else {}))


def read_summary(folder: RunFolder) -> dict[str, Any]:
    """Empty if it is missing or cut short."""
    with suppress(OSError, ValueError):
        return dict(json.loads(folder.summary.read_bytes()))
    return {}


def describe_change(values: dict[str, Any]) -> str:
    """As the arguments of `vbtrain set`."""
    unsaid = {key: value for key, value in values.get("batch", {}).items() if key not in CUT_KEYS}
    batch = {f"batch.{key}": value for key, value in unsaid.items() if (key, value) != ("trace_end", "stop")}
    flat = batch | {key: value for key, value in values.items() if key != "batch"}
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flat.items())


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
