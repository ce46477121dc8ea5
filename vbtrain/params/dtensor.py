"""Address this worker's shard of a model's tensor. Each function also takes a tensor that is not sharded."""

from typing import Any

from torch import Tensor

from vbtrain.checkpoint.slices import TensorSlice


def is_sharded(tensor: Tensor) -> bool:
    """Return whether the tensor is a DTensor. That class is not named here, as it is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local_shard(tensor: Any) -> Tensor:
    """Return a flat view of this worker's shard, or the tensor itself if it is not sharded."""
    return tensor._local_tensor.detach().view(-1) if is_sharded(tensor) else tensor


def shard_size(tensor: Tensor, shards: int) -> int:
    """Return the number of elements in one shard, with its padding. FSDP splits the rows as torch.chunk does."""
    return -(-len(tensor) // shards) * tensor.shape[1:].numel()


def shard_span(tensor: Any, shard: int | None = None) -> slice:
    """Return the slice of a flattened DTensor that `shard` holds. The default is this worker's shard."""
    if shard is None:
        (shard,) = tensor.device_mesh.get_coordinate()
    size = shard_size(tensor, tensor.device_mesh.size())
    return slice(min(tensor.numel(), shard * size), min(tensor.numel(), (shard + 1) * size))


def shard_like(like: Tensor, full: Tensor) -> Tensor:
    """Return the part of the tensor `full` that corresponds to this worker's shard of `like`."""
    return full.reshape(-1)[shard_span(like)] if is_sharded(like) else full


def for_saving(like: Tensor, shard: Tensor) -> Tensor | TensorSlice:
    """Return this worker's `shard` of a tensor that is sharded as `like` is, in the form for a checkpoint."""
    if not is_sharded(like):
        return shard
    return TensorSlice(shard, tuple(like.shape), tuple(range(like.dim())), shard_span(like).start)
