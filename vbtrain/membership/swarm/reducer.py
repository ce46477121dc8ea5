"""A swarm's reducer sums the whole flat gradient buffer after the backward pass, as the members may change."""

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
    """This reducer communicates only within the membership's `exchange`, which has the step redone if that fails."""

    is_local = False

    def __init__(
        self, device: Device, current_comm: Callable[[], Communicator | None], codec: Codec, on_host: bool
    ) -> None:
        super().__init__(device)
        self._current_comm = current_comm
        self._codec = codec
        self._on_host = on_host
        self.initial_size = 0  # the length of the gradient buffer before any parameter was unfrozen

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor, share_weights: bool) -> None:
        self.weights = torch.zeros_like(weights, device=self.device.torch_device)
        self.sums = torch.zeros_like(sums, device="cpu" if self._on_host else self.device.torch_device)
        self.initial_size = self.initial_size or len(sums)
        self._parts = []  # each run of adjacent buckets with the same codec is summed as one tensor
        for codec, run in itertools.groupby(buckets, lambda bucket: self._codec if bucket.low_precision else PLAIN):
            spans = [bucket.span for bucket in run]
            self._parts.append((self.sums[spans[0].start : spans[-1].stop], codec))

    def reduce(self) -> None:
        if comm := self._current_comm():
            sum_and_vote(comm, self._parts)

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        comm = self._current_comm()
        return gather_tensors(comm, tensors) if comm else [dict(tensors)]


def make_codec(compression: str, dtype: torch.dtype | None = None) -> Codec:
    """Return the codec for the `compression` option. Without compression, values are sent as `dtype` if given."""
    if compression == "none":
        return Codec(dtype) if dtype else PLAIN
    return CompressedCodec(compression)
