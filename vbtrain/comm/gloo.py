"""Implement communicators on gloo. They are built from a store alone, and use no global state."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vbtrain.comm.addresses import is_loopback
from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.comm.waiter import Waiter
from vbtrain.errors import PeerLost

_UNUSED_TAG = 1


@contextmanager
def errors_as_peer_lost() -> Iterator[None]:
    """Convert the errors of a backend, store or socket to PeerLost. Out-of-memory errors pass through."""
    try:
        yield
    except (PeerLost, torch.OutOfMemoryError):
        raise
    except (RuntimeError, OSError) as error:
        cause = re.sub(r"^\[.*?\]\s*", "", str(error)).split("\n")[0].split(". ")[0]
        # NCCL's first line is the same for most failures. What went wrong follows "Last error:".
        detail = " ".join(str(error).partition("Last error:")[2].strip().splitlines()[:1])
        suffix = f" ({detail})" if detail else ""
        raise PeerLost(f"Lost contact with another worker: {cause}{suffix}") from None


def gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    """Create a gloo process group on `address`. Unless that is loopback, GLOO_SOCKET_IFNAME overrides it."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interface = None if is_loopback(address) else os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    options._timeout = timedelta(seconds=timeout)
    options._threads = 1
    with errors_as_peer_lost():
        options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(address)]
        return gloo(store, rank, size, options)


class GlooCommunicator(Communicator):
    """Exchanges tensors through a process group's point-to-point operations."""

    def __init__(self, backend: Any, traffic: Traffic, timeout: float) -> None:
        super().__init__(backend.rank(), backend.size(), traffic, timeout)
        self._backend = backend
        self.on_lost: Callable[[], None] = lambda: None  # called when an exchange fails
        self.waiter: Waiter | None = None  # with one, `abort` is sure to end a wait

    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        backend = self._backend
        with self._reporting_loss():
            if backend is None:
                raise PeerLost("The communicator is closed.")
            works = [backend.recv([tensor], peer, 0) for peer, tensor in receives.items()]
            works += [backend.send([tensor], peer, 0) for peer, tensor in sends.items()]
        self.traffic.count(sum(tensor.nbytes for tensor in sends.values()), len(sends))

        def wait_for_works() -> None:
            try:
                for index in range(len(works)):
                    works[index].wait(timedelta(seconds=self.timeout))
            finally:
                works.clear()  # a traceback that referenced a work object would keep the sockets open

        def wait() -> None:
            with self._reporting_loss():
                if self.waiter:
                    self.waiter.run(wait_for_works)
                else:
                    wait_for_works()

        return wait

    @contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            with errors_as_peer_lost():
                yield
        except PeerLost:
            self.on_lost()
            raise

    def abort(self) -> None:
        """Make every exchange fail, also one for which another thread waits, and close the connections.

        Gloo has no call for that. But when a receive times out, it closes all connections and wakes all who wait.
        """
        backend = self._backend
        self._backend = None
        if self.waiter:
            self.waiter.close()
        if backend is None:
            return
        for peer in self.others:
            with suppress(RuntimeError):  # the receive fails at once if that one connection is closed already
                backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._backend = None
        if self.waiter:
            self.waiter.close()


class StagedCommunicator(GlooCommunicator):
    """Exchanges GPU tensors through host memory, for workers that share a GPU, which NCCL does not allow."""

    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        copies = {id(tensor): tensor for tensor in sends.values()}  # an all-gather sends one tensor to everyone
        copies = {key: tensor.to("cpu", copy=True) for key, tensor in copies.items()}
        inbox = {peer: torch.empty_like(tensor, device="cpu") for peer, tensor in receives.items()}
        wait_on_host = super().start_exchange({peer: copies[id(tensor)] for peer, tensor in sends.items()}, inbox)

        def wait() -> None:
            wait_on_host()
            for peer, tensor in receives.items():
                tensor.copy_(inbox[peer])

        return wait
