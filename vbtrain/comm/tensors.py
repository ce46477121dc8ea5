"""All-gather named tensors whose number and shapes differ between members."""

import hashlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from vbtrain.comm.communicator import Communicator, as_tensor
from vbtrain.errors import PeerLost


def gather_tensors(comm: Communicator, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the members' tensors on the CPU, in order of rank. Identical sets of tensors are returned only once."""
    contiguous = torch.contiguous_format
    data = save(
        {name: tensor.detach().to("cpu", memory_format=contiguous, copy=True) for name, tensor in tensors.items()}
    )
    digest = hashlib.sha256(data).hexdigest()
    descriptors = comm.gather([digest, len(data)])
    sizes = dict(descriptors)
    if len(sizes) == 1:
        return [load(data)]
    # One member fills each part and the rest add zeros. Unlike an all-gather, this all-reduce needs no connection
    # between two clients of a swarm.
    joined = torch.zeros(sum(sizes.values()), dtype=torch.uint8)
    parts = dict(zip(sizes, joined.split(list(sizes.values())), strict=True))
    if descriptors.index([digest, len(data)]) == comm.rank:
        parts[digest].copy_(as_tensor(data))
    comm.all_reduce(joined)
    try:
        return [load(part.numpy().tobytes()) for part in parts.values()]
    except SafetensorError as error:
        raise PeerLost(f"A member sent malformed tensors: {error}") from None
