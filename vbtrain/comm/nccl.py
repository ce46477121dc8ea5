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


class NcclCommunicator(GlooCommunicator):
    """Uses NCCL's native collectives, which is what makes NCCL fast. Traffic is counted as for a ring."""

    def warm_up(self, where: torch.device) -> None:
        """Run a first collective, which makes NCCL connect, so that a failure is not blamed on a micro-batch."""
        ones = torch.ones(1, device=where)
        with errors_as_peer_lost():
            self._backend.allreduce([ones]).wait()
            ones.item()

    def reduce_scatter(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        messages = [codec.encode(slices[owner]) for owner in range(self.size)]
        total = codec.empty_buffer(slices[self.rank])
        self._run(lambda: self._backend.reduce_scatter([total], [messages]), total.nbytes * (self.size - 1))
        slices[self.rank].copy_(total)

    def all_gather(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        local = codec.encode(slices[self.rank])
        messages = [codec.empty_buffer(slices[owner]) for owner in range(self.size)]
        self._run(lambda: self._backend.allgather([messages], [local]), local.nbytes * (self.size - 1))
        for owner, message in enumerate(messages):
            slices[owner].copy_(message)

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
            self._run(lambda: start(message), passes * message.nbytes * (self.size - 1) // self.size)
            if message is not values:
                values.copy_(message)

    def _run(self, start: Callable[[], Any], bytes_sent: int) -> None:
        with self._reporting_loss():
            if self._backend is None:
                raise PeerLost("The communicator is closed.")
            start().wait()  # on CUDA this orders the streams and does not block the host
        self.traffic.count(bytes_sent)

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
