"""Make the routed experts of transformers' models compute in the run's precision."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from vbtrain.errors import InputError

_ALIGNMENT = 8  # `grouped_mm` needs rows of a multiple of 16 bytes
_OBEY_AUTOCAST = ("eager", "batched_mm")


def switchable_experts(model: nn.Module) -> list[Any]:
    """Return the modules whose kernels `experts_implementation` chooses."""
    return [module for module in model.modules() if {"config", "has_gate", "is_transposed"} <= vars(module).keys()]


def autocast_experts(model: nn.Module) -> None:
    """Have autocast act on the experts' weights. `grouped_mm` ignores it, and computes in the type of the weights."""
    for experts in switchable_experts(model):
        stacked = {name: weight for name, weight in experts.named_parameters(recurse=False) if weight.dim() == 3}
        if not stacked or any(weight.element_size() < 2 for weight in stacked.values()):
            continue  # quantized experts have kernels of their own
        odd_sizes = [size for weight in stacked.values() for size in weight.shape[1:] if size % _ALIGNMENT]
        if odd_sizes and experts.config._experts_implementation == "grouped_mm":
            raise InputError(
                f"`grouped_mm` needs experts whose sizes are multiples of {_ALIGNMENT}, and these have "
                f"{min(odd_sizes)}. Remove `experts_implementation`."
            )
        if odd_sizes and experts.config._experts_implementation == "auto":
            experts.config._experts_implementation_internal = "eager"
        experts.forward = update_wrapper(partial(_forward, experts, list(stacked), experts.forward), experts.forward)


def _forward(experts: Any, names: list[str], own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weights = {name: getattr(experts, name) for name in names}
    device_type = next(iter(weights.values())).device.type
    is_autocasting = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if not is_autocasting or experts.config._experts_implementation in _OBEY_AUTOCAST:
        return own_forward(*args, **kwargs)
    attributes = experts.__dict__  # an entry here hides the parameter of the same name
    adapted = [name for name in names if name in attributes]  # LoRA has put these there
    for name, weight in weights.items():
        attributes[name] = weight.to(torch.get_autocast_dtype(device_type))
    try:
        return own_forward(*args, **kwargs)
    finally:
        for name, weight in weights.items():
            if name in adapted:
                attributes[name] = weight
            else:
                del attributes[name]
