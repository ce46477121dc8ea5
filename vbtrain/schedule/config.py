"""Define the batch and learning-rate settings, and resolve their durations once the data set is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.fields import check_choices
from vbtrain.schedule.adaptive import Adaptive, Given, PerWorker, Timed
from vbtrain.schedule.options import RateOptions, check_shape
from vbtrain.schedule.rules import RULES, Schedule, schedule_name
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.schedule.skips import NO_SKIPS, Skips
from vbtrain.schedule.sources import BatchSizeSource
from vbtrain.schedule.timeline import Start, Timeline
from vbtrain.schedule.tokens import TokenIndex
from vbtrain.schedule.trace import Trace
from vbtrain.schedule.units import DurationConverter
from vbtrain.sizes import Tokens, parse_size, sized

EPOCH_ENDS = ("carry", "drop", "keep")
_RISKY_SCALE = 8


@dataclass(frozen=True)
class DatasetInfo:
    """The properties of the data that are needed to convert durations. `size` is None for a stream."""

    size: int | None = None
    drop: bool = False
    tokens_per_sample: int | None = None
    keep: bool = False
    index: TokenIndex | None = None
    order: SampleOrder | None = None

    @classmethod
    def of(cls, size: int | None, epoch_end: str | None, tokens_per_sample: int | None = None) -> "DatasetInfo":
        return cls(size, drop=epoch_end == "drop", tokens_per_sample=tokens_per_sample, keep=epoch_end == "keep")

    @property
    def tokens(self) -> TokenIndex:
        """Return the token index, or raise InputError if the data set has none."""
        if self.index is None:
            raise InputError(
                "Sizes in tokens need a data set with `lengths` (the tokens of each sample) or `tokens_per_sample`."
            )
        return self.index

    def samples_in(self, epochs: float, skips: Skips) -> float:
        """Return the samples that a run takes in its first epochs. An epoch is one pass, so a skip shortens it."""
        end = round(epochs * (self.size or 0), 6)
        return end - (math.ceil(end) - skips.count_kept(0, math.ceil(end))) if skips else end

    def as_tokens(self, length: Duration, skips: Skips = NO_SKIPS) -> Duration:
        """Convert a duration for a trace whose sizes are in tokens.

        Steps stay as they are. Anything else becomes tokens, labelled "samples", as that is what a trace calls its
        unit.
        """
        if length.unit == "steps":
            return length
        if length.unit == "tokens":
            return Duration(length.amount, "samples")
        samples = self.samples_in(length.amount, skips) if length.unit == "epochs" else length.amount
        return Duration(self.tokens.tokens_in_first(math.ceil(samples), skips), "samples")

    def as_taken(self, trace: Trace) -> Trace:
        """Return the trace with the last step of each epoch shortened as `epoch_end: keep` would shorten it."""
        if not (self.keep and self.size):
            return trace
        return Trace(Timeline(trace, Start(), self.size).cut(trace.sizes), trace.end, trace.source, trace.lines)


@dataclass(frozen=True)
class Lengths:
    """A schedule with all its durations resolved to one unit: samples, or tokens if `in_tokens` is set."""

    schedule: Schedule
    stop: float = math.inf
    in_tokens: bool = False
    steps: int | None = None  # the run's total, if it is known in advance
    timeline: Timeline | None = None  # None if the run chooses its batch sizes as it goes
    current_batch: int = 0  # with `per_worker`: the batch size for the current number of workers
    needs_token_counts: bool = False  # the lengths are in tokens but the batch is not, so the loss must count them
    in_steps: bool = False  # the schedule, but not `stop`, is in steps, as their sizes are given one by one


@dataclass
class ScheduleConfig(RateOptions):
    """The validated learning-rate options, the source of batch sizes and the point at which the run stops."""

    batches: BatchSizeSource
    stop: Duration | None = None

    def __post_init__(self) -> None:
        self.warmup = Duration.parse(self.warmup or 0)
        self.milestones = list(map(Duration.parse, self.milestones))
        self.stop = None if self.stop is None else Duration.parse(self.stop)
        check_choices(self, rule=RULES)
        check_shape(self.schedule)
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
        if self.decays and self.stop is None and (self.uses_adascale_clock or not (self.trace and self.trace.steps)):
            reason = (
                "AdaScale sets the schedule's pace" if self.uses_adascale_clock else "the batch never ends by itself"
            )
            raise InputError(
                f"A {schedule_name(self.schedule)} schedule needs `stop`, as {reason}. Add one, like `stop: 10 epochs`."
            )
        if self.reference_batch is None and isinstance(self.batches, Timed) and self.rule != "constant":
            raise InputError("A batch set by seconds has no first size to refer to. Set `reference_batch`.")

    @property
    def trace(self) -> Trace | None:
        return self.batches if isinstance(self.batches, Trace) else None

    @property
    def is_given(self) -> bool:
        return isinstance(self.batches, Given)

    @property
    def in_tokens(self) -> bool:
        """Return whether the batch size is in tokens."""
        return self.batches.in_tokens

    @property
    def unit(self) -> str:
        return "tokens" if self.in_tokens else "samples"

    @property
    def decays(self) -> bool:
        """Return whether the schedule depends on the length of the run."""
        return self.schedule not in ("constant", "step")

    @property
    def uses_adascale_clock(self) -> bool:
        """Return whether the schedule advances by AdaScale's gain, instead of by samples or tokens."""
        return self.rule == "adascale" and self.clock == "auto"

    @property
    def reference(self) -> int:
        """Return the batch size at which the base learning rate applies unscaled."""
        if self.reference_batch:
            return self.reference_batch
        if isinstance(self.batches, Trace):
            return sized(self.batches.sizes[0], self.in_tokens)
        if isinstance(self.batches, PerWorker):  # `Progress` replaces this with the run's first batch
            return sized(self.batches.size, self.in_tokens)
        return sized(self.batches.min, self.in_tokens) if isinstance(self.batches, Adaptive) else 1

    def lengths(self, data_info: DatasetInfo, start: Start | None = None) -> Lengths:
        """Resolve all durations, from the completed steps and the future batches at the current worker count."""
        start = start or Start()
        if self.is_given and not self.uses_adascale_clock and any(d.unit == "steps" for d in self._rate_durations()):
            return self._lengths_in_steps(data_info, start)
        source = self.trace
        current_batch = 0
        if isinstance(self.batches, PerWorker):
            current_batch = sized(self.batches.size * start.workers, self.in_tokens)
            source = Trace.constant(current_batch)
            if not self.reference_batch:
                return replace(self, reference_batch=current_batch).lengths(data_info, start)
        if self.in_tokens and (data_info.drop or data_info.keep):
            raise InputError("A batch in tokens may span epochs. Use `epoch_end: carry`.")
        if (data_info.drop or data_info.keep) and not (source and data_info.size):
            epoch_end = "drop" if data_info.drop else "keep"
            raise InputError(f"`epoch_end: {epoch_end}` needs a trace and a data set of known length. Use `carry`.")
        if source and data_info.drop and data_info.size:
            source.require_within(data_info.size)
        keep_at = data_info.size if data_info.keep else None
        timeline = Timeline(source, start, keep_at) if source else None
        converter = DurationConverter(data_info, timeline, start, self.reference if self.uses_adascale_clock else None)

        # A run without a trace can still stop after a number of steps, if no decay depends on it.
        stops_by_steps = bool(
            self.stop and self.stop.unit == "steps" and not self.uses_adascale_clock and not self.decays
        )
        durations = [d for d in (self.warmup, None if stops_by_steps else self.stop, self.decay, *self.milestones) if d]
        in_tokens = self.in_tokens or (not data_info.tokens_per_sample and any(d.unit == "tokens" for d in durations))
        needs_conversion = (
            self.uses_adascale_clock or any(d.unit != "tokens" for d in durations) or (self.decays and not self.stop)
        )
        # Other units can be converted to tokens only if each step's tokens are known in advance, from the token index.
        can_use_index = data_info.index and not (self.uses_adascale_clock or data_info.drop)
        tokens_planned = self.in_tokens or (in_tokens and needs_conversion and can_use_index)
        if in_tokens and needs_conversion and not tokens_planned:
            raise InputError(
                "This data set has no `tokens_per_sample`, so tokens cannot be turned into samples. Give `stop`, "
                "`warmup`, `decay` and `milestones` all in tokens (under AdaScale, with `clock: samples`), or none."
            )

        def measure(duration: Duration) -> float:
            if in_tokens and duration.unit == "tokens":
                return duration.amount
            if self.in_tokens:
                return converter.to_tokens(duration)
            samples = converter.to_samples(duration)
            return data_info.tokens.tokens_in_first(math.ceil(samples), start.skips) if in_tokens else samples

        stop = measure(self.stop) if self.stop and not stops_by_steps else math.inf
        if stop <= 0:
            raise InputError(f"`skip` leaves no sample before `stop` ({self.stop}). Skip less, or stop later.")
        length = stop
        steps = None
        if self.stop and self.stop.unit == "steps" and not self.uses_adascale_clock:
            steps = int(self.stop.amount)
        if tokens_planned and timeline and timeline.steps and not (self.uses_adascale_clock and self.stop):
            if steps or not self.stop:
                steps = min(steps or timeline.steps, timeline.steps)
            if self.decays and not self.uses_adascale_clock:
                length = min(length, measure(Duration(steps or timeline.steps, "steps")))
        elif timeline and not in_tokens and not (self.uses_adascale_clock and self.stop):
            if steps is None and stop < math.inf:
                steps = timeline.steps_to_reach(math.ceil(stop))
            elif steps:
                length = timeline.samples_before(steps)
            if timeline.steps:
                length = min(length, timeline.samples_before(timeline.steps))
                steps = min(steps or timeline.steps, timeline.steps)
        if isinstance(self.batches, PerWorker) and not (self.stop and self.stop.unit == "steps"):
            steps = None  # it depends on how many workers take part later
        warmup = measure(self.warmup) if self.warmup else 0
        milestones = tuple(measure(milestone) if milestone else 0 for milestone in self.milestones)
        stable = 0.0
        if self.decay and self.decay.unit == "steps" and timeline and not self.uses_adascale_clock:
            # The decay's steps are counted back from the end of the run.
            if in_tokens and not steps:
                raise InputError(
                    f"The step count is unknown, so a decay of '{self.decay}' has no start. Give `decay` in tokens."
                )
            total_steps = steps or timeline.steps_to_reach(math.ceil(length))
            stable = measure(Duration(max(0, total_steps - int(self.decay.amount)), "steps"))
        elif self.decay:
            stable = max(0, length - measure(self.decay))
        schedule = Schedule(self.schedule, warmup, length, milestones, self.factor, stable, self.floor)
        return Lengths(schedule, stop, in_tokens, steps, timeline, current_batch, in_tokens and not self.in_tokens)

    def _rate_durations(self) -> list[Duration]:
        """Return the durations on which the learning rate depends."""
        return [each for each in (self.warmup, self.decay, *self.milestones, self.decays and self.stop) if each]

    def _lengths_in_steps(self, data_info: DatasetInfo, start: Start) -> Lengths:
        if other := next((each for each in self._rate_durations() if each.unit != "steps"), None):
            raise InputError(
                f"The sizes of given batches are not known beforehand, so steps cannot be compared with '{other}'. "
                "Give `stop`, `warmup`, `decay` and `milestones` all in steps, or none."
            )
        length = self.stop.amount if self.stop and self.decays else math.inf
        stable = max(0, length - self.decay.amount) if self.decay else 0
        milestones = tuple(milestone.amount for milestone in self.milestones)
        schedule = Schedule(self.schedule, self.warmup.amount, length, milestones, self.factor, stable, self.floor)
        return replace(
            ScheduleConfig(self.batches, self.stop).lengths(data_info, start), schedule=schedule, in_steps=True
        )

    def largest_batch(self, lengths: Lengths) -> int:
        """Return the run's largest batch size, or 0 if it is given, or depends on the speeds of a swarm's members."""
        if isinstance(self.batches, Adaptive):
            return self.batches.max
        if isinstance(self.batches, PerWorker):
            return lengths.current_batch
        return int(self.trace.sizes[: lengths.steps].max()) if self.trace else 0

    def warnings(self, lengths: Lengths, count_micro_batches: Callable[[int], int] | None = None) -> list[str]:
        """Return warnings about settings that are valid but probably unintended.

        `count_micro_batches` maps a batch size to its number of micro-batches. Pass it if the run measures gradient
        noise.
        """
        messages = []
        timeline = lengths.timeline
        largest = self.largest_batch(lengths)
        reference = self.reference_batch or lengths.current_batch or self.reference
        if self.rule.startswith("linear") and largest >= _RISKY_SCALE * reference:
            messages.append(
                f"The rule `{self.rule}` multiplies the rate by {largest / self.reference:.3g} at batch {largest} "
                f"(reference {self.reference}), which often costs accuracy. Consider `root` or `adascale`."
            )
        if timeline and timeline.steps and self.stop and not lengths.in_tokens:
            if self.stop.unit == "steps" and not self.uses_adascale_clock:
                ends_early = timeline.steps < self.stop.amount
            else:
                ends_early = timeline.samples_before(timeline.steps) < lengths.stop
            if ends_early:
                messages.append(self.short_trace_warning())
        durations = [self.warmup, *self.milestones, self.stop if self.decays else None]
        if (
            lengths.current_batch
            and not self.uses_adascale_clock
            and any(duration and duration.unit == "steps" for duration in durations)
        ):
            messages.append(
                "With `per_worker`, a schedule in steps is measured anew whenever the workers change, and trace.csv "
                "then replays the batches but not the rates. Give `stop` and `warmup` in samples or epochs."
            )
        if count_micro_batches and largest and count_micro_batches(largest) < 2:
            messages.append("Every step is a single micro-batch, so gradient noise is never measured. Lower `micro`.")
        if self.decay and lengths.schedule.stable < lengths.schedule.warmup:
            messages.append(
                f"The run is too short for its warm-up and a decay of {self.decay}, so the decay is shortened."
            )
        if self.decays and lengths.schedule.warmup >= lengths.schedule.length:
            messages.append(f"The warm-up of {self.warmup} lasts the whole run, so the rate stays below its peak.")
        return messages

    def short_trace_warning(self) -> str:
        return (
            f"The trace ends before `stop` ({self.stop}), and so does the run. `trace_end: hold` or `repeat` goes on."
        )
