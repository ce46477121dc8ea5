"""Compare tensors by their bits, so that NaN equals NaN and rounding hides no difference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vbtrain.params.layout import ALIGN, as_real, memory_order

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NO_CHECKSUMS = torch.zeros(0, dtype=torch.int64, device="cpu")


def bits(tensor: Tensor) -> Tensor:
    """Return a floating-point or complex tensor's numbers viewed as integers. Other tensors are only detached."""
    tensor = as_real(tensor.detach())
    return tensor.view(_INTEGER_DTYPES[tensor.itemsize]) if tensor.is_floating_point() else tensor


def differing(first: Tensor, second: Tensor) -> Tensor:
    """Return a mask of the elements whose bits differ."""
    mask = bits(first) != bits(second)
    return mask.any(-1) if first.is_complex() else mask


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Return a checksum of each tensor's bits, read from the device in one transfer."""
    return device_checksums(tensors).tolist()


def device_checksums(tensors: Sequence[Tensor]) -> Tensor:
    """Return a checksum of each tensor's bits, and leave them on the first tensor's device."""
    sums = [_words(tensor).sum() for tensor in tensors]
    return torch.stack([each.to(sums[0].device) for each in sums]) if sums else _NO_CHECKSUMS


def total(integers: Sequence[Tensor]) -> Tensor:
    """Return the sum of all these tensors' 64-bit integers, which wraps around, and leave it on the device."""
    return torch.stack([tensor.sum() for tensor in integers]).sum() if integers else _NO_CHECKSUMS.sum()


def block_checksums(flat: Tensor) -> Tensor:
    """Return a checksum for every ALIGN elements of a flat buffer, so that none covers two parameters."""
    return flat.view(-1, ALIGN).view(torch.int64).sum(1)


def _words(tensor: Tensor) -> Tensor:
    """Return the tensor's memory as 64-bit words, or as bytes if its size or offset is not a multiple of 8."""
    data = (
        tensor.detach().resolve_conj().permute(memory_order(tensor.stride())).reshape(-1).contiguous().view(torch.uint8)
    )
    return data if len(data) % 8 or data.storage_offset() % 8 else data.view(torch.int64)
