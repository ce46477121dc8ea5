"""Inspect an optimizer from outside: what it wraps, how it may be sharded, and which learning-rate rules suit it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, optim

from vbtrain.errors import InputError

Group = dict[str, Any]

# These update each element without reading any other. A subclass might not, so types are compared exactly.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def is_elementwise(kind: type) -> bool:
    """Return whether this optimizer class updates each element without reading any other."""
    return kind in _ELEMENTWISE or getattr(kind, "elementwise", False) is True


def is_shardable(kind: type) -> bool:
    """Return whether this class updates each parameter on its own, so it can be sharded at least by whole tensors."""
    return is_elementwise(kind) or kind is optim.Muon or getattr(kind, "tensorwise", False) is True


def has_own_step(optimizer: Any, engine_hook: object = None) -> bool:
    """Return whether the user has patched `step`, or registered a step hook other than `engine_hook`.

    A scheduler also patches `step`, but only to count its calls, so that patch is ignored.
    """
    hooks = [
        hook for kind in ("pre", "post") for hook in getattr(optimizer, f"_optimizer_step_{kind}_hooks", {}).values()
    ]
    patch = getattr(optimizer, "__dict__", {}).get("step")
    return any(hook != engine_hook for hook in hooks) or not (patch is None or hasattr(patch, "_wrapped_by_lr_sched"))


def check_optimizer(kind: type, rule: str, shards: int | str, low_precision_state: bool) -> None:
    """Raise InputError if this optimizer class cannot be used at all, or not with these settings."""
    name = kind.__name__
    if issubclass(kind, optim.LBFGS | optim.SparseAdam):
        raise InputError(f"{name} needs a closure or sparse gradients, and a step has neither. Use another optimizer.")
    if rule == "linear-momentum" and not issubclass(kind, optim.SGD):
        raise InputError(f"The rule `linear-momentum` is for SGD, not {name}. Use `root` or `adam`.")
    if rule == "adam" and kind not in (optim.Adam, optim.AdamW):
        raise InputError(f"The rule `adam` is for Adam and AdamW, not {name}. Use `root`.")
    if low_precision_state and not is_elementwise(kind):
        raise InputError(f"{name} is not elementwise, so it cannot have a `state_dtype` or a `parameter_dtype`.")
    if shards not in ("auto", 1) and not is_shardable(kind):
        raise InputError(
            f"{name} is not elementwise, so its state cannot be sharded. Use `shards: 1`, or if it updates each "
            "parameter on its own, set `tensorwise = True` on its class."
        )


def check_for_sharded_model(kind: type) -> None:
    """Raise InputError if this optimizer class cannot update a sharded model."""
    if not is_elementwise(kind):
        raise InputError(f"{kind.__name__} needs whole tensors, and a sharded model has none. Use AdamW or SGD.")


def check_for_replicas(kind: type) -> None:
    """Raise InputError if DiLoCo's replicas cannot each have their own state of this optimizer class."""
    if not is_shardable(kind):
        raise InputError(
            f"Each of DiLoCo's replicas needs its own state of {kind.__name__}, but vbtrain cannot separate that state "
            "from the rest of the optimizer. If it updates each parameter on its own, set `tensorwise = True` on its "
            "class."
        )


def is_optimizer(value: object) -> bool:
    """Return whether `value` acts as an optimizer. A wrapper need not inherit from torch's class."""
    return isinstance(value, optim.Optimizer) or (
        not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "param_groups")
    )


def with_wrapped(optimizer: Any) -> list[Any]:
    """Return the optimizer, followed by all optimizers that it wraps, directly or indirectly."""
    found = [optimizer]
    for wrapper in found:  # the list grows during the loop
        for key, value in getattr(wrapper, "__dict__", {}).items():
            if key == "state":
                continue
            items: Iterable[Any]
            if isinstance(value, dict):
                items = value.values()
            elif isinstance(value, list | tuple):
                items = value
            else:
                items = [value]
            found += [item for item in items if is_optimizer(item) and not any(item is member for member in found)]
    return found


def groups_of(optimizers: Iterable[Any]) -> list[Group]:
    """Return the optimizers' parameter groups without duplicates. A wrapper may share groups with what it wraps."""
    groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    return list({id(group): group for group in groups}.values())


def parameters_of(groups: Iterable[Group]) -> dict[int, Tensor]:
    """Return the parameters of these groups, keyed by `id`."""
    return {id(parameter): parameter for group in groups for parameter in group["params"]}
