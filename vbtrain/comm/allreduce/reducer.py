"""The all-reduce backend: it picks a route for the sums, and decides what overlaps."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vbtrain.comm.allreduce.collective import CollectiveRoute
from vbtrain.comm.allreduce.shared import FOLDER, SharedMemoryRoute, map_shared
from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Backend, Bucket, Requirements
from vbtrain.comm.stats import REDO, StepStats
from vbtrain.comm.thread import CommThread, PendingOp
from vbtrain.errors import InputError

log = logging.getLogger(__name__)


class AllReduce(Backend):
    """Sum gradients within each host, then among hosts.

    `overlap` sends buckets during the backward pass and gathers weights during the next forward pass. By default
    it is on across hosts and on CUDA; within a CPU host, moving data would only take cores from computing.
    """

    def __init__(self, *, overlap: bool | None = None) -> None:
        self._overlap = overlap
        self._route: SharedMemoryRoute | CollectiveRoute | None = None
        self._comm_thread: CommThread | None = None
        self._sent: list[PendingOp] = []
        self._arriving: dict[Bucket, PendingOp] = {}

    def connect(self, group: WorkerGroup, requirements: Requirements) -> int:
        super().connect(group, requirements)
        self._common_size = math.gcd(*map(len, group.hosts))
        if isinstance(requirements.shards, str):
            self.shards = group.size if requirements.shards == "all" else self._common_size
        elif group.size % requirements.shards:
            raise InputError(
                f"{requirements.shards} shards do not divide {group.size} workers. Use `shards: all` or `auto`."
            )
        else:
            self.shards = requirements.shards
        return self.shards

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        group, device = self.group, self.requirements.device
        self.buckets = list(buckets)
        if not self._share_memory(weights, sums):
            super().allocate(buckets, weights, sums)
            if self.requirements.shards == "auto":
                self.shards = 1
            if group.size > 1:
                self._route = CollectiveRoute(group, self.shards, self.sums)
        if self._route:
            self.shard = self._route.shard
            if self._overlap or (self._overlap is None and (len(group.hosts) > 1 or device.type == "cuda")):
                self.overlaps, self._comm_thread = True, CommThread(device)
        if self.requirements.gradient_dtype and len(group.hosts) == 1 and not isinstance(self._route, CollectiveRoute):
            log.warning("Gradients stay in this host's memory, so `gradient_dtype` has no wire to narrow.")
        return self.weights, self.sums

    def _share_memory(self, weights: Tensor, sums: Tensor) -> bool:
        group, shards = self.group, self.shards
        if self.requirements.device.type != "cpu" or max(map(len, group.hosts)) == 1 or self._common_size % shards:
            return False
        workers, rank = group.host_comm.size, group.host_comm.rank
        copies = workers // shards if shards > 1 else 0
        size = workers * sums.nbytes + copies * weights.nbytes
        memory = map_shared(group, size)
        if not all(group.gather(memory is not None)) or memory is None:
            log.warning(
                f"{FOLDER} has no room for {size / 1e6:.0f} MB, so workers use gloo, which is slower "
                "(in Docker, raise --shm-size)."
            )
            return False
        all_sums = memory[: workers * sums.nbytes].view(sums.dtype).view(workers, -1).unbind()
        self.sums = all_sums[rank]
        if copies:
            self.weights = memory[workers * sums.nbytes :].view(weights.dtype).view(copies, -1)[rank // shards]
        else:
            self.weights = torch.zeros_like(weights, device="cpu")
        leads = group.rank in group.leaders and len(group.hosts) > 1
        self._route = SharedMemoryRoute(
            group, shards, all_sums, group.communicator("leaders", group.leaders) if leads else None
        )
        return True

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        width = 8 if requirements.exact else (requirements.gradient_dtype or torch.float32).itemsize
        size = sum(parameter.numel() for parameter in parameters) * width
        return {"gradient": f"{size:,} bytes a step from each worker", "shards": str(requirements.shards)}

    def send(self, bucket: Bucket) -> None:
        if self._route and self._comm_thread:
            work = partial(
                self._route.reduce, [(bucket, _codec(bucket, self.requirements.gradient_dtype))], ready=False
            )
            self._sent.append(self._comm_thread.start(work))

    def reduce(self, stats: StepStats) -> StepStats:
        if self._route is None:
            return stats
        self.wait()
        sent, self._sent = self._sent, []
        for pending_op in sent:
            pending_op.wait()
        total = StepStats.merge(self.group.gather(stats.pack()))
        if not sent and REDO not in total.votes:
            self._route.reduce(
                [(bucket, _codec(bucket, self.requirements.gradient_dtype)) for bucket in self.buckets], True
            )
        return total

    def spread(self) -> None:
        if self._route and self.shards > 1:
            self._route.spread([bucket for bucket in self.buckets if bucket.sharded])

    def mix(self) -> None:
        if self.shards == 1:
            return
        if not isinstance(self._route, CollectiveRoute):
            self.group.host_comm.barrier()
            self.traffic.count(self.weights.nbytes * (self.shards - 1) // self.shards, self.shards - 1)
            return
        for bucket in self.buckets:
            if bucket.sharded:
                work = partial(
                    self._route.gather, self.weights, bucket, _codec(bucket, self.requirements.parameter_dtype)
                )
                if self._comm_thread:
                    self._arriving[bucket] = self._comm_thread.start(work)
                else:
                    work()

    def pending(self) -> Sequence[Bucket]:
        return list(self._arriving)

    def wait(self, bucket: Bucket | None = None) -> None:
        for awaited in self.pending() if bucket is None else [bucket]:
            if pending_op := self._arriving.pop(awaited, None):
                pending_op.wait()

    def close(self) -> None:
        if self._comm_thread:
            self._comm_thread.close()
        super().close()


def _codec(bucket: Bucket, dtype: torch.dtype | None) -> Codec:
    return Codec(dtype) if dtype and bucket.low_precision else PLAIN
