"""Build the model that a config names."""

import logging
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from vbtrain.buckets.cache import fetch_file
from vbtrain.checkpoint.tensorfile import TensorFile
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches, Collate
from vbtrain.devices.base import seed_host
from vbtrain.dtypes import dtype_name, low_precision_dtype
from vbtrain.errors import InputError
from vbtrain.names import matching, unwrapped
from vbtrain.params.blocks import find_blocks, recompute
from vbtrain.params.model_buffers import find_buffers
from vbtrain.run.tokenizer import added_token_ids, build_tokenizer, end_token_ids, tokenizer_name
from vbtrain.schedule.order import derive_seed
from vbtrain.tasks import data, models
from vbtrain.tasks.lm.corpus import Corpora
from vbtrain.tasks.lm.embeddings import grow_embeddings, has_untrained_rows, require_trained_embeddings, with_mean_rows
from vbtrain.tasks.lm.experts import autocast_experts
from vbtrain.tasks.lm.masks import build_masks_without_waiting
from vbtrain.tasks.lm.model import causal_lm, check_fit
from vbtrain.tasks.lm.next_token import add_token_losses
from vbtrain.tasks.lm.packed_attention import keep_documents_apart, with_attention_arguments
from vbtrain.tasks.lm.tokenizer import template_tokens
from vbtrain.tasks.lm.trials import find_student, is_text_model, learning_modules, text_models, uses_flash_attention
from vbtrain.tasks.lora import add_lora, freeze_base
from vbtrain.usercode import call_builtin, check_arguments, load_function

log = logging.getLogger(__name__)


def build_model(
    config: Config, locations: ConfigLocations, train: Any, collate: Collate | None, weightless: bool = False
) -> nn.Module:
    """Build the model as it is trained: with its adapter and activation checkpointing, and checked on the data."""
    section = config.model
    model = build_base(config, locations, train, collate, weightless)
    if section.lora:
        add_adapter(model, config, locations)
    if (student := find_student(model)) is not None:
        student.train()  # `from_pretrained` leaves it in evaluation mode, in which the teacher stays
    packed = getattr(train, "packed", False)
    with locations.errors_at("model"):
        if section.name == "causal-lm":
            check_fit(model, train, config.precision, config.exact)
            build_masks_without_waiting(model, packed)
        if packed:
            keep_documents_apart(model)
        if section.name == "causal-lm" and config.loss == "cross-entropy":
            add_token_losses(model)
            if isinstance(train, Corpora):
                train.finish_batch = partial(with_attention_arguments, flash=uses_flash_attention(model.config))
    with locations.errors_at("model.units"):
        if section.units and section.shards == 1:
            log.info("`model.units` takes effect with `model.shards`.")
        find_blocks(model, section.units)
    with locations.errors_at("model.buffers"):
        find_buffers(model, section.buffers)
    if section.recompute:
        with locations.errors_at("model.recompute"):
            recompute(model, [] if section.recompute is True else section.recompute)
    return model


def add_adapter(model: nn.Module, config: Config, locations: ConfigLocations) -> Any:
    """Add the config's LoRA adapter to a model from `build_base`. Returns peft's config."""
    assert config.model.lora
    with locations.errors_at("model.lora"):
        learning = modules_that_learn(model, config)
        seed = derive_seed("adapter", config.seed)
        frozen_dtype = low_precision_dtype(config.model.frozen_dtype) or torch.float32
        return add_lora(model, config.model.lora, seed, _tokens_to_learn(model, config), learning, frozen_dtype)


def modules_that_learn(model: Any, config: Config) -> set[str] | None:
    """Return the names of the modules that get a gradient from text, or None for a model whose inputs are not known."""
    if config.model.name != "causal-lm" or model.device.type == "meta":
        return None
    try:
        return learning_modules(model)
    except InputError:  # such as Reformer, which has no backward pass in evaluation mode
        return None


def _tokens_to_learn(model: nn.Module, config: Config) -> list[int]:
    """Return the tokens whose embeddings a LoRA run trains, as an adapter cannot tell their untrained rows apart."""
    tokens = added_token_ids(config)
    assert config.model.lora
    if config.data.name != "chat" or not (config.model.lora.template_tokens and is_text_model(model)):
        return tokens
    tokenizer: Any = build_tokenizer(config)
    ends = end_token_ids(config)
    # Many base models come with a template whose tokens they have never seen.
    if config.data.args.get("chat_template") or has_untrained_rows(model, ends):
        tokens += ends + tokenizer.convert_tokens_to_ids([token.content for token in template_tokens(tokenizer)])
    return sorted(set(tokens))


def build_base(
    config: Config,
    locations: ConfigLocations,
    train: Any = None,
    collate: Collate | None = None,
    weightless: bool = False,
) -> nn.Module:
    """Build the model with its initial weights, frozen and cast as the config says, and without any adapter."""
    section = config.model
    model = None
    # The weights of a model that is to be sharded stay in their mapped file, and are cast as each unit is sharded.
    mapped = section.shards != 1 and not weightless
    with locations.errors_at("model"):
        if weightless or (mapped and section.weights):
            # Some constructors, such as `from_pretrained`, fail without real parameters.
            with suppress(NotImplementedError, RuntimeError, TypeError), _parameters_on_meta():
                model = _construct(config, train, collate, weightless=True)
        model = _construct(config, train, collate) if model is None else model
        autocast_experts(model)
    vocabulary = len(build_tokenizer(config) or ()) if added_token_ids(config) else 0
    if vocabulary:
        for module in text_models(model):  # a teacher gets the added tokens too
            grow_embeddings(module, vocabulary)
    _freeze(model, config, locations)
    if vocabulary and not section.lora and is_text_model(model):
        with locations.errors_at("model.freeze"):
            require_trained_embeddings(model)
    if section.weights and not weightless:
        if not mapped:
            _cast_parameters(model, config)
        with locations.errors_at("model.weights"):
            _load_weights(model, section.weights, mapped=mapped, vocabulary=vocabulary)
    if not mapped:
        _cast_parameters(model, config)
    return model.to("meta") if weightless else model


