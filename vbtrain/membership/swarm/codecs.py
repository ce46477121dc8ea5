"""This module compresses the tensors that a swarm sends."""

import math

import numpy as np
import torch
from torch import Tensor

from vbtrain.comm.communicator import Codec

_CHUNK = 1 << 15  # layers differ in scale, so no chunk should span many


class CompressedCodec(Codec):
    """This codec sends values as fp16, or as 8-bit indices into a codebook of 256 float32 values.

    Each chunk starts with its own float32 scale, which also carries any NaN or infinity to the receiver.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._half = name == "fp16"

    def _encoded_bytes(self, values: int) -> int:
        """Return the bytes that a chunk of this many values takes, with its scale."""
        return 4 + (2 * values if self._half else 4 * 256 + values)

    def empty_buffer(self, values: Tensor) -> Tensor:
        return torch.empty(sum(self._encoded_bytes(len(chunk)) for chunk in values.split(_CHUNK)), dtype=torch.uint8)

    def encode(self, values: Tensor) -> Tensor:
        parts = []
        for chunk in values.float().split(_CHUNK):
            scale = float(chunk.abs().max())
            parts.append(np.float32(scale).tobytes())
            if 0 < scale < math.inf:
                parts.append(self._compress(chunk / scale))
            else:
                parts.append(bytes(self._encoded_bytes(len(chunk)) - 4))
        return torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)

    def _compress(self, chunk: Tensor) -> bytes:
        """Encode a chunk that has been divided by its scale."""
        if self._half:
            return chunk.half().numpy().tobytes()
        if chunk.min() == chunk.max():  # the quantiser divides by the standard deviation
            return np.full(256, float(chunk[0]), np.float32).tobytes() + bytes(len(chunk))
        # As in hivemind: equal bins over six standard deviations, each decoded as the mean of its values.
        bins = (chunk - chunk.mean()).mul_(256 / 6 / float(chunk.std())).round_().add_(128).clamp_(0, 255).byte()
        codebook = torch.bincount(bins, chunk, 256) / torch.bincount(bins, minlength=256).clamp_(min=1)
        return codebook.float().numpy().tobytes() + bins.numpy().tobytes()

    def decode(self, message: Tensor) -> Tensor:
        chunks = []
        for part in message.split(self._encoded_bytes(_CHUNK)):
            data = part.numpy()
            values = data[4:].view(np.float16) if self._half else data[4:1028].view(np.float32).take(data[1028:])
            scale = float(data[:4].view(np.float32)[0])
            chunks.append(torch.from_numpy(values.astype(np.float32)).mul_(scale))
        return torch.cat(chunks)
