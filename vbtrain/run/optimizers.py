"""Build the optimizers that a config names, with their parameter groups."""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from vbtrain.config.schema import Group, Optimizer
from vbtrain.errors import InputError, suggest
from vbtrain.names import listed, matching
from vbtrain.optim.kinds import is_optimizer
from vbtrain.params.watch import named_parameters
from vbtrain.usercode import check_arguments, load_function

log = logging.getLogger(__name__)

_MUON_DEFAULTS = {"lr": 1e-3, "weight_decay": 0.1}
_ADAMW_ARGUMENTS = ("lr", "weight_decay", "betas")  # the arguments for the AdamW that trains what Muon cannot


@dataclass(frozen=True)
class Choice:
    """An optimizer's name and its rule for scaling the rate. Groups with the same choice share one optimizer."""

    name: str
    rule: str
    inherits: bool  # it takes the arguments of the `optimizer` section


def choice_of(section: Optimizer, group: Group | None, rule: str) -> Choice:
    """Return the optimizer and rule of a group, or with None those of the parameters that are in no group."""
    name = (group and group.name) or section.name
    return Choice(name, (group and group.rule) or rule, inherits=name.lower() == section.name.lower())


def optimizer_class(name: str) -> Any:
    """Return the optimizer class that a name stands for. A user's own may also be a function that returns one."""
    if ":" in name:
        return load_function(name)
    classes: dict[str, Any] = {
        key.lower(): kind for key, kind in vars(optim).items() if inspect.isclass(kind) and key != "Optimizer"
    }
    if name.lower() not in classes:
        raise InputError(f"unknown optimizer '{name}'. {suggest(name, classes)}")
    return classes[name.lower()]


def arguments_of(section: Any) -> dict[str, Any]:
    """Return a section's or a group's arguments for torch. A null is left out, so that torch's default applies."""
    given = {"lr": getattr(section, "lr", None), **section.model_extra}
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in given.items() if value is not None
    }


def check_argument(kind: type[optim.Optimizer], key: str, value: Any) -> None:
    """Raise InputError if an optimizer has no such argument, or the value's type does not fit a numeric default."""
    known = inspect.signature(kind).parameters
    if key in Optimizer.model_fields and key not in known:
        raise InputError(f"`{key}` cannot be set here.")
    if key not in known and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        raise InputError(
            f"{kind.__name__} has no such argument. {suggest(key, [*list(known)[1:], *Optimizer.model_fields])}"
        )
    default = known[key].default if key in known else None
    if isinstance(default, bool | int | float) and (
        not isinstance(value, int | float) or isinstance(default, bool) != isinstance(value, bool)
    ):
        raise InputError(f"expected a value like {str(default).lower()}, not {value!r}.")


def class_for_argument(kind: Any, key: str) -> Any:
    """Return the class that takes an argument. With Muon, `betas` go to the AdamW that trains the other parameters."""
    return optim.AdamW if kind is optim.Muon and key == "betas" else kind


def check_constructor(kind: type[optim.Optimizer], arguments: dict[str, Any]) -> None:
    """Construct an optimizer on a dummy parameter, so that it raises now if it refuses its arguments."""
    for target_class in {kind, *(class_for_argument(kind, key) for key in arguments)}:
        class_arguments = {
            key: value for key, value in arguments.items() if class_for_argument(kind, key) is target_class
        }
        _construct(target_class, [torch.zeros(2, 2, requires_grad=True)], class_arguments)


