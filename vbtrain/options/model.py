"""Define the config's `model` section."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, StrictBool

from vbtrain.fields import ON_OR_OFF, Auto, Count, Dtype, Positive, Section, Texts
from vbtrain.options.engine import ModelOptions


class Lora(Section):
    """LoRA adapters from peft, which are trained in place of the model's weights. `true` takes all the defaults."""

    rank: Count = 8
    """The rank of each adapter."""
    alpha: Positive | None = None
    """peft's `lora_alpha`. By default it is twice the rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """peft's `lora_dropout`."""
    targets: Texts = []
    """Patterns of the linear layers, and of routed experts' weights, that get an adapter. By default all do but a
    language model's head.
    """
    exclude_modules: Texts = []
    """Patterns of the layers and weights that get no adapter."""
    experts: bool = True
    """Whether routed experts get adapters. peft cannot adapt their stacked weights with `dropout`, `use_dora` or
    `lora_bias`.
    """
    template_tokens: bool = True
    """Whether to train the embeddings of a chat template's tokens, if the model has never learnt them."""
    modules_to_save: Texts | None = None
    """Patterns of the modules that are trained in full. By default that is the head of a transformers classifier."""
    use_dora: bool = False
    """Whether to use DoRA, which also learns the magnitude of each weight."""
    use_rslora: bool = False
    """Whether to scale each adapter by alpha / √rank, in place of alpha / rank."""
    lora_bias: bool = False
    """Whether each adapter has a bias."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's own biases are trained."""
    init_lora_weights: Literal[True, "gaussian"] = True
    """How the adapters are initialised. For a method that needs data or rewrites the base model, such as PiSSA, return
    a `PeftModel` from your own model function.
    """
    rank_pattern: dict[str, Count] = {}
    """Other ranks for some layers, as in peft's `LoraConfig`."""
    alpha_pattern: dict[str, Positive] = {}
    """Other alphas for some layers, as in peft's `LoraConfig`."""


class Model(Section, ModelOptions):
    """The model, and how it is loaded, frozen and sharded. `model: cnn` is short for `model: {name: cnn}`."""

    name: str
    """A built-in model, a torchvision classifier, or your own `file.py:function` or `module:function`."""
    args: dict[str, JsonValue] = {}
    """The keyword arguments of the model's function."""
    weights: str | None = None
    """A safetensors file with the weights to start from. It must fit the model."""
    freeze: Texts = []
    """Patterns of the parameters that are not trained."""
    channels_last: Auto | bool = "auto"
    """Whether to use the `channels_last` memory format. `auto` tries it on a model with 2-D convolutions, and on CUDA
    only in 16 bits. It gives up if a trial pass fails, or on a CPU if the convolutions' weights far outnumber their
    outputs.
    """
    lora: Annotated[Lora | None, ON_OR_OFF] = None
    recompute: StrictBool | Texts = False
    """Activation checkpointing. `true` applies it to the repeated blocks, and a list gives patterns of module names or
    classes.
    """
    save_frozen: bool | None = None
    """Whether checkpoints and `model.safetensors` hold the frozen weights. By default they do, except with `lora`."""
    frozen_dtype: Dtype = "fp32"
    """The type in which frozen matrices are stored. A 16-bit type must also be the run's `precision`."""
    shards: Literal["all"] | Count = 1
    """The number of workers that divide one copy of the weights, gradient and optimizer state among them, or `all`."""
    units: Texts = []
    """With `shards`: patterns of the modules whose weights are gathered together. By default they are the repeated
    blocks.
    """
