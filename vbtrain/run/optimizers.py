"""Build the optimizer that a config names, with its parameter groups."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from vbtrain.config.schema import Optimizer
from vbtrain.errors import InputError, suggest
from vbtrain.params.layout import matching
from vbtrain.tasks.usercode import check_arguments, load_function


def optimizer_class(name: str) -> type[optim.Optimizer]:
    if ":" in name:
        kind = load_function(name)
        if not (inspect.isclass(kind) and issubclass(kind, optim.Optimizer)):
            raise InputError(f"{name} is not a subclass of torch.optim.Optimizer.")
        return kind
    classes: dict[str, Any] = {
        key.lower(): kind for key, kind in vars(optim).items() if inspect.isclass(kind) and key != "Optimizer"
    }
    if name.lower() not in classes:
        raise InputError(f"unknown optimizer '{name}'. {suggest(name, classes)}")
    return classes[name.lower()]


def arguments_of(section: Any) -> dict[str, Any]:
    """A section's arguments for torch. A null stands for torch's default."""
    given = {"lr": getattr(section, "lr", None), **section.model_extra}
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in given.items() if value is not None
    }


def check_argument(kind: type[optim.Optimizer], key: str, value: Any) -> None:
    known = inspect.signature(kind).parameters
    if key in Optimizer.model_fields and key not in known:
        raise InputError(f"`{key}` cannot be set here.")
    if key not in known and not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        raise InputError(
            f"{kind.__name__} has no such argument. {suggest(key, [*list(known)[1:], *Optimizer.model_fields])}"
        )
    usual = known[key].default if key in known else None
    if isinstance(usual, bool | int | float) and (
        not isinstance(value, int | float) or isinstance(usual, bool) != isinstance(value, bool)
    ):
        raise InputError(f"expected a value like {str(usual).lower()}, not {value!r}.")


def try_out(kind: type[optim.Optimizer], arguments: dict[str, Any]) -> None:
    _construct(kind, [torch.zeros(2, 2, requires_grad=True)], arguments)


def build_optimizer(section: Optimizer, parameters: dict[str, Tensor]) -> optim.Optimizer:
    """A parameter takes the arguments of the first group that matches it; `no_decay` splits groups further."""
    kind = optimizer_class(section.name)
    undecayed = matching(parameters, section.no_decay, "no_decay")
    matches = [matching(parameters, group.match, "groups") for group in section.groups]
    members: dict[tuple[int, bool], list[Tensor]] = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            group = next((number for number, names in enumerate(matches) if name in names), -1)
            members.setdefault((group, name in undecayed), []).append(parameter)
    if not members:
        raise InputError("there is nothing to train: every parameter is frozen.")
    groups = [
        {"params": members[group, plain]}
        | (arguments_of(section.groups[group]) if group >= 0 else {})
        | ({"weight_decay": 0.0} if plain else {})
        for group, plain in sorted(members)
    ]
    return _construct(kind, groups, arguments_of(section))


def _construct(kind: Any, parameters: Sequence[Any], arguments: dict[str, Any]) -> optim.Optimizer:
    check_arguments(kind, 1, arguments)
    try:
        return kind(parameters, **arguments)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{kind.__name__} refuses these settings: {error}") from None
