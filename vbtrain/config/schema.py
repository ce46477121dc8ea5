"""Define the sections of the config, from which docs/reference/keys.md is generated."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, PrivateAttr, field_validator, model_validator

from vbtrain.config.sync import AllReduceSync, Sync
from vbtrain.errors import InputError, suggest
from vbtrain.fields import MAX_PROCESSES, ON_OR_OFF, Auto, Count, Positive, Section, Texts, Whole, values_of
from vbtrain.options.batch import SHAPES, SOURCES, Batch
from vbtrain.options.engine import BatchOptions, EngineOptions, LogOptions, ModelOptions, RunOptions, UpdateOptions
from vbtrain.options.model import Model
from vbtrain.redaction import Key, hide_secrets
from vbtrain.schedule.config import EPOCH_ENDS
from vbtrain.schedule.options import RateOptions
from vbtrain.schedule.rules import RULES
from vbtrain.schedule.skips import parse_pairs
from vbtrain.trainer.options import CheckpointOptions, EvalOptions, MaxLoss
from vbtrain.trainer.trackers.base import MlflowOptions, WandbOptions
from vbtrain.variables import escape, map_texts, value_at

BUILT_IN_CALLBACKS = {"ema": "EMA", "early-stop": "EarlyStop", "profile": "Profile", "rollback": "Rollback"}


class Data(Section):
    """The data set, and how it is loaded. `data: digits` is short for `data: {name: digits}`."""

    name: str
    """A built-in data set, or your own `file.py:function` or `module:function`."""
    args: dict[str, JsonValue] = {}
    """The keyword arguments of the data set's function."""
    collate: str | None = None
    """Your own `file.py:function`, which turns a list of samples into a batch. By default torch's does."""
    shuffle: bool = True
    """Whether each epoch has a new random order. If not, the samples come in the order of their indices."""
    epoch_end: Literal[EPOCH_ENDS] = "carry"  # type: ignore[valid-type]
    """What happens when an epoch has too few samples left for a step. With `carry`, the step fills up from the next
    epoch. With `drop`, those samples go unused. With `keep`, they make a smaller step, as in a `DataLoader`.
    """
    loaders: Whole = Field(0, le=MAX_PROCESSES)
    """The number of processes that prefetch data for each worker, at most 1,024. A stream uses at most one. Each opens
    the data set's files anew, so a data set that holds a socket or a pipe is refused.
    """
    weights: str | None = None
    """Draws samples in proportion to weights. `balanced` draws every class equally often, and your own
    `file.py:function` takes the data set and returns a weight for each sample.
    """
    skip: Annotated[list[list[int]], BeforeValidator(parse_pairs)] = []
    """Ranges of positions in the stream of samples that are not trained on, like `[[4000, 6000]]`. `vbtrain show`
    prints a step's positions. Each range excludes its end.
    """


class Group(Section):
    """A list of parameter groups with their own settings. A group's other keys, such as `lr`, go to its optimizer."""

    model_config = ConfigDict(extra="allow")
    match: Texts
    """Patterns of the group's parameters. A parameter belongs to the first group that matches it."""
    name: str | None = None
    """Another optimizer for this group. It takes none of the first optimizer's arguments."""
    rule: Literal[tuple(RULES)] | None = None  # type: ignore[valid-type]
    """Another learning-rate rule for this group. By default it is `lr.rule`."""


class Optimizer(Section, UpdateOptions):
    """The optimizer. Any other key, such as `momentum` or `weight_decay`, is passed to it as an argument."""

    model_config = ConfigDict(extra="allow")
    name: str = "sgd"
    """An optimizer of torch.optim other than LBFGS and SparseAdam, in any case, or your own `file.py:function` or
    class. `muon` also brings an AdamW for the parameters that are not hidden matrices.
    """
    lr: Positive | None = None
    """The learning rate at the batch size `lr.reference_batch`. By default it is the optimizer's own default."""
    no_decay: Texts = []
    """Patterns of the parameters that get no weight decay."""
    groups: list[Group] = []


class Rate(Section, RateOptions):
    """The learning rate's schedule, and how the rate scales with the batch size."""


class Log(Section, LogOptions):
    """What is logged, and to which trackers."""

    tensorboard: bool = False
    """Whether to log to `tensorboard/` in the run folder. It needs the extra `tensorboard`."""
    wandb: Annotated[WandbOptions | None, ON_OR_OFF] = None
    mlflow: Annotated[MlflowOptions | None, ON_OR_OFF] = None


class CallbackChoice(Section):
    """A list of callbacks, which are called in its order."""

    name: str
    """`ema`, `early-stop`, `profile`, `rollback`, or your own class or function as `file.py:name` or `module:name`."""
    args: dict[str, JsonValue] = {}
    """The callback's keyword arguments."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if ":" not in name and name not in BUILT_IN_CALLBACKS:
            raise InputError(f"'{name}' is not known. {suggest(name, BUILT_IN_CALLBACKS)} Your own is file.py:Class.")
        return name


class Config(Section, RunOptions):
    """A run. Only `model`, `data` and `batch` are required, and `stop` if the batch sizes never end."""

    output: str | None = None
    """The run folder, or its URL in a bucket. By default it is `runs/<config name>-<date and time>`. An existing run is
    never overwritten.
    """
    workers: Count | None = Field(None, le=MAX_PROCESSES)
    """The number of training processes on this host, at most 1,024. By default there is one for each GPU, or else one.
    Under torchrun, torchrun decides.
    """
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    """Where the model runs. `auto` takes GPUs if there are any, and otherwise the CPU."""
    compile: bool = False
    """Whether to compile the model and the loss with `torch.compile`."""
    graphs: Auto | bool = False
    """Whether to replay micro-batches as CUDA graphs. `auto` does so if the model and the loss are built in."""
    restarts: Whole = 5
    """How many times killed or hung workers are replaced while the run makes no progress."""
    loss: str = "cross-entropy"
    """`cross-entropy`, or your own `file.py:function`, which returns the sum of the losses and their count."""
    max_loss: MaxLoss = "auto"
    """The run fails if its loss stays above this number. `auto` compares the loss with its value at the start, and
    `false` accepts any finite loss.
    """
    metrics: str | None = None
    """Your own `file.py:function`, which returns a dictionary of torchmetrics for evaluations."""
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
