"""Sum gradients over gloo or NCCL, for workers that share no memory."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Bucket


class CollectiveRoute:
    """Sums buckets with collectives.

    A sharded bucket is reduce-scattered among the shards, and each slice is then all-reduced among that shard's
    replicas.
    """

    def __init__(self, group: WorkerGroup, shards: int, sums: Tensor) -> None:
        self.sums = sums
        self._shards = shards
        self.shard = group.rank % shards
        connect = partial(group.communicator, where=sums.device)
        # NCCL finds the hosts itself and uses all their network cards. Gloo sends less through one leader per host.
        self._one_level = len(group.hosts) == 1 or group.uses_nccl
        self._first_level = connect("near", range(group.size) if self._one_level else group.local)
        is_leader = group.rank in group.leaders and not self._one_level
        self._leaders = connect("leaders", group.leaders) if is_leader else None
        if shards > 1:
            first = group.rank - self.shard
            self._shard_group = connect("shards", range(first, first + shards))
            self._replica_group = connect("copies", range(self.shard, group.size, shards))

    def reduce(self, buckets: Sequence[tuple[Bucket, Codec]], ready: bool) -> None:
        """Sum the buckets across workers. `ready` matters only to `SharedMemoryRoute`."""
        for bucket, codec in buckets:
            if bucket.sharded and self._shards > 1:
                slices = self._slices(self.sums, bucket)
                self._shard_group.reduce_scatter(slices, codec)
                self._replica_group.all_reduce(slices[self.shard], codec)
            elif self._one_level:
                self._first_level.all_reduce(self.sums[bucket.whole], codec)
            else:
                self._first_level.reduce(self.sums[bucket.whole], codec)
                if self._leaders:
                    self._leaders.all_reduce(self.sums[bucket.whole], codec)
                self._first_level.broadcast(self.sums[bucket.whole], codec)

    def all_gather_sums(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self.all_gather(self.sums, bucket, PLAIN)

    def all_gather(self, flat: Tensor, bucket: Bucket, codec: Codec) -> None:
        """Copy each shard's slice of one bucket of `flat` to the other shards."""
        self._shard_group.all_gather(self._slices(flat, bucket), codec)

    def all_gather_whole(self, flat: Tensor, spans: Sequence[tuple[int, range]]) -> None:
        """Copy each span of `flat` from the shard with the given index to the other shards.

        The spans are packed into one padded row for each shard, as NCCL needs equal sizes.
        """
        views: list[list[Tensor]] = [[] for _ in range(self._shards)]
        for owner, span in spans:
            views[owner].append(flat[span.start : span.stop])
        lengths = [[len(view) for view in shard_views] for shard_views in views]
        packed = flat.new_zeros(self._shards, max(map(sum, lengths)))
        parts = [row[: sum(sizes)].split(sizes) for row, sizes in zip(packed, lengths, strict=True)]
        if views[self.shard]:
            torch._foreach_copy_(parts[self.shard], views[self.shard])
        self._shard_group.all_gather(dict(enumerate(packed)))
        all_views = [view for shard_views in views for view in shard_views]
        all_parts = [part for shard_parts in parts for part in shard_parts]
        torch._foreach_copy_(all_views, all_parts)

    def _slices(self, flat: Tensor, bucket: Bucket) -> dict[int, Tensor]:
        return {shard: flat[bucket.owned(shard, self._shards)] for shard in range(self._shards)}
