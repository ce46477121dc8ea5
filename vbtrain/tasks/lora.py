"""LoRA (Hu et al. 2021), through peft."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from vbtrain.devices.base import seed_host
from vbtrain.errors import InputError, UsageError
from vbtrain.names import listed, matching
from vbtrain.options.model import Lora
from vbtrain.tasks.lm.embeddings import token_layers
from vbtrain.tasks.lm.tokenizer import require_extra
from vbtrain.tasks.lora_targets import Targets, find_targets, is_trained

_PEFT_OPTIONS = {"use_dora", "use_rslora", "lora_bias", "bias", "init_lora_weights", "rank_pattern", "alpha_pattern"}


def freeze_base(model: nn.Module, lora: Lora) -> None:
    """Freeze all but the modules that are trained whole."""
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
    """Return what transformers has put on a pretrained body, as for classification. It is new, so it must learn."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is not None:
        return []
    body = getattr(model, "base_model", model)
    return [] if body is model else [each for each in model.children() if each is not body]


def add_lora(
    model: Any,
    lora: Lora,
    seed: int,
    token_ids: Sequence[int],
    learning: Collection[str] | None,
    frozen_dtype: torch.dtype,
) -> Any:
    """Add adapters to frozen layers in place, so that the model keeps its class. Returns peft's config.

    The embeddings' rows for `token_ids` are trained too. `learning` names the modules that get a gradient, if
    that is known. `frozen_dtype` is the type of the base in training, which a model gets only as it is sharded.
    """
    require_extra("peft", "LoRA")
    from peft import LoraConfig

    targets = find_targets(model, lora, learning)
    layers = [model.get_submodule(name) for name in targets.layers]
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets.layers,
        target_parameters=targets.experts or None,
        fan_in_fan_out=bool(layers) and not any(isinstance(layer, nn.Linear) for layer in layers),  # as in GPT-2
        trainable_token_indices=_token_rows(model, token_ids, targets),
        **lora.model_dump(include=_PEFT_OPTIONS),
    )
    whole = {name: each for name, each in model.named_parameters() if each.requires_grad}
    seed_host(seed)
    _inject(model, config)
    # peft shortens the names, and on loading would take short ones for those of the routed experts.
    config.target_modules = set(targets.layers)
    for parameter in whole.values():  # peft has frozen them
        parameter.requires_grad_(True)
    _prepare_layers(model, lora, seed, frozen_dtype)
    if getattr(getattr(model, "config", None), "model_type", None) == "reformer":
        model.enable_input_require_grads()  # or autograd would never enter its reversible layers
    trained_in_place = [*whole, *([] if lora.bias == "none" else ["bias"])]
    model.disable_adapter = partial(_disable_adapter, model, trained_in_place)
    return config


def _token_rows(model: Any, token_ids: Sequence[int], targets: Targets) -> dict[str, list[int]] | None:
    """Return the rows to train for each frozen layer that has one for each token. peft keeps tied layers tied."""
    if not token_ids:
        return None
    if not hasattr(model, "get_input_embeddings"):
        raise InputError(
            "the rows of added tokens can be trained only in a model of transformers. Remove `model.lora` to train "
            "the whole model."
        )
    names = {module: name for name, module in model.named_modules()}
    frozen = [names[layer] for layer in token_layers(model) if not is_trained(layer)]
    if both := [name for name in frozen if name in targets.layers]:
        raise InputError(
            f"'{both[0]}' must learn the rows of new tokens, so it cannot have an adapter too. Remove it from "
            "`targets`, or train it whole through `modules_to_save`."
        )
    return {name: list(token_ids) for name in frozen} or None


def _inject(model: nn.Module, config: Any) -> None:
    from peft import inject_adapter_in_model

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merge_lora` unties them
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
        warnings.filterwarnings("error", "The following (rank|alpha)_pattern keys")
        try:
            inject_adapter_in_model(config, model)
        except (ValueError, TypeError, RuntimeWarning) as error:
            raise InputError(f"peft refuses this adapter: {' '.join(str(error).split())}") from None


def _prepare_layers(model: Any, lora: Lora, seed: int, frozen_dtype: torch.dtype) -> None:
    """Give the adapters float32 weights, and make them act where a layer's weight is read without calling it."""
    from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    from vbtrain.tasks.lora_layer import ADAPTER, AdaptedExperts, ReadableLinear, TrainedRows

    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    seed_host(seed)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):  # they are drawn anew, as peft has rounded them to the type of the base
            layer.reset_lora_parameters(ADAPTER, lora.init_lora_weights)
        if type(layer) is ParamWrapper:
            layer.__class__ = AdaptedExperts
        if type(layer) is Linear:
            layer.__class__ = ReadableLinear
            if lora.use_dora:
                base = layer.get_base_layer().weight.detach().to(frozen_dtype).float()
                layer.lora_magnitude_vector[ADAPTER].weight.data = base.norm(dim=0 if layer.fan_in_fan_out else 1)
        if isinstance(layer, TrainableTokensLayer):
            rows = layer.trainable_tokens_delta[ADAPTER]
            rows.data = rows.data.to(frozen_dtype).float()
            layer.trainable_tokens_original[ADAPTER] = rows.detach().clone()
            layer.__class__ = TrainedRows
            layer.register_buffer("trained_rows", torch.tensor(layer.token_indices[ADAPTER]), persistent=False)


@contextmanager
def _disable_adapter(model: nn.Module, trained_in_place: Sequence[str]) -> Iterator[None]:
    """Run the base model within the block, as under the method of that name of a PeftModel.

    peft's own also freezes the adapters meanwhile, which would not reach the shards of a sharded model.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    if trained_in_place:
        raise UsageError(
            f"disable_adapter() cannot give the base model, since {listed(trained_in_place)} is trained in place. "
            "Remove `modules_to_save` and `bias` from `model.lora`, or keep a frozen copy as the reference."
        )
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer) and not layer.disable_adapters]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
