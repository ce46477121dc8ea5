"""The lease that gives a run folder one writer at a time. Nothing here imports torch.

The lease is a file named `.lease-GENERATION-HOLDER`. The next writer takes it by renaming it, which only one can do.
A writer that was frozen may wake at any moment. So it first writes a scratch file, then checks its lease, and then
renames the scratch file, while a new writer first takes the lease and then deletes all scratch files.

The holder also locks `.lock`. That shows at once when it has died, and tells `vbtrain status` that the run is live.
"""

import fcntl
import itertools
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from vbtrain.errors import FolderTaken, InputError, LeaseLost
from vbtrain.trainer.control import Mailbox

log = logging.getLogger(__name__)

_NAME = re.compile(r"\.lease-(\d+)-(\w+)")
_BEAT_SECONDS = 0.5
_LIVE_HOLDER_SECONDS = 2.0  # how long to wait for a live holder, which may be about to end
_EARLIER_WORKER_SECONDS = 60.0  # the same, if the holder is an earlier worker of this launch
SILENT_HOLDER_SECONDS = 15.0  # a holder whose beat stays the same for this long is dead or frozen


@dataclass(frozen=True)
class LeaseRequest:
    """This says who asks for the lease, and from whom they may take it."""

    holder: str = field(default_factory=lambda: secrets.token_hex(4))  # names one group of workers
    predecessors: Sequence[str] = ()  # the groups that this one replaces, whose lease it takes at once
    reclaims: bool = False  # earlier workers of this launch have claimed the folder
    is_patient: bool = True  # whether to wait long for an earlier worker that is still writing
    elastic: bool = False  # a frozen holder is replaced even if it is on this host, where it may be merely suspended


class Lease:
    """The right to write to a run folder. It lasts until `release`, or until another writer takes it."""

    def __init__(self, folder: Path, request: LeaseRequest) -> None:
        """Take the lease of `folder`, or raise FolderTaken if a live run has it."""
        self._folder = folder
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # so that the folder may be moved
        self._root = Path(f"/proc/self/fd/{self._descriptor}")
        self._lock: IO[bytes] | None = None
        self._done = threading.Event()
        self._name = ""
        try:
            self._take(self._wait_for_holder(request), request.holder)
        except BaseException:
            self.release()
            raise

    def _wait_for_holder(self, request: LeaseRequest) -> str | None:
        """Wait until the present holder may be replaced. Return the name of its lease, or None if there is none."""
        first_beat = self._read_beat(self._present())
        started = time.monotonic()
        announced = False
        while True:
            present = self._present()
            beat = self._read_beat(present)
            is_local = beat.partition(" ")[0] in ("", socket.gethostname())
            is_unlocked = self._try_lock()
            self.old_writer_may_wake = not (is_unlocked and is_local)
            if present and present.rpartition("-")[2] in request.predecessors:
                return present
            is_free = is_unlocked and (request.reclaims or not Mailbox(self._root).has_launcher)
            if is_free and (is_local or request.reclaims or not beat):
                return present
            waited = time.monotonic() - started
            may_be_dead = bool(present) and beat == first_beat and (request.elastic or not is_local)
            if may_be_dead and waited > SILENT_HOLDER_SECONDS:
                return present
            patience = _EARLIER_WORKER_SECONDS if request.reclaims and request.is_patient else _LIVE_HOLDER_SECONDS
            if waited > patience and not may_be_dead:
                raise self._refusal()
            if waited > _LIVE_HOLDER_SECONDS and not announced:
                announced = True
                log.info(f"Waiting for the lease that an earlier worker has left on {self._folder}.")
            self._unlock()
            time.sleep(0.05)

    def _refusal(self) -> FolderTaken:
        return FolderTaken(f"Another run is writing to {self._folder}. Stop it, or choose another `output`.")

    def _present(self) -> str | None:
        """Return the name of the folder's lease. Listing the folder gets past a network file system's cache."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self._root)))
        newest = max(matches, key=lambda match: int(match[1]), default=None)
        return newest[0] if newest else None

    def _read_beat(self, name: str | None) -> str:
        """Return the holder's host and a counter that rises while it lives. It is empty between two holders."""
        with suppress(OSError):
            return (self._root / name).read_text(errors="replace") if name else ""
        return ""

    def _try_lock(self) -> bool:
        """Lock `.lock` if nobody else has, and read the last generation from it."""
        path = self._root / ".lock"
        file = path.open("a+b", buffering=0)
        file.seek(0)
        token = file.read(17)
        if not re.fullmatch(rb"[0-9a-f\0]{0,16}", token):
            file.close()
            raise InputError(f"A run in {self._folder} would overwrite .lock. Choose another `output`.")
        self._last_generation = int(token[:8], 16) if re.fullmatch(rb"0[0-9a-f]{15}", token) else 0
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # otherwise it has just been replaced
                self._lock = file
                return True
        file.close()
        return False

    def _unlock(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def _take(self, present: str | None, holder: str) -> None:
        """Rename the lease to the next generation, lock the folder, and start the beat."""
        self.generation = 1 + max(self._last_generation, int(present.split("-")[1]) if present else 0)
        self.token = f"{self.generation:08x}{secrets.token_hex(4)}"  # other nodes look for it in `.lock`
        path = self._root / f".lease-{self.generation}-{holder}"
        if present:
            try:
                (self._root / present).rename(path)
            except FileNotFoundError:
                raise self._refusal() from None
        self._name = path.name
        self._beats = path.open("wb", buffering=0)
        self._beat(0)
        self._beating = threading.Thread(target=self._keep_beating, name="vbtrain-lease", daemon=True)
        self._beating.start()
        if self._lock is None:  # the old holder keeps its lock, on a file that no longer has a name
            replacement = self._root / f".lock.{self.token}"
            self._lock = replacement.open("a+b", buffering=0)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.require()
            replacement.replace(self._root / ".lock")
        self._lock.truncate(0)
        self._lock.write(self.token.encode())
        os.fsync(self._lock.fileno())

    def _beat(self, number: int) -> None:
        os.pwrite(self._beats.fileno(), f"{socket.gethostname()} {number}".encode(), 0)
        os.fsync(self._beats.fileno())

    def _keep_beating(self) -> None:
        for number in itertools.count(1):
            if self._done.wait(_BEAT_SECONDS) or self.is_taken():
                return
            with suppress(OSError, ValueError):
                self._beat(number)

    def is_taken(self) -> bool:
        """Return whether another writer has taken the lease. If the lease was merely deleted, nobody has."""
        with suppress(OSError):
            return self._present() not in (None, self._name)
        return False

    def require(self) -> None:
        """Raise LeaseLost if another writer has taken over. Call this just before a scratch file is renamed."""
        if self._done.is_set() or self.is_taken():
            raise LeaseLost(f"Another launch has taken over {self._folder} while this one did not answer.")

    def release(self, keep_name: bool = False) -> None:
        """Give up the lease. With `keep_name` its file stays, for a group that names this one as a predecessor."""
        if self._done.is_set():
            return
        self._done.set()
        with suppress(OSError, AttributeError), self._beats:  # there is no such attribute if the lease was refused
            self._beating.join(5)
            if not keep_name:
                (self._root / self._name).unlink()
            elif not self.is_taken():
                self._beats.truncate(0)
        self._unlock()
        os.close(self._descriptor)
