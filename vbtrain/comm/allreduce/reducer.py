"""Implement the reducer for a worker group."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from vbtrain.comm.allreduce.collective import CollectiveRoute
from vbtrain.comm.allreduce.shared import FOLDER, SharedMemoryRoute, map_shared
from vbtrain.comm.communicator import PLAIN, Codec, Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.private_view import PrivateView
from vbtrain.comm.reducer import Bucket, Reducer
from vbtrain.comm.stats import Fixed
from vbtrain.comm.tensors import gather_tensors
from vbtrain.comm.thread import CommThread, PendingOp
from vbtrain.devices.base import Device
from vbtrain.errors import InputError
from vbtrain.interrupts import uninterruptible
from vbtrain.requirements import Requirements

log = logging.getLogger(__name__)


class AllReducer(Reducer):
    """Sums gradients within a worker group, choosing the route and whether to overlap with the backward pass."""

    def __init__(self, group: WorkerGroup, device: Device, requirements: Requirements, overlap: bool | None) -> None:
        super().__init__(device)
        self._group = group
        self._requirements = requirements
        self.is_local = group.size == 1
        if overlap is None:
            # Within a CPU host, moving data in the background would only take cores from computing.
            overlap = len(group.hosts) > 1 or any(group.accelerators)
        self._overlap = overlap
        self._route: SharedMemoryRoute | CollectiveRoute | None = None
        self._thread: CommThread | None = None
        self._reducing: list[PendingOp] = []
        self._gathering: dict[Bucket, PendingOp] = {}
        self._host_size_gcd = math.gcd(*map(len, group.hosts))
        shards = requirements.shards
        if isinstance(shards, str):
            shards = group.size if shards == "all" else self._host_size_gcd
        elif group.size % shards:
            raise InputError(f"{shards} shards do not divide {group.size} workers. Use `shards: all` or `auto`.")
        self.max_shards = self.shards = shards

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor, share_weights: bool) -> None:
        group = self._group
        auto = self._requirements.shards == "auto"
        first_call = not hasattr(self, "buckets")
        self.buckets = list(buckets)
        self.private_weights = None
        if self.max_shards < self.shards:
            self.shards = self.max_shards
            self._route = None
        if auto and not share_weights:
            self.shards = 1
        if isinstance(self._route, CollectiveRoute):
            super().allocate(buckets, weights, sums, share_weights)
            self._route.sums = self.sums
        elif not ((share_weights or self.shards == 1) and self._share_memory(weights, sums)):
            super().allocate(buckets, weights, sums, share_weights)
            if auto:
                self.shards = 1
            self._route = CollectiveRoute(group, self.shards, self.sums) if group.size > 1 else None
        if self._route:
            self.shard = self._route.shard
            if self._overlap and first_call:
                self._thread = CommThread(self.device)
                self.overlaps = True
        on_wire = len(group.hosts) > 1 or isinstance(self._route, CollectiveRoute)
        if first_call and self._requirements.gradient_dtype and not on_wire:
            log.warning("`gradient_dtype` has no effect, as the gradients stay in this host's memory.")

    def _share_memory(self, weights: Tensor, sums: Tensor) -> bool:
        """Try to put the buffers in shared memory and use that route. Return whether it worked."""
        group = self._group
        shards = self.shards
        if any(group.accelerators) or max(map(len, group.hosts)) == 1 or self._host_size_gcd % shards:
            return False
        workers = group.host_comm.size
        rank = group.host_comm.rank
        copies = workers // shards if shards > 1 else 0
        size = workers * sums.nbytes + copies * weights.nbytes
        mapped = map_shared(group, size)
        if not all(group.gather(mapped is not None)) or mapped is None:
            log.warning(
                f"{FOLDER} has no room for {size / 1e6:.0f} MB, so workers use gloo, which is slower "
                "(in Docker, raise --shm-size)."
            )
            return False
        memory, private = mapped
        all_sums = memory[: workers * sums.nbytes].view(sums.dtype).view(workers, -1).unbind()
        self.sums = all_sums[rank]
        if copies:
            self.weights = memory[workers * sums.nbytes :].view(weights.dtype).view(copies, -1)[rank // shards]
            self.private_weights = PrivateView(private, self.weights.data_ptr() - memory.data_ptr(), weights)
        else:
            self.weights = torch.zeros_like(weights, device="cpu")
        self._route = SharedMemoryRoute(group, shards, all_sums, self._leaders)
        return True

    @cached_property
    def _leaders(self) -> Communicator | None:
        """Return the communicator among the hosts' leaders, or None on other workers and on a single host."""
        group = self._group
        is_leader = group.rank in group.leaders and len(group.hosts) > 1
        return group.communicator("leaders", group.leaders) if is_leader else None

    @cached_property
    def _all_workers_comm(self) -> Communicator:
        return self._group.communicator("everyone", range(self._group.size))

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        return super().gather_tensors(tensors) if self.is_local else gather_tensors(self._all_workers_comm, tensors)

    def start_reduce(self, bucket: Bucket) -> None:
        if self._route and self._thread:
            work = partial(self._route.reduce, self._with_gradient_codec([bucket]), ready=False)
            self._reducing.append(self._thread.start(work))

    def reduce(self) -> None:
        self.wait()
        if self._route and not self.overlaps:
            self._route.reduce(self._with_gradient_codec(self.buckets), ready=True)

    def _with_gradient_codec(self, buckets: Sequence[Bucket]) -> list[tuple[Bucket, Codec]]:
        return [(bucket, _codec(bucket, self._requirements.gradient_dtype)) for bucket in buckets]

    def all_gather_sums(self) -> None:
        if self._route and self.shards > 1:
            self._route.all_gather_sums([bucket for bucket in self.buckets if bucket.sharded])

    def sum_over_shards(self, value: Fixed) -> Fixed:
        if self.shards == 1:
            return value
        if isinstance(self._route, CollectiveRoute):
            return sum(self._group.gather_among(self.shards, value))
        return sum(self._group.gather_on_host(value)[: self.shards])

    def all_gather_weights(self, whole: Sequence[tuple[int, range]]) -> None:
        if self.shards == 1:
            return
        if not isinstance(self._route, CollectiveRoute):  # the shards have written into one shared copy
            self._group.host_comm.barrier()
            self._group.traffic.count(self.weights.nbytes * (self.shards - 1) // self.shards, self.shards - 1)
            return
        if whole:
            self._route.all_gather_whole(self.weights, whole)
        for bucket in self.buckets:
            if bucket.sharded:
                codec = _codec(bucket, self._requirements.parameter_dtype)
                work = partial(self._route.all_gather, self.weights, bucket, codec)
                if self._thread:
                    self._gathering[bucket] = self._thread.start(work)
                else:
                    work()

    def pending(self) -> Sequence[Bucket]:
        return list(self._gathering)

    def wait(self, bucket: Bucket | None = None) -> None:
        if not (self._gathering or self._reducing):
            return
        with uninterruptible():
            awaited_buckets = self.pending() if bucket is None else [bucket]
            for awaited in awaited_buckets:
                operation = self._gathering.pop(awaited, None)
                if operation:
                    operation.wait()
            while bucket is None and self._reducing:
                self._reducing.pop(0).wait()

    def close(self) -> None:
        if self._thread:
            self._thread.close()
        self._reducing.clear()
        self._gathering.clear()


def _codec(bucket: Bucket, dtype: torch.dtype | None) -> Codec:
    """Return the codec that casts the bucket to `dtype`, or the plain one if there is no dtype or it is exempt."""
    return Codec(dtype) if dtype and bucket.low_precision else PLAIN
