"""Connect the launchers of a run's nodes to each other, so that each sees the others' entries as they change.

A connection carries lines of JSON. The node that dials sends its entry once, so that the other can dial back. The node
that answers sends its entry at every change, and as a heartbeat. A dead node refuses the next connection, which shows
its death at once. A frozen or unreachable one falls silent.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vbtrain.launcher.board import Entry

Address = tuple[str, int]

SILENCE_SECONDS = 3.0  # a node that sends nothing for this long is frozen or cut off
_HEARTBEAT_SECONDS = 0.25
_REDIAL_SECONDS = 0.5
_GIVE_UP_SECONDS = 60.0  # for a silent node; if it wakes later, it dials in itself
_MAX_LINE_BYTES = 4 << 20


class Links:
    """One node's connections. Each has a thread, from which the given functions are called."""

    def __init__(
        self,
        name: str,
        own_entry: Callable[[], Entry],
        on_entry: Callable[[Entry], None],
        on_death: Callable[[str], None],
    ) -> None:
        self._name = name
        self._own_entry = own_entry
        self._on_entry = on_entry
        self._on_death = on_death
        self._changed = threading.Condition()
        self._version = 0
        self._closed = False
        self._listeners: list[socket.socket] = []
        self._senders = 0  # the threads that have yet to send the last entry
        self._followed: set[str | None] = set()
        self.unanswered: set[str | None] = set()  # the nodes whose first call has neither succeeded nor failed yet

    def listen(self, host: str, port: int = 0) -> int:
        """Accept other nodes at this address, and return the port.

        On a free port, a caller must know this node's name. That keeps out other runs, and those who cannot read the
        board. A fixed port is the meeting place, whose callers know nobody yet.
        """
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listeners.append(listener)
        _start(self._accept, listener, bool(port))
        return int(listener.getsockname()[1])

    def _accept(self, listener: socket.socket, is_meeting_place: bool) -> None:
        with suppress(OSError):
            while True:
                _start(self._answer, listener.accept()[0], is_meeting_place)

    def _answer(self, connection: socket.socket, is_meeting_place: bool) -> None:
        """Take the caller's entry, and then keep sending ours."""
        with suppress(OSError, ValueError, KeyError, TypeError), connection, connection.makefile("rb") as lines:
            connection.settimeout(_GIVE_UP_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            hello = json.loads(lines.readline(_MAX_LINE_BYTES))
            if hello["to"] == self._name or (hello["to"] is None and is_meeting_place):
                self._on_entry(hello["entry"])
                with self._counted_as_sender():
                    self._keep_sending(connection)
            connection.shutdown(socket.SHUT_RDWR)  # closing is not enough, as forked workers have the socket too

    @contextmanager
    def _counted_as_sender(self) -> Iterator[None]:
        with self._changed:
            self._senders += 1
        try:
            yield
        finally:
            with self._changed:
                self._senders -= 1
                if self._closed:
                    self._changed.notify_all()

    def _keep_sending(self, connection: socket.socket) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed
            version = self._version
            _send(connection, self._own_entry())
            with self._changed:
                if version == self._version and not self._closed:
                    self._changed.wait(_HEARTBEAT_SECONDS)

    def announce(self) -> None:
        """Send this node's entry to all others now."""
        with self._changed:
            self._version += 1
            self._changed.notify_all()

    def follow(self, name: str | None, address: Address) -> None:
        """Start to receive a node's entries, unless that has begun. The name None is whoever has the meeting place."""
        with self._changed:
            if name in self._followed:
                return
            self._followed.add(name)
            self.unanswered.add(name)
        _start(self._keep_dialling, name, address)

    def _keep_dialling(self, name: str | None, address: Address) -> None:
        self._dial_until_gone(name, address)
        self._followed.discard(name)
        self.unanswered.discard(name)

    def _dial_until_gone(self, name: str | None, address: Address) -> None:
        """Dial again whenever the connection ends, until the node is dead or has long been silent."""
        heard_at = time.monotonic()
        while not self._closed and (name is None or time.monotonic() - heard_at < _GIVE_UP_SECONDS):
            try:
                if self._receive_all(name, address):
                    heard_at = time.monotonic()
                    continue
            except ConnectionRefusedError:
                if name:
                    self._on_death(name)
                    return
            except ConnectionResetError:  # the node is dying, and the next call will be refused
                time.sleep(0.005)
                continue
            except OSError:
                pass
            if name:
                self.unanswered.discard(name)
            time.sleep(_REDIAL_SECONDS)

    def _receive_all(self, name: str | None, address: Address) -> bool:
        """Pass on the entries from one connection until it ends or falls silent. Return whether there were any."""
        has_answered = False
        with socket.create_connection(address, SILENCE_SECONDS) as connection, connection.makefile("rb") as lines:
            _send(connection, {"to": name, "entry": self._own_entry()})
            with suppress(ValueError, KeyError, TypeError, TimeoutError):
                while not self._closed:
                    self._on_entry(json.loads(lines.readline(_MAX_LINE_BYTES)))
                    has_answered = True
                    self.unanswered.discard(name)
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        return has_answered

    def close(self) -> None:
        """Wait until the last entry is sent, since it says how this node has ended. Then stop listening."""
        self._closed = True
        self.announce()
        with self._changed:
            self._changed.wait_for(lambda: not self._senders, SILENCE_SECONDS)
        for listener in self._listeners:
            with suppress(OSError), listener:
                listener.shutdown(socket.SHUT_RDWR)


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _start(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="vbtrain-link", daemon=True).start()
