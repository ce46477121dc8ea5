"""Convert a model with LoRA adapters to the tensors that peft loads, or to a plain model."""

import inspect
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.names import listed


def adapter_tensors(model: nn.Module, config: Any, changed: Collection[str]) -> dict[str, Tensor]:
    """Return the tensors as peft saves them, and complete `config` to match.

    A module that has one of the `changed` tensors, and is no part of the adapter, is saved whole.
    """
    from peft import get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    tensors = model.state_dict(keep_vars=True)
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    modules = dict(model.named_modules(remove_duplicate=False))
    changed_base_ids = {id(tensors[name]) for name in changed if name not in state and not _is_adapter_tensor(name)}
    owners = {name.rpartition(".")[0]: name for name, tensor in tensors.items() if id(tensor) in changed_base_ids}
    adapted = [name for name, module in modules.items() if isinstance(module, BaseTunerLayer)]
    outermost = sorted(name for name in owners if not any(_inside(name, outer) for outer in owners))
    config.modules_to_save = outermost or None
    for owner in outermost:
        for name in (name for name in modules if f".{name}".endswith(f".{owner}")):  # peft matches by suffix
            if any(name == layer or _inside(name, layer) or _inside(layer, name) for layer in adapted):
                raise InputError(
                    f"{listed([owners[owner]])} has changed, which peft's adapter cannot hold. Add --merge."
                )
            state |= modules[name].state_dict(prefix=f"{name}.")
    config.task_type = _task_type(model)
    if not config.task_type:
        config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.base_model_name_or_path = getattr(model, "name_or_path", None)
    config.inference_mode = True
    return {f"base_model.model.{name}": tensor for name, tensor in state.items()}


def require_loadable(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Refuse an adapter that peft would load only in part, as it renames the keys of some architectures wrongly."""
    from peft import set_peft_model_state_dict

    adapters = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    with warnings.catch_warnings(action="ignore"):
        result = set_peft_model_state_dict(model, adapters)
    if missing := [name for name in result.missing_keys if ".lora_" in name]:
        raise InputError(f"peft would not load {listed(missing)} from this architecture's adapter. Add --merge.")


def _is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name or ".trainable_tokens_" in name


def _inside(name: str, outer: str) -> bool:
    """Return whether the module `name` is strictly inside the module `outer`."""
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _task_type(model: nn.Module) -> str | None:
    """Return the kind of model, which peft needs in order to generate."""
    from transformers.models.auto import modeling_auto as auto

    kinds = {
        "CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "SEQ_2_SEQ_LM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    return next((task for task, classes in kinds.items() if type(model).__name__ in classes.values()), None)


def require_called_layers(model: nn.Module, layers: Collection[str]) -> None:
    """Refuse an adapter on one of these layers if its parent reads the weight, since peft would not apply it then.

    An export has no data to run the model on, so the source of the parent's methods is searched.
    """
    for name in layers:
        parent_name, _, attribute = name.rpartition(".")
        read = re.compile(rf"self\.{re.escape(attribute)}\.weight\b(?!\.(dtype|device|shape|size)|, torch\.Tensor\))")
        if read.search(_forward_source(type(model.get_submodule(parent_name)))):
            raise InputError(
                f"The model reads the weight of '{name}' without calling that layer, so peft would not apply its "
                "adapter. Add --merge."
            )


def _forward_source(module_class: type) -> str:
    """Return the source of a module class's methods, without those that initialise its weights."""
    sources = []
    for name, method in inspect.getmembers(module_class, inspect.isfunction):
        if "init" not in name and "reset" not in name and (name == "forward" or not hasattr(nn.Module, name)):
            with suppress(OSError):  # it was not defined in a file
                sources.append(inspect.getsource(method))
    return "\n".join(sources)


def merge_lora(model: Any) -> None:
    """Fold each adapter into its weight, and give the model its plain layers back."""
    from peft.tuners.lora import LoraLayer
    from peft.utils.other import TrainableTokensWrapper

    for name, module in list(model.named_modules()):
        if isinstance(module, TrainableTokensWrapper):
            model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    use_counts = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    if any(use_counts[id(parameter)] > 1 for layer in layers for parameter in layer.get_base_layer().parameters()):
        _untie(model)
    for layer in layers:
        layer.merge()
    # Inner layers come first, as the adapters of a module's several stacked weights wrap one another.
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        if isinstance(module, LoraLayer):
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config


def _untie(model: Any) -> None:
    """Give each module its own weights, so that a head's adapter does not change the embedding that is tied to it.

    transformers has one switch for all of a model's ties.
    """
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                setattr(module, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))
            seen.add(parameter)
        if hasattr(getattr(module, "config", None), "tie_word_embeddings"):
            module.config.tie_word_embeddings = False
