"""What the user asks of the batch and the rate, and its lengths once the data set is known."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from vbtrain.errors import InputError, suggest
from vbtrain.fields import Length, LengthOrZero, Positive, Size, check_choices, default
from vbtrain.schedule.adaptive import Adaptive, PerWorker, Timed
from vbtrain.schedule.duration import Duration
from vbtrain.schedule.rules import RULES, SCHEDULES, Schedule, Shape, schedule_name
from vbtrain.schedule.sources import Batches
from vbtrain.schedule.timeline import Start, Timeline
from vbtrain.schedule.tokens import TokenIndex, Tokens, parse_size, sized
from vbtrain.schedule.trace import Trace

EPOCH_ENDS = ("carry", "drop", "keep")
_RISKY_SCALE = 8


@dataclass(frozen=True)
class DatasetInfo:
    """What durations need to know of the data. A stream has no size."""

    size: int | None = None
    drop: bool = False
    tokens_per_sample: int | None = None
    keep: bool = False
    index: TokenIndex | None = None

    @classmethod
    def of(cls, size: int | None, epoch_end: str | None, tokens_per_sample: int | None = None) -> "DatasetInfo":
        return cls(size, epoch_end == "drop", tokens_per_sample, epoch_end == "keep")

    @property
    def tokens(self) -> TokenIndex:
        if self.index is None:
            raise InputError(
                "Sizes in tokens need a data set with `lengths` (the tokens of each sample) or `tokens_per_sample`."
            )
        return self.index

    def as_tokens(self, length: Duration) -> Duration:
        """For a shape whose sizes are tokens: a length in steps, or in tokens under the name of samples."""
        if length.unit in ("steps", "tokens"):
            return length if length.unit == "steps" else Duration(length.amount, "samples")
        samples = length.amount * (self.size or 0 if length.unit == "epochs" else 1)
        return Duration(self.tokens.tokens_in(range(math.ceil(samples))), "samples")

    def as_taken(self, trace: Trace) -> Trace:
        """The rows of a trace, with any short steps in their places."""
        if not (self.keep and self.size):
            return trace
        return Trace(Timeline(trace, Start(), self.size).cut(trace.sizes), trace.end, trace.source, trace.lines)


@dataclass(frozen=True)
class Lengths:
    """A schedule's durations in one unit: samples, or tokens where only the loss can count them."""

    schedule: Schedule
    stop: float = math.inf
    in_tokens: bool = False
    steps: int | None = None  # of the whole run, where that is known beforehand
    timeline: Timeline | None = None  # unless the run chooses its batches
    present: int = 0  # the batch for the present workers, where it follows them
    counted: bool = False  # the lengths are in tokens that only the loss counts


def _check_shape(shape: Any) -> Shape:
    if not (callable(shape) or ":" in str(shape) or shape in SCHEDULES):
        raise InputError(f"{shape!r} is not known. {suggest(str(shape), SCHEDULES)} Your own is file.py:function.")
    return shape


_SHAPE_SCHEMA = WithJsonSchema({"anyOf": [{"enum": list(SCHEDULES)}, {"type": "string", "pattern": ":"}]})


@dataclass(kw_only=True)
class RateOptions:
    rule: Literal[tuple(RULES)] = "root"  # type: ignore[valid-type]
    reference_batch: Annotated[Size | None, Field(description="Default: the first batch.")] = None
    schedule: Annotated[Shape, PlainValidator(_check_shape), _SHAPE_SCHEMA] = "constant"
    warmup: LengthOrZero = default("0 steps")
    milestones: list[Length] = default(())
    factor: Positive = 0.1
    decay: Annotated[Length | None, Field(description="wsd: how long the decay at the end is.")] = None
    floor: Annotated[float, Field(ge=0, lt=1, description="The part of the rate that a decay leaves.")] = 0.0
    scale_decay: Annotated[bool, Field(description="Weight decay keeps its time scale at any batch.")] = False
    clock: Literal["auto", "samples"] = "auto"


