"""Short trial passes that show what a transformers model does. They need no data, and leave the model as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.params.blocks import keeping_buffers

TRIAL_LENGTH = 8
HALF = TRIAL_LENGTH // 2
_FLASH_STAND_IN = "vbtrain_varlen"


def text_models(model: nn.Module) -> list[Any]:
    """Return the transformers models within `model` that read tokens, each before those that it contains."""
    return [module for module in model.modules() if is_text_model(module)]


def find_student(model: nn.Module) -> Any:
    """Return the one transformers model that is trained in a container that also holds a teacher, or else None."""
    members = separate_text_models(model)
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    holders = [member for member in members if trained <= set(map(id, member.parameters()))]
    return holders[0] if len(members) > 1 and len(holders) == 1 else None


def separate_text_models(model: nn.Module) -> list[Any]:
    """Return the transformers models within `model` that are not a part of another."""
    if is_text_model(model):
        return [model]
    return [found for child in model.children() for found in separate_text_models(child)]


def is_text_model(module: nn.Module) -> bool:
    return getattr(type(module), "main_input_name", None) == "input_ids"


def uses_flash_attention(config: Any) -> bool:
    """Return whether attention gets no mask from transformers. That also holds for the kernels of the hub."""
    name = getattr(config, "_attn_implementation", None) or ""
    return "flash" in name or "/" in name or name == _FLASH_STAND_IN


def narrow_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the 16-bit type that some of the model's weights have, or None."""
    return next((each.dtype for each in model.parameters() if each.dtype in (torch.bfloat16, torch.float16)), None)


def trial_tokens(model: Any) -> Tensor:
    """Return one row of tokens. The lowest ids are passed over, as they tend to have a special meaning."""
    tokens = torch.arange(10, 10 + TRIAL_LENGTH, device=model.device)
    return tokens[None] % model.config.get_text_config().vocab_size


@contextmanager
def trial(model: Any, training: bool = False) -> Iterator[None]:
    """Run a pass without gradients and with a fixed seed. An error in it is reported as a refusal of the model."""
    modes = {module: module.training for module in model.modules()}
    dtype = narrow_dtype(model)
    device_type = "cuda" if model.device.type == "cuda" else "cpu"
    autocast = torch.autocast(device_type, dtype, enabled=dtype is not None)
    try:
        for module in modes:
            module.training = training
        with torch.random.fork_rng([]), portable_attention(model), keeping_buffers(model), autocast, torch.no_grad():
            torch.default_generator.manual_seed(0)
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each architecture fails in its own way
        cause = " ".join(str(error).split()).removesuffix(".")
        raise InputError(
            f"{type(model).__name__} fails on a trial row of tokens, with {type(error).__name__}: {cause}. "
            "If you have set sizes in `config`, check that they fit the defaults of the others, such as "
            "`num_key_value_heads`."
        ) from None
    finally:
        model.zero_grad()  # reversible layers fill `.grad` in any backward pass
        for module, was_training in modes.items():
            module.training = was_training


@contextmanager
def portable_attention(model: nn.Module) -> Iterator[None]:
    """Replace the attention kernels that need a GPU with ones that get the same arguments and run anywhere."""
    owners: list[Any] = [module for module in model.modules() if hasattr(type(module), "set_attn_implementation")]
    replaced = [
        (owner, owner.config._attn_implementation)
        for owner in owners
        if owner.config._attn_implementation == "flex_attention" or uses_flash_attention(owner.config)
    ]
    try:
        for owner, name in replaced:
            owner.config._attn_implementation_internal = "eager" if name == "flex_attention" else _flash_stand_in()
        yield
    finally:
        for owner, name in replaced:
            owner.config._attn_implementation_internal = name


def _flash_stand_in() -> str:
    from transformers import AttentionInterface

    AttentionInterface.register(_FLASH_STAND_IN, _attend_within_sequences)
    return _FLASH_STAND_IN


def _attend_within_sequences(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attend as flash attention does, which learns where a sequence ends from `cu_seq_lens_q` and not from a mask."""
    rows, _, length, _ = query.shape
    allowed = query.new_ones(rows, length, key.shape[2], dtype=torch.bool)
    if getattr(module, "is_causal", True):
        allowed = allowed.tril()
    boundaries = options.get("cu_seq_lens_q")
    if boundaries is not None:
        places = torch.arange(rows * length, device=query.device)
        sequence = torch.bucketize(places, boundaries, right=True).view(rows, length)
        allowed = allowed & (sequence[:, :, None] == sequence[:, None, :])
    output = nn.functional.scaled_dot_product_attention(
        query, key.to(query), value.to(query), allowed[:, None], scale=options.get("scaling"), enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


def token_outputs(model: Any, tokens: Tensor, **inputs: Any) -> Tensor:
    """Return the logits, or the last hidden states of a model without a head."""
    output = model(input_ids=tokens, use_cache=False, return_dict=True, **inputs)
    return output["logits"] if "logits" in output else output[0]


def half_depends_on_other(model: Any, half: int, **inputs: Any) -> bool:
    """Return whether the outputs of one half of a row, 0 or 1, depend on the tokens of the other half.

    The gradient tells, since it is zero behind a mask in any precision. The row is the second of its batch.
    """
    first, second = trial_tokens(model)[0, :2]
    tokens = torch.stack([first, second]).repeat_interleave(HALF).repeat(2, 1)
    other_token = first if half else second
    embeddings = model.get_input_embeddings()
    # Reformer has a backward pass only in training mode, in which reentrant checkpointing forbids `autograd.grad`.
    training = model.config.model_type == "reformer"
    lookups: list[tuple[Tensor, Tensor]] = []

    def record(_: nn.Module, arguments: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        lookups.append((arguments[0], embedded.detach().requires_grad_()))
        return lookups[-1][1].clone()

    with trial(model, training), torch.enable_grad(), embeddings.register_forward_hook(record):
        outputs = token_outputs(model, tokens, **inputs)[1].chunk(2)[half].float()
        objective = (outputs * torch.randn(outputs.shape).to(outputs)).sum()
        gradients = torch.autograd.grad(objective, [embedded for _, embedded in lookups], materialize_grads=True)
    for (ids, _), gradient in zip(lookups, gradients, strict=True):
        if gradient[ids == other_token].norm() > 1e-6 * gradient.norm():
            return True
    return False


def learning_modules(model: Any) -> set[str]:
    """Return the names of the modules that a pass on text calls, and whose output then gets a gradient."""
    probes: dict[str, Tensor] = {}

    def add_probe(name: str, _: nn.Module, __: Any, output: Any) -> Any:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return output
        return output + probes.setdefault(name, output.new_zeros((), requires_grad=True))

    with trial(model), torch.enable_grad(), ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(add_probe, name)))
        total = token_outputs(model, trial_tokens(model)).sum()
        gradients = torch.autograd.grad(total, list(probes.values()), allow_unused=True)
    return {name for name, gradient in zip(probes, gradients, strict=True) if gradient is not None}
