"""LoRA (Hu et al. 2021), through peft."""

import warnings
from collections import Counter
from typing import Any

from torch import nn

from vbtrain.config.schema import Lora
from vbtrain.devices.base import seed_host
from vbtrain.errors import InputError
from vbtrain.names import matching
from vbtrain.tasks.lm.tokenizer import require_extra


def add_lora(model: nn.Module, lora: Lora, seed: int = 0) -> Any:
    """In place, so that the model keeps its class. All else is frozen. Returns peft's config."""
    require_extra("peft", "LoRA")
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    modules, head = dict(model.named_modules()), getattr(model, "get_output_embeddings", lambda: None)()
    linear = [name for name, each in modules.items() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"]
    targets = matching(linear, lora.targets, "targets", "linear layer") or {n for n in linear if modules[n] is not head}
    if not targets:
        raise InputError("the model has no linear layer to adapt.")
    config = LoraConfig(
        task_type="CAUSAL_LM" if head is not None else None,
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=sorted(targets),
        fan_in_fan_out=not any(isinstance(modules[name], nn.Linear) for name in targets),  # as in GPT-2
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merge_lora` unties them
        inject_adapter_in_model(config, model)
    seed_host(seed)
    for layer in (each for each in model.modules() if isinstance(each, LoraLayer)):
        for each in (layer.lora_A, layer.lora_B):
            each.float()
        layer.reset_lora_parameters("default", True)  # anew, as they were rounded to the type of the base
    return config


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
