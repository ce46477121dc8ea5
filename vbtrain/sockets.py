"""Send and receive length-prefixed messages over Unix sockets."""

import socket
import struct


def limit_waits(connection: socket.socket, seconds: float) -> None:
    """Set the kernel's send and receive timeouts. A call that times out raises BlockingIOError.

    Unlike Python's socket timeouts, these leave MSG_DONTWAIT usable.
    """
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))


def send_message(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(8, "little") + message)


def receive_message(connection: socket.socket) -> bytes:
    return _read_exactly(connection, int.from_bytes(_read_exactly(connection, 8), "little"))


def receive_into(connection: socket.socket, memory: memoryview) -> None:
    """Fill `memory` from the socket. Raise ConnectionResetError if the other side closes it first."""
    while len(memory):
        count = connection.recv_into(memory, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError
        memory = memory[count:]


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    receive_into(connection, memoryview(data))
    return bytes(data)
