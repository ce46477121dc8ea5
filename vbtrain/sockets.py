"""Messages over Unix sockets."""

import socket
import struct


def limit_waits(connection: socket.socket, seconds: float) -> None:
    """A wait then ends in BlockingIOError. The kernel's limits leave MSG_DONTWAIT usable, which Python's do not."""
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 1e6)))


def send_message(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(8, "little") + message)


def receive_message(connection: socket.socket) -> bytes:
    return _read(connection, int.from_bytes(_read(connection, 8), "little"))


def receive_into(connection: socket.socket, memory: memoryview) -> None:
    while len(memory):
        if not (count := connection.recv_into(memory, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        memory = memory[count:]


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        chunk = connection.recv(size - len(data), socket.MSG_WAITALL)
        if not chunk:
            raise ConnectionResetError
        data += chunk
    return data
