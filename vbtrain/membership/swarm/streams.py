"""This transport uses libp2p streams, which the daemon encrypts and ties to peer ids.

The streams stay open as long as the group lasts.
"""

import asyncio
import hashlib
import hmac
import selectors
import socket
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.errors import PeerLost
from vbtrain.membership.matchmaking import Group
from vbtrain.membership.swarm.directory import Directory

PROTOCOL = "vbtrain/1/link"
_HEADER = struct.Struct("<QQ")  # a message's number on its stream, and its length
_HANDSHAKE_BYTES = 64


class StreamCommunicator(Communicator):
    """This communicator has one socket for each member that it can reach.

    Clients have streams only to the reducers, the members that accept connections. Each message must have exactly the
    sequence number and the length that its receiver expects.
    """

    def __init__(
        self, rank: int, clients: list[bool], sockets: dict[int, socket.socket], traffic: Traffic, timeout: float
    ) -> None:
        super().__init__(rank, len(clients), traffic, timeout)
        self.reducers = [peer for peer, client in enumerate(clients) if not client]
        self._clients = [peer for peer, client in enumerate(clients) if client]
        self._sockets = sockets
        self._sent = dict.fromkeys(sockets, 0)  # the number of messages, by peer
        self._received = dict.fromkeys(sockets, 0)
        for connection in sockets.values():
            connection.setblocking(False)

    def gather(self, value: Any) -> list[Any]:
        """Return every member's value. Clients cannot reach each other, so the first reducer sends them the list."""
        if len(self._clients) < 2:
            return super().gather(value)
        hub = self.reducers[0]
        reachable = sorted(self._sockets)
        values = self.exchange_json(value, reachable, reachable) | {self.rank: value}
        if self.rank in self._clients:
            return list(self.exchange_json(None, [], [hub])[hub])
        everyone = [values[peer] for peer in range(self.size)]
        self.exchange_json(everyone, self._clients if self.rank == hub else [], [])
        return everyone

    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        self.traffic.count(sum(tensor.nbytes for tensor in sends.values()), len(sends))

        def wait() -> None:
            try:
                self._transfer(sends, receives)
            except (OSError, ValueError) as error:
                raise PeerLost(f"Lost contact with a member: {error}") from None

        return wait

    def _transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Send and receive all the tensors, using whichever sockets are ready."""
        outbox = {
            peer: [memoryview(_next_header(self._sent, peer, data)), _byte_view(data)] for peer, data in sends.items()
        }
        expected = {peer: _next_header(self._received, peer, data) for peer, data in receives.items()}
        headers = {peer: bytearray(_HEADER.size) for peer in receives}
        inbox = {peer: [memoryview(headers[peer]), _byte_view(data)] for peer, data in receives.items()}
        while outbox or inbox:
            with selectors.PollSelector() as selector:
                for peer in outbox.keys() | inbox.keys():
                    events = selectors.EVENT_WRITE if peer in outbox else 0
                    if peer in inbox:
                        events |= selectors.EVENT_READ
                    selector.register(self._sockets[peer], events, peer)
                ready = selector.select(self.timeout)  # the timeout limits a stall, not the whole transfer
            if not ready:
                raise TimeoutError("it stopped answering")
            for key, events in ready:
                peer = key.data
                connection = self._sockets[peer]
                with suppress(BlockingIOError):
                    if events & selectors.EVENT_WRITE and peer in outbox:
                        _advance(outbox, peer, connection.sendmsg(outbox[peer], [], socket.MSG_NOSIGNAL))
                with suppress(BlockingIOError):
                    if events & selectors.EVENT_READ and peer in inbox:
                        _advance(inbox, peer, connection.recv_into(inbox[peer][0]))
                        header_complete = len(inbox.get(peer, ())) < 2
                        if header_complete and headers[peer] != expected[peer]:
                            raise ValueError("it sent a malformed or oversized message")

    def close(self) -> None:
        for connection in self._sockets.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()


def _next_header(counts: dict[int, int], peer: int, data: Tensor) -> bytes:
    """Increment the count of messages for `peer`, and return the header of the next one."""
    counts[peer] += 1
    return _HEADER.pack(counts[peer], data.nbytes)


def _byte_view(data: Tensor) -> memoryview:
    return data.view(-1).view(torch.uint8).numpy().data


def _advance(pending: dict[int, list[memoryview]], peer: int, moved: int) -> None:
    """Drop the `moved` bytes that were transferred from the peer's pending buffers, and the peer once it is done."""
    if not moved:
        raise ConnectionResetError("its stream has closed")
    views = pending[peer]
    while views and moved >= len(views[0]):
        moved -= len(views.pop(0))
    if views:
        views[0] = views[0][moved:]
    else:
        del pending[peer]


