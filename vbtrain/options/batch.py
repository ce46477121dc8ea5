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
    end: Size
    over: Length
    multiple: Size = 1

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.ramp(self.start, self.end, self.over, self.multiple, data_info)


class Doubling(Section):
    """The batch size doubles from `start` until it reaches `end`."""

    start: Size
    end: Size
    every: Length

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.doubling(self.start, self.end, self.every, data_info)


class Sawtooth(Section):
    """The batch size climbs from `low` to `high` in every period."""

    low: Size
    high: Size
    period: Length
    multiple: Size = 1

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.ramp(self.low, self.high, self.period, self.multiple, data_info)


class Spike(Section):
    """The batch size is `base` for the length `gap`, then `peak` for the length `width`."""

    base: Size
    peak: Size
    gap: Length
    width: Length

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.stages([(self.base, self.gap), (self.peak, self.width)], data_info)


class AdaptiveBatch(Section):
    """The batch size follows the measured gradient noise scale, between `min` and `max`."""

    min: Size
    max: Size
    factor: Positive = 2.0
    """The batch as a multiple of the noise scale: higher takes fewer steps, lower takes fewer samples."""
    goal: Literal["noise", "goodput"] = "noise"


# Each inline shape, with its default `trace_end` in a config that has `stop`.
SHAPES = {"ramp": "hold", "doubling": "hold", "steps": "hold", "sawtooth": "repeat", "spike": "repeat"}
SOURCES = ("trace", "size", "adaptive", "seconds", "per_worker", "given", *SHAPES)


class Batch(Section, BatchOptions):
    """The source of batch sizes, of which exactly one is given, and how a batch is split into micro-batches."""

    trace: str | None = None
    """A CSV file with a `batchsize` column."""
    size: Size | None = None
    adaptive: AdaptiveBatch | None = None
    seconds: Positive | None = None
    """dht only: the batch that the swarm finishes in this time."""
    per_worker: Size | None = None
    """The batch is this many samples for each worker that is present."""
    given: Annotated[bool | None, AfterValidator(lambda given: given or None)] = None
    """Each item of the data's stream is the list of one step's samples."""
    ramp: Ramp | None = None
    doubling: Doubling | None = None
    steps: list[tuple[Size, Length]] | None = Field(None, min_length=1)
    """Pairs of a size and its length."""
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
