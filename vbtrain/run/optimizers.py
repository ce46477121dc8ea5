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

_MUON_DEFAULTS, _OF_ADAMW = {"lr": 1e-3, "weight_decay": 0.1}, ("lr", "weight_decay", "betas")


@dataclass(frozen=True)
class Choice:
    """An optimizer with its rule. Groups that have the same share one."""

    name: str
    rule: str
    inherits: bool  # the arguments of the `optimizer` section


def choice_of(section: Optimizer, group: Group | None, rule: str) -> Choice:
    name = (group and group.name) or section.name
    return Choice(name, (group and group.rule) or rule, inherits=name.lower() == section.name.lower())


def optimizer_class(name: str) -> Any:
    """A user's own may also be a function that returns an optimizer."""
    if ":" in name:
        return load_function(name)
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


def taker_of(kind: Any, key: str) -> Any:
    """Beside Muon, `betas` are for the AdamW that takes the other parameters."""
    return optim.AdamW if kind is optim.Muon and key == "betas" else kind


def try_out(kind: type[optim.Optimizer], arguments: dict[str, Any]) -> None:
    for taker in {kind, *(taker_of(kind, key) for key in arguments)}:
        own = {key: value for key, value in arguments.items() if taker_of(kind, key) is taker}
        _construct(taker, [torch.zeros(2, 2, requires_grad=True)], own)


def _not_for_muon(model: nn.Module) -> set[int]:
    """Vectors, embeddings and the head, by id. A model that trains matrices alone is Muon's whole."""
    if all(each.dim() == 2 for each in model.parameters() if each.requires_grad):
        return set()
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = getattr(model, "get_output_embeddings", lambda: None)() or next(reversed(linear), None)
    ends = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) or module is head
    ]
    others = [each for module in ends for each in module.parameters()]
    return {id(each) for each in (*others, *(each for each in model.parameters() if each.dim() != 2))}


def build_optimizers(section: Optimizer, model: nn.Module, rule: str) -> tuple[list[Any], list[str]]:
    """With their rules. A parameter takes the first group that matches it; `no_decay` splits groups further."""
    parameters, shared = named_parameters(model), arguments_of(section)
    undecayed = matching(parameters, section.no_decay, "no_decay")
    matches = [matching(parameters, group.match, "groups") for group in section.groups]
    for names in matches:
        if names and not any(parameters[name].requires_grad for name in names):
            log.warning(
                f"The group of {listed(sorted(names))} is all frozen. It trains only if your code unfreezes it."
            )
    for_adamw = _not_for_muon(model) if section.name.lower() == "muon" else set()
    members: dict[tuple[int, bool, bool], dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        number = next((number for number, names in enumerate(matches) if name in names), -1)
        beside = id(parameter) in for_adamw and not (number >= 0 and section.groups[number].name)
        members.setdefault((number, beside, name in undecayed), {})[name] = parameter
    groups: dict[Choice, list[dict[str, Any]]] = {}
    for number, beside, plain in sorted(members):
        group = section.groups[number] if number >= 0 else None
        choice, arguments = choice_of(section, group, rule), arguments_of(group) if group else {}
        if beside:
            given = _MUON_DEFAULTS | shared | arguments
            choice, arguments = Choice("adamw", choice.rule, False), {k: given[k] for k in _OF_ADAMW if k in given}
        arguments |= {"weight_decay": 0.0} if plain else {}
        groups.setdefault(choice, []).append({"params": members[number, beside, plain]} | arguments)
    if any(beside for _, beside, _ in members):  # one rate then suits both (Liu et al. 2025)
        shared = {"adjust_lr_fn": "match_rms_adamw"} | {key: each for key, each in shared.items() if key != "betas"}
    built = {choice: _build(choice, shared, own) for choice, own in groups.items()}
    if not (chosen := [choice for choice in built if built[choice] is not None]):
        raise InputError("there is nothing to train: every parameter is frozen.")
    return [built[choice] for choice in chosen], [choice.rule for choice in chosen]


def _build(choice: Choice, inherited: dict[str, Any], groups: list[dict[str, Any]]) -> Any:
    """Frozen parameters are added afterwards: they get no state, and train if the user's code unfreezes them."""
    kind, live = optimizer_class(choice.name), [each for each in groups if _chosen(each, True)]
    if not live:
        return None
    flat = [name for each in live for name, p in each["params"].items() if p.requires_grad and p.dim() != 2]
    if kind is optim.Muon and flat:
        raise InputError(
            f"Muon takes only matrices, and {listed(flat)} is not one. Give such parameters another optimizer, "
            "like `groups: [{match: [bias, '*norm'], name: adamw}]`."
        )
    given = [each | {"params": _chosen(each, True)} for each in live]
    # An optimizer of a group's own takes that group's arguments, in case it needs some to be made at all.
    own = {key: value for key, value in live[0].items() if key != "params"} if len(live) == 1 else {}
    optimizer = _construct(kind, given, inherited if choice.inherits else own)
    if len(getattr(optimizer, "param_groups", ())) == len(live) and isinstance(kind, type):
        for made, each in zip(optimizer.param_groups, live, strict=True):
            made["params"] += _chosen(each, False, kind)
        for each in groups:
            if not _chosen(each, True) and (frozen := _chosen(each, False, kind)):
                optimizer.add_param_group(each | {"params": frozen})
    return optimizer


def _chosen(group: dict[str, Any], trained: bool, kind: Any = None) -> list[Tensor]:
    fitting = [each for each in group["params"].values() if kind is not optim.Muon or each.dim() == 2]
    return [each for each in fitting if each.requires_grad == trained]


def _construct(kind: Callable[..., Any], parameters: Sequence[Any], arguments: dict[str, Any]) -> Any:
    check_arguments(kind, 1, arguments)
    try:
        optimizer = kind(parameters, **arguments)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{kind.__name__} refuses these settings: {error}") from None
    if not is_optimizer(optimizer):
        raise InputError(f"{kind.__name__} made a {type(optimizer).__name__}, which is no torch.optim.Optimizer.")
    return optimizer
