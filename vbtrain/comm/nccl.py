"""Implement communicators on NCCL, for workers that each have a separate GPU."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vbtrain.comm.addresses import interface_of
from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.gloo import GlooCommunicator, errors_as_peer_lost
from vbtrain.errors import PeerLost


def nccl_environment(address: str) -> dict[str, str]:
    """Return defaults for NCCL's environment variables, which apply where the user has set none."""
    defaults = {
        # After any error the watchdog would leave a key in the store that aborts every worker of a later restart.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        # Allocate buffers when connecting, not in the first collective of each kind, at the peak of a step's memory.
        "NCCL_RUNTIME_CONNECT": "0",
    }
    # NCCL would pick its own interface. A program with process groups of its own may span more hosts than we do.
    interface = None if dist.is_initialized() else interface_of(address)
    if interface:
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"
    return defaults


def nccl_backend(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    """Create an NCCL process group from a store, after setting the default environment variables."""
    os.environ.update(nccl_environment(address) | dict(os.environ))
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout)
    with errors_as_peer_lost():
        return dist.ProcessGroupNCCL(store, rank, size, options)


def _as_rows(slices: Mapping[int, Tensor]) -> Tensor:
    """Return a view of the members' slices with one row for each. They must be equal, adjacent parts of one tensor.

    NCCL works on such a tensor in place. Given a list, torch would copy it to a flat buffer and back.
    """
    first = slices[0]
    width = len(first)
    if any(
        len(values) != width or values.data_ptr() != first.data_ptr() + owner * first.nbytes
        for owner, values in slices.items()
    ):
        raise ValueError("NCCL's slices must be equal, adjacent parts of one tensor.")
    return first.as_strided((len(slices), width), (width, 1))


class NcclCommunicator(GlooCommunicator):
    """Uses NCCL's native collectives, which is what makes NCCL fast. Traffic is counted as for a ring."""

    def warm_up(self, where: torch.device) -> None:
        """Run a first collective, which makes NCCL connect, so that a failure is not blamed on a micro-batch."""
        ones = torch.ones(1, device=where)
        with errors_as_peer_lost():
            self._backend.allreduce([ones]).wait()
            ones.item()

    def reduce_scatter(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        rows = _as_rows(slices)
        messages = codec.encode(rows)
        total = messages[self.rank]
        bytes_sent = messages.nbytes - total.nbytes
        self._start(lambda: self._backend._reduce_scatter_base(total, messages.view(-1)), bytes_sent)()
        if messages is not rows:
            rows[self.rank].copy_(total)

    def all_gather(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        rows = _as_rows(slices)
        messages = rows if codec is PLAIN else codec.empty_buffer(rows)
        if messages is not rows:
            messages[self.rank].copy_(rows[self.rank])
        self.start_all_gather(dict(enumerate(messages)))()
        if messages is not rows:
            rows.copy_(messages)

    def start_all_gather(self, slices: Mapping[int, Tensor]) -> Callable[[], None]:
        rows = _as_rows(slices)
        own = rows[self.rank]
        return self._start(lambda: self._backend._allgather_base(rows.view(-1), own), rows.nbytes - own.nbytes)

    def all_reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        self._in_place(values, codec, lambda message: self._backend.allreduce([message]), 2)

    def reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        self._in_place(values, codec, lambda message: self._backend.reduce(message, 0), 1)

    def broadcast(self, values: Tensor, codec: Codec = PLAIN) -> None:
        self._in_place(values, codec, lambda message: self._backend.broadcast(message, 0), 1)

    def _in_place(self, values: Tensor, codec: Codec, start: Callable[[Tensor], Any], passes: int) -> None:
        """Run an in-place collective on the encoded values. `passes` is its number of trips around the ring."""
        if self.others:
            message = codec.encode(values)
            self._start(lambda: start(message), passes * message.nbytes * (self.size - 1) // self.size)()
            if message is not values:
                values.copy_(message)

    def _start(self, start: Callable[[], Any], bytes_sent: int) -> Callable[[], None]:
        """Launch a collective. Return a function that makes the current stream wait for it, but not the host."""
        with self._reporting_loss():
            if self._backend is None:
                raise PeerLost("The communicator is closed.")
            work = start()
        self.traffic.count(bytes_sent)

        def wait() -> None:
            with self._reporting_loss():
                work.wait()

        return wait

    def close(self) -> None:
        if self._backend is not None:
            self._backend.shutdown()
        super().close()

    @classmethod
    def abort_all(cls, communicators: Sequence["NcclCommunicator"]) -> None:
        """Abort the communicators after an error, when a shutdown would wait for collectives that others never join.

        Aborting them one by one can deadlock across ranks, so the aborts form one NCCL group, as they do in torch.
        """
        backends = [comm._backend for comm in communicators if comm._backend is not None]
        for comm in communicators:
            comm._backend = None
        if backends:
            backends[0]._group_start()
            try:
                for backend in backends:
                    backend.abort()
            finally:
                backends[0]._group_end()
