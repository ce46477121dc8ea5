"""The nodes of an elastic run publish their state on a shared board.

Each node writes only its own entry, so no lock is needed.
"""

import ipaddress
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

from vbtrain.comm.addresses import is_loopback
from vbtrain.errors import InputError, TrainingError

Entry = dict[str, Any]

_STALE_SECONDS = 600.0
_ENTRY = re.compile(r"\w+-\d{12}\.(json|tmp)")  # any other file in the folder is the user's


class Board(Protocol):
    """A board stores one entry for each node. Its methods may raise OSError or RuntimeError, or never return."""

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


class StoreBoard:
    """This board is a TCP store. The node that has its address serves it, so it is lost with that node."""

    def __init__(self, host: str, port: int, timeout: float) -> None:
        self._store, self.serving = _open_store(host, port, timeout)
        self._key = f"node/{self._store.add('nodes', 1)}"

    def write(self, name: str, beat: int, entry: Entry) -> None:
        self._store.set(self._key, json.dumps(entry))

    def read(self) -> list[Entry]:
        keys = [f"node/{number + 1}" for number in range(self._store.add("nodes", 0))]
        # A node that died before its first entry has none, and a `get` would wait for it.
        return [json.loads(self._store.get(key)) for key in keys if self._store.check([key])]

    def remove(self, name: str) -> None:
        pass


def serve_store(address: str, port: int, timeout: float, host: str | None = None) -> dist.TCPStore:
    """Start a TCP store that listens only on `address`. torch's own server would listen on all interfaces."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    store_timeout = timedelta(seconds=timeout)
    return dist.TCPStore(host or address, port, None, True, store_timeout, False, master_listen_fd=listener.detach())


def _open_store(host: str, port: int, timeout: float) -> tuple[dist.TCPStore, bool]:
    """Serve the store if the address is this machine's and is free, or else connect to it.

    Return the store, and whether this process serves it.
    """
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    except OSError as error:
        raise InputError(f"--rendezvous: cannot find the host '{host}': {error.strerror}.") from None
    # A machine's own name may resolve to loopback on it, while the other nodes must still reach it.
    if is_loopback(address) and host != "localhost" and not _is_ip_address(host):
        address = "::" if ":" in address else ""  # all interfaces
    try:
        with suppress(OSError):
            return serve_store(address, port, timeout, host), True
        return dist.TCPStore(host, port, None, False, timedelta(seconds=timeout), False), False
    except RuntimeError:
        raise TrainingError(f"No node answers at {host}:{port}. Start the one that has this address.") from None


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
