"""What can be told of an optimizer from outside: what it wraps, how it may be sharded, and which rules suit it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, optim

from vbtrain.errors import InputError

Group = dict[str, Any]

# Those whose update of one element reads no other element. A subclass may, so types are compared exactly.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def is_elementwise(kind: type) -> bool:
    return kind in _ELEMENTWISE or getattr(kind, "elementwise", False) is True


def is_shardable(kind: type) -> bool:
    """At least by whole tensors, as its update of one parameter reads no other."""
    return is_elementwise(kind) or kind is optim.Muon or getattr(kind, "tensorwise", False) is True


def has_own_step(optimizer: Any, engine_hook: object = None) -> bool:
    """Whether the user has hooked or patched `step`. A scheduler patches it too, only to count its calls."""
    hooks = [
        hook for kind in ("pre", "post") for hook in getattr(optimizer, f"_optimizer_step_{kind}_hooks", {}).values()
    ]
    patch = getattr(optimizer, "__dict__", {}).get("step")
    return any(hook != engine_hook for hook in hooks) or not (patch is None or hasattr(patch, "_wrapped_by_lr_sched"))


def check_optimizer(kind: type, rule: str, shards: int | str, low_precision_state: bool) -> None:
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
    if not is_elementwise(kind):
        raise InputError(f"{kind.__name__} needs whole tensors, and a sharded model has none. Use AdamW or SGD.")


def check_for_replicas(kind: type) -> None:
    if not is_shardable(kind):
        raise InputError(
            f"Each of DiLoCo's replicas needs its own state of {kind.__name__}, which cannot be told apart from "
            "the rest of it. If it updates each parameter on its own, set `tensorwise = True` on its class."
        )


def is_optimizer(value: object) -> bool:
    """A wrapper need not inherit from torch's class."""
    return isinstance(value, optim.Optimizer) or (
        not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "param_groups")
    )


def family(optimizer: Any) -> list[Any]:
    """The optimizer, and then all that it holds."""
    found = [optimizer]
    for holder in found:
        for value in (value for key, value in getattr(holder, "__dict__", {}).items() if key != "state"):
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found += [item for item in items if is_optimizer(item) and not any(item is member for member in found)]
    return found


def groups_of(optimizers: Iterable[Any]) -> list[Group]:
    """A wrapper may share its groups with what it wraps. Each comes once."""
    groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    return list({id(group): group for group in groups}.values())


def parameters_of(groups: Iterable[Group]) -> dict[int, Tensor]:
    return {id(parameter): parameter for group in groups for parameter in group["params"]}
