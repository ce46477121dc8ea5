"""Find and connect the workers that were launched together."""

import itertools
import json
import os
import secrets
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vbtrain.comm.addresses import address_towards, is_loopback
from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.comm.gloo import GlooCommunicator, StagedCommunicator, errors_as_peer_lost, gloo_backend
from vbtrain.comm.host import HostCommunicator
from vbtrain.comm.nccl import NcclCommunicator, nccl_backend
from vbtrain.comm.waiter import Waiter
from vbtrain.errors import PeerLost, UsageError
from vbtrain.processes import in_thread, under_torchrun, wait_until

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
_LOST = "Another worker has been lost."


class WorkerGroup:
    """A fixed set of workers that share a run folder. When they change, the survivors make a new group."""

    def __init__(
        self,
        store: dist.Store | None = None,
        rank: int = 0,
        size: int = 1,
        host: str = "",
        address: str = "127.0.0.1",
        timeout: float = DEFAULT_TIMEOUT,
        lost: threading.Event | None = None,
    ) -> None:
        """Connect to the other workers through `store`.

        Workers with the same `host` can share memory. `address` is where the others reach this worker. `lost`
        is set once a worker is known to be lost.
        """
        self.store = store or dist.HashStore()
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.traffic = Traffic()
        self._is_watched = lost is not None  # a launcher aborts it when a worker is lost
        self.lost = lost or threading.Event()
        self.has_aborted_nccl = False  # then a sum that was under way has ended with a wrong result
        self.accelerators: list[str | None] = [None] * size  # by rank; see `Device.accelerator_id`
        self._communicators: list[GlooCommunicator] = []
        self._name_counters: dict[str, Iterator[int]] = defaultdict(itertools.count)  # keep reused names' keys unique
        with errors_as_peer_lost():
            self.store.set_timeout(timedelta(seconds=timeout))
            self.store.set(f"worker/{rank}", json.dumps([host, address]))
            workers = [json.loads(self.store.get(f"worker/{other}")) for other in range(size)]
        by_host: dict[str, list[int]] = {}
        for other, (name, _) in enumerate(workers):
            by_host.setdefault(name, []).append(other)
        self.hosts = list(by_host.values())  # the ranks on each host
        self.local = by_host[host]  # the ranks on this host
        self.leaders = [ranks[0] for ranks in self.hosts]  # the first rank on each host
        # A host's own name often resolves to loopback; the route to a remote worker gives an address that works.
        remote = [other for _, other in workers if not is_loopback(other)]
        self.address = address_towards(remote[0]) if remote and is_loopback(address) else address
        if len(self.hosts) == 1:
            self.address = "127.0.0.1"
        host_store = dist.PrefixStore(f"host/{self.local[0]}", self.store)
        self.host_comm = HostCommunicator(host_store, self.local.index(rank), len(self.local), timeout)
        self._leader_comm = (
            self.communicator("agree", self.leaders) if rank in self.leaders and len(self.hosts) > 1 else None
        )

    @property
    def uses_nccl(self) -> bool:
        """Return whether every rank has a separate GPU, as NCCL requires."""
        return len(set(filter(None, self.accelerators))) == self.size

    def communicator(self, name: str, ranks: Sequence[int], where: torch.device | None = None) -> Communicator:
        """Return a new communicator among `ranks`, which must include this worker. Only those ranks call this.

        It moves CPU tensors, or tensors on this worker's device if that is given as `where`.
        """
        store = dist.PrefixStore(f"comm/{name}/{next(self._name_counters[name])}/{ranks[0]}", self.store)
        backend_args = (store, ranks.index(self.rank), len(ranks), self.address, self.timeout)
        if where and self.uses_nccl:
            nccl = NcclCommunicator(nccl_backend(*backend_args), self.traffic, self.timeout)
            self._communicators.append(nccl)
            nccl.warm_up(where)
        else:
            backend = unless_lost(partial(gloo_backend, *backend_args), self.lost)
            communicator_class = StagedCommunicator if where and self.accelerators[self.rank] else GlooCommunicator
            self._communicators.append(communicator_class(backend, self.traffic, self.timeout))
            self._communicators[-1].waiter = Waiter() if self._is_watched else None
        self._communicators[-1].on_lost = self.abort
        self.check()  # an abort may have come too early to reach the new communicator
        return self._communicators[-1]

    def check(self) -> None:
        """Raise PeerLost if a worker is known to be lost."""
        if self.lost.is_set():
            raise PeerLost(_LOST)

    def abort(self, within_host: bool = True) -> None:
        """Make all communication fail, here and so on the other workers. Any thread may call this."""
        self.lost.set()
        if within_host:
            self.host_comm.abort()
        nccl = [comm for comm in self._communicators if isinstance(comm, NcclCommunicator)]
        self.has_aborted_nccl |= bool(nccl)
        NcclCommunicator.abort_all(nccl)
        for comm in self._communicators:
            comm.abort()

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        for comm in self._communicators:
            comm.timeout = seconds
        self.host_comm.set_timeout(seconds)

    def barrier(self) -> None:
        self.gather(None)

    def try_barrier(self, name: str, patience: float) -> bool:
        """Wait up to `patience` seconds at a barrier that some workers may never reach, and return whether all did.

        All workers that reach it get the same result.
        """
        key = f"arrive/{name}/{next(self._name_counters[name])}"
        with errors_as_peer_lost():
            if self.store.add(f"{key}/count", 1) == self.size:
                return self.store.compare_set(key, "", "all") == b"all"
            wait_until(lambda: self.store.check([key]), patience)
            return self.store.compare_set(key, "", "some") == b"all"

    def gather(self, value: Any) -> list[Any]:
        """Return every worker's JSON value, in order of rank. Only the leaders communicate across hosts."""
        if self.size == 1:
            return [value]
        return json.loads(self.host_comm.combine(json.dumps(value).encode(), self._join_hosts))

    def gather_among(self, count: int, value: Any) -> list[Any]:
        """Return the values of this worker's block of `count` consecutive ranks. All workers call this.

        If every block lies within one host, no other host takes part, and so none can make this fail.
        """
        first = self.rank // count * count
        if any(
            len(ranks) % count or ranks[-1] - ranks[0] != len(ranks) - 1 or ranks[0] % count for ranks in self.hosts
        ):
            return self.gather(value)[first : first + count]
        return self.gather_on_host(value)[first - self.local[0] :][:count]

    def gather_on_host(self, value: Any) -> list[Any]:
        """Return the JSON values of this host's workers, which all call this."""
        return json.loads(self.host_comm.combine(json.dumps(value).encode(), _as_json_list))

    def _join_hosts(self, messages: list[bytes]) -> bytes:
        """Combine this host's messages with those of the other hosts into one JSON list. This runs on leaders."""
        joined = _as_json_list(messages)
        if self._leader_comm is None:
            return joined
        values = itertools.chain(*self._leader_comm.gather(json.loads(joined)))
        by_rank = dict(zip(itertools.chain(*self.hosts), values, strict=True))
        return json.dumps([by_rank[rank] for rank in range(self.size)]).encode()

    def close(self) -> None:
        self.host_comm.close()
        if sys.exception():
            NcclCommunicator.abort_all([comm for comm in self._communicators if isinstance(comm, NcclCommunicator)])
        for comm in self._communicators:
            comm.close()


