"""The nodes of an elastic run publish their addresses on a shared board.

Each node writes only its own entry, so no lock is needed.
"""

import json
import os
import re
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

from vbtrain.errors import InputError

Entry = dict[str, Any]

_STALE_SECONDS = 600.0
_ENTRY = re.compile(r"\w+-\d{12}\.(json|tmp)")  # any other file in the folder is the user's


class Board(Protocol):
    """A board stores one entry for each node. Its methods may raise OSError or RuntimeError, or never return."""

    @property
    def poll_seconds(self) -> float:
        """How long each node waits between two reads."""

    def write(self, name: str, beat: int, entry: Entry) -> None:
        """Publish the entry of the node `name`. `beat` rises with every version of the entry."""

    def read(self) -> list[Entry]:
        """Return the newest entry of each node."""

    def remove(self, name: str) -> None:
        """Remove the entry of this node, or of a dead one."""


class FolderBoard:
    """This board is a shared folder, so it outlives any node.

    A network file system caches which file a name refers to, and also that a name is missing. So every version of an
    entry has a new name, and is opened only after it has been listed.
    """

    poll_seconds = 0.5

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "rendezvous"
        self._written: list[Path] = []
        self._read: dict[str, Entry] = {}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):
                    if _ENTRY.fullmatch(path.name) and time.time() - path.stat().st_mtime > _STALE_SECONDS:
                        path.unlink()
        except OSError as error:
            raise InputError(f"--rendezvous: cannot write to {folder}: {error.strerror}.") from None

    def write(self, name: str, beat: int, entry: Entry) -> None:
        self._folder.mkdir(exist_ok=True)  # the last node to leave removes it
        path = self._folder / f"{name}-{beat:012d}.json"
        path.with_suffix(".tmp").write_text(json.dumps(entry))
        self._written.append(path.with_suffix(".tmp").rename(path))
        while len(self._written) > 3:  # a reader may be about to open an earlier version
            self._written.pop(0).unlink(missing_ok=True)

    def read(self) -> list[Entry]:
        files = sorted(name for name in os.listdir(self._folder) if _ENTRY.fullmatch(name) and name.endswith(".json"))
        cached = self._read
        self._read = {}
        newest_by_node = {file.partition("-")[0]: file for file in files}
        for file in newest_by_node.values():
            with suppress(OSError, ValueError):
                self._read[file] = cached.get(file) or json.loads((self._folder / file).read_bytes())
        return list(self._read.values())

    def remove(self, name: str) -> None:
        """Delete a node's files, and the folder if it is then empty."""
        with suppress(OSError):
            for path in self._folder.glob(f"{name}-*"):
                path.unlink(missing_ok=True)
            self._folder.rmdir()


def serve_store(address: str, port: int, timeout: float) -> dist.TCPStore:
    """Start a TCP store that listens only on `address`. torch's own server would listen on all interfaces."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    store_timeout = timedelta(seconds=timeout)
    return dist.TCPStore(address, port, None, True, store_timeout, False, master_listen_fd=listener.detach())
