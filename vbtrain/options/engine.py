"""Declare the engine's options, grouped by the config's sections. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from vbtrain.dtypes import dtype_name, low_precision_dtype
from vbtrain.errors import InputError, refuse, require_choice
from vbtrain.fields import Auto, Count, Dtype, Length, Positive, SizeOrAuto, Texts, Threads, Whole, default, values_of
from vbtrain.options.micro import DEFAULT_MICRO, MicroChoice
from vbtrain.requirements import Requirements
from vbtrain.schedule.adaptive import Adaptive, Timed
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.options import RateOptions
from vbtrain.schedule.plan import micro_batch_sizes
from vbtrain.schedule.sources import BatchSizeSource
from vbtrain.sizes import MAX_BATCH, Tokens, parse_size, plain_size

# The keys of `batch` that concern micro-batches, whatever the source of sizes.
MICRO_BATCH_KEYS = ("micro", "shapes", "loss_per_micro")


@dataclass(kw_only=True)
class RunOptions:
    """The engine's options at the top level of the config."""

    seed: Whole = 0
    """The seed of the initial weights, the order of the samples, augmentation and dropout."""
    threads: Auto | Threads = "auto"
    """The number of CPU threads in each worker. `auto` divides the cores among the workers, and is 1 in exact mode."""
    precision: Dtype = "fp32"
    """The type in which the forward pass computes: `fp32`, or under autocast `bf16` or `fp16`. Weights and gradient
    sums stay in float32.
    """
    exact: bool = False
    """Whether the weights must have the same bits on any number of workers, and after any crash."""
    triton: bool = False
    """Whether exact mode adds up its integer gradients in a Triton kernel. It needs a CUDA GPU."""
    stop: Length | None = None
    """The length of the run, as a duration. By default the run ends with its trace. A trace that ends sooner than
    `stop` ends the run, with a warning.
    """


@dataclass(kw_only=True)
class BatchOptions:
    """The engine's options in the `batch` section."""

    micro: SizeOrAuto = default("auto")
    """The most samples, or tokens, in one forward pass, also in evaluation. `auto` takes as many as fit in memory, and
    is 32 in exact mode.
    """
    shapes: Literal["any", "few"] = "any"
    """With `few`, batches are cut into micro-batches of few distinct sizes, so that compiled code is reused."""
    loss_per_micro: bool = False
    """Whether to accept a loss that does not add up over samples, and let it see one micro-batch at a time."""
    trace_end: Literal["stop", "hold", "repeat"] | None = None
    """What happens when the batch sizes run out before `stop`. By default a trace file stops the run, `sawtooth` and
    `spike` repeat, and the other shapes hold their last size.
    """


@dataclass(kw_only=True)
class UpdateOptions:
    """The engine's options in the `optimizer` section."""

    clip_norm: Positive | None = None
    """If set, the step's gradient is clipped to this global norm."""
    shards: Literal["auto", "all"] | Count = "auto"
    """The number of workers that divide the optimizer's state among them, or `all`. `auto` shards it within each host
    on CPUs, and not at all on GPUs.
    """
    state_dtype: Dtype = "fp32"
    """The type in which the optimizer's moments are stored: `fp32`, `bf16` or `fp16`."""
    gradient_dtype: Dtype = "fp32"
    """The type in which gradients are sent to other workers: `fp32`, `bf16` or `fp16`."""
    parameter_dtype: Dtype = "fp32"
    """The type in which updated weights are gathered from the optimizer's shards: `fp32`, `bf16` or `fp16`."""
    keep_fp32: Texts = default(())
    """Patterns of the parameters to which `state_dtype`, `gradient_dtype` and `parameter_dtype` do not apply."""
    no_overlap: Texts = default(())
    """Patterns of the parameters that are never sent while a forward or backward pass runs."""


BufferRule = Literal["mean", "sum", "min", "max", "first"]
BufferRules = Annotated[dict[str, BufferRule], BeforeValidator(lambda value: value or {})]


@dataclass(kw_only=True)
class ModelOptions:
    """The engine's options in the `model` section."""

    buffers: BufferRules = default(())
    """A mapping from patterns of buffers to the rule that merges the micro-batches' changes to them: `mean`, `sum`,
    `min`, `max` or `first`. The Trainer finds the rule of any other buffer by trial passes.
    """
    batch_norm: Literal["micro", "batch"] = "micro"
    """Whether BatchNorm takes its statistics from one micro-batch, or from the whole batch on all workers."""


@dataclass(kw_only=True)
class LogOptions:
    """The engine's options in the `log` section."""

    noise_scale: bool = False
    """Whether to measure and log the gradient noise scale, even if neither the rule nor the batch needs it."""