class Streams:
    """This class opens and accepts a group's streams. A caller proves that it has the key without sending it."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._node = directory.node
        self._accepted: dict[tuple[bytes, str], socket.socket] = {}
        if not self._node.options.client:
            self._node.call(self._node.p2p.add_binary_stream_handler(PROTOCOL, self._accept), 10)

    def _handshake(self, label: bytes, caller: str, callee: str) -> bytes:
        """Return the handshake that opens a stream: the group's label, and a signature over it and both peer ids."""
        return label + hmac.digest(self._node.key, label + f"{caller}>{callee}".encode(), "sha256")

    async def _accept(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Keep an incoming stream for `connect` if its handshake is valid."""
        try:
            handshake = await asyncio.wait_for(reader.readexactly(_HANDSHAKE_BYTES), 5)
            caller = info.peer_id.to_base58()
            if hmac.compare_digest(handshake, self._handshake(handshake[:32], caller, self._node.peer_id)):
                self._accepted[handshake[:32], caller] = _detach(writer)
        except (TimeoutError, EOFError, OSError):
            pass
        finally:
            writer.close()

    async def _open(self, entry: dict[str, Any], label: bytes) -> socket.socket:
        """Open a stream to the peer of a directory entry, and send the handshake."""
        _, _, writer = await self._node.p2p.call_binary_stream_handler(
            await self._node.dial(entry["addresses"]), PROTOCOL
        )
        connection = _detach(writer)
        connection.sendall(self._handshake(label, self._node.peer_id, entry["peer_id"]))
        return connection

    def connect(self, group: Group, rank: int, traffic: Traffic, keep_waiting: Callable[[], bool]) -> Communicator:
        """Connect to the members of `group`. Clients call the reducers; between two reducers, the lower rank calls."""
        options = self._node.options
        label = hashlib.sha256(repr(group).encode()).digest()
        entries = {peer: self._directory.entries[name] for peer, (name, _) in enumerate(group) if peer != rank}
        clients = [entries[peer]["record"].client if peer in entries else options.client for peer in range(len(group))]
        callees = [peer for peer in entries if not clients[peer] and (options.client or rank < peer)]
        callers = [] if options.client else [peer for peer in entries if peer not in callees]
        sockets: dict[int, socket.socket] = {}
        try:
            for peer in callees:
                sockets[peer] = self._node.call(self._open(entries[peer], label), options.timeout)
            for peer in callers:
                while (label, entries[peer]["peer_id"]) not in self._accepted and keep_waiting():
                    time.sleep(0.005)
                sockets[peer] = self._accepted.pop((label, entries[peer]["peer_id"]))
                # The caller sends no data before this reply, so none was left in the event loop's buffer.
                sockets[peer].sendall(b"!")
            for peer in callees:
                sockets[peer].settimeout(options.timeout)
                if sockets[peer].recv(1) != b"!":
                    raise ConnectionResetError("it refused the stream")
        except Exception as error:
            for connection in sockets.values():
                connection.close()
            raise PeerLost(f"Could not open a stream to a member: {error!r}") from None
        for stale in list(self._accepted):
            self._accepted.pop(stale).close()
        return StreamCommunicator(rank, clients, sockets, traffic, options.timeout)


def _detach(writer: asyncio.StreamWriter) -> socket.socket:
    """Take a stream's socket from the event loop, so that tensors move without a copy or a hop between threads."""
    connection = writer.get_extra_info("socket").dup()
    writer.close()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
    return connection
