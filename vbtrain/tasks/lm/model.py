"""The built-in model `causal-lm`."""

import json
from typing import Any

import torch
from pydantic import JsonValue
from torch import nn

from vbtrain.errors import InputError, suggest
from vbtrain.tasks.lm.experts import switchable_experts
from vbtrain.tasks.lm.tokenizer import load_tokenizer, loading
from vbtrain.tasks.lm.trials import uses_flash_attention


def model_config(pretrained: str | None, config: dict[str, Any] | str | None, tokenizer: str | None) -> Any:
    """Return the config of transformers. With `pretrained`, the keys of `config` change that model's own."""
    if not (pretrained or config) or (pretrained and isinstance(config, str)):
        raise InputError("give `pretrained`, a hub name or a folder; or `config`, for new weights.")
    name = pretrained or (config if isinstance(config, str) else None)
    keys = dict(config) if isinstance(config, dict) else {}
    with loading(name or json.dumps(config)):
        from transformers import CONFIG_MAPPING, AutoConfig

        usual = AutoConfig.from_pretrained(name) if name else None
    kind = keys.pop("model_type", None) if usual is None else usual.model_type
    if kind not in CONFIG_MAPPING:
        raise InputError(f"`config` needs a `model_type` that transformers knows, like llama, and has {kind!r}.")
    known = (usual or CONFIG_MAPPING[kind]()).to_dict().keys() | CONFIG_MAPPING[kind].attribute_map.keys()
    if unknown := keys.keys() - known - {"rope_theta", "rope_scaling", "attn_implementation", "experts_implementation"}:
        key = min(unknown)
        raise InputError(f"the config of {kind} has no key '{key}'. {suggest(key, known)}")
    if usual is None and tokenizer:
        loaded = load_tokenizer(tokenizer)
        ids = {key: getattr(loaded, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        keys = {"vocab_size": len(loaded)} | ids | keys
    try:
        return AutoConfig.from_pretrained(name, **keys) if name else AutoConfig.for_model(kind, **keys)
    except Exception as error:  # it has several kinds of its own
        raise InputError(f"transformers refuses this config: {' '.join(str(error).split())}") from None


def causal_lm(
    tokenizer: str | None,
    weightless: bool,
    pretrained: str | None = None,
    config: dict[str, JsonValue] | str | None = None,
) -> nn.Module:
    """Build the model. Pretrained weights keep the type of their file, and so stay mapped into memory."""
    settings = model_config(pretrained, config, tokenizer)
    with loading(pretrained or settings.model_type):
        from transformers import AutoModelForCausalLM

        try:
            if pretrained and not weightless:  # never from a pickle
                model = AutoModelForCausalLM.from_pretrained(
                    pretrained, config=settings, dtype="auto", use_safetensors=True
                )
            else:
                model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
        except ImportError as error:  # as for flash attention
            raise InputError(f"transformers lacks a package for this model: {' '.join(str(error).split())}") from None
    if isinstance(config, dict) and "experts_implementation" in config and not switchable_experts(model):
        raise InputError(f"{type(model).__name__} has no experts that take `experts_implementation`. Remove that key.")
    return model.train()


def check_fit(model: Any, data: Any, precision: str, exact: bool) -> None:
    """Refuse data that has more kinds of token or longer samples than the model takes, and a kernel that cannot run."""
    config = model.config.get_text_config()
    if (tokens := getattr(data, "classes", 0)) > config.vocab_size:
        raise InputError(
            f"the data has a vocabulary of {tokens:,} tokens, and the model only {config.vocab_size:,}. Use the "
            "model's tokenizer."
        )
    most = getattr(config, "max_position_embeddings", None)
    if most and 0 < most < getattr(data, "longest", 0):
        raise InputError(f"the model takes {most:,} positions, and a sample has {data.longest:,}. Lower `context`.")
    if uses_flash_attention(config) and precision == "fp32":
        raise InputError("flash attention computes in 16 bits. Set `precision: bf16`, or use another attention.")
    if uses_flash_attention(config) and exact:
        raise InputError("flash attention's backward pass is not deterministic. Use `sdpa`, or turn `exact` off.")
