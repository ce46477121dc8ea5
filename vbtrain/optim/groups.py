"""Sort the parameters that a step updates into temporary groups, whose settings follow the learning-rate rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vbtrain.optim.kinds import Group
from vbtrain.params.base import ParamShard
from vbtrain.schedule.rules import Scaling

History = tuple[int, float, float]  # a parameter's number of updates, and the products of their beta1 and beta2 values
NO_HISTORY = (0, 1.0, 1.0)


@dataclass(frozen=True)
class UsedGroup:
    """The parameters of one of the user's groups that have a gradient in this step."""

    group: Group
    names: list[str]  # also of those in other workers' shards
    shards: Sequence[ParamShard]


def scaled_group(user_group: Group, history: History | None, scaling: Scaling, is_fused: bool) -> Group:
    """Return a copy of the user's group with this step's scaling applied to its hyperparameters."""
    group = user_group | {"lr": float(user_group["lr"]) * scaling.rate}
    if "fused" in group:
        group["fused"] = is_fused or None
    if scaling.gradient * scaling.decay != 1 and "weight_decay" in user_group:
        group["weight_decay"] = user_group["weight_decay"] * scaling.gradient * scaling.decay
    if scaling.betas and history:
        # torch's bias correction assumes beta**t, but the betas have varied from step to step. The difference is
        # folded into the learning rate and epsilon.
        updates, beta1_product, beta2_product = history
        beta1, beta2 = _betas(user_group, scaling)
        group["betas"] = (beta1, beta2)
        root = math.sqrt((1 - beta2_product * beta2) / (1 - beta2 ** (updates + 1)))
        correction = root * (1 - beta1 ** (updates + 1)) / (1 - beta1_product * beta1)
        group["lr"] *= correction
        group["eps"] = user_group["eps"] / math.sqrt(scaling.betas) * root
        if user_group.get("decoupled_weight_decay"):
            group["weight_decay"] = group["weight_decay"] / correction
    return group


def extend_histories(histories: dict[str, History], used: UsedGroup, scaling: Scaling) -> None:
    """Record one more update of these parameters."""
    beta1, beta2 = _betas(used.group, scaling)
    before = [histories.get(name, NO_HISTORY) for name in used.names]
    after = {each: (each[0] + 1, each[1] * beta1, each[2] * beta2) for each in set(before)}  # most are equal
    histories.update(zip(used.names, map(after.__getitem__, before), strict=True))


def _betas(group: Group, scaling: Scaling) -> tuple[float, float]:
    """Return the group's two betas, raised to the power that `scaling` gives."""
    beta1, beta2 = group.get("betas", (1, 1))[:2]
    power = scaling.betas or 1
    return float(beta1) ** power, float(beta2) ** power
