"""Define the `batch` section, which says where batch sizes come from."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.fields import Length, Positive, Section, Size
from vbtrain.options.engine import BatchOptions
from vbtrain.schedule import shapes
from vbtrain.schedule.adaptive import Adaptive, Given, PerWorker, Timed
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.sources import BatchSizeSource
from vbtrain.schedule.trace import Trace
from vbtrain.sizes import are_tokens


class Ramp(Section):
    """The batch size changes linearly from `start` to `end`."""

    start: Size
    """The first batch size."""
    end: Size
    """The last batch size."""
    over: Length
    """The duration of the change."""
    multiple: Size = 1
    """The sizes between the two ends are rounded to a multiple of this."""

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.ramp(self.start, self.end, self.over, self.multiple, data_info)


class Doubling(Section):
    """The batch size doubles from `start` until it reaches `end`."""

    start: Size
    """The first batch size."""
    end: Size
    """The largest batch size."""
    every: Length
    """The duration between two doublings."""

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.doubling(self.start, self.end, self.every, data_info)


class Sawtooth(Section):
    """The batch size climbs from `low` to `high` in every period."""

    low: Size
    """The batch size at the start of each period."""
    high: Size
    """The batch size at the end of each period."""
    period: Length
    """The duration of one climb."""
    multiple: Size = 1
    """The sizes between the two ends are rounded to a multiple of this."""

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.ramp(self.low, self.high, self.period, self.multiple, data_info)


class Spike(Section):
    """The batch size alternates between `base` and `peak`."""

    base: Size
    """The usual batch size."""
    peak: Size
    """The batch size during a spike."""
    gap: Length
    """The duration before each spike."""
    width: Length
    """The duration of a spike."""

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.stages([(self.base, self.gap), (self.peak, self.width)], data_info)


class AdaptiveBatch(Section):
    """The batch size follows the measured gradient noise scale, between `min` and `max`."""

    min: Size
    """The first and smallest batch size, at least 4. In exact mode it must be above `batch.micro`, so that noise can be
    measured between micro-batches.
    """
    max: Size
    """The largest batch size."""
    factor: Positive = 2.0
    """The batch aims at this many times the noise scale. More takes fewer steps, and less takes fewer samples."""
    goal: Literal["noise", "goodput"] = "noise"
    """`noise` follows the noise scale. `goodput` takes the batch size that makes the most progress a second, from
    measured step times (Qiao et al. 2021).
    """


# Each inline shape, with its default `trace_end` in a config that has `stop`.
SHAPES = {"ramp": "hold", "doubling": "hold", "steps": "hold", "sawtooth": "repeat", "spike": "repeat"}
SOURCES = ("trace", "size", "adaptive", "seconds", "per_worker", "given", *SHAPES)


class Batch(Section, BatchOptions):
    """Where the batch sizes come from, and how a batch is cut into micro-batches.

    Give exactly one of `size`, `trace`, `ramp`, `doubling`, `steps`, `sawtooth`, `spike`, `adaptive`, `per_worker`,
    `given` and `seconds`. `batch: 128` is short for `batch: {size: 128}`. A size is a number of samples, or is written
    like `4096 tokens`.
    """

    trace: str | None = None
    """A CSV file with the batch size of every step."""
    size: Size | None = None
    """One batch size for all steps."""
    adaptive: AdaptiveBatch | None = None
    seconds: Positive | None = None
    """In a swarm: each batch is as large as the peers can finish in this many seconds."""
    per_worker: Size | None = None
    """Each batch is this size times the number of workers that take part in the step."""
    given: Annotated[bool | None, AfterValidator(lambda given: given or None)] = None
    """If true, the data sizes the steps: each of its items is the list of one step's samples."""
    ramp: Ramp | None = None
    doubling: Doubling | None = None
    steps: list[tuple[Size, Length]] | None = Field(None, min_length=1)
    """A list of stages, each with a size and a duration, like `[[128, 200 steps], [512, 1M samples]]`."""
    sawtooth: Sawtooth | None = None
    spike: Spike | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [name for name in SOURCES if getattr(self, name) is not None]
        if len(given) != 1:
            raise InputError(f"Give exactly one of {', '.join(SOURCES)}; this has {' and '.join(given) or 'none'}.")
        if self.trace_end not in (None, "stop") and self.source not in ("trace", *SHAPES):
            raise InputError(f"`trace_end` has no meaning beside `{self.source}`. Remove it.")
        are_tokens(self._sizes())  # raises if the sizes mix tokens and samples
        return self

    @property
    def source(self) -> str:
        """Return the name of the key that gives the batch sizes."""
        return next(name for name in SOURCES if getattr(self, name) is not None)

    def first_size(self) -> int | None:
        """Return the size of the first batch, or of a worker's share. A trace file and `seconds` state none."""
        return next(iter(self._sizes()), None)

    def _sizes(self) -> list[int]:
        """Return the batch sizes that the source states in the config."""
        source = getattr(self, self.source)
        if isinstance(source, Section):
            return [value for key, value in source if isinstance(value, int) and key != "multiple"]
        if self.steps:
            return [size for size, _ in self.steps]
        return [source] if isinstance(source, int) and not self.given else []

    @property
    def in_tokens(self) -> bool:
        """Return whether the config's sizes are in tokens. It is False for a trace file, which states its own unit."""
        return are_tokens(self._sizes())

    def make_shape(self, data_info: DatasetInfo) -> Trace:
        """Expand an inline shape, such as `ramp` or `steps`, into a trace."""
        section = getattr(self, self.source)
        lengths = {} if self.steps else {key: value for key, value in section if isinstance(value, Duration)}
        by_samples = bool(lengths) and all(length.unit != "steps" for length in lengths.values())
        info = DatasetInfo() if self.in_tokens else data_info

        def in_batch_unit(length: Duration) -> Duration:
            return data_info.as_tokens(length) if self.in_tokens else length

        if self.steps:
            shape = shapes.stages([(size, in_batch_unit(length)) for size, length in self.steps], info)
        else:
            converted = {key: in_batch_unit(length) for key, length in lengths.items()}
            shape = section.model_copy(update=converted).make(info)
        end = self.trace_end or "stop"
        return Trace(shape.sizes, end, f"batch.{self.source}", by_samples=by_samples, in_tokens=self.in_tokens)

    def make(self, data_info: DatasetInfo) -> BatchSizeSource:
        """Build the source of batch sizes. A trace file is not handled here: the caller reads it."""
        if self.source in SHAPES:
            return self.make_shape(data_info)
        if self.adaptive:
            return Adaptive(**dict(self.adaptive))
        if self.given:
            return Given()
        if self.per_worker:
            return PerWorker(self.per_worker)
        return Timed(self.seconds) if self.seconds else Trace.constant(self.size or 0)
