"""Call torch's fused kernels for SGD, Adam and AdamW without going through `optimizer.step`.

That method collects its arguments from every parameter's `.grad` and state anew, which for many small tensors takes
longer than the kernel. The results have the same bits.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adam import adam
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.optim.sgd import sgd

from vbtrain.optim.kinds import Group

FUSED_KINDS = (optim.SGD, optim.Adam, optim.AdamW)


def is_torchs_step(step: Any) -> bool:
    """Return whether a class's `step` and all its decorators are torch's own, so that no other code has patched it."""
    while isinstance(step, FunctionType) and Path(step.__code__.co_filename).is_relative_to(torch.__path__[0]):
        step = getattr(step, "__wrapped__", None)
    return step is None


def has_global_hooks() -> bool:
    """Return whether other code watches the steps of all optimizers."""
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def can_step(group: Group, state: Mapping[str, Any]) -> bool:
    """Return whether `fused_step` can update a group whose parameters have a state like this. It makes no state."""
    if not group["fused"] or group["differentiable"]:
        return False
    if "betas" in group:
        return ("max_exp_avg_sq" if group["amsgrad"] else "exp_avg") in state
    return not group["momentum"] or state.get("momentum_buffer") is not None


def fused_step(group: Group, gradients: list[Tensor], states: Sequence[Mapping[str, Any]]) -> None:
    """Update the group's parameters, each with its gradient and its state."""
    settings = {key: group[key] for key in ("lr", "weight_decay", "maximize")}
    if "betas" not in group:
        momenta = _column(states, "momentum_buffer") if group["momentum"] else []
        settings |= {key: group[key] for key in ("momentum", "dampening", "nesterov")}
        sgd(group["params"], gradients, momenta, fused=True, **settings)
        return
    settings |= {key: group[key] for key in ("eps", "amsgrad", "decoupled_weight_decay")}
    settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
    moments = [_column(states, key) for key in ("exp_avg", "exp_avg_sq")]
    maxima = _column(states, "max_exp_avg_sq") if group["amsgrad"] else []
    adam(group["params"], gradients, moments[0], moments[1], maxima, _column(states, "step"), fused=True, **settings)


def _column(states: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    return list(map(itemgetter(key), states))
