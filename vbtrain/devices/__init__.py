"""This package places tensors, seeds generators, synchronizes and reads results on each kind of device."""

import torch

from vbtrain.devices.base import Device
from vbtrain.devices.cuda import CudaDevice


def device_for(torch_device: torch.device) -> Device:
    """Return the `Device` for a torch device. torch_xla is imported only if it is needed."""
    if torch_device.type == "xla":
        from vbtrain.devices.xla import XlaDevice

        return XlaDevice(torch_device)
    return CudaDevice(torch_device) if torch_device.type == "cuda" else Device(torch_device)
