"""This package places tensors, seeds generators, synchronizes and reads results on each kind of device."""

import torch

from vbtrain.devices.base import Device
from vbtrain.devices.cuda import CudaDevice


def device_for(where: torch.device) -> Device:
    """Return the `Device` for a torch device. torch_xla is imported only if it is needed."""
    if where.type == "xla":
        from vbtrain.devices.xla import XlaDevice

        return XlaDevice(where)
    return CudaDevice(where) if where.type == "cuda" else Device(where)
