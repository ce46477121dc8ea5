"""Processes that fetch batches ahead of the step.

torch's DataLoader hands batches over in named shared memory, which a `kill -9` can leave behind and which Docker
has little of. These use a socket, and a thread that reads it while the worker computes.
"""

import io
import os
import pickle
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from vbtrain.data.batches import Batches
from vbtrain.errors import PeerLost
from vbtrain.processes import STOP_SIGNALS, die_with_parent
from vbtrain.sockets import limit_waits, receive_message, send_message


class _Pickler(pickle.Pickler):
    """Only this process's own parent reads these. An array is much quicker to pickle than a tensor."""

    def reducer_override(self, value: Any) -> Any:
        with suppress(TypeError, RuntimeError):
            if type(value) is torch.Tensor:
                return torch.as_tensor, (value.numpy(),)
        return NotImplemented


class Loader:
    def __init__(self, batches: Batches, timeout: float) -> None:
        self._socket, theirs = socket.socketpair()
        parent, self._pid = os.getpid(), os.fork()
        if self._pid == 0:
            try:
                _serve(batches, theirs, parent)
            finally:
                os._exit(1)
        theirs.close()
        limit_waits(self._socket, timeout)
        self._thread = ThreadPoolExecutor(1, "vbtrain-loader")

    def order(self, positions: range) -> Future[list[Any]]:
        """A list of the one batch; empty if fetching it raised, so that the worker can meet the error itself."""
        return self._thread.submit(self._fetch, positions)

    def _fetch(self, positions: range) -> list[Any]:
        try:
            send_message(self._socket, f"{positions.start} {positions.stop}".encode())
            return pickle.loads(receive_message(self._socket))
        except OSError:
            raise PeerLost("A loader process has died, or fetched nothing within `sync.timeout`.") from None

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._thread.shutdown(wait=False, cancel_futures=True)


def _serve(batches: Batches, connection: socket.socket, parent: int) -> None:
    die_with_parent(parent)
    for number in STOP_SIGNALS:  # terminals and schedulers signal a whole group, and a graceful stop needs its loaders
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    while True:
        positions, message = range(*map(int, receive_message(connection).split())), io.BytesIO()
        try:
            _Pickler(message, pickle.HIGHEST_PROTOCOL).dump([batches[positions]])
        except Exception:
            message = io.BytesIO(pickle.dumps([]))
        send_message(connection, message.getvalue())
