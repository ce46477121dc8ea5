"""LoRA (Hu et al. 2021), through peft."""

import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from vbtrain.config.model import Lora
from vbtrain.devices.base import seed_host
from vbtrain.errors import InputError
from vbtrain.names import listed, matching
from vbtrain.tasks.lm.tokenizer import require_extra


def freeze_base(model: nn.Module, lora: Lora) -> None:
    """All but the modules that are trained whole."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if lora.modules_to_save is None:
        whole = _task_head(model)
    else:
        whole = [
            modules[name] for name in matching(filter(None, modules), lora.modules_to_save, "modules_to_save", "module")
        ]
    model.requires_grad_(False)
    for module in whole:
        module.requires_grad_(True)


def _task_head(model: Any) -> list[nn.Module]:
    """What transformers has put on top of a pretrained body, as for classification. It is new, so it must learn."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is not None:
        return []
    body = getattr(model, "base_model", model)
    return [] if body is model else [each for each in model.children() if each is not body]


def add_lora(model: nn.Module, lora: Lora, seed: int = 0) -> Any:
    """To frozen layers. In place, so that the model keeps its class. Returns peft's config."""
    require_extra("peft", "LoRA")
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    modules, head = dict(model.named_modules()), getattr(model, "get_output_embeddings", lambda: None)()
    linear = [name for name, each in modules.items() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"]
    targets = matching(linear, lora.targets, "targets", "linear layer") or {n for n in linear if modules[n] is not head}
    whole = [each for each in model.parameters() if each.requires_grad]
    if not (targets := {name for name in targets if not _is_trained(modules[name])}):
        raise InputError("the model has no frozen linear layer to adapt.")
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=sorted(targets),
        fan_in_fan_out=not any(isinstance(modules[name], nn.Linear) for name in targets),  # as in GPT-2
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merge_lora` unties them
        inject_adapter_in_model(config, model)
    for each in whole:  # peft has frozen them
        each.requires_grad_(True)
    seed_host(seed)
    for layer in (each for each in model.modules() if isinstance(each, LoraLayer)):
        for each in (layer.lora_A, layer.lora_B):
            each.float()
        layer.reset_lora_parameters("default", True)  # anew, as they were rounded to the type of the base
    return config


def _is_trained(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def adapter_tensors(model: nn.Module, config: Any, changed: Collection[str]) -> dict[str, Tensor]:
    """As peft saves them, with each module whole that has one of the `changed` tensors. Completes `config` to match."""
    from peft import get_peft_model_state_dict
    from peft.tuners.lora import LoraLayer

    tensors, state = model.state_dict(keep_vars=True), get_peft_model_state_dict(model, save_embedding_layers=False)
    modules, tied = dict(model.named_modules(remove_duplicate=False)), {id(tensors[name]) for name in changed}
    owners = {name.rpartition(".")[0]: name for name, each in tensors.items() if id(each) in tied}
    adapted = [name for name, module in modules.items() if isinstance(module, LoraLayer)]
    config.modules_to_save = sorted(name for name in owners if not any(_inside(name, each) for each in owners)) or None
    for owner in config.modules_to_save or ():
        for name in (name for name in modules if f".{name}".endswith(f".{owner}")):  # peft goes by the ending
            if any(name == layer or _inside(name, layer) or _inside(layer, name) for layer in adapted):
                raise InputError(
                    f"{listed([owners[owner]])} has changed, which peft's adapter cannot hold. Add --merge."
                )
            state |= modules[name].state_dict(prefix=f"{name}.")
    config.task_type, kind = _task_type(model), type(model)
    if not config.task_type:
        config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.base_model_name_or_path, config.inference_mode = getattr(model, "name_or_path", None), True
    return {f"base_model.model.{name}": tensor for name, tensor in state.items()}


def _inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _task_type(model: nn.Module) -> str | None:
    """peft needs it to generate."""
    from transformers.models.auto import modeling_auto as auto

    kinds = {"CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    kinds["SEQ_2_SEQ_LM"] = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return next((task for task, classes in kinds.items() if type(model).__name__ in classes.values()), None)


def merge_lora(model: nn.Module) -> None:
    """Fold each adapter into its weight, and give the model its plain layers back."""
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            base: Any = module.get_base_layer()
            if uses[id(base.weight)] > 1:  # as a head that is tied to the embedding, which must not change with it
                base.weight = nn.Parameter(base.weight.detach().clone(), requires_grad=False)
                if hasattr(config := getattr(model, "config", None), "tie_word_embeddings"):
                    config.tie_word_embeddings = False  # type: ignore[union-attr]
            module.merge()
            model.set_submodule(name, base)
