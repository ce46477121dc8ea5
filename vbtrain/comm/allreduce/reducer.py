"""The all-reduce backend: it picks a route for the sums, and decides what overlaps."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vbtrain.comm.allreduce.collective import LinkedRoute
from vbtrain.comm.allreduce.shared import FOLDER, SharedRoute, map_shared
from vbtrain.comm.communicator import PLAIN, Wire
from vbtrain.comm.group import Team
from vbtrain.comm.reducer import Backend, Bucket, Needs
from vbtrain.comm.stats import REDO, Tally
from vbtrain.comm.thread import Courier, Errand
from vbtrain.errors import InputError

log = logging.getLogger(__name__)


class AllReduce(Backend):
    """Sum gradients within each host, then among hosts.

    `overlap` sends buckets during the backward pass and gathers weights during the next forward pass. By default
    it is on across hosts and on CUDA; within a CPU host, moving data would only take cores from computing.
    """

    def __init__(self, *, overlap: bool | None = None) -> None:
        self._overlap = overlap
        self._route: SharedRoute | LinkedRoute | None = None
        self._courier: Courier | None = None
        self._sent: list[Errand] = []
        self._arriving: dict[Bucket, Errand] = {}

    def connect(self, team: Team, needs: Needs) -> int:
        super().connect(team, needs)
        self._common_size = math.gcd(*map(len, team.hosts))
        if isinstance(needs.shards, str):
            self.shards = team.size if needs.shards == "all" else self._common_size
        elif team.size % needs.shards:
            raise InputError(f"{needs.shards} shards do not divide {team.size} workers. Use `shards: all` or `auto`.")
        else:
            self.shards = needs.shards
        return self.shards

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        team, device = self.team, self.needs.device
        self.buckets = list(buckets)
        if not self._share_memory(weights, sums):
            super().allocate(buckets, weights, sums)
            if self.needs.shards == "auto":
                self.shards = 1
            if team.size > 1:
                self._route = LinkedRoute(team, self.shards, self.sums)
        if self._route:
            self.shard = self._route.shard
            if self._overlap or (self._overlap is None and (len(team.hosts) > 1 or device.type == "cuda")):
                self.overlaps, self._courier = True, Courier(device)
        if self.needs.gradient_wire and len(team.hosts) == 1 and not isinstance(self._route, LinkedRoute):
            log.warning("Gradients stay in this host's memory, so `gradient_dtype` has no wire to narrow.")
        return self.weights, self.sums

    def _share_memory(self, weights: Tensor, sums: Tensor) -> bool:
        team, shards = self.team, self.shards
        if self.needs.device.type != "cpu" or max(map(len, team.hosts)) == 1 or self._common_size % shards:
            return False
        workers, rank = team.host_link.size, team.host_link.rank
        copies = workers // shards if shards > 1 else 0
        size = workers * sums.nbytes + copies * weights.nbytes
        memory = map_shared(team, size)
        if not all(team.gather(memory is not None)) or memory is None:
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
        leads = team.rank in team.leaders and len(team.hosts) > 1
        self._route = SharedRoute(team, shards, all_sums, team.link("leaders", team.leaders) if leads else None)
        return True

    def describe(self, needs: Needs, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        width = 8 if needs.exact else (needs.gradient_wire or torch.float32).itemsize
        size = sum(parameter.numel() for parameter in parameters) * width
        return {"gradient": f"{size:,} bytes a step from each worker", "shards": str(needs.shards)}

    def send(self, bucket: Bucket) -> None:
        if self._route and self._courier:
            work = partial(self._route.reduce, [(bucket, _wire(bucket, self.needs.gradient_wire))], ready=False)
            self._sent.append(self._courier.start(work))

    def reduce(self, tally: Tally) -> Tally:
        if self._route is None:
            return tally
        self.wait()
        sent, self._sent = self._sent, []
        for errand in sent:
            errand.wait()
        total = Tally.merge(self.team.gather(tally.pack()))
        if not sent and REDO not in total.votes:
            self._route.reduce([(bucket, _wire(bucket, self.needs.gradient_wire)) for bucket in self.buckets], True)
        return total

    def spread(self) -> None:
        if self._route and self.shards > 1:
            self._route.spread([bucket for bucket in self.buckets if bucket.sharded])

    def mix(self) -> None:
        if self.shards == 1:
            return
        if not isinstance(self._route, LinkedRoute):
            self.team.host_link.barrier()
            self.traffic.count(self.weights.nbytes * (self.shards - 1) // self.shards, self.shards - 1)
            return
        for bucket in self.buckets:
            if bucket.sharded:
                work = partial(self._route.gather, self.weights, bucket, _wire(bucket, self.needs.parameter_wire))
                if self._courier:
                    self._arriving[bucket] = self._courier.start(work)
                else:
                    work()

    def pending(self) -> Sequence[Bucket]:
        return list(self._arriving)

    def wait(self, bucket: Bucket | None = None) -> None:
        for awaited in self.pending() if bucket is None else [bucket]:
            if errand := self._arriving.pop(awaited, None):
                errand.wait()

    def close(self) -> None:
        if self._courier:
            self._courier.close()
        super().close()


def _wire(bucket: Bucket, dtype: torch.dtype | None) -> Wire:
    return Wire(dtype) if dtype and bucket.narrow else PLAIN
