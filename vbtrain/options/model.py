"""Define the config's `model` section."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, StrictBool

from vbtrain.fields import ON_OR_OFF, Auto, Count, Dtype, Positive, Section, Texts
from vbtrain.options.engine import ModelOptions


class Lora(Section):
    """The settings of the LoRA adapters."""

    rank: Count = 8
    alpha: Positive | None = None
    """Default: twice the rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    targets: Texts = []
    """Patterns of linear layers. Default: all but a language model's head."""
    exclude_modules: Texts = []
    """Patterns of linear layers that get no adapter."""
    experts: bool = True
    """Adapt the stacked weights of routed experts too."""
    template_tokens: bool = True
    """Train the embeddings of a chat template's tokens, if the template is new to the model."""
    modules_to_save: Texts | None = None
    """Patterns of modules that are trained in full. Default: a transformers model's head for a task."""
    # These go to peft's LoraConfig as they are.
    use_dora: bool = False
    use_rslora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: Literal[True, "gaussian"] = True
    """peft's other initializations need data, or rewrite the base model."""
    rank_pattern: dict[str, Count] = {}
    alpha_pattern: dict[str, Positive] = {}


class Model(Section, ModelOptions):
    """The model, and how it is loaded, frozen and sharded."""

    name: str
    """Built in, a torchvision name, file.py:function or module:function."""
    args: dict[str, JsonValue] = {}
    weights: str | None = None
    """A safetensors file to start from."""
    freeze: Texts = []
    """Patterns of parameter names."""
    channels_last: Auto | bool = "auto"
    lora: Annotated[Lora | None, ON_OR_OFF] = None
    recompute: StrictBool | Texts = False
    """Activation checkpointing, of the repeated blocks or of these modules."""
    save_frozen: bool | None = None
    """Whether checkpoints hold the frozen weights. Default: true, except with `lora`."""
    frozen_dtype: Dtype = "fp32"
    shards: Literal["all"] | Count = 1
    """Workers that share one copy of the model, through FSDP2."""
    units: Texts = []
    """Patterns of the modules whose weights are gathered together. Default: the repeated blocks."""
