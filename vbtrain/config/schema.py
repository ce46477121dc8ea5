"""Define the sections of the config, which docs/config.md describes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, PrivateAttr, field_validator, model_validator

from vbtrain.config.sync import AllReduceSync, Sync
from vbtrain.errors import InputError, suggest
from vbtrain.fields import MAX_PROCESSES, ON_OR_OFF, Auto, Count, Positive, Section, Texts, Whole, values_of
from vbtrain.options.batch import SHAPES, SOURCES, Batch
from vbtrain.options.engine import BatchOptions, EngineOptions, LogOptions, ModelOptions, RunOptions, UpdateOptions
from vbtrain.options.model import Model
from vbtrain.redaction import Key, hide_secrets
from vbtrain.schedule.config import EPOCH_ENDS, RateOptions
from vbtrain.schedule.rules import RULES
from vbtrain.schedule.skips import parse_pairs
from vbtrain.trainer.options import CheckpointOptions, EvalOptions, MaxLoss
from vbtrain.trainer.trackers.base import MlflowOptions, WandbOptions
from vbtrain.variables import escape, map_texts, value_at

BUILT_IN_CALLBACKS = {"ema": "EMA", "early-stop": "EarlyStop", "profile": "Profile", "rollback": "Rollback"}


class Data(Section):
    """The data set, and how it is loaded."""

    name: str
    """Built in, file.py:function or module:function."""
    args: dict[str, JsonValue] = {}
    collate: str | None = None
    """A function from a list of samples to a batch."""
    shuffle: bool = True
    epoch_end: Literal[EPOCH_ENDS] = "carry"  # type: ignore[valid-type]
    loaders: Whole = Field(0, le=MAX_PROCESSES)
    """Loader processes per worker."""
    weights: str | None = None
    """Draw samples in proportion to weights: balanced, or a function from the data set to those."""
    skip: Annotated[list[list[int]], BeforeValidator(parse_pairs)] = []
    """Pairs of positions in the stream of samples, as `vbtrain show` prints them. The end is excluded."""


class Group(Section):
    """A group of parameters with its own optimizer arguments, or its own optimizer."""

    model_config = ConfigDict(extra="allow")
    match: Texts
    name: str | None = None
    """Another optimizer, which takes none of the first one's arguments."""
    rule: Literal[tuple(RULES)] | None = None  # type: ignore[valid-type]
    """Default: lr.rule."""


class Optimizer(Section, UpdateOptions):
    """The optimizer. Any other key is passed to it as an argument, under its torch name."""

    model_config = ConfigDict(extra="allow")
    name: str = "sgd"
    lr: Positive | None = None
    """The learning rate at the batch size lr.reference_batch."""
    no_decay: Texts = []
    groups: list[Group] = []


class Rate(Section, RateOptions):
    """The learning rate's schedule, and how the rate scales with the batch size."""


class Log(Section, LogOptions):
    """What is logged, and to which trackers."""

    tensorboard: bool = False
    wandb: Annotated[WandbOptions | None, ON_OR_OFF] = None
    mlflow: Annotated[MlflowOptions | None, ON_OR_OFF] = None


class CallbackChoice(Section):
    """A callback and its arguments."""

    name: str
    """ema, early-stop, profile, rollback, file.py:function or module:function."""
    args: dict[str, JsonValue] = {}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if ":" not in name and name not in BUILT_IN_CALLBACKS:
            raise InputError(f"'{name}' is not known. {suggest(name, BUILT_IN_CALLBACKS)} Your own is file.py:Class.")
        return name


class Config(Section, RunOptions):
    """A vbtrain run."""

    output: str | None = None
    """Default: runs/<config name>-<date and time>."""
    workers: Count | None = Field(None, le=MAX_PROCESSES)
    """Processes on this host. Default: one per GPU, else 1."""
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    compile: bool = False
    graphs: Auto | bool = False
    """CUDA graphs. auto: for a built-in model and loss."""
    restarts: Whole = 5
    """How many times killed or hung workers are replaced while the run makes no progress."""
    loss: str = "cross-entropy"
    max_loss: MaxLoss = "auto"
    """The run fails if its loss stays above this. auto: judged against the loss at the start. false: never."""
    metrics: str | None = None
    """A function that returns torchmetrics by name."""
    model: Model
    data: Data
    batch: Batch
    optimizer: Optimizer = Optimizer()
    lr: Rate = Rate()
    sync: Sync = AllReduceSync()
    checkpoint: CheckpointOptions = CheckpointOptions()
    eval: EvalOptions = EvalOptions()
    log: Log = Log()
    callbacks: list[CallbackChoice] = []
    # For each key that names an environment variable: the text as it was written, and the value that it gave.
    _variables: dict[Key, tuple[str, Any]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _fill_trace_end(self) -> Self:
        if self.batch.trace_end is None:
            self.batch.trace_end = SHAPES.get(self.batch.source, "stop") if self.stop else "stop"  # type: ignore[assignment]
        return self

    def engine_options(self) -> EngineOptions:
        """Collect the engine's options from the sections that declare them."""
        return EngineOptions(
            **values_of(self, RunOptions),
            **values_of(self.batch, BatchOptions),
            **values_of(self.optimizer, UpdateOptions),
            **values_of(self.lr, RateOptions),
            **values_of(self.model, ModelOptions),
            **values_of(self.log, LogOptions),
            save_frozen=not self.model.lora if self.model.save_frozen is None else self.model.save_frozen,
            model_shards=self.model.shards,
            model_units=self.model.units,
        )

    def remember_variables(self, written: dict[str, Any]) -> None:
        """Note where `written`, from which this config was made, names environment variables."""
        values = self.model_dump(mode="json")

        def note(text: str, key: Key) -> None:
            if "${" in text and (value := value_at(values, key)) is not None:
                self._variables[key] = (text, value)

        map_texts(written, note)

    def values(self) -> dict[str, Any]:
        """Return every key with its value, without `output` and the batch sources that are not in use."""
        plain = self.model_dump(mode="json", exclude={"output"})
        plain["batch"] = {
            key: value for key, value in plain["batch"].items() if value is not None or key not in SOURCES
        }
        for section, key in (("optimizer", "name"), ("batch", self.batch.source), ("sync", "backend")):
            plain[section] = {key: None} | plain[section]  # put the key that selects the kind of section first
        return plain

    def to_plain(self) -> dict[str, Any]:
        """Return `values` in the form that may be saved: with variables unexpanded, and without secrets."""
        values = self.values()
        plain = map_texts(values, lambda text, _: escape(text))
        for key, (text, value) in self._variables.items():
            if value_at(values, key) == value:  # otherwise it has been changed since
                value_at(plain, key[:-1])[key[-1]] = text
        return hide_secrets(plain)
