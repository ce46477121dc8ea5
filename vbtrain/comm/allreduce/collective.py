"""Summing over gloo or NCCL, where workers share no memory."""

from collections.abc import Sequence

from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Bucket


class CollectiveRoute:
    """Unsharded buckets go through the leaders. Sharded ones are scattered in a group, then summed across groups."""

    def __init__(self, group: WorkerGroup, shards: int, sums: Tensor) -> None:
        self._sums, self._shards, self.shard = sums, shards, group.rank % shards
        self._one_host = len(group.hosts) == 1
        self._host = group.communicator("host", group.local, sums.device)
        leads = group.rank in group.leaders and not self._one_host
        self._leaders = group.communicator("leaders", group.leaders, sums.device) if leads else None
        if shards > 1:
            first = group.rank - self.shard
            self._group = group.communicator("group", range(first, first + shards), sums.device)
            self._copies = group.communicator("copies", range(self.shard, group.size, shards), sums.device)

    def reduce(self, buckets: Sequence[tuple[Bucket, Codec]], ready: bool) -> None:
        for bucket, codec in buckets:
            if bucket.sharded and self._shards > 1:
                slices = self._slices(self._sums, bucket)
                self._group.reduce_scatter(slices, codec)
                self._copies.all_reduce(slices[self.shard], codec)
            elif self._one_host:
                self._host.all_reduce(self._sums[bucket.whole], codec)
            else:
                self._host.reduce(self._sums[bucket.whole], codec)
                if self._leaders:
                    self._leaders.all_reduce(self._sums[bucket.whole], codec)
                self._host.broadcast(self._sums[bucket.whole], codec)

    def spread(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self.gather(self._sums, bucket, PLAIN)

    def gather(self, flat: Tensor, bucket: Bucket, codec: Codec) -> None:
        self._group.all_gather(self._slices(flat, bucket), codec)

    def _slices(self, flat: Tensor, bucket: Bucket) -> dict[int, Tensor]:
        return {shard: flat[bucket.owned(shard, self._shards)] for shard in range(self._shards)}
