"""A forward and backward pass before training, which leaves no mark on the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vbtrain.devices.base import Device
from vbtrain.errors import InputError
from vbtrain.params.watch import SMALL_BYTES
from vbtrain.tasks.losses import Loss, unpack


def trial_pass(
    model: nn.Module,
    loss: Loss,
    batch: Any,
    device: Device,
    dtype: torch.dtype | None = None,
    update: Callable[[], None] = lambda: None,
) -> None:
    """Where deterministic kernels are demanded, an operation that has none is refused by name."""
    try:
        _forward_and_backward(model, loss, batch, device, dtype, update)
    except RuntimeError as error:
        if not torch.are_deterministic_algorithms_enabled() or device.is_out_of_memory(error):
            raise
        torch.use_deterministic_algorithms(False)  # torch has no exception type for it, so try without
        try:
            _forward_and_backward(model, loss, batch, device, dtype, update)
        finally:
            torch.use_deterministic_algorithms(True)
        raise InputError(
            f"`exact` needs deterministic kernels, and on this device {str(error).split(', but you set')[0]}. "
            "Replace that operation (docs/exact.md lists the usual ones), train on the CPU, or turn `exact` off."
        ) from None


def _forward_and_backward(
    model: nn.Module, loss: Loss, batch: Any, device: Device, dtype: torch.dtype | None, update: Callable[[], None]
) -> None:
    buffers = [(module, key, each) for module in model.modules() for key, each in module.named_buffers(recurse=False)]
    held = [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]
    homes, small = [each.data for each in held], sum(each.nbytes for each in held) <= SMALL_BYTES
    for tensor in held:
        if small or not isinstance(tensor, nn.Parameter):
            tensor.data = tensor.data.clone()
    try:
        with device.autocast(dtype):
            total, _, _ = unpack(loss(model, device.move(batch)))
        if total.requires_grad:
            total.backward()
            update()
    finally:
        model.zero_grad()
        for module, key, buffer in buffers:
            setattr(module, key, buffer)
        for tensor, home in zip(held, homes, strict=True):
            tensor.data = home
