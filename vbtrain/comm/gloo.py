"""Links on torch.distributed's backends. They are built from a store alone and touch no global state."""

import ipaddress
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Codec, Communicator, Traffic
from vbtrain.errors import PeerLost


@contextmanager
def peers_may_fail() -> Iterator[None]:
    try:
        yield
    except PeerLost:
        raise
    except (RuntimeError, OSError) as error:
        cause = re.sub(r"^\[.*?\]\s*", "", str(error)).split("\n")[0].split(". ")[0]
        raise PeerLost(f"Lost contact with another worker: {cause}") from None


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interface = None if is_loopback(address) else os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    options._timeout, options._threads = timedelta(seconds=timeout), 1
    with peers_may_fail():
        options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(address)]
        return gloo(store, rank, size, options)


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: float) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout)
    with peers_may_fail():
        return dist.ProcessGroupNCCL(store, rank, size, options)


class GlooCommunicator(Communicator):
    def __init__(self, backend: Any, traffic: Traffic, timeout: float) -> None:
        super().__init__(backend.rank(), backend.size(), traffic, timeout)
        self._backend = backend

    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        if self._backend is None:
            raise PeerLost("The link is closed.")
        with peers_may_fail():
            works = [self._backend.recv([tensor], peer, 0) for peer, tensor in receives.items()]
            works += [self._backend.send([tensor], peer, 0) for peer, tensor in sends.items()]
        self.traffic.count(sum(tensor.nbytes for tensor in sends.values()), len(sends))

        def wait() -> None:
            try:
                with peers_may_fail():
                    for index in range(len(works)):
                        works[index].wait(timedelta(seconds=self.timeout))
            finally:
                works.clear()  # a traceback that held one would keep the sockets open

        return wait

    def close(self) -> None:
        self._backend = None


class NcclCommunicator(GlooCommunicator):
    """The backend's own collectives, which is how NCCL is fast. Traffic is counted as that of a ring."""

    def reduce_scatter(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        messages = [codec.encode(slices[owner]) for owner in range(self.size)]
        total = codec.blank(slices[self.rank])
        self._run(lambda: self._backend.reduce_scatter([total], [messages]), total.nbytes * (self.size - 1))
        slices[self.rank].copy_(total)

    def all_gather(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        own = codec.encode(slices[self.rank])
        messages = [codec.blank(slices[owner]) for owner in range(self.size)]
        self._run(lambda: self._backend.allgather([messages], [own]), own.nbytes * (self.size - 1))
        for owner, message in enumerate(messages):
            slices[owner].copy_(message)

    def all_reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        self._in_place(values, codec, lambda message: self._backend.allreduce([message]), 2)

    def reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        self._in_place(values, codec, lambda message: self._backend.reduce(message, 0), 1)

    def broadcast(self, values: Tensor, codec: Codec = PLAIN) -> None:
        self._in_place(values, codec, lambda message: self._backend.broadcast(message, 0), 1)

    def _in_place(self, values: Tensor, codec: Codec, start: Callable[[Tensor], Any], passes: int) -> None:
        if self.others:
            message = codec.encode(values)
            self._run(lambda: start(message), passes * message.nbytes * (self.size - 1) // self.size)
            if message is not values:
                values.copy_(message)

    def _run(self, start: Callable[[], Any], sent: int) -> None:
        with peers_may_fail():
            start().wait()  # on CUDA this orders the streams and does not block the host
        self.traffic.count(sent)

    def close(self) -> None:
        if self._backend is not None:
            # After an error, collectives that the others never joined would keep a shutdown waiting.
            self._backend.abort() if sys.exception() else self._backend.shutdown()
        super().close()