@dataclass
class ScheduleConfig(RateOptions):
    batches: Batches
    stop: Duration | None = None

    def __post_init__(self) -> None:
        self.warmup, self.milestones = Duration.parse(self.warmup or 0), list(map(Duration.parse, self.milestones))
        self.stop = None if self.stop is None else Duration.parse(self.stop)
        check_choices(self, rule=RULES)
        _check_shape(self.schedule)
        self.reference_batch = parse_size(self.reference_batch)
        if self.reference_batch and isinstance(self.reference_batch, Tokens) != self.in_tokens:
            raise InputError(
                f"The batch is in {self.unit}, and `reference_batch` ({self.reference_batch}) is not. "
                "A run keeps one unit from its start to its end. Write a size in tokens like '4096 tokens'."
            )
        self.decay = None if self.decay is None else Duration.parse(self.decay)
        if (self.schedule == "wsd") != bool(self.decay):
            raise InputError("`schedule: wsd` and `decay`, the length of its end, go together. Give both or neither.")
        if not 0 <= self.floor < 1 or (self.floor and self.schedule == "constant"):
            raise InputError("`floor` is the part of the rate that a decay leaves, like 0.1, and needs a `schedule`.")
        if (self.schedule == "step") != bool(self.milestones):
            raise InputError("`schedule: step` and `milestones` go together. Give both or neither.")
        if self.decays and self.stop is None and (self.own_clock or not (self.trace and self.trace.steps)):
            reason = "AdaScale's clock runs at its own pace" if self.own_clock else "the batch never ends by itself"
            raise InputError(
                f"A {schedule_name(self.schedule)} schedule needs `stop`, as {reason}. Add one, like `stop: 10 epochs`."
            )
        if self.reference_batch is None and isinstance(self.batches, Timed) and self.rule != "constant":
            raise InputError("A batch set by seconds has no first size to refer to. Set `reference_batch`.")

    @property
    def trace(self) -> Trace | None:
        return self.batches if isinstance(self.batches, Trace) else None

    @property
    def in_tokens(self) -> bool:
        """Of the batch."""
        return self.batches.in_tokens

    @property
    def unit(self) -> str:
        return "tokens" if self.in_tokens else "samples"

    @property
    def decays(self) -> bool:
        return self.schedule not in ("constant", "step")

    @property
    def own_clock(self) -> bool:
        return self.rule == "adascale" and self.clock == "auto"

    @property
    def reference(self) -> int:
        if self.reference_batch:
            return self.reference_batch
        if isinstance(self.batches, Trace):
            return sized(self.batches.sizes[0], self.in_tokens)
        if isinstance(self.batches, PerWorker):  # `Progress` puts the run's first batch in its place
            return sized(self.batches.size, self.in_tokens)
        return sized(self.batches.min, self.in_tokens) if isinstance(self.batches, Adaptive) else 1

    def lengths(self, data_info: DatasetInfo, start: Start | None = None) -> Lengths:
        """Against the run's past, and what the source will give if the workers stay as they are."""
        start, source, present = start or Start(), self.trace, 0
        if isinstance(self.batches, PerWorker):
            source = Trace.constant(present := sized(self.batches.size * start.workers, self.in_tokens))
            if not self.reference_batch:
                return replace(self, reference_batch=present).lengths(data_info, start)
        if self.in_tokens and (data_info.drop or data_info.keep):
            raise InputError("A batch in tokens may span epochs. Use `epoch_end: carry`.")
        if (data_info.drop or data_info.keep) and not (source and data_info.size):
            epoch_end = "drop" if data_info.drop else "keep"
            raise InputError(f"`epoch_end: {epoch_end}` needs a trace and a data set of known length. Use `carry`.")
        if source and data_info.drop and data_info.size:
            source.require_within(data_info.size)
        timeline = Timeline(source, start, data_info.size if data_info.keep else None) if source else None
        # A run without a trace can still stop after a number of steps, if no decay depends on it.
        stops_by_steps = bool(self.stop and self.stop.unit == "steps" and not self.own_clock and not self.decays)
        durations = [d for d in (self.warmup, None if stops_by_steps else self.stop, self.decay, *self.milestones) if d]
        in_tokens = self.in_tokens or (not data_info.tokens_per_sample and any(d.unit == "tokens" for d in durations))
        needs_conversion = (
            self.own_clock or any(d.unit != "tokens" for d in durations) or (self.decays and not self.stop)
        )
        tokens_planned = self.in_tokens or (
            in_tokens and needs_conversion and data_info.index and not (self.own_clock or data_info.drop)
        )
        if in_tokens and needs_conversion and not tokens_planned:
            raise InputError(
                "This data set has no `tokens_per_sample`, so tokens cannot be turned into samples. Give `stop`, "
                "`warmup`, `decay` and `milestones` all in tokens (under AdaScale, with `clock: samples`), or none."
            )

        def measure(duration: Duration) -> float:
            if in_tokens and duration.unit == "tokens":
                return duration.amount
            if self.in_tokens:
                return self._in_tokens(duration, data_info, timeline, start)
            samples = self._in_samples(duration, data_info, timeline, start)
            return data_info.tokens.tokens_in(range(math.ceil(samples))) if in_tokens else samples

        stop = measure(self.stop) if self.stop and not stops_by_steps else math.inf
        length, steps = stop, None
        if self.stop and self.stop.unit == "steps" and not self.own_clock:
            steps = int(self.stop.amount)
        if tokens_planned and timeline and timeline.steps and not (self.own_clock and self.stop):
            steps = min(steps or timeline.steps, timeline.steps) if steps or not self.stop else None
            if self.decays and not self.own_clock:
                length = min(length, measure(Duration(steps or timeline.steps, "steps")))
        elif timeline and not in_tokens and not (self.own_clock and self.stop):
            if steps is None and stop < math.inf:
                steps = timeline.steps_to_reach(math.ceil(stop))
            elif steps:
                length = timeline.samples_before(steps)
            if timeline.steps:
                length, steps = (
                    min(length, timeline.samples_before(timeline.steps)),
                    min(steps or timeline.steps, timeline.steps),
                )
        if isinstance(self.batches, PerWorker) and not (self.stop and self.stop.unit == "steps"):
            steps = None  # the workers will decide
        warmup = measure(self.warmup) if self.warmup else 0
        milestones = tuple(measure(milestone) if milestone else 0 for milestone in self.milestones)
        stable = 0.0
        if self.decay and self.decay.unit == "steps" and timeline and not self.own_clock:  # they count from the end
            if in_tokens and not steps:
                raise InputError(
                    f"The run's last steps are not known, so '{self.decay}' is not. Give `decay` in tokens."
                )
            total_steps = steps or timeline.steps_to_reach(math.ceil(length))
            stable = measure(Duration(max(0, total_steps - int(self.decay.amount)), "steps"))
        elif self.decay:
            stable = max(0, length - measure(self.decay))
        schedule = Schedule(self.schedule, warmup, length, milestones, self.factor, stable, self.floor)
        return Lengths(schedule, stop, in_tokens, steps, timeline, present, in_tokens and not self.in_tokens)

    def _in_tokens(self, duration: Duration, data_info: DatasetInfo, trace: Timeline | None, start: Start) -> float:
        """For a batch in tokens. A step seldom fills its batch, so steps are measured by planning them."""
        if duration.unit != "steps":
            return data_info.as_tokens(duration).amount
        if self.own_clock or trace is None or duration.amount <= start.past.steps:
            return self._in_samples(duration, data_info, trace, start)
        tokens, offset = start.past.samples, start.position.offset
        for step in range(start.past.steps, int(duration.amount)):
            span, taken = data_info.tokens.take(offset, trace.samples_before(step + 1) - trace.samples_before(step))
            tokens, offset = tokens + taken, span.stop
        return tokens

    def _in_samples(self, duration: Duration, data_info: DatasetInfo, trace: Timeline | None, start: Start) -> float:
        amount = duration.amount
        if duration.unit == "samples":
            return amount
        if duration.unit == "tokens":
            return amount / (data_info.tokens_per_sample or 1)
        if duration.unit == "steps":
            if self.own_clock:
                return amount * self.reference
            if trace is None and amount <= start.past.steps:
                return start.past.samples_before(int(amount))
            if trace is None:
                raise InputError(f"Without a trace '{duration}' has no known length. Give it in samples or epochs.")
            return trace.samples_before(int(amount))
        if data_info.size is None:
            raise InputError(f"A stream has no epochs, so '{duration}' has no length. Give it in steps or samples.")
        if self.own_clock:
            return amount * (data_info.size // self.reference * self.reference or data_info.size)
        if not (data_info.drop and trace):
            return round(amount * data_info.size, 6)
        ends = [0, *itertools.islice(trace.epoch_ends(data_info.size), math.ceil(amount))]
        if len(ends) <= math.ceil(amount):  # the trace ends first
            return amount * data_info.size
        before, after = trace.samples_before(ends[-2]), trace.samples_before(ends[-1])
        return before + (amount - (len(ends) - 2)) * (after - before)

    def largest_batch(self, lengths: Lengths) -> int:
        """0 where the members' speeds decide."""
        if isinstance(self.batches, Adaptive):
            return self.batches.max
        if isinstance(self.batches, PerWorker):
            return lengths.present
        return int(self.trace.sizes[: lengths.steps].max()) if self.trace else 0

    def warnings(self, lengths: Lengths, count_micro_batches: Callable[[int], int] | None = None) -> list[str]:
        """`noise_cut` gives a batch's number of micro-batches, in a run that measures noise between them."""
        messages = []
        timeline = lengths.timeline
        largest = self.largest_batch(lengths)
        if self.rule.startswith("linear") and largest >= _RISKY_SCALE * (
            self.reference_batch or lengths.present or self.reference
        ):
            messages.append(
                f"The rule `{self.rule}` multiplies the rate by {largest / self.reference:.3g} at batch {largest} "
                f"(reference {self.reference}), which often costs accuracy. Consider `root` or `adascale`."
            )
        if timeline and timeline.steps and self.stop and not lengths.in_tokens:
            by_steps = self.stop.unit == "steps" and not self.own_clock
            if (
                timeline.steps < self.stop.amount
                if by_steps
                else timeline.samples_before(timeline.steps) < lengths.stop
            ):
                messages.append(self.short_trace_warning())
        durations = [self.warmup, *self.milestones, self.stop if self.decays else None]
        if (
            lengths.present
            and not self.own_clock
            and any(duration and duration.unit == "steps" for duration in durations)
        ):
            messages.append(
                "With `per_worker`, a schedule in steps is measured anew whenever the workers change, and trace.csv "
                "then replays the batches but not the rates. Give `stop` and `warmup` in samples or epochs."
            )
        if count_micro_batches and largest and count_micro_batches(largest) < 2:
            messages.append("Every step is a single micro-batch, so gradient noise is never measured. Lower `micro`.")
        if self.decay and lengths.schedule.stable < lengths.schedule.warmup:
            messages.append(f"The run is too short for its warm-up and a decay of {self.decay}, so the decay is cut.")
        if self.decays and lengths.schedule.warmup >= lengths.schedule.length:
            messages.append(f"The warm-up of {self.warmup} lasts the whole run, so the rate stays below its peak.")
        return messages

    def short_trace_warning(self) -> str:
        return (
            f"The trace ends before `stop` ({self.stop}), and so does the run. `trace_end: hold` or `repeat` goes on."
        )