@dataclass(kw_only=True)
class EngineOptions(RunOptions, BatchOptions, UpdateOptions, RateOptions, ModelOptions, LogOptions):
    """All of the engine's options. They are validated on construction."""

    model_shards: Literal["all"] | int = 1
    model_units: Sequence[str] = ()
    # A model that is to be sharded may arrive on the host and in 16 bits. These two give the device of its shards
    # and the dtype of the frozen ones.
    device: Any = None
    frozen_dtype: Any = None
    save_frozen: bool = True  # if False, checkpoints and model files leave frozen parameters out
    # `micro` is a number from construction on. Under `auto` it is the default, until the Trainer or a checkpoint
    # supplies a choice.
    micro_is_auto: bool = False
    micro_choice: MicroChoice | None = None

    def __post_init__(self) -> None:
        if str(self.micro) == "auto":
            self.micro = DEFAULT_MICRO
            self.micro_is_auto = not self.exact  # the bits of an exact run must not depend on the machine
        self.micro = parse_size(self.micro)
        if isinstance(self.micro, Tokens) and self.shapes == "few":
            raise InputError(
                "`shapes: few` is for a `micro` in samples. Give `micro` in samples, or remove `shapes` and pack the "
                "data into rows of one length."
            )
        if not isinstance(self.micro, int) or self.micro < 1:
            raise InputError(f"`micro` is 'auto' or a positive whole number, not {self.micro!r}.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise InputError(f"`clip_norm` is a positive number or None, not {self.clip_norm!r}.")
        if self.shards not in ("auto", "all") and not (isinstance(self.shards, int) and self.shards > 0):
            raise InputError(f"`shards` is 'auto', 'all' or a positive whole number, not {self.shards!r}.")
        require_choice("`shapes`", self.shapes, ("any", "few"))
        require_choice("`batch_norm`", self.batch_norm, ("micro", "batch"))
        if self.triton and not self.exact:
            raise InputError("`triton` speeds up the sums of `exact`, and has no use without it. Remove it.")
        self._check_model_shards()
        self.buffers = self.buffers or {}
        if not isinstance(self.buffers, Mapping):
            raise InputError(
                f"`buffers` maps patterns to rules, like {{'*.count': 'sum'}}, and is not {self.buffers!r}."
            )
        for rule in self.buffers.values():
            require_choice("rule for buffers", rule, get_args(BufferRule))
        if self.exact and dtype_name(self.gradient_dtype) != "fp32":
            raise InputError(
                "`exact` sums the gradients as integers, which a 16-bit `gradient_dtype` would round. Drop one of them."
            )

    def _check_model_shards(self) -> None:
        if self.model_shards != "all" and not (isinstance(self.model_shards, int) and self.model_shards > 0):
            raise InputError(f"`model_shards` is 'all' or a positive whole number, not {self.model_shards!r}.")
        if self.model_shards == 1:
            if self.device or self.frozen_dtype:
                raise InputError("`device` and `frozen_dtype` are for `model_shards`. Move or cast the model yourself.")
            return
        unsupported = {
            "optimizer.shards": self.shards != "auto",
            "parameter_dtype": dtype_name(self.parameter_dtype) != "fp32",
            "no_overlap": self.no_overlap,
            "triton": self.triton,
        }
        refuse("A sharded model has its own way to update and exchange weights. Remove `{}`.", unsupported)

    def adopt_micro(self, choice: MicroChoice) -> None:
        """Take this choice for `micro: auto`. If the user has given another size, that stays."""
        if self.micro_is_auto or plain_size(self.micro) == choice.size:
            self.micro = parse_size(choice.size)
            self.micro_choice = choice

    @property
    def takes_share_whole(self) -> bool:
        """Whether nothing limits a pass, as under `micro: auto` in the user's own loop or with `batch_norm: batch`."""
        return self.micro_is_auto and (self.micro_choice is None or self.batch_norm == "batch") and self.shapes == "any"

    @property
    def evaluation_micro(self) -> int:
        return parse_size(self.micro_choice.evaluation) if self.micro_choice else self.micro

    def cut(self, batch: int, workers: int, noise: bool) -> list[int]:
        """Return the sizes of the micro-batches into which a batch is split."""
        micro = MAX_BATCH if self.takes_share_whole else self.micro
        return micro_batch_sizes(batch, micro, workers, exact=self.exact, noise=noise, few=self.shapes == "few")

    def micro_has_unit_of(self, batches: BatchSizeSource) -> bool:
        """Return whether `micro` and the batch sizes have the same unit, samples or tokens."""
        return isinstance(self.micro, Tokens) == batches.in_tokens

    def schedule_config(self, batches: BatchSizeSource) -> ScheduleConfig:
        return ScheduleConfig(batches, self.stop, **values_of(self, RateOptions))

    def requirements(self, batches: BatchSizeSource) -> Requirements:
        """Return what these options and this source of batch sizes require of the backend."""
        if (
            isinstance(batches, Adaptive)
            and self.exact
            and self.micro_has_unit_of(batches)
            and batches.min <= self.micro
        ):
            raise InputError(
                "An adaptive batch measures the gradient noise between micro-batches, and exact mode splits only a "
                f"batch that is larger than `micro`. Set `micro` below the smallest batch, {batches.min}."
            )
        return Requirements(
            self.shards,
            self.model_shards,
            exact=self.exact,
            triton=self.triton,
            fp16=dtype_name(self.precision) == "fp16",
            noise=self.measures_noise(batches),
            timed=isinstance(batches, Timed),
            buffer_rules=any(rule != "mean" for rule in self.buffers.values()),
            whole_batch_norm=self.batch_norm == "batch",
            gradient_dtype=low_precision_dtype(self.gradient_dtype),
            parameter_dtype=low_precision_dtype(self.parameter_dtype),
        )

    def measures_noise(self, batches: BatchSizeSource) -> bool:
        """Return whether the run needs the gradient noise scale."""
        return self.noise_scale or self.rule == "adascale" or isinstance(batches, Adaptive)

    def result_settings(self) -> dict[str, Any]:
        """Return the options that the result depends on, apart from those of the schedule."""
        types = ("precision", "state_dtype", "gradient_dtype", "parameter_dtype")
        return {
            "micro": "auto" if self.takes_share_whole else plain_size(self.micro),
            **{name: getattr(self, name) for name in ("shapes", "clip_norm", "seed", "exact", "noise_scale")},
            **{name: dtype_name(getattr(self, name)) for name in types},
            "keep_fp32": list(self.keep_fp32),
            "buffers": list(self.buffers.items()),
            "batch_norm": self.batch_norm,
        }