def _as_json_list(messages: list[bytes]) -> bytes:
    return b"[" + b",".join(messages) + b"]"


def unless_lost(connect: Callable[[], T], lost: threading.Event) -> T:
    """Return the result of a call that waits for other workers. Raise PeerLost as soon as one of them is `lost`."""
    connecting = in_thread(connect)
    while not wait([connecting], 0.01).done:
        if lost.is_set():
            raise PeerLost(_LOST)
    return connecting.result()


_launch_store: dist.Store | None = None


def _agree_on_prefix(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """Return a new key prefix on which all workers of this launch agree.

    torchrun's store may still hold the keys of an earlier attempt, and each agent counts only its own restarts. So each
    worker posts a new random name, and rank 0 answers every name it sees with the prefix until all have confirmed.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"vbtrain/hello/{rank}", name)
        prefix = store.get(f"vbtrain/welcome/{name}").decode()
        store.set(f"{prefix}/here/{rank}", "")
        return prefix
    waiting = set(range(1, size))

    def welcome_waiting_workers() -> bool:
        for other in sorted(waiting):
            hello = f"vbtrain/hello/{other}"
            if store.check([f"{name}/here/{other}"]):
                waiting.remove(other)
            elif store.check([hello]):
                store.set(f"vbtrain/welcome/{store.get(hello).decode()}", name)
        return not waiting

    if not wait_until(welcome_waiting_workers, timeout, 0.01):
        raise PeerLost(f"Worker {min(waiting)} did not start within `sync.timeout`.")
    return name


def find_group(process_group: dist.ProcessGroup | None = None, timeout: float = DEFAULT_TIMEOUT) -> WorkerGroup:
    """Return the workers of `process_group`, else of the default group, else of torchrun, else this one alone."""
    global _launch_store
    if process_group is not None or dist.is_initialized():
        rank = dist.get_rank(process_group)
        size = dist.get_world_size(process_group)
        if rank < 0:
            raise UsageError("This process is not in the process group. Create the engine on its members only.")
        store = dist.distributed_c10d._get_process_group_store(
            process_group or dist.distributed_c10d._get_default_group()
        )
    elif under_torchrun():
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        if _launch_store is None:
            with errors_as_peer_lost():
                _launch_store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        with errors_as_peer_lost():
            store = dist.PrefixStore(_agree_on_prefix(_launch_store, rank, size, timeout), _launch_store)
    else:
        return WorkerGroup(timeout=timeout)
    host = f"{socket.gethostname()}/{os.stat('/proc/self/ns/net').st_ino}/{os.environ.get('GROUP_RANK')}"
    address = address_towards(os.environ.get("MASTER_ADDR") or socket.gethostname())
    number = store.add(f"vbtrain/teams/{rank}", 1)  # a program may build several engines
    return WorkerGroup(dist.PrefixStore(f"vbtrain/{number}", store), rank, size, host, address, timeout)
