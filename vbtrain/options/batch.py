"""The `batch` section: where batch sizes come from."""

from typing import Literal, Self

from pydantic import Field, model_validator

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.fields import Length, Positive, Section, Size
from vbtrain.options.engine import BatchOptions
from vbtrain.schedule import shapes
from vbtrain.schedule.adaptive import Adaptive, PerWorker, Timed
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.sources import Batches
from vbtrain.schedule.trace import Trace
from vbtrain.sizes import are_tokens


class Ramp(Section):
    """A straight line from `start` to `end`."""

    start: Size
    end: Size
    over: Length
    multiple: Size = 1

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.ramp(self.start, self.end, self.over, self.multiple, data_info)


class Doubling(Section):
    """Doubles from `start` until it reaches `end`."""

    start: Size
    end: Size
    every: Length

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.doubling(self.start, self.end, self.every, data_info)


class Sawtooth(Section):
    """Climbs from `low` to `high` in every period."""

    low: Size
    high: Size
    period: Length
    multiple: Size = 1

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.ramp(self.low, self.high, self.period, self.multiple, data_info)


class Spike(Section):
    """`base` for the length `gap`, then `peak` for the length `width`."""

    base: Size
    peak: Size
    gap: Length
    width: Length

    def make(self, data_info: DatasetInfo) -> Trace:
        return shapes.stages([(self.base, self.gap), (self.peak, self.width)], data_info)


class AdaptiveBatch(Section):
    min: Size
    max: Size
    factor: Positive = 2.0
    """The batch as a multiple of the noise scale: higher takes fewer steps, lower takes fewer samples."""
    goal: Literal["noise", "goodput"] = "noise"


SHAPES = {"ramp": "hold", "doubling": "hold", "steps": "hold", "sawtooth": "repeat", "spike": "repeat"}
SOURCES = ("trace", "size", "adaptive", "seconds", "per_worker", *SHAPES)


class Batch(Section, BatchOptions):
    trace: str | None = None
    """A CSV file with a `batchsize` column."""
    size: Size | None = None
    adaptive: AdaptiveBatch | None = None
    seconds: Positive | None = None
    """dht only: the batch that the swarm finishes in this time."""
    per_worker: Size | None = None
    """The batch is this many samples for each worker that is there."""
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
        are_tokens(self._sizes())
        return self

    @property
    def source(self) -> str:
        return next(name for name in SOURCES if getattr(self, name) is not None)

    def first_size(self) -> int | None:
        """Return the size of the first batch, or of a worker's share. A trace file and `seconds` state none."""
        return next(iter(self._sizes()), None)

    def _sizes(self) -> list[int]:
        given = getattr(self, self.source)
        if isinstance(given, Section):
            return [each for key, each in given if isinstance(each, int) and key != "multiple"]
        return [size for size, _ in self.steps] if self.steps else [given] * isinstance(given, int)

    @property
    def in_tokens(self) -> bool:
        """A trace file says so itself."""
        return are_tokens(self._sizes())

    def make_shape(self, data_info: DatasetInfo) -> Trace:
        section = getattr(self, self.source)
        lengths = {} if self.steps else {key: each for key, each in section if isinstance(each, Duration)}
        by_samples = bool(lengths) and all(length.unit != "steps" for length in lengths.values())
        measured, info = (data_info.as_tokens, DatasetInfo()) if self.in_tokens else (lambda each: each, data_info)
        if self.steps:
            shape = shapes.stages([(size, measured(length)) for size, length in self.steps], info)
        else:
            shape = section.model_copy(update={key: measured(each) for key, each in lengths.items()}).make(info)
        end, source = self.trace_end or "stop", f"batch.{self.source}"
        return Trace(shape.sizes, end, source, by_samples=by_samples, in_tokens=self.in_tokens)

    def make(self, data_info: DatasetInfo) -> Batches:
        """Any source but a file."""
        if self.source in SHAPES:
            return self.make_shape(data_info)
        if self.adaptive:
            return Adaptive(**dict(self.adaptive))
        if self.per_worker:
            return PerWorker(self.per_worker)
        return Timed(self.seconds) if self.seconds else Trace.constant(self.size or 0)
