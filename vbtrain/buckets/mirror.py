"""Hold the lease on a run in a bucket, and mirror its local copy there in the background."""

import fcntl
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vbtrain.buckets.copies import PlainCopies, Signature, signature
from vbtrain.buckets.errors import Conflict
from vbtrain.buckets.index import INDEX, MANIFEST, Index, Record, is_record, read_index, upload_record
from vbtrain.buckets.local import describe_launch, is_held, url_of
from vbtrain.buckets.patience import GaveUp, Patience, wait_for
from vbtrain.buckets.pull import WRITER, copy_records, local_files
from vbtrain.buckets.url import Stat, Url
from vbtrain.errors import FolderTaken, LeaseLost, TrainingError
from vbtrain.processes import in_thread

log = logging.getLogger(__name__)

COMMIT_SECONDS = 5.0
_BUSY_COMMIT_SECONDS = 1.0  # while a command waits for an answer. GCS takes one write of an object a second
_SUMMARY = "summary.json"

# A relay exchanges the run's control messages with the bucket. It calls its argument once, to commit, and returns
# whether a command still waits for an answer.
Relay = Callable[[Callable[[], object]], bool]

_running: dict[Path, "Mirror"] = {}
_copies: dict[Path, PlainCopies] = {}  # kept, so that a worker which takes the lease again uploads nothing twice
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_copies.clear)


def mirror_of(path: Path) -> "Mirror | None":
    """Return this process's mirror of the run that holds this path, if it has one."""
    real = Path(os.path.realpath(path))
    return next((_running[folder] for folder in (real, *real.parents) if folder in _running), None)


