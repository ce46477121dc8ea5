"""Commands reach a live run through files in the control/ folder of the run. Nothing here imports torch.

A command posts `<id>.request`. The run renames it to `.taken`, so that it can no longer be withdrawn, and finally
replaces it with `.answer`.
"""

import fcntl
import json
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from vbtrain.files import write_text

BEAT_SECONDS = 2.0
_MESSAGE = re.compile(r"\d{20}-[0-9a-f]{8}\.(request|taken|answer)")


def new_key() -> str:
    """Return the id for a request. Ids sort by time."""
    return f"{time.time_ns():020d}-{secrets.token_hex(4)}"


class Mailbox:
    """A mailbox is a run's control/ folder. It holds requests, answers, the heartbeat and the launcher's lock."""

    def __init__(self, run: Path) -> None:
        self.path = run / "control"
        self._heartbeat = self.path / "heartbeat.json"
        self.launcher_lock = self.path / "launcher"

    def post(self, request: dict[str, Any], key: str | None = None) -> str:
        """Write a request and return its id."""
        key = key or new_key()
        self.path.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # a run that ends removes the folder. Callers post again if it still lives
            write_text(self.path / f"{key}.request", json.dumps(request))
        return key

    def holds(self, key: str) -> bool:
        """Return whether the request, or its answer, is still in the mailbox."""
        return any(f"{key}.{stage}" in self._listing() for stage in ("request", "taken", "answer"))

    def is_open(self, key: str) -> bool:
        """Return whether the run has yet to deal with the request."""
        return any((self.path / f"{key}.{stage}").exists() for stage in ("request", "taken"))

    def read_answer(self, key: str) -> dict[str, Any] | None:
        return _read(self.path / f"{key}.answer")

    def _listing(self) -> list[str]:
        """List the folder. Looking a name up too early would make a network file system cache it as missing."""
        with suppress(OSError):
            return os.listdir(self.path)
        return []

    def withdraw(self, key: str) -> bool:
        """Delete a request. Return False if the run has already taken it."""
        with suppress(FileNotFoundError):
            (self.path / f"{key}.request").unlink()
            return True
        return False

    def take_answer(self, key: str) -> dict[str, Any] | None:
        """Return the answer to a request and delete it, or return None if there is none yet."""
        path = self.path / f"{key}.answer"
        answer = _read(path) if path.name in self._listing() else None
        if answer is not None:
            path.unlink(missing_ok=True)
        return answer

    def collect(self) -> dict[str, dict[str, Any]]:
        """Take and return all requests that have no answer yet, including those taken before a restart."""
        for path in self._messages("request"):
            with suppress(FileNotFoundError):
                path.rename(path.with_suffix(".taken"))
        return {path.stem: _read(path) or {} for path in self._messages("taken")}

    def _messages(self, stage: str = "*") -> list[Path]:
        """Return the message files at this stage. Other files may be the user's, and are ignored."""
        return sorted(path for path in self.path.glob(f"*.{stage}") if _MESSAGE.fullmatch(path.name))

    def answer(self, key: str, answer: dict[str, Any] | None) -> None:
        """Replace a taken request with its answer, or just delete it if `answer` is None."""
        if answer is not None:
            write_text(self.path / f"{key}.answer", json.dumps(answer))
        (self.path / f"{key}.taken").unlink(missing_ok=True)

    def beat(self, fields: dict[str, Any]) -> None:
        """Write the heartbeat file, with these fields, the host's name and the time."""
        self.path.mkdir(exist_ok=True)
        write_text(self._heartbeat, json.dumps(fields | {"host": socket.gethostname(), "beat": time.time()}))

    def last_beat(self) -> dict[str, Any] | None:
        """Return the last heartbeat with its `age` in seconds, or None if there is none."""
        with suppress(OSError):
            age = time.time() - self._heartbeat.stat().st_mtime
            fields = _read(self._heartbeat)
            return None if fields is None else fields | {"age": age}
        return None

    def clear(self) -> None:
        """Delete all messages and the heartbeat, so that a new launch takes no request meant for an earlier one."""
        for path in [*self._messages(), self._heartbeat]:
            with suppress(OSError):
                path.unlink()

    def stop_beating(self) -> None:
        with suppress(OSError):
            self._heartbeat.unlink(missing_ok=True)
        self.tidy_up()

    def tidy_up(self) -> None:
        """Delete the launcher's lock file if no launcher holds it, and then the folder if it is empty."""
        with suppress(OSError):
            if not self.has_launcher:
                self.launcher_lock.unlink(missing_ok=True)
            self.path.rmdir()

    def hold_for_launcher(self, alone: bool = False) -> IO[bytes] | None:
        """Lock the launcher's file and return it, or None on an error.

        While the file is open the run counts as live, even while its workers are being replaced. With `alone`
        it is a new file, so that the lock of a launcher that has frozen no longer counts.
        """
        with suppress(OSError):
            self.path.mkdir(exist_ok=True)
            path = self.path / f".launcher-{secrets.token_hex(4)}" if alone else self.launcher_lock
            file = path.open("a+b")
            fcntl.flock(file, fcntl.LOCK_SH)
            path.replace(self.launcher_lock)
            return file
        return None

    @property
    def has_launcher(self) -> bool:
        return is_locked(self.launcher_lock, shared=True)


def is_locked(path: Path, shared: bool = False) -> bool:
    """Return whether a process has an exclusive lock on the file. With `shared`, a shared lock counts too."""
    with suppress(OSError), path.open("r+b" if shared else "rb") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if shared else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _read(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        return content if isinstance(content, dict) else None
    return None
