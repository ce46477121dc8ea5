"""Keep the documents of a packed row apart in transformers' models, whoever calls them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.tasks.lm.block_attention import attend_by_blocks
from vbtrain.tasks.lm.trials import (
    HALF,
    TRIAL_LENGTH,
    half_depends_on_other,
    is_text_model,
    narrow_dtype,
    text_models,
    token_outputs,
    trial,
    trial_tokens,
    uses_flash_attention,
)
from vbtrain.tasks.losses import IGNORED


def keep_documents_apart(model: nn.Module) -> None:
    """Make each transformers model within `model` honour positions that restart, and refuse one that cannot."""
    for module in text_models(model):
        if _is_prepared(module):
            continue
        for part in text_models(module):
            if not _is_prepared(part):
                part.register_forward_pre_hook(_mark_documents, with_kwargs=True)
        attend_by_blocks(module)
        if module.device.type != "meta":
            _require_separation(module)


def with_attention_arguments(batch: dict[str, Any], flash: bool) -> dict[str, Any]:
    """Prepare a batch of the built-in loss on the host, so that no pass has to read its positions from a GPU."""
    batch = dict(batch)
    targets = batch["targets"]
    places = torch.arange(targets.shape[1]).expand_as(targets)
    positions = batch.pop("position_ids", places)
    is_packed = bool(((positions != places) & (targets != IGNORED)).any())
    if is_packed:  # or else each row learns from its first document alone, and a causal kernel needs no mask
        batch["position_ids"] = positions
    if flash and (is_packed or len(targets) == 1):  # transformers would search a single row for documents
        batch |= _sequence_boundaries(positions if is_packed else places)
    return batch


def _is_prepared(module: nn.Module) -> bool:
    return _mark_documents in module._forward_pre_hooks.values()


def _mark_documents(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Complete the arguments of a pass on packed rows.

    transformers looks for documents only if there is no cache, and under flash attention only in a batch of one row.
    """
    positions = kwargs.get("position_ids")
    if positions is None or any(kwargs.get(key) is not None for key in ("attention_mask", "past_key_values", "cache")):
        return None
    if positions.is_meta:  # a dry run, in which transformers could not read them
        return args, kwargs | {"position_ids": None}
    if positions.dim() != 2:
        return None
    if kwargs.get("use_cache") is not False:
        is_learning = model.training and torch.is_grad_enabled()  # then it needs no cache, and a GPU is not read
        if not (is_learning or torch.compiler.is_compiling()) and (positions.diff() == 1).all():
            return None
        kwargs = kwargs | {"use_cache": False}
    if uses_flash_attention(model.config) and kwargs.get("cu_seq_lens_q") is None:
        tokens = _tokens_of(args, kwargs)
        kwargs = kwargs | _sequence_boundaries(positions.expand(len(tokens), -1))
    return args, kwargs


def _tokens_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    return next((each for each in given if each is not None), None)


def _sequence_boundaries(positions: Tensor) -> dict[str, Any]:
    """Return flash attention's arguments for these documents, with the rows laid end to end."""
    begins = nn.functional.pad(positions.diff() != 1, (1, 0), value=True)
    starts = begins.flatten().nonzero()[:, 0]
    boundaries = nn.functional.pad(starts, (0, 1), value=positions.numel()).int()
    longest = positions.shape[1]
    return {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": longest, "max_length_k": longest}


def _require_separation(model: Any) -> None:
    """Refuse a model in which the second document of a row comes out differently than it would alone."""
    name = type(model).__name__
    tokens = trial_tokens(model)
    positions = torch.arange(TRIAL_LENGTH, device=tokens.device)[None] % HALF
    with trial(model):
        alone = token_outputs(model, tokens[:, HALF:])
    try:
        with trial(model):
            packed = token_outputs(model, tokens, position_ids=positions)[:, HALF:]
    except InputError:  # it takes no positions
        packed = None
    if packed is None or half_depends_on_other(model, 1, position_ids=positions.repeat(2, 1)):
        raise InputError(f"{name} would attend across packed documents. Set `pack: false`.")
    # In 16 bits, rounding could pass for a difference.
    if not narrow_dtype(model) and (packed - alone).norm() > 1e-2 * alone.norm():
        raise InputError(f"{name} gives a packed document other outputs than it gets alone. Set `pack: false`.")


@contextmanager
def watching_calls() -> Iterator[list[nn.Module]]:
    """Yield a list that collects every transformers model that is called in the block, such as a loss's teacher."""
    called: list[nn.Module] = []

    def note(module: nn.Module, _: Any) -> None:
        if is_text_model(module) and module not in called:
            called.append(module)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield called


@contextmanager
def refusing_joined_documents(models: list[nn.Module]) -> Iterator[None]:
    """Refuse a call to one of these models whose arguments hide where the documents begin."""
    inner = {part for model in models for part in text_models(model)[1:]}
    with ExitStack() as hooks:
        for model in models:
            if model not in inner:
                hooks.enter_context(model.register_forward_pre_hook(_check_call, with_kwargs=True))
        yield


def _check_call(model: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    mask = kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        problem = "with an `attention_mask`"
    elif mask is None and kwargs.get("position_ids") is None:
        problem = "without `position_ids`"
    else:
        return
    raise InputError(
        f"it calls {type(model).__name__} {problem}, which would attend across packed documents. Pass "
        'position_ids=batch["position_ids"] and no mask, or set `pack: false`.'
    )
