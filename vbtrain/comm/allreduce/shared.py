"""Sum gradients within a CPU host through shared memory."""

import mmap
import os
import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor

from vbtrain.comm.communicator import Codec, Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Bucket
from vbtrain.schedule.plan import part

FOLDER = "/dev/shm"
_CHUNK = 1 << 17  # elements; a chunk stays in the cache between being summed and being copied to the others


def map_shared(group: WorkerGroup, size: int) -> tuple[Tensor, mmap.mmap] | None:
    """Return `size` zeroed bytes that all of this host's workers share, and a private mapping of them.

    Return None if there is no room. The file has no name, so it disappears with the last worker, however that ends.
    """
    descriptor = None
    if group.rank == group.local[0]:
        try:
            with tempfile.TemporaryFile(dir=FOLDER) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # fails now, instead of with SIGBUS at the first access
                descriptor = os.dup(file.fileno())
        except OSError:
            pass
    descriptor = group.host_comm.share_file(descriptor)
    if descriptor is None:
        return None
    try:
        shared = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        return shared, mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE)
    finally:
        os.close(descriptor)


class SharedMemoryRoute:
    """Sums buckets in shared memory, where each worker sums one piece of every bucket.

    The shards of a group update one shared copy of the weights. The number of shards divides every host's worker count,
    so weights never cross hosts.
    """

    def __init__(self, group: WorkerGroup, shards: int, sums: Sequence[Tensor], leaders: Communicator | None) -> None:
        self._group = group
        self._shards = shards
        self._sums = sums  # the buffer of each worker on this host
        self._leaders = leaders
        self._rank = group.host_comm.rank
        self._size = group.host_comm.size
        self._barrier = group.host_comm.barrier
        self.shard = self._rank % shards

    def reduce(self, buckets: Sequence[tuple[Bucket, Codec]], ready: bool) -> None:
        """Sum the buckets. `ready` means that every worker has finished writing them, which saves a barrier."""
        across_hosts = len(self._group.hosts) > 1
        if not ready:
            self._barrier()
        for bucket, _ in buckets:
            self._sum_piece(bucket, onto_leader=across_hosts)
        self._barrier()
        if not across_hosts:
            return
        if self._leaders:
            for bucket, codec in buckets:
                self._leaders.all_reduce(self._sums[0][bucket.whole], codec)
                for rank in range(1, self._size):
                    owned = bucket.owned(rank % self._shards, self._shards)
                    self._sums[rank][owned].copy_(self._sums[0][owned])
        self._barrier()

    def _sum_piece(self, bucket: Bucket, onto_leader: bool) -> None:
        """Sum this worker's piece of a bucket over the host, into its owners' buffers or into the leader's alone."""
        shards = self._shards if bucket.sharded else 1
        owned = bucket.owned(self._rank % shards, shards)
        piece = part(range(owned.start, owned.stop), self._size // shards, self._rank // shards)
        owners = [0] if onto_leader else list(range(self._rank % shards, self._size, shards))
        for start in range(piece.start, piece.stop, _CHUNK):
            chunks = [sums[start : min(start + _CHUNK, piece.stop)] for sums in self._sums]
            total = chunks[owners[0]]
            for chunk in chunks:
                if chunk is not total:
                    total.add_(chunk)
            for owner in owners[1:]:
                chunks[owner].copy_(total)
        moves = self._size - 1 + len(owners) - 1
        self._group.traffic.count(len(piece) * self._sums[0].element_size() * moves, moves)

    def all_gather_sums(self, buckets: Sequence[Bucket]) -> None:
        """Copy the other shards' sums into this worker's buffer."""
        self._barrier()  # the others may still be dividing theirs
        first = self._rank - self.shard
        for bucket in buckets:
            for shard in range(self._shards):
                if shard != self.shard:
                    owned = bucket.owned(shard, self._shards)
                    self._sums[self._rank][owned].copy_(self._sums[first + shard][owned])
        self._barrier()