def _freeze(model: nn.Module, config: Config, locations: ConfigLocations) -> None:
    if config.model.lora:
        with locations.errors_at("model.lora"):
            freeze_base(model, config.model.lora)
    with locations.errors_at("model.freeze"):
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in matching(parameters, config.model.freeze, "freeze"):
            parameters[name].requires_grad_(False)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Move new parameters to the meta device. Buffers keep their values, as a file of weights may lack them."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _construct(config: Config, train: Any, collate: Collate | None, weightless: bool = False) -> nn.Module:
    name = config.model.name
    arguments = dict(config.model.args)
    if ":" in name:
        function = load_function(name)
        check_arguments(function, 0, arguments)
        seed_host(derive_seed("weights", config.seed))
        model = function(**arguments)
        if not isinstance(model, nn.Module):
            raise InputError(f"the function returned a {type(model).__name__}, not a torch.nn.Module.")
        return model.train() if not model.training else model
    if name == "causal-lm":
        seed_host(derive_seed("weights", config.seed))
        return call_builtin(causal_lm, tokenizer_name(config), weightless, **arguments)
    sample = Batches(train, config.seed, False, collate)[range(1)]
    if not (isinstance(sample, list | tuple) and len(sample) == 2 and isinstance(sample[0], torch.Tensor)):
        raise InputError("this model needs (inputs, target) samples. For others, use causal-lm or file.py:function.")
    classes = arguments.pop("classes", None) or arguments.pop("num_classes", None) or data.count_classes(train)
    if not isinstance(classes, int) or classes < 1:
        raise InputError("cannot tell how many classes the data has. Give their number as model.args.classes.")
    seed_host(derive_seed("weights", config.seed))
    return models.build_model(name, tuple(sample[0].shape[1:]), classes, arguments)


def _cast_parameters(model: nn.Module, config: Config) -> None:
    """Cast frozen matrices to `frozen_dtype`, as autocast would in each pass, and the other parameters to float32."""
    if not (dtype := low_precision_dtype(config.model.frozen_dtype)):
        return _cast_to_float32(model, config.precision)
    for each in model.parameters():
        if each.is_floating_point() and not nn.parameter.is_lazy(each):
            each.data = each.data.to(torch.float32 if each.requires_grad or each.dim() < 2 else dtype)


def _cast_to_float32(model: nn.Module, precision: str) -> None:
    """Undo the 16-bit type that `from_pretrained` takes from a file, since small updates would be lost in it."""
    if narrow := {each.dtype for each in model.parameters()} & {torch.bfloat16, torch.float16}:
        name = dtype_name(narrow.pop())
        hint = f" To compute in {name}, set `precision: {name}`." if precision == "fp32" else ""
        log.info(f"The model's {name} weights are trained and saved as float32.{hint}")
        model.float()


def _load_weights(model: nn.Module, path: str, mapped: bool, vocabulary: int) -> None:
    """Load a safetensors file. If tokens were added, `vocabulary` is the number of all, and the file may have fewer."""
    try:
        tensors = TensorFile(fetch_file(path)).tensors()
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None
    current = model.state_dict(keep_vars=True)
    keys = dict(zip(_unwrapped_names(current), current, strict=True))
    tensors = {
        keys.get(bare, name): each
        for bare, (name, each) in zip(_unwrapped_names(tensors), tensors.items(), strict=True)
    }
    for name in tensors.keys() & current.keys():
        if vocabulary and current[name].shape[:1] == (vocabulary,):
            tensors[name] = with_mean_rows(tensors[name], vocabulary)
    has_empty_buffers = any(not each.numel() for each in model.buffers())  # as observers do, which resize on loading
    resizable = {name for name, _ in model.named_buffers() if has_empty_buffers}
    given = {id(current[name]) for name in tensors if name in current}  # tied weights need only one of their names
    problems = {
        "lacks": [
            name for name, value in current.items() if id(value) not in given and "num_batches_tracked" not in name
        ],
        "has unknown": [name for name in tensors if name not in current],
        "has another shape for": [
            name
            for name in tensors
            if name in current and name not in resizable and current[name].shape != tensors[name].shape
        ],
    }
    if found := [f"{kind} {', '.join(names[:5])}" for kind, names in problems.items() if names]:
        raise InputError(f"{path} does not fit the model: it {'; it '.join(found)}.")
    for name in [name for name in tensors if mapped and isinstance(current[name], nn.Parameter)]:
        torch.utils.swap_tensors(current[name], nn.Parameter(tensors.pop(name), current[name].requires_grad))
    values: Any = OrderedDict(tensors)
    values._metadata = getattr(current, "_metadata", None)  # noqa: SLF001 (the modules' versions)
    model.load_state_dict(values, strict=False)


def _unwrapped_names(names: Collection[str]) -> list[str]:
    """Return the names without what torch.compile, activation checkpointing and DistributedDataParallel add."""
    plain = list(map(unwrapped, names))
    return [name.removeprefix("module.") for name in plain] if all(n.startswith("module.") for n in plain) else plain