class Mirror:
    """The one writer of a run in a bucket. It begins with `acquire`, and ends with `finish` or `close`."""

    def __init__(self, run: Path, holds_run: Callable[[], bool], relay: Relay, seconds: float) -> None:
        """`run` is the local copy. A wait for a store that fails lasts up to `seconds`."""
        url = url_of(run)
        assert url
        self.url: Url = url
        self.error: Exception | None = None  # why this mirror has stopped
        self.changing = threading.Lock()  # held while checkpoints are renamed and pruned
        self._run = Path(os.path.realpath(run))
        self._holds_run = holds_run
        self._relay = relay
        self._seconds = seconds
        self._patience = Patience(seconds)
        self._committing = threading.Lock()
        self._uploaded: dict[str, tuple[Signature | None, Record]] = {}
        self._stop_copying = threading.Event()
        self._stop_committing = threading.Event()

    def acquire(self, holder: str, predecessors: Sequence[str], yields_to: Callable[[Index], bool]) -> None:
        """Take the lease, and make the local copy match the bucket, unless this launch was its last writer.

        The lease of one of the `predecessors` is taken at once. Another launch's must run out first, and FolderTaken is
        raised if it is renewed instead, or if `yields_to` is true of its index.
        """
        patience = Patience(self._seconds, waited_for=True)
        token = secrets.token_hex(8)
        earlier = patience.run(lambda: self._take_lease(token, holder, predecessors, yields_to))
        if not (earlier and earlier.writer == self._local_token() and self._holds_run()):
            _copies.pop(self._run, None)
            self._drop_stale_files()
            patience.run(lambda: copy_records(self.url, self._run, self._index))
        self._run.mkdir(parents=True, exist_ok=True)
        (self._run / WRITER).write_text(token)
        self._start()

    @property
    def generation(self) -> int:
        return self._index.generation

    def reopen(self) -> bool:
        """Take up the lease that a worker of this launch has left. Return False if another writer has it now."""
        found = read_index(self.url)
        if not found or found[0].writer != self._local_token() or is_held(self._run / WRITER):
            return False
        self._index, self._version = found
        self._start()
        return True

    def _take_lease(
        self, token: str, holder: str, predecessors: Sequence[str], yields_to: Callable[[Index], bool]
    ) -> Index | None:
        """Write an index of the next generation, and return the one before it."""
        clock_offset = self.url.require_writable()
        launch = describe_launch(self._run)
        watched: Index | None = None
        while True:
            earlier, version = read_index(self.url) or (None, None)
            is_foreign = earlier and earlier.launch != launch["launch"] and earlier.holder not in predecessors
            if earlier and is_foreign and yields_to(earlier):
                raise FolderTaken(f"{self.url} has been taken over by a launch on {earlier.host}, so this one ends.")
            if earlier and version and is_foreign and earlier.is_held(version, time.time() + clock_offset):
                if watched and (watched.writer, watched.commit) != (earlier.writer, earlier.commit):
                    raise FolderTaken(
                        f"Another run is writing to {self.url}, on {earlier.host}. Stop it, or choose another `output`."
                    )
                if not watched:
                    log.info(f"Waiting to see whether the run on {earlier.host} still writes to {self.url}.")
                watched = earlier
                time.sleep(1)
                continue
            generation = earlier.generation + 1 if earlier else 1
            self._index = Index(token, generation, holder, socket.gethostname(), launch["machine"], launch["launch"])
            self._index.records = earlier.records if earlier else None
            with suppress(Conflict):
                place = self.url / INDEX
                content = self._index.encode()
                self._version = place.swap(content, version) if version else place.create(content)
                return earlier

    def _drop_stale_files(self) -> None:
        """Delete the files that this node wrote when it last had the lease. They may be older than the bucket's."""
        for name in list(local_files(self._run)):
            path = self._run / name
            is_in_use = name.startswith("control/") or path.name.startswith(".") or path.with_name(MANIFEST).exists()
            if not (is_record(name) or is_in_use):
                path.unlink(missing_ok=True)

    def _local_token(self) -> str | None:
        with suppress(OSError):
            return (self._run / WRITER).read_text()
        return None

    def _start(self) -> None:
        """Lock the local copy against readers of this launch, and start the two threads."""
        self._marker = (self._run / WRITER).open("rb")
        fcntl.flock(self._marker, fcntl.LOCK_SH)
        self._uploaded = {name: (None, record) for name, record in (self._index.records or {}).items()}
        # The version of summary.json that may be committed. A newer one waits until the models are uploaded.
        self._ready_summary = signature(self._run / _SUMMARY) if _SUMMARY in self._uploaded else None
        fence = self._index.fence(self.url)
        self._copies = _copies.setdefault(self._run, PlainCopies(self.url, self._run, fence))
        self._copies.fence = fence
        _running[self._run] = self
        self._renewing = in_thread(self._commit_often)
        self._copying = in_thread(self._copy_often)  # on a thread of its own, so that a large file delays no commit

    def _commit_often(self) -> None:
        is_busy = False
        try:
            while not self._stop_committing.wait(_BUSY_COMMIT_SECONDS if is_busy else COMMIT_SECONDS):
                is_busy = self._patience.run(lambda: self._relay(self.commit))
        except GaveUp:
            pass  # whoever waits reports it
        except Exception as error:
            self.error = error

    def _copy_often(self) -> None:
        while not self._stop_copying.wait(COMMIT_SECONDS):
            with suppress(Conflict, TrainingError, OSError):  # the other thread, or `finish`, reports these
                self._patience.run(lambda: self._copies.update(self._index.records or {}, final=False))
                self._patience.run(lambda: self._copies.collect_garbage(self.commit, final=False))

    def commit(self, released: bool = False) -> Index:
        """Put the local records into the index, which also renews the lease. Raise LeaseLost if it is lost."""
        with self._committing:
            if self.error:
                raise self.error
            records = self._upload_records() if self._holds_run() else self._index.records
            if self._local_token() != self._index.writer:
                raise TrainingError(f"The local copy of {self.url} was deleted. Resume the run from the bucket.")
            self._index = replace(self._index, commit=self._index.commit + 1)  # also if the outcome stays unknown
            index = replace(self._index, records=records, released=released)
            while True:
                with suppress(Conflict):
                    self._version = (self.url / INDEX).swap(index.encode(), self._version)
                    self._index = index
                    return index
                self._version = self._own_version()

    def _own_version(self) -> Stat:
        """Return the index's version after a conflict, which an earlier write whose reply was lost may have caused."""
        found = read_index(self.url)
        if found and found[0].writer == self._index.writer:
            return found[1]
        what = f"has been taken over by a writer on {found[0].host}" if found else "was deleted"
        self.error = LeaseLost(f"{self.url} {what}, so this one commits nothing more.")
        raise self.error

    def _upload_records(self) -> dict[str, Record]:
        """Upload what is new in the records. Manifests come first, so that the logs reach to each checkpoint."""
        while True:
            with self.changing:
                names = sorted(filter(is_record, local_files(self._run)), key=lambda name: not name.endswith(MANIFEST))
            if signature(self._run / _SUMMARY) != self._ready_summary:
                names = [name for name in names if name != _SUMMARY]  # it must wait for the models
            with suppress(FileNotFoundError):  # a file has gone meanwhile, so another may have come
                records = {name: self._record(name) for name in names}
                self._uploaded = {name: self._uploaded[name] for name in names}
                return records

    def _record(self, name: str) -> Record:
        current = signature(self._run / name)
        known, record = self._uploaded.get(name, (None, Record()))
        if current is None or current != known:
            record = upload_record(self.url, self._run / name, record)
            self._uploaded[name] = (current, record)
        return record

    def publish(self, beat: Callable[[], None]) -> None:
        """Return once the bucket has all files. `beat` is called every second until then."""
        with self._patience.waiting():
            wait_for(in_thread(self._publish), beat)

    def _publish(self) -> None:
        """Upload the models and all other files, and only then commit the summary."""
        try:
            self._patience.run(lambda: self._copies.update(self._index.records or {}, final=True))
            self._ready_summary = signature(self._run / _SUMMARY)
            self._patience.run(lambda: self._copies.update(self.commit().records or {}, final=True))
        except Conflict:
            self._own_version()
            raise

    def finish(self, seconds: float) -> None:
        """Publish, send the last answers, delete what is unused, and release the lease."""
        with self._patience.waiting(seconds):
            wait_for(in_thread(self._finish), lambda: None)

    def _finish(self) -> None:
        patiently = self._patience.run
        self._stop_copying.set()
        self._copying.result()
        self._publish()
        self._stop_committing.set()
        self._renewing.result()
        if self._index.records is None:  # the folder never came to hold a run, so it is left as it was
            patiently(lambda: self.url.delete([INDEX], self._index.fence(self.url)))
            return
        patiently(lambda: self._relay(self.commit))
        patiently(lambda: self._copies.collect_garbage(self.commit, final=True))
        if (self._run / _SUMMARY).exists():  # otherwise the launcher is about to start new workers, or to write one
            patiently(lambda: self.commit(released=True))

    def close(self) -> None:
        """Stop at once, and leave the bucket as it is."""
        self._stop_copying.set()
        self._stop_committing.set()
        self._patience.cancel()
        self.error = self.error or LeaseLost(f"This worker no longer writes {self.url}.")
        if _running.get(self._run) is self:
            del _running[self._run]
            fcntl.flock(self._marker, fcntl.LOCK_UN)  # a forked data loader may still have it open
            self._marker.close()
