"""All-gather named tensors whose number and shapes differ between members."""

import hashlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from vbtrain.comm.communicator import Communicator, as_tensor
from vbtrain.errors import PeerLost

_COMPLEX = "complex:"  # marks a tensor that travels as pairs of reals, since safetensors has no complex128


def gather_tensors(comm: Communicator, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the members' tensors on the CPU, in order of rank. Identical sets of tensors are returned only once."""
    data = _pack(tensors)
    digest = hashlib.sha256(data).hexdigest()
    descriptors = comm.gather([digest, len(data)])
    sizes = dict(descriptors)
    if len(sizes) == 1:
        return [_unpack(data)]
    # One member fills each part and the rest add zeros. Unlike an all-gather, this all-reduce needs no connection
    # between two clients of a swarm.
    joined = torch.zeros(sum(sizes.values()), dtype=torch.uint8)
    parts = dict(zip(sizes, joined.split(list(sizes.values())), strict=True))
    if descriptors.index([digest, len(data)]) == comm.rank:
        parts[digest].copy_(as_tensor(data))
    comm.all_reduce(joined)
    try:
        return [_unpack(part.numpy().tobytes()) for part in parts.values()]
    except (SafetensorError, RuntimeError) as error:
        raise PeerLost(f"A member sent malformed tensors: {error}") from None


def _pack(tensors: Mapping[str, Tensor]) -> bytes:
    copies: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        copies |= {_COMPLEX + name: torch.view_as_real(copy)} if copy.is_complex() else {name: copy}
    return save(copies)


def _unpack(data: bytes) -> dict[str, Tensor]:
    return {
        name.removeprefix(_COMPLEX): torch.view_as_complex(tensor) if name.startswith(_COMPLEX) else tensor
        for name, tensor in load(data).items()
    }
