"""Fetch batches ahead of the training step, in loader processes.

torch's DataLoader passes batches through named shared memory, which `kill -9` can leave behind and which is scarce in
Docker. These loaders use a socket instead, and a thread reads it while the worker computes.
"""

import fcntl
import io
import logging
import os
import pickle
import signal
import socket
import stat
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vbtrain.devices.base import Device
from vbtrain.errors import PeerLost, UsageError
from vbtrain.params.layout import memory_order
from vbtrain.processes import STOP_SIGNALS, die_with_parent
from vbtrain.sockets import limit_waits, receive_into, receive_message, send_message

Read = Callable[..., Any]  # returns a batch of a data set, or some items of a stream


class _Pickler(pickle.Pickler):
    """Pickles a batch without its tensors' data, which is collected in `buffers` and sent afterwards as raw bytes.

    Only the loader's parent process reads these pickles.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.buffers: list[memoryview] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
            return None
        order = memory_order(value.stride())  # preserves layouts such as `channels_last`
        dense = value.permute(order).contiguous()
        self.buffers.append(_byte_view(dense))
        return tuple(dense.shape), dense.dtype, [order.index(dim) for dim in range(len(order))]


class _Unpickler(pickle.Unpickler):
    """Unpickles a batch, receiving each tensor directly into its memory so that no other thread is blocked."""

    def __init__(self, connection: socket.socket, device: Device) -> None:
        super().__init__(io.BytesIO(receive_message(connection)))
        self._connection = connection
        self._device = device

    def persistent_load(self, metadata: Any) -> Tensor:
        shape, dtype, order = metadata
        tensor = self._device.host_tensor(shape, dtype)
        receive_into(self._connection, _byte_view(tensor))
        return tensor.permute(order)


def _byte_view(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor as bytes, without copying."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


class Loader:
    """A forked process that fetches batches, and the thread that receives them."""

    def __init__(self, read: Read, device: Device, timeout: float) -> None:
        self._device = device
        self._socket, child_socket = socket.socketpair()
        files = _open_files()
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _reopen(files)
                _serve(read, child_socket, parent)
            finally:
                os._exit(1)
        child_socket.close()
        limit_waits(self._socket, timeout)
        self._thread = ThreadPoolExecutor(1, "vbtrain-loader")

    def request(self, *arguments: Any) -> Future[list[Any]]:
        """Start a call of `read`, and return a future of a list that holds its batch.

        The list is empty if fetching raised an error, so that the worker can fetch the batch itself and see the error.
        """
        return self._thread.submit(self._fetch, arguments)

    def _fetch(self, arguments: tuple[Any, ...]) -> list[Any]:
        try:
            send_message(self._socket, pickle.dumps(arguments))
            return _Unpickler(self._socket, self._device).load()
        except OSError:
            raise PeerLost("A loader process has died, or fetched nothing within `sync.timeout`.") from None

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._thread.shutdown(wait=False, cancel_futures=True)


def _open_files() -> dict[int, tuple[int, int]]:
    """Return the flags and the offset of each regular file that this process has open for reading, by descriptor."""
    files = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
                files[descriptor] = flags & (os.O_ACCMODE | os.O_APPEND), os.lseek(descriptor, 0, os.SEEK_CUR)
    return files


def _reopen(files: dict[int, tuple[int, int]]) -> None:
    """Reopen these files under the same descriptors.

    A forked process shares each file's offset with its parent, so a seek in one would move the reads of the other.
    """
    for descriptor, (flags, offset) in files.items():
        with suppress(FileNotFoundError):  # another thread closed the file before the fork
            reopened = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.lseek(reopened, offset, os.SEEK_SET)
            os.dup2(reopened, descriptor)
            os.close(reopened)


def refuse_connections(dataset: Any, where: str = "dataset", depth: int = 4) -> None:
    """Raise UsageError if the data set holds an open socket or pipe, searching `depth` levels deep.

    Unlike a file, a connection cannot be reopened, so loaders would read each other's replies from it.
    """
    if isinstance(dataset, type | ModuleType | torch.Tensor | logging.Logger):
        return
    with suppress(OSError, ValueError, TypeError, AttributeError, NotImplementedError):
        descriptor = type(dataset).fileno(dataset)
        mode = os.fstat(descriptor).st_mode
        if descriptor > 2 and (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)):
            raise UsageError(
                f"{where} is an open connection, which loaders cannot share. Open it in `__getitem__` whenever "
                "os.getpid() has changed, or use no loaders."
            )
    parts = enumerate(dataset[:8]) if type(dataset) in (list, tuple) else getattr(dataset, "__dict__", {}).items()
    if depth:
        for key, part in list(parts):
            refuse_connections(part, f"{where}[{key}]" if isinstance(key, int) else f"{where}.{key}", depth - 1)


def _serve(read: Read, connection: socket.socket, parent: int) -> None:
    """Run a loader process: receive positions and send back batches, until it is killed."""
    die_with_parent(parent)
    # Terminals and schedulers signal the whole process group, and a graceful stop still needs the loaders.
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    torch.set_num_threads(1)
    while True:
        arguments = pickle.loads(receive_message(connection))
        message = io.BytesIO()
        try:
            pickler = _Pickler(message)
            pickler.dump([read(*arguments)])
        except Exception:
            message = io.BytesIO()
            pickler = _Pickler(message)
            pickler.dump([])
        send_message(connection, message.getvalue())
        for buffer in pickler.buffers:
            connection.sendall(buffer)