def _not_for_muon(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that Muon should not train: non-matrices, embeddings and the head.

    If a model trains only matrices, Muon takes them all.
    """
    if all(parameter.dim() == 2 for parameter in model.parameters() if parameter.requires_grad):
        return set()
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = getattr(model, "get_output_embeddings", lambda: None)() or next(reversed(linear), None)
    embeddings_and_head = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module is head
    ]
    excluded = [parameter for module in embeddings_and_head for parameter in module.parameters()]
    excluded += [parameter for parameter in model.parameters() if parameter.dim() != 2]
    return {id(parameter) for parameter in excluded}


def build_optimizers(section: Optimizer, model: nn.Module, rule: str) -> tuple[list[Any], list[str]]:
    """Return the optimizers for a model, and the rule of each.

    A parameter belongs to the first group that matches it. `no_decay` splits the groups further.
    """
    parameters = named_parameters(model)
    shared = arguments_of(section)
    undecayed = matching(parameters, section.no_decay, "no_decay")
    matches = [matching(parameters, group.match, "groups") for group in section.groups]
    for names in matches:
        if names and not any(parameters[name].requires_grad for name in names):
            log.warning(
                f"The group of {listed(sorted(names))} is all frozen. It trains only if your code unfreezes it."
            )
    for_adamw = _not_for_muon(model) if section.name.lower() == "muon" else set()
    # The key is the group's index (-1 for none), whether AdamW stands in for Muon, and whether decay is off.
    members: dict[tuple[int, bool, bool], dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        number = next((number for number, names in enumerate(matches) if name in names), -1)
        uses_adamw = id(parameter) in for_adamw and not (number >= 0 and section.groups[number].name)
        members.setdefault((number, uses_adamw, name in undecayed), {})[name] = parameter
    groups: dict[Choice, list[dict[str, Any]]] = {}
    for number, uses_adamw, no_decay in sorted(members):
        group = section.groups[number] if number >= 0 else None
        choice = choice_of(section, group, rule)
        arguments = arguments_of(group) if group else {}
        if uses_adamw:
            given = _MUON_DEFAULTS | shared | arguments
            choice = Choice("adamw", choice.rule, False)
            arguments = {key: given[key] for key in _ADAMW_ARGUMENTS if key in given}
        if no_decay:
            arguments["weight_decay"] = 0.0
        groups.setdefault(choice, []).append({"params": members[number, uses_adamw, no_decay]} | arguments)
    if any(uses_adamw for _, uses_adamw, _ in members):
        # With this adjustment, one learning rate suits both Muon and AdamW (Liu et al. 2025).
        shared = {"adjust_lr_fn": "match_rms_adamw"} | {key: value for key, value in shared.items() if key != "betas"}
    built = {choice: _build(choice, shared, param_groups) for choice, param_groups in groups.items()}
    chosen = [choice for choice in built if built[choice] is not None]
    if not chosen:
        raise InputError("there is nothing to train: every parameter is frozen.")
    return [built[choice] for choice in chosen], [choice.rule for choice in chosen]


def _build(choice: Choice, inherited: dict[str, Any], groups: list[dict[str, Any]]) -> Any:
    """Build one optimizer for its groups, or return None if all of their parameters are frozen.

    Frozen parameters are added after construction. They get no state, and train if the user's code unfreezes them.
    """
    kind = optimizer_class(choice.name)
    trained_groups = [group for group in groups if _select_parameters(group, trained=True)]
    if not trained_groups:
        return None
    non_matrices = [
        name
        for group in trained_groups
        for name, parameter in group["params"].items()
        if parameter.requires_grad and parameter.dim() != 2
    ]
    if kind is optim.Muon and non_matrices:
        raise InputError(
            f"Muon takes only matrices, and {listed(non_matrices)} is not one. Give such parameters another optimizer, "
            "like `groups: [{match: [bias, '*norm'], name: adamw}]`."
        )
    param_groups = [group | {"params": _select_parameters(group, trained=True)} for group in trained_groups]
    # A group's own optimizer is constructed with that group's arguments, in case it has required ones.
    group_arguments = (
        {key: value for key, value in trained_groups[0].items() if key != "params"} if len(trained_groups) == 1 else {}
    )
    optimizer = _construct(kind, param_groups, inherited if choice.inherits else group_arguments)
    if len(getattr(optimizer, "param_groups", ())) == len(trained_groups) and isinstance(kind, type):
        for param_group, group in zip(optimizer.param_groups, trained_groups, strict=True):
            param_group["params"] += _select_parameters(group, trained=False, kind=kind)
        for group in groups:
            if not _select_parameters(group, trained=True):
                frozen = _select_parameters(group, trained=False, kind=kind)
                if frozen:
                    optimizer.add_param_group(group | {"params": frozen})
    return optimizer


def _select_parameters(group: dict[str, Any], trained: bool, kind: Any = None) -> list[Tensor]:
    """Return a group's trained or frozen parameters. If `kind` is Muon, return only the matrices among them."""
    supported = [parameter for parameter in group["params"].values() if kind is not optim.Muon or parameter.dim() == 2]
    return [parameter for parameter in supported if parameter.requires_grad == trained]


def _construct(kind: Callable[..., Any], parameters: Sequence[Any], arguments: dict[str, Any]) -> Any:
    """Call an optimizer's constructor, and report its complaints as InputError."""
    check_arguments(kind, 1, arguments)
    try:
        optimizer = kind(parameters, **arguments)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{kind.__name__} refuses these settings: {error}") from None
    if not is_optimizer(optimizer):
        raise InputError(f"{kind.__name__} made a {type(optimizer).__name__}, which is no torch.optim.Optimizer.")
    return optimizer
