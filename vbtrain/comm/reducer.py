"""Summing flat gradient buffers among workers, bucket by bucket. The defaults are those of a worker on its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vbtrain.comm.stats import Fixed
from vbtrain.devices.base import Device
from vbtrain.schedule.plan import part


@dataclass(frozen=True)
class Bucket:
    """A slice of the flat buffers that travels as one message."""

    span: range
    sharded: bool = True  # false for the model's buffers, whose sums every worker needs
    low_precision: bool = True  # false for what `keep_fp32` exempts

    def owned(self, shard: int, shards: int) -> slice:
        owned = part(self.span, shards, shard) if self.sharded else self.span
        return slice(owned.start, owned.stop)

    @property
    def whole(self) -> slice:
        return self.owned(0, 1)


class Reducer:
    """It allocates the flat buffers too, since summing is fastest in memory that the workers share."""

    max_shards = 1  # buckets must divide by this; `allocate` may settle on fewer
    shards, shard = 1, 0
    overlaps = False  # whether `start_reduce` is worth calling during the backward pass
    alone = True  # no other worker's gradients join this one's
    shares_weights = False  # other workers read and write the same `weights`

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor, share_weights: bool) -> None:
        """Make zeroed `weights` and `sums` like these meta tensors, and settle `shards` and `shard`."""
        self.buckets = list(buckets)
        self.weights = torch.zeros_like(weights, device=self.device.where)
        self.sums = torch.zeros_like(sums, device=self.device.where)

    def start_reduce(self, bucket: Bucket) -> None:
        """Called for every bucket, in the same order on all workers. It may start the sum in the background."""

    def reduce(self) -> None:
        """Leave everyone's sums in this worker's slices of `sums`."""

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """What each worker holds, for the rare things that are not sums. What several hold alike may come once."""
        return [dict(tensors)]

    def all_gather_sums(self) -> None:
        """After `reduce`: fetch the sums of the other shards too."""

    def sum_over_shards(self, value: Fixed) -> Fixed:
        return value

    def all_gather_weights(self, whole: Sequence[tuple[int, range]]) -> None:
        """After the update: fetch the other shards' weights. Some may still be on their way, until `wait`.

        `whole` has the spans that one shard has updated in one piece, each with the number of that shard.
        """

    def pending(self) -> Sequence[Bucket]:
        """The buckets whose weights are still on their way."""
        return ()

    def wait(self, bucket: Bucket | None = None) -> None:
        """Wait for the weights of one bucket, or for everything that runs in the background."""

    def close(self) -> None:
        pass
