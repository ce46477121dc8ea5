"""Sum a sharded model's gradients across its copies. Within a copy, the backward pass has summed them already."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Bucket, Reducer
from vbtrain.comm.stats import Fixed
from vbtrain.comm.tensors import gather_tensors
from vbtrain.devices.base import Device
from vbtrain.params.fsdp.lockstep import Collective, ShardLockstep
from vbtrain.requirements import Requirements


class ShardReducer(Reducer):
    """Each group of `shards` consecutive ranks holds one copy of the model."""

    is_local = False

    def __init__(self, group: WorkerGroup, device: Device, requirements: Requirements, lockstep: ShardLockstep) -> None:
        super().__init__(device)
        self._group = group
        self._lockstep = lockstep
        self.shards = requirements.count_model_shards(group.size)
        self.shard = group.rank % self.shards
        self.codec = Codec(requirements.gradient_dtype) if requirements.gradient_dtype else PLAIN
        first_rank = group.rank - self.shard
        all_ranks = range(group.size)
        self.shard_comm = group.communicator("shards", all_ranks[first_rank:][: self.shards], device.torch_device)
        self._copy_comm = group.communicator("copies", all_ranks[self.shard :: self.shards], device.torch_device)
        self._world_comm = group.communicator("everyone", all_ranks)

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor, share_weights: bool) -> None:
        super().allocate(buckets, weights[:0], sums, share_weights)  # FSDP holds the weights
        self._weights_size = len(weights)

    def reduce(self) -> None:
        self._copy_comm.all_reduce(self.sums[: self._weights_size], self.codec)
        for comm in (self.shard_comm, self._copy_comm):  # the changes to the model's buffers are not sharded
            comm.all_reduce(self.sums[self._weights_size :])

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        with self._lockstep.collective(Collective("gathering tensors from all workers")):
            return gather_tensors(self._world_comm, tensors)

    def sum_over_shards(self, value: Fixed) -> Fixed:
        return sum(self._group.gather_among(self.shards, value))
