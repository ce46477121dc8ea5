"""The lock that gives a run folder one writer at a time. Nothing here imports torch.

It is an exclusive `flock` on a file in the folder, which `control.is_locked` can test. The holder writes a random
token into the file, and other nodes read the token back to check that they see the same folder.
"""

import logging
import os
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from vbtrain.errors import InputError
from vbtrain.trainer.control import Mailbox

log = logging.getLogger(__name__)

# NFS keeps a dead client's lock for about 90 seconds, and twice as long if its server has restarted.
_DEAD_HOLDER_WAIT_SECONDS = 240.0
_LIVE_HOLDER_WAIT_SECONDS = 2.0


def acquire_lock(folder: Path, path: Path, restarted: bool) -> BaseFileLock:
    """Lock the file `path` in `folder`, and return the lock.

    Raise InputError if another run holds the folder, or if the file holds something other than a token.
    `restarted` means that any holder is an earlier worker of this launch, so its lock is worth waiting for.
    """
    if path.exists() and not re.fullmatch(rb"[0-9a-f\0]{0,16}", path.read_bytes()):
        raise InputError(f"A run in {folder} would overwrite {path.name}. Choose another `output`.")
    mailbox = Mailbox(folder)
    lock = _wait_for_lock(folder, path, restarted)
    if not restarted and mailbox.has_launcher:  # another launch is replacing its workers, or is about to end
        try:
            _wait_for_lock(folder, mailbox.launcher_lock, restarted).release()
        except InputError:
            lock.release()
            raise
    return lock


def write_token(path: Path) -> str:
    """Write a new random token to a lock file that was just acquired, and return the token."""
    token = secrets.token_hex(8)
    with path.open("r+b", buffering=0) as file:
        file.write(token.encode())
        os.fsync(file.fileno())
    return token


def _wait_for_lock(folder: Path, path: Path, restarted: bool) -> BaseFileLock:
    """Lock a file. A dead host's lock outlives it, so wait long while another host's heartbeat stays the same."""
    mailbox = Mailbox(folder)
    first_beat = mailbox.last_beat() or {}
    on_other_host = first_beat.get("host") not in (None, socket.gethostname())

    def holder_is_alive() -> bool:
        beat_unchanged = (mailbox.last_beat() or {}).get("beat") == first_beat.get("beat")
        return not (restarted or (on_other_host and beat_unchanged))

    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    with suppress(Timeout):
        lock.acquire(_LIVE_HOLDER_WAIT_SECONDS)
    if not lock.is_locked and not holder_is_alive():
        log.info(f"Waiting for the lock that an earlier worker has left on {folder}.")
        with suppress(Timeout):
            lock.acquire(_DEAD_HOLDER_WAIT_SECONDS, cancel_check=holder_is_alive)
    if not lock.is_locked:
        raise InputError(f"Another run is writing to {folder}. Stop it, or choose another `output`.")
    return lock
