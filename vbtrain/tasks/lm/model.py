"""The built-in model `causal-lm`."""

import json
import logging
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vbtrain.errors import InputError, suggest
from vbtrain.modes import evaluation_mode
from vbtrain.tasks.lm.tokenizer import load_tokenizer, loading
from vbtrain.tasks.losses import IGNORED

log = logging.getLogger(__name__)

CHUNK_LOGITS = 1 << 24  # at most this many are in float32 at once


def model_config(pretrained: str | None, config: dict[str, Any] | str | None, tokenizer: str | None) -> Any:
    """With `pretrained`, the keys of `config` change that model's own."""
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
    for key in sorted(keys.keys() - known - {"rope_theta", "rope_scaling", "attn_implementation"}):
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
    """Pretrained weights keep the type of their file, and so stay mapped into memory."""
    settings = model_config(pretrained, config, tokenizer)
    with loading(pretrained or settings.model_type):
        from transformers import AutoModelForCausalLM

        if pretrained and not weightless:  # never from a pickle
            model = AutoModelForCausalLM.from_pretrained(
                pretrained, config=settings, dtype="auto", use_safetensors=True
            )
        else:
            model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    return model.train()


def add_token_losses(model: Any, data: Any) -> None:
    """Have the model return each token's loss when it is called with `targets`, and check that it fits the data."""
    _check_fit(model, data)
    plain = model.device.type == "meta" or _has_plain_head(model, getattr(data, "packed", False))
    if not plain:
        log.info("This model changes its head's output, so the logits of a whole micro-batch are held at once.")
    model.forward = update_wrapper(partial(_forward, model, model.forward, plain), model.forward)


def _has_plain_head(model: Any, packed: bool) -> bool:
    """Some models scale or cap what the head puts out."""
    tokens = torch.arange(1, 9)[None] % model.config.get_text_config().vocab_size
    narrow = next((each.dtype for each in model.parameters() if each.dtype != torch.float32), None)
    with evaluation_mode(model), torch.no_grad(), torch.autocast("cpu", narrow, enabled=bool(narrow)):
        if packed:
            _check_packing(model, tokens)
        logits, head = model(input_ids=tokens, use_cache=False).logits, model.get_output_embeddings()
        hidden = getattr(model.base_model(input_ids=tokens, use_cache=False), "last_hidden_state", None)
        return hidden is not None and hidden.shape[-1] == head.in_features and head(hidden).to(logits).equal(logits)


def _check_fit(model: Any, data: Any) -> None:
    config = model.config.get_text_config()
    if (tokens := getattr(data, "classes", 0)) > config.vocab_size:
        raise InputError(
            f"the data has {tokens:,} kinds of token, and the model {config.vocab_size:,}. Use its tokenizer."
        )
    most = getattr(config, "max_position_embeddings", None)
    if most and getattr(data, "longest", 0) > most:
        raise InputError(f"the model takes {most:,} positions, and a sample has {data.longest:,}. Lower `context`.")


def _check_packing(model: Any, tokens: Tensor) -> None:
    """transformers keeps attention within a document where the positions begin again, but not for every model."""
    positions = torch.arange(8, device=tokens.device)[None] % 4
    other = torch.cat([tokens[:, 4:], tokens[:, 4:]], 1)
    try:
        first, second = (
            model(input_ids=each, position_ids=positions, use_cache=False).logits for each in (tokens, other)
        )
    except TypeError:
        first = second = None
    if first is None or not torch.allclose(first[:, 4:], second[:, 4:], 1e-4, 1e-5):
        raise InputError(f"{type(model).__name__} would attend across packed documents. Set `pack: false`.")


def _forward(model: Any, own: Callable[..., Any], plain: bool, *args: Any, targets: Any = None, **inputs: Any) -> Any:
    if targets is None:
        return own(*args, **inputs)
    if plain:
        hidden, head = model.base_model(**inputs, use_cache=False).last_hidden_state, model.get_output_embeddings()
    else:
        hidden, head = own(**inputs, use_cache=False).logits, nn.Identity()
    rows = max(1, CHUNK_LOGITS // model.config.get_text_config().vocab_size)
    return token_losses(head, hidden, targets, rows, model.training)


def token_losses(head: nn.Module, hidden: Tensor, targets: Tensor, rows: int, training: bool) -> tuple[Tensor, Tensor]:
    """Each token's loss and, in evaluation, whether it was predicted. The backward pass computes the logits again."""

    def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden).float()
        losses = nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none")
        return torch.stack([losses, torch.zeros_like(losses) if training else (logits.argmax(1) == targets).float()], 1)

    hidden, flat = hidden.flatten(0, 1), targets.flatten()
    # Leaving out prompts and padding saves their logits, but would make the host wait for a GPU.
    kept = (flat != IGNORED).nonzero()[:, 0] if flat.is_cpu and not torch.compiler.is_compiling() else None
    if kept is not None:
        hidden, flat = hidden[kept], flat[kept]
    *earlier, last = zip(hidden.split(rows), flat.split(rows), strict=True)
    found = torch.cat([*(checkpoint(chunk, *each, use_reentrant=False) for each in earlier), chunk(*last)])
    if kept is not None:
        found = found.new_zeros(targets.numel(), 2).index_copy(0, kept, found)
    return found[:, 0].view_as(targets), found[:, 1].view_as(targets)
