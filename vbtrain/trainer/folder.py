"""The run folder: its files, and how a run takes it, continues in it and releases it. Nothing here imports torch."""

import json
import logging
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vbtrain.buckets.local import url_of, with_urls
from vbtrain.checkpoint.manifest import best_step, list_steps, remove
from vbtrain.errors import InputError, TrainingError
from vbtrain.files import atomic_write, flush_to_disk, write_text
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.redaction import scrub
from vbtrain.sharedfs import make_shared_folder, visibility_delay, wait_until_visible
from vbtrain.trainer.bucket_lease import BucketLease, publish_for_worker
from vbtrain.trainer.lease import Lease, LeaseRequest
from vbtrain.trainer.logs import is_run_log, last_row, strict_json, warn_on_write_error
from vbtrain.trainer.run_logs import RunLogs

log = logging.getLogger(__name__)


@contextmanager
def writing_run_files() -> Iterator[None]:
    """Turn an OSError in the block into a TrainingError. Use this for files that the run cannot do without."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write the run's files: {error.strerror or error}. Checkpoints are whole; make room and resume."
        ) from None


class RunFolder:
    """The output folder of a run. Any process may read it, but only the run that has claimed it may write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._set_paths(path)
        self.logs = RunLogs(self.require_lease)
        self.lease: Lease | None = None
        self._descriptor: int | None = None
        self._created = False  # the folder did not exist before `claim`

    def _set_paths(self, root: Path) -> None:
        self.root = root
        self.checkpoints = root / "checkpoints"
        self.lock = root / ".lock"
        self.config = root / "config.yaml"
        self.summary = root / "summary.json"
        self.model = root / "model.safetensors"
        self.metrics = root / "metrics.jsonl"
        self.trace = root / "trace.csv"
        self.events = root / "events.jsonl"
        self.history = root / "history.json"
        self.best_model = root / "best.safetensors"
        self.ema_model = root / "ema.safetensors"

    def pin(self) -> None:
        """Open the folder, and reach its files through that descriptor until `release`.

        If the folder is moved, writes follow it. If it is deleted, they cannot land in a new folder of the same name.
        """
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            self._set_paths(Path(f"/proc/self/fd/{self._descriptor}"))

    @property
    def current_path(self) -> Path | None:
        """The folder's current path, or None if it has been deleted."""
        with suppress(OSError):
            for path in (self.path, Path(os.path.realpath(self.root))):
                if path.exists() and path.samefile(self.root):
                    return path
        return None

    @property
    def holds_run(self) -> bool:
        """Whether the folder has a run's metrics log or any checkpoint."""
        return is_run_log(self.metrics) or bool(list_steps(self.checkpoints)) or (self.checkpoints / "best").is_dir()

    def require_free(self, resume: bool) -> None:
        """Raise InputError unless a run can write here without overwriting anything. With `resume`, it may hold one."""
        shown = with_urls(self.path)
        if self.holds_run and not resume:
            raise InputError(
                f"{shown} already holds a run. Continue it with `vbtrain resume {shlex.quote(shown)}` "
                "or --resume, or choose another `output`."
            )
        if foreign := self._foreign_files():
            raise InputError(f"A run in {shown} would overwrite {foreign[0].name}. Choose another `output`.")
        absolute = self.path.absolute()
        nearest = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot write to {self.path}: {nearest} is no writable folder. Choose another `output`.")

    def _foreign_files(self) -> list[Path]:
        """Return the files that are named like a run's files, although no run has written them."""
        if self.holds_run:
            return []
        records = (self.metrics, self.config, self.trace, self.summary, self.history, self.events)
        models = (self.model, self.best_model, self.ema_model)
        peer_files = (self.root / name for name in ("members.txt", "peer.txt", "peer.key"))
        return [file for file in (*records, *models, *peer_files) if os.path.lexists(file)]

    def claim(self, request: LeaseRequest, store_seconds: float = 600.0) -> Lease:
        """Create the folder if needed, and take its lease until `release`.

        For a run in a bucket, a wait for a store that fails lasts up to `store_seconds`.
        """
        try:
            self._created = not self.path.exists()
            make_shared_folder(self.path)
            if url_of(self.path):
                self.lease = BucketLease(self.path, request, lambda: self.holds_run, store_seconds)
            else:
                self.lease = Lease(self.path, request)
            self._shut_out_old_writer(self.lease.old_writer_may_wake)
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another `output`.") from None
        return self.lease

    def _shut_out_old_writer(self, may_wake: bool) -> None:
        """Delete what the last writer has not committed, and replace the logs that it may still have open."""
        for scratch in list(self.checkpoints.glob(".*.tmp-*")):
            with suppress(OSError):
                remove(scratch)
        for scratch in self.root.glob(".*.tmp-" + "[0-9a-f]" * 8):
            scratch.unlink(missing_ok=True)
        for path in (self.metrics, self.trace, self.events):
            if may_wake and path.is_file():
                with atomic_write(path.resolve(), self.require_lease) as copy:
                    shutil.copy2(path, copy)

    def require_lease(self) -> None:
        """Raise LeaseLost if this folder was claimed, and another writer has taken it over since."""
        if self.lease:
            self.lease.require()

    def sees_token(self, token: str) -> bool:
        """Return whether this host sees `token` in the lock file, after waiting for a network file system's cache."""
        return wait_until_visible(self.lock, visibility_delay(self.path), lambda lock: lock.read_text() == token)

    def release(self, hand_over: bool = False) -> None:
        """Close the logs, and undo `pin` and `claim`. A folder that never came to hold a run is left as it was.

        `hand_over` says that another group of the same launch will claim the folder next.
        """
        self.logs.close()
        deleted = False  # then another run may use the path by now, so nothing there is removed
        if self._descriptor is not None:
            self.path = self.current_path or self.path
            deleted = self.current_path is None
            os.close(self._descriptor)
            self._descriptor = None
            self._set_paths(self.path)
        lease = self.lease
        self.lease = None
        if lease is None:
            return
        is_unused = not (deleted or self.holds_run or lease.is_taken())
        if is_unused:
            self.lock.unlink(missing_ok=True)
        lease.release(keep_name=hand_over and not is_unused)
        if is_unused and self._created:
            with suppress(OSError):
                self.path.rmdir()

    def open(self, step: int, evaluated: bool, origin: "RunFolder | None", in_tokens: bool = False) -> None:
        """Prepare the folder for the steps after `step`, and open `logs`.

        Later checkpoints are set aside, and later log rows are dropped. `evaluated` says whether the evaluation of
        `step` is kept. A new folder starts with copies of the logs of `origin`, the run that it branches from.
        """
        if origin and not self.metrics.exists():
            self._copy_logs_from(origin)
        with writing_run_files():
            if aside := self.set_aside_after(step):
                self._set_aside_results(aside)
        with warn_on_write_error(self.metrics):
            self.require_lease()
            self.summary.unlink(missing_ok=True)
            self.logs.truncate(self.metrics, self.trace, self.events, step, evaluated)
        self.logs.open(self.metrics, self.trace, self.events, in_tokens)

    def _copy_logs_from(self, origin: "RunFolder") -> None:
        for source, target in ((origin.events, self.events), (origin.metrics, self.metrics)):
            with warn_on_write_error(target):
                if source.exists():
                    with atomic_write(target) as scratch:
                        shutil.copyfile(source, scratch)

    def set_aside_after(self, step: int) -> Path | None:
        """Move the checkpoints after `step` to a new folder in set-aside/. Return it, or None if there are none."""
        later = [folder for number, folder in list_steps(self.checkpoints).items() if number > step]
        best_is_later = best_step(self.checkpoints) > step
        if not (later or best_is_later):
            return None
        self.require_lease()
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
        """Move the final models to `aside` and copy the metrics there, as both cover steps that are being discarded."""
        for model in (self.model, self.ema_model):
            with suppress(FileNotFoundError):
                model.rename(aside / model.name)
        with suppress(FileNotFoundError):
            shutil.copyfile(self.metrics, aside / self.metrics.name)

    def write(self, path: Path, text: str) -> None:
        """Write a file that the run can do without. A failure only logs a warning."""
        with warn_on_write_error(path):
            write_text(path, text, self.require_lease)

    def flush_logs(self) -> None:
        """Flush the metrics log to disk, and ignore any failure."""
        with suppress(OSError):
            flush_to_disk(self.metrics)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write(self.summary, strict_json(summary, indent=2))

    def publish(self, beat: Callable[[], None]) -> None:
        """Return once the run's bucket, if it has one, holds all of its files. `beat` is called while that takes."""
        if isinstance(self.lease, BucketLease):
            self.lease.publish(beat)

    def mark_ended(self, status: str, error: str | None, diverged: bool = False) -> None:
        """Write a minimal summary for a run whose workers could not write the full one."""
        with suppress(OSError, TrainingError):
            last = last_row(self.metrics, "train") or {"step": 0, "samples": 0}
            unknown = dict.fromkeys(("val_loss", "val_accuracy", "weights_sha256"))
            summary = {"status": status, "steps": last["step"], "samples": last["samples"], **unknown}
            summary["error"] = error and scrub(with_urls(error))
            if diverged:
                summary["diverged"] = True
            self.write_summary(summary)
            if self.lease is None and url_of(self.root):
                publish_for_worker(self.path, lambda: self.holds_run)


def read_summary(folder: RunFolder) -> dict[str, Any]:
    """Return the run's summary, or an empty dictionary if the file is missing or incomplete."""
    with suppress(OSError, ValueError):
        return dict(json.loads(folder.summary.read_bytes()))
    return {}


def describe_change(values: dict[str, Any]) -> str:
    """Format a live change as the arguments of `vbtrain set`."""
    schedule = {key: value for key, value in values.get("batch", {}).items() if key not in MICRO_BATCH_KEYS}
    batch = {f"batch.{key}": value for key, value in schedule.items() if (key, value) != ("trace_end", "stop")}
    flat = batch | {key: value for key, value in values.items() if key != "batch"}
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flat.items())
