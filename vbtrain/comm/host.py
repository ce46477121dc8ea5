"""Exchange small messages among the workers of one host, over Unix sockets to their leader.

A message is also a barrier and a memory fence. When a worker dies, its socket closes at once.
"""

import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torch.distributed import Store

from vbtrain.comm.gloo import errors_as_peer_lost
from vbtrain.errors import PeerLost
from vbtrain.sockets import limit_waits, receive_message, send_message

_SPIN_SECONDS = 0.003  # waking a sleeping core costs more than a short wait for a peer


class HostCommunicator:
    """Connects the workers of one host to their leader, which is local rank 0."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self._spin = size <= len(os.sched_getaffinity(0))
        self._sockets: list[socket.socket] = []
        with errors_as_peer_lost():
            if size > 1:
                self._sockets = self._join(store) if rank else self._accept(store, timeout)
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float) -> None:
        for connection in self._sockets:
            limit_waits(connection, seconds)

    def _accept(self, store: Store, timeout: float) -> list[socket.socket]:
        """Accept a connection from every other worker, and return them by rank. Other users' processes are refused."""
        members: dict[int, socket.socket] = {}
        with socket.socket(socket.AF_UNIX) as listener:
            name = f"vbtrain-{secrets.token_hex(16)}"
            listener.bind(f"\0{name}")  # an abstract address leaves no file behind
            listener.listen(self.size)
            listener.settimeout(timeout)
            store.set("socket", name)
            while len(members) < self.size - 1:
                connection, _ = listener.accept()
                _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user == os.geteuid():
                    connection.settimeout(timeout)
                    members[int.from_bytes(connection.recv(4), "little")] = connection
                else:
                    connection.close()
        return [members[rank] for rank in sorted(members)]

    def _join(self, store: Store) -> list[socket.socket]:
        """Connect to the leader, and send it this worker's rank."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(b"\0" + store.get("socket"))
        connection.sendall(self.rank.to_bytes(4, "little"))
        return [connection]

    def combine(self, message: bytes, on_leader: Callable[[list[bytes]], bytes]) -> bytes:
        """Gather every worker's message on the leader, apply `on_leader` there, and return its result on all."""
        try:
            if self.rank:
                send_message(self._sockets[0], message)
                return self._receive(self._sockets[0])
            answer = on_leader([message, *map(self._receive, self._sockets)])
            for connection in self._sockets:
                send_message(connection, answer)
            return answer
        except BlockingIOError:
            raise PeerLost("Another worker on this host did not answer within `sync.timeout`.") from None
        except OSError:
            raise PeerLost("Another worker on this host has ended.") from None

    def barrier(self) -> None:
        self.combine(b"", lambda _: b"")

    def share_file(self, descriptor: int | None) -> int | None:
        """Pass the leader's file descriptor to every worker. If the leader passes None, all return None."""
        with errors_as_peer_lost():
            if self.rank:
                _, received, _, _ = socket.recv_fds(self._sockets[0], 1, 1)
                return received[0] if received else None
            for connection in self._sockets:
                socket.send_fds(connection, [b"f"], [] if descriptor is None else [descriptor])
        return descriptor

    def abort(self) -> None:
        """Make every exchange fail on all of this host's workers, also one for which a thread waits."""
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self._sockets:
            connection.close()

    def _receive(self, connection: socket.socket) -> bytes:
        """Receive a message. The main thread busy-waits briefly first, if there is a core for every worker."""
        if self._spin and threading.current_thread() is threading.main_thread():
            deadline = time.perf_counter() + _SPIN_SECONDS
            while time.perf_counter() < deadline:
                try:
                    connection.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
                    break
                except BlockingIOError:
                    os.sched_yield()
        return receive_message(connection)
