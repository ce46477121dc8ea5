"""How commands reach a live run: through files in its folder's control/. Nothing here imports torch.

A command posts `<id>.request`. The run renames it to `.taken`, so that it can no longer be withdrawn, and at last
replaces it by `.answer`.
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


class Mailbox:
    def __init__(self, run: Path) -> None:
        self.path = run / "control"
        self._heartbeat, self._launcher = self.path / "heartbeat.json", self.path / "launcher"

    def post(self, request: dict[str, Any]) -> str:
        """Ids sort by time."""
        key = f"{time.time_ns():020d}-{secrets.token_hex(4)}"
        self.path.mkdir(exist_ok=True)
        write_text(self.path / f"{key}.request", json.dumps(request))
        return key

    def holds(self, key: str) -> bool:
        return any(f"{key}.{stage}" in self._listing() for stage in ("request", "taken", "answer"))

    def _listing(self) -> list[str]:
        """A network file system would remember a name that was asked for too early."""
        with suppress(OSError):
            return os.listdir(self.path)
        return []

    def withdraw(self, key: str) -> bool:
        """False if the run has taken the request."""
        with suppress(FileNotFoundError):
            (self.path / f"{key}.request").unlink()
            return True
        return False

    def take_answer(self, key: str) -> dict[str, Any] | None:
        path = self.path / f"{key}.answer"
        answer = _read(path) if path.name in self._listing() else None
        if answer is not None:
            path.unlink(missing_ok=True)
        return answer

    def collect(self) -> dict[str, dict[str, Any]]:
        """For the run: the requests that have no answer yet, also those that it took before a restart."""
        for path in self._messages("request"):
            with suppress(FileNotFoundError):
                path.rename(path.with_suffix(".taken"))
        return {path.stem: _read(path) or {} for path in self._messages("taken")}

    def _messages(self, stage: str = "*") -> list[Path]:
        """Return our own files only, since the user may have had a folder of this name."""
        return sorted(path for path in self.path.glob(f"*.{stage}") if _MESSAGE.fullmatch(path.name))

    def answer(self, key: str, answer: dict[str, Any] | None) -> None:
        if answer is not None:
            write_text(self.path / f"{key}.answer", json.dumps(answer))
        (self.path / f"{key}.taken").unlink(missing_ok=True)

    def beat(self, facts: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)
        write_text(self._heartbeat, json.dumps(facts | {"host": socket.gethostname(), "beat": time.time()}))

    def last_beat(self) -> dict[str, Any] | None:
        """With its `age` in seconds."""
        with suppress(OSError):
            age, facts = time.time() - self._heartbeat.stat().st_mtime, _read(self._heartbeat)
            return None if facts is None else facts | {"age": age}
        return None

    def clear(self) -> None:
        """A new launch does not take what was meant for an earlier one."""
        for path in [*self._messages(), self._heartbeat]:
            with suppress(OSError):
                path.unlink()

    def stop_beating(self) -> None:
        with suppress(OSError):
            self._heartbeat.unlink(missing_ok=True)
        self.tidy_up()

    def tidy_up(self) -> None:
        """The folder goes with the last file that anyone needs."""
        with suppress(OSError):
            if not self.has_launcher:
                self._launcher.unlink(missing_ok=True)
            self.path.rmdir()

    def hold_for_launcher(self) -> IO[bytes] | None:
        """While the file is open the run counts as live, also between two sets of workers."""
        with suppress(OSError):
            self.path.mkdir(exist_ok=True)
            file = self._launcher.open("a+b")
            fcntl.flock(file, fcntl.LOCK_SH)
            return file
        return None

    @property
    def has_launcher(self) -> bool:
        return is_locked(self._launcher, shared=True)


def is_locked(path: Path, shared: bool = False) -> bool:
    """Whether a process holds the file: alone, or with `shared` in any way."""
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
