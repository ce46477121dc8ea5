"""How a worker places tensors, seeds, waits and reads results on its kind of device."""

import torch

from vbtrain.devices.base import Device
from vbtrain.devices.cuda import CudaDevice


def device_for(where: torch.device) -> Device:
    if where.type == "xla":
        from vbtrain.devices.xla import XlaDevice

        return XlaDevice(where)
    return CudaDevice(where) if where.type == "cuda" else Device(where)
