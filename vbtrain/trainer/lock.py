"""The lock that gives a run folder one writer at a time. Nothing here imports torch.

It is an exclusive `flock` on a file in the folder, which `control.is_locked` can probe. The holder writes a random
token into the file, and other nodes read the token back to check that they see the same folder.
"""

import fcntl
import logging
import os
import re
import secrets
import socket
import time
from pathlib import Path
from typing import BinaryIO

from vbtrain.errors import InputError
from vbtrain.trainer.control import Mailbox

log = logging.getLogger(__name__)

# NFS keeps a dead client's lock for about 90 seconds, and twice as long if its server has restarted.
_DEAD_HOLDER_WAIT_SECONDS = 240.0
_LIVE_HOLDER_WAIT_SECONDS = 2.0
_SILENT_WAIT_SECONDS = 10.0  # a longer wait is logged
_POLL_SECONDS = 0.05


def acquire_lock(folder: Path, path: Path, restarted: bool) -> BinaryIO:
    """Lock the file `path` in `folder`, and return it open. The file is created if needed, and never truncated.

    Raise InputError if another run holds the folder, or if the file holds something other than a token.
    `restarted` means that any holder is an earlier worker of this launch, so its lock is worth waiting for.
    """
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
    if not re.fullmatch(rb"[0-9a-f\0]{0,16}", os.pread(file.fileno(), 100, 0)):
        file.close()
        raise InputError(f"A run in {folder} would overwrite {path.name}. Choose another `output`.")
    if not _wait_for_lock(folder, file, restarted):
        file.close()
        raise InputError(f"Another run is writing to {folder}. Stop it, or choose another `output`.")
    return file


def write_token(file: BinaryIO) -> str:
    """Write a new random token to a lock file that was just acquired, and return the token."""
    token = secrets.token_hex(8)
    file.write(token.encode())
    os.fsync(file.fileno())
    return token


def release_lock(file: BinaryIO) -> None:
    """Unlock and close the file. Closing alone is not enough, because a forked process may have it open too."""
    fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


def _wait_for_lock(folder: Path, file: BinaryIO, restarted: bool) -> bool:
    """Poll until the file is locked, and return False if the wait runs out.

    A dead host's lock outlives the host. So the wait is long while the last heartbeat is from another host and does
    not change, or if `restarted`. Unless `restarted`, a launcher that holds the folder counts as a holder too.
    """
    mailbox = Mailbox(folder)
    started = time.monotonic()
    wait_logged = False
    first_beat = mailbox.last_beat()
    on_other_host = first_beat is not None and first_beat.get("host") != socket.gethostname()
    while (mailbox.has_launcher and not restarted) or not _try_lock(file):
        waited = time.monotonic() - started
        beat = mailbox.last_beat()
        beat_unchanged = first_beat and beat and beat.get("beat") == first_beat.get("beat")
        holder_may_be_dead = restarted or (on_other_host and beat_unchanged)
        if waited > (_DEAD_HOLDER_WAIT_SECONDS if holder_may_be_dead else _LIVE_HOLDER_WAIT_SECONDS):
            return False
        if waited > _SILENT_WAIT_SECONDS and not wait_logged:
            wait_logged = True
            log.info(f"Waiting for the lock that an earlier worker has left on {folder}.")
        time.sleep(_POLL_SECONDS)
    return True


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
