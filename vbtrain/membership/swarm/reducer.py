"""The flat gradient buffer of a peer. It is summed whole, after the backward pass, as the members may change."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Codec, Communicator
from vbtrain.comm.reducer import Bucket, Reducer
from vbtrain.comm.tensors import gather_tensors
from vbtrain.devices.base import Device
from vbtrain.membership.swarm.codecs import CompressedCodec
from vbtrain.membership.swarm.transaction import sum_and_vote


class SwarmReducer(Reducer):
    """It communicates only within the membership's `exchange`, which voids the step if that fails."""

    alone = False

    def __init__(self, device: Device, members: Callable[[], Communicator | None], codec: Codec, on_host: bool) -> None:
        super().__init__(device)
        self._members, self._codec, self._on_host = members, codec, on_host
        self.first_size = 0  # of the sums, before any parameter was unfrozen

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor, share_weights: bool) -> None:
        self.weights = torch.zeros_like(weights, device=self.device.where)
        self.sums = torch.zeros_like(sums, device="cpu" if self._on_host else self.device.where)
        self.first_size = self.first_size or len(sums)
        self._parts = []
        for codec, alike in itertools.groupby(buckets, lambda bucket: self._codec if bucket.low_precision else PLAIN):
            spans = [bucket.span for bucket in alike]
            self._parts.append((self.sums[spans[0].start : spans[-1].stop], codec))

    def reduce(self) -> None:
        if comm := self._members():
            sum_and_vote(comm, self._parts)

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        return gather_tensors(comm, tensors) if (comm := self._members()) else [dict(tensors)]


def make_codec(compression: str, dtype: torch.dtype | None = None) -> Codec:
    if compression == "none":
        return Codec(dtype) if dtype else PLAIN
    return CompressedCodec(compression)
