"""Summing over gloo or NCCL, where workers share no memory."""

from collections.abc import Sequence

from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Wire
from vbtrain.comm.group import Team
from vbtrain.comm.reducer import Bucket


class LinkedRoute:
    """Unsharded buckets go through the leaders. Sharded ones are scattered in a group, then summed across groups."""

    def __init__(self, team: Team, shards: int, sums: Tensor) -> None:
        self._sums, self._shards, self.shard = sums, shards, team.rank % shards
        self._one_host = len(team.hosts) == 1
        self._host = team.link("host", team.local, sums.device)
        leads = team.rank in team.leaders and not self._one_host
        self._leaders = team.link("leaders", team.leaders, sums.device) if leads else None
        if shards > 1:
            first = team.rank - self.shard
            self._group = team.link("group", range(first, first + shards), sums.device)
            self._copies = team.link("copies", range(self.shard, team.size, shards), sums.device)

    def reduce(self, buckets: Sequence[tuple[Bucket, Wire]], ready: bool) -> None:
        for bucket, wire in buckets:
            if bucket.sharded and self._shards > 1:
                slices = self._slices(self._sums, bucket)
                self._group.reduce_scatter(slices, wire)
                self._copies.all_reduce(slices[self.shard], wire)
            elif self._one_host:
                self._host.all_reduce(self._sums[bucket.whole], wire)
            else:
                self._host.reduce(self._sums[bucket.whole], wire)
                if self._leaders:
                    self._leaders.all_reduce(self._sums[bucket.whole], wire)
                self._host.broadcast(self._sums[bucket.whole], wire)

    def spread(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self.gather(self._sums, bucket, PLAIN)

    def gather(self, flat: Tensor, bucket: Bucket, wire: Wire) -> None:
        self._group.all_gather(self._slices(flat, bucket), wire)

    def _slices(self, flat: Tensor, bucket: Bucket) -> dict[int, Tensor]:
        return {shard: flat[bucket.owned(shard, self._shards)] for shard in range(self._shards)}
