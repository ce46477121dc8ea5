"""Define the interface that sums flat gradient buffers across workers, bucket by bucket."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vbtrain.comm.private_view import PrivateView
from vbtrain.comm.stats import Fixed
from vbtrain.devices.base import Device
from vbtrain.schedule.plan import part


@dataclass(frozen=True)
class Bucket:
    """A slice of the flat buffers that is sent as one message."""

    span: range
    sharded: bool = True  # False for the model's buffers, whose sums every worker needs
    low_precision: bool = True  # False for the tensors that `keep_fp32` exempts

    def owned(self, shard: int, shards: int) -> slice:
        """Return the part of the bucket that `shard` owns, which is all of it if the bucket is not sharded."""
        owned = part(self.span, shards, shard) if self.sharded else self.span
        return slice(owned.start, owned.stop)

    @property
    def whole(self) -> slice:
        """Return the whole bucket as a slice."""
        return self.owned(0, 1)


class Reducer:
    """Sums gradients across workers. This base class is for a single worker.

    It also allocates the flat buffers, because summing is fastest in memory that the workers share.
    """

    max_shards = 1  # bucket sizes must be divisible by this; `allocate` may choose fewer shards
    shards = 1
    shard = 0  # this worker's shard
    overlaps = False  # whether `start_reduce` is worth calling during the backward pass
    is_local = True  # no other worker's gradients are summed with this worker's
    private_weights: PrivateView | None = None  # if other workers read and write the same `weights`

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor, share_weights: bool) -> None:
        """Allocate zeroed `weights` and `sums` like these meta tensors, and set `shards` and `shard`."""
        self.buckets = list(buckets)
        self.weights = torch.zeros_like(weights, device=self.device.torch_device)
        self.sums = torch.zeros_like(sums, device=self.device.torch_device)

    def start_reduce(self, bucket: Bucket) -> None:
        """Optionally start summing a bucket in the background. All workers call this for every bucket, in one order."""

    def reduce(self) -> None:
        """Finish summing, so that this worker's slices of `sums` hold the totals over all workers."""

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Return each worker's tensors, for the rare values that cannot be summed. Duplicates may be returned once."""
        return [dict(tensors)]

    def all_gather_sums(self) -> None:
        """Fetch the other shards' sums too. Call this after `reduce`."""

    def sum_over_shards(self, value: Fixed) -> Fixed:
        """Sum a value over the shards, counting each shard once."""
        return value

    def all_gather_weights(self, whole: Sequence[tuple[int, range]]) -> None:
        """Fetch the other shards' weights after the update. Some may be in flight until `wait` is called.

        `whole` lists the spans that a single shard has updated in one piece, each with the index of that shard.
        """

    def pending(self) -> Sequence[Bucket]:
        """Return the buckets whose weights are still in flight."""
        return ()

    def wait(self, bucket: Bucket | None = None) -> None:
        """Wait for the weights of one bucket, or by default for all background communication."""

    def close(self) -> None:
        pass
