"""The config, as docs/config.md describes it."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from vbtrain.config.batch import SHAPES, SOURCES, Batch
from vbtrain.config.sync import AllReduceSync, Sync
from vbtrain.fields import (
    Auto,
    Count,
    Dtype,
    Interval,
    Length,
    LengthOrZero,
    Positive,
    Section,
    Texts,
    Whole,
    default,
)


class Model(Section):
    name: str
    """Built in, a torchvision name, file.py:function or module:function."""
    args: dict[str, JsonValue] = {}
    weights: str | None = None
    """A safetensors file to start from."""
    freeze: Texts = []
    """Patterns of parameter names."""
    channels_last: Auto | bool = "auto"


class Data(Section):
    name: str
    """Built in, file.py:function or module:function."""
    args: dict[str, JsonValue] = {}
    collate: str | None = None
    """A function from a list of samples to a batch."""
    shuffle: bool = True
    epoch_end: Literal["carry", "drop"] = "carry"
    loaders: Whole = 0
    """Loader processes per worker."""


class Group(Section):
    """Parameters with their own optimizer arguments."""

    model_config = ConfigDict(extra="allow")
    match: Texts


class Optimizer(Section):
    """Any other key is an argument of the optimizer, under its torch name."""

    model_config = ConfigDict(extra="allow")
    name: str = "sgd"
    lr: Positive | None = None
    """Valid at lr.reference_batch."""
    clip_norm: Positive | None = None
    no_decay: Texts = []
    groups: list[Group] = []
    shards: Literal["auto", "all"] | Count = "auto"
    state_dtype: Dtype = "fp32"
    gradient_dtype: Dtype = "fp32"
    parameter_dtype: Dtype = "fp32"
    keep_fp32: Texts = []
    no_overlap: Texts = []


class Rate(Section):
    rule: Literal["constant", "linear", "root", "linear-momentum", "adascale", "adam"] = "root"
    reference_batch: Count | None = None
    """Default: the first batch."""
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    warmup: LengthOrZero = default("0 steps")
    milestones: list[Length] = []
    factor: Positive = 0.1
    clock: Literal["auto", "samples"] = "auto"


class Checkpoint(Section):
    every: Interval = default("10 minutes")
    keep: Count = 3
    best: str | None = None
    """A validation metric, such as val_loss, whose best checkpoint is kept."""
    best_is: Literal["auto", "min", "max"] = "auto"
    """auto: max for a name with `accuracy` in it, else min."""


class Eval(Section):
    every: Interval = default("1 epoch")


class Log(Section):
    noise_scale: bool = False
    tensorboard: bool = False


class Config(Section):
    """A vbtrain run."""

    seed: Whole = 0
    output: str | None = None
    """Default: runs/<config name>-<date and time>."""
    workers: Count | None = Field(None, le=1024)
    """Processes on this host. Default: one per GPU, else 1."""
    threads: Auto | Count = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Dtype = "fp32"
    exact: bool = False
    """The same bits on any number of workers."""
    compile: bool = False
    restarts: Whole = 5
    """How often killed or frozen workers are replaced."""
    stop: Length | None = None
    """Default: the end of the trace."""
    loss: str = "cross-entropy"
    model: Model
    data: Data
    batch: Batch
    optimizer: Optimizer = Optimizer()
    lr: Rate = Rate()
    sync: Sync = AllReduceSync()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()

    @model_validator(mode="after")
    def _fill_trace_end(self) -> Self:
        if self.batch.trace_end is None:
            self.batch.trace_end = SHAPES.get(self.batch.source, "stop") if self.stop else "stop"  # type: ignore[assignment]
        return self

    def to_plain(self) -> dict[str, Any]:
        """Every key with its value, without `output` and the batch sources that are not in use."""
        plain = self.model_dump(mode="json", exclude={"output"})
        plain["batch"] = {
            key: value for key, value in plain["batch"].items() if value is not None or key not in SOURCES
        }
        return plain
