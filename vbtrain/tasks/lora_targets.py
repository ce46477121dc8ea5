"""Choose which of a model's weights get a LoRA adapter."""

import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from vbtrain.errors import InputError
from vbtrain.names import listed, matching
from vbtrain.options.model import Lora
from vbtrain.tasks.lm.trials import separate_text_models

log = logging.getLogger(__name__)

# peft refuses an adapter on `out_proj` in these, as their kernels read its weight without calling it.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass(frozen=True)
class Targets:
    """These are the weights that get an adapter."""

    layers: list[str]  # names of linear layers
    experts: list[str]  # names of parameters that stack one matrix for each routed expert


def find_targets(model: nn.Module, lora: Lora, learning: Collection[str] | None) -> Targets:
    """Return the frozen weights to adapt. `learning` names the modules that get a gradient, if that is known."""
    modules = dict(model.named_modules())
    layers = [name for name, module in modules.items() if _is_linear(module)]
    experts = _stacked_experts(modules)
    usable = _usable_layers(model, layers, learning)
    candidates = [*layers, *(experts if lora.experts else ())]
    chosen: set[str] = set()
    for pattern in lora.targets:
        matches = matching(candidates, [pattern], "targets", "linear layer")
        chosen |= (matches & {*usable, *experts}) or matches
    if not lora.targets:
        members = separate_text_models(model)
        owners = members if len(members) > 1 else [model]  # a student and its teacher each have a head
        heads = [getattr(owner, "get_output_embeddings", lambda: None)() for owner in owners]
        chosen = {name for name in usable if modules[name] not in heads} | set(experts if lora.experts else ())
    chosen -= matching([*layers, *experts], lora.exclude_modules, "exclude_modules", "linear layer")
    targets = Targets(
        layers=sorted(name for name in layers if name in chosen and not is_trained(modules[name])),
        experts=sorted(name for name in experts if name in chosen and not model.get_parameter(name).requires_grad),
    )
    if not (targets.layers or targets.experts):
        raise InputError("the model has no frozen linear layer to adapt.")
    _check_experts(targets, lora)
    left_out = [name for name in experts if name not in chosen]
    if lora.experts and left_out:
        log.info(f"No adapter is put on the routed experts' weight {listed(left_out)}, so it is not adapted.")
    return targets


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's Conv1D is linear


def _stacked_experts(modules: dict[str, nn.Module]) -> list[str]:
    """Return the names of the parameters that stack one matrix for each routed expert."""
    return [
        f"{name}.{key}"
        for name, module in modules.items()
        if name and "Experts" in type(module).__name__
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3
    ]


def _usable_layers(model: Any, layers: Iterable[str], learning: Collection[str] | None) -> set[str]:
    """Return the layers on which an adapter learns, and on which peft can put it again after an export."""
    is_mamba = getattr(getattr(model, "config", None), "model_type", None) in _MAMBA_TYPES
    # A short pass reaches only some of the experts in a list, so one stands for all.
    learning_kinds = {_without_expert_number(name) for name in learning or ()}
    usable = set()
    for name in layers:
        # These subclass Linear, but return their choice of experts, or multiply each group with its own rows.
        is_special = re.search("Router|Grouped", type(model.get_submodule(name)).__name__)
        is_unused = learning is not None and _without_expert_number(name) not in learning_kinds
        if not (is_special or is_unused or (is_mamba and name.endswith(".out_proj"))):
            usable.add(name)
    return usable


def _without_expert_number(name: str) -> str:
    return re.sub(r"(experts?[._])\d+", r"\1", name)


def _check_experts(targets: Targets, lora: Lora) -> None:
    """Refuse the options that peft does not support on routed experts."""
    options = {"dropout": lora.dropout, "use_dora": lora.use_dora, "lora_bias": lora.lora_bias}
    for option, value in options.items():
        if value and targets.experts:
            raise InputError(
                f"peft cannot use `{option}` on routed experts, such as '{targets.experts[0]}'. Remove it, or set "
                "`experts: false` to leave them frozen."
            )
