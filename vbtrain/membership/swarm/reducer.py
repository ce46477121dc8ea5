"""The flat gradient buffer of a peer. It is summed whole, after the backward pass, as the members may change."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.reducer import Bucket, Reducer
from vbtrain.devices.base import Device

AllReduce = Callable[[Sequence[tuple[Tensor, Codec]]], None]


class SwarmReducer(Reducer):
    def __init__(self, device: Device, all_reduce: AllReduce, codec: Codec, on_host: bool) -> None:
        super().__init__(device)
        self._all_reduce, self._codec, self._on_host = all_reduce, codec, on_host

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor) -> None:
        self.weights = torch.zeros_like(weights, device=self.device.where)
        self.sums = torch.zeros_like(sums, device="cpu" if self._on_host else self.device.where)
        self._parts = []
        for codec, alike in itertools.groupby(buckets, lambda bucket: self._codec if bucket.low_precision else PLAIN):
            spans = [bucket.span for bucket in alike]
            self._parts.append((self.sums[spans[0].start : spans[-1].stop], codec))

    def reduce(self) -> None:
        self._all_reduce(self._parts)


def make_codec(compression: str, dtype: torch.dtype | None = None) -> Codec:
    if compression == "none":
        return Codec(dtype) if dtype else PLAIN
    from vbtrain.membership.swarm.codecs import CompressedCodec  # it imports hivemind

    return CompressedCodec(compression)
