"""How far a run has come: the clocks, the next batch and the rate."""

import math
from dataclasses import asdict, replace
from typing import Any

from numpy.typing import ArrayLike

from vbtrain.errors import InputError
from vbtrain.schedule.adaptive import Adaptive, Pace, PerWorker, Timed
from vbtrain.schedule.config import DatasetInfo, Lengths, ScheduleConfig
from vbtrain.schedule.noise import Noise
from vbtrain.schedule.past import Past
from vbtrain.schedule.plan import Position
from vbtrain.schedule.rules import Scaling, Schedule, apply_rule
from vbtrain.schedule.timeline import Start
from vbtrain.schedule.tokens import sized


class Progress:
    """Three clocks: `position` moves with every step, `updates` and `schedule_position` only with an update."""

    def __init__(self, config: ScheduleConfig, workers: int = 1) -> None:
        self.config, self.workers = config, workers
        self.data_info = DatasetInfo()
        self.lengths = Lengths(Schedule())
        self.position, self.past = Position(), Past()
        self.guessed = 0  # the first steps, whose batches a checkpoint of format 1 did not tell
        self.tokens = 0
        self._tokens_known = True  # false once a step has gone by whose tokens this worker did not learn
        self.stream_read: list[int] = []  # items taken from the current stream: one count, or one for each worker
        self.updates = 0
        self.schedule_position = 0.0  # in the unit of `lengths`, or in baseline steps on AdaScale's clock
        self.noise = Noise()
        self.pace = Pace()
        self.noise_scale = math.nan  # in samples
        self.last_rate: float | None = None
        self.schedules: list[dict[str, Any]] = []  # each that the run has followed, from its first step on
        self.replayed: list[dict[str, Any]] = []  # in an audit: the `schedules` to follow, whatever the config
        self._in_tokens = config.in_tokens  # the unit of `past`
        self._last_requested_batch = 0  # the last batch, which a step in tokens seldom fills
        self._clock: str | None = None  # what `schedule_position` counts
        self._bound = self._schedule_recorded = self._loading = False
        self._source, self._shift = str(config.batches), 0

    def bind(self, data_info: DatasetInfo) -> None:
        self.data_info, self._bound = data_info, True
        self.follow(self.config)

    def begin_loading(self) -> None:
        """Until a state has been loaded, measure nothing against the past that it replaces."""
        self._loading = True

    def follow(self, config: ScheduleConfig) -> None:
        """Measure the run anew, with these settings from here on."""
        self.config = config
        if self._loading or not self._bound:
            return
        start = self._current_start(config)
        self.lengths, self._schedule_recorded = config.lengths(self.data_info, start), False
        self._source, self._shift = str(config.batches), start.shift
        for entry in [entry for entry in self.replayed if entry["step"] <= self.step][-1:] or self.replayed[:1]:
            self.lengths = replace(self.lengths, schedule=Schedule.unpack(entry), in_tokens=entry["in_tokens"])
            self.config = replace(config, reference_batch=sized(entry["reference"], config.in_tokens))
        self._set_clock()

    def measure(self, config: ScheduleConfig, data_info: DatasetInfo) -> Lengths:
        """What `follow` would find."""
        return config.lengths(data_info, self._current_start(config))

    def _current_start(self, config: ScheduleConfig) -> Start:
        if self.step and config.in_tokens != self._in_tokens:
            raise InputError(f"This run's batches have not been in {config.unit}, and a run keeps one unit. Keep that.")
        if self.past.steps != self.step and not (config.trace and self.recall(config.trace.first(self.step))):
            size, larger = divmod(self.samples, self.step)
            self.past, self.guessed = Past([(0, size + 1), (larger, size)], self.step), self.step if larger else 0
        trace, shift = config.trace, self._shift
        if str(config.batches) != self._source:  # a shape in samples goes on from those that were really consumed
            shift = trace.steps_within(self.past.samples) - self.step if trace and trace.by_samples else 0
        return Start(self.past, replace(self.position, samples=self.past.samples), shift, self.workers)

    def recall(self, sizes: ArrayLike) -> bool:
        """Take these for the batches that a checkpoint of format 1 lacks, if they add up."""
        past = Past.of(sizes)
        if fits := (past.steps, past.samples) == (self.step, self.samples):
            self.past = past
        return fits

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def samples(self) -> int:
        return self.position.samples

    @property
    def total_steps(self) -> int | None:
        return self.lengths.steps

    @property
    def drop_at(self) -> int | None:
        return self.data_info.size if self.data_info.drop else None

    @property
    def completion(self) -> float:
        """The part of the run that is done, or 0 if it has no known end."""
        if self.lengths.steps:
            return self.position.step / self.lengths.steps
        if self.config.own_clock:
            return self.schedule_position * self.reference / self.lengths.stop
        return (self.tokens if self.lengths.in_tokens else self.position.samples) / self.lengths.stop

    @property
    def finished(self) -> bool:
        timeline = self.lengths.timeline
        return self.completion >= 1 or (timeline is not None and timeline.size(self.step) is None)

    @property
    def epochs(self) -> float:
        """Epochs done. Under `drop` an epoch is over as soon as the next step does not fit it."""
        next_size = self.lengths.timeline.size(self.step) if self.lengths.timeline else None
        return self.position.span(next_size or 1, self.drop_at).start / (self.data_info.size or math.inf)

    @property
    def counts_tokens(self) -> bool:
        """Whether `tokens` is the whole run's, and says more than the samples do."""
        known_from_data = self._in_tokens or bool(self.data_info.tokens_per_sample)
        return known_from_data or (self._tokens_known and self.tokens != self.position.samples)

    def meet(self, workers: int) -> bool:
        """These take part in the next step. Returns whether that changes the batch."""
        changed, self.workers = workers != self.workers, workers
        if changed := changed and isinstance(self.config.batches, PerWorker):
            self.follow(self.config)
        return changed

    @property
    def reference(self) -> int:
        if isinstance(self.config.batches, PerWorker) and not self.config.reference_batch:  # before the first step
            return sized(self.config.batches.size * self.workers, self._in_tokens)
        return self.config.reference

    def next_batch(self, samples_per_second: float, micro: int) -> int:
        batches, step = self.config.batches, self.position.step
        if isinstance(batches, Timed):
            return max(2, round(batches.seconds * samples_per_second)) if samples_per_second else micro
        if isinstance(batches, Adaptive):
            previous = self._last_requested_batch if self._in_tokens or not step else self.past.size(step - 1)
            clamped = min(max(previous, batches.min), batches.max)
            return batches.next_batch(step, clamped, self.noise_scale, self.pace)
        return (self.lengths.timeline and self.lengths.timeline.size(step)) or 0

    def batch_of(self, step: int) -> int:
        """The batch that an earlier step, counted from 0, has used."""
        return self.past.size(step)

    def observe_noise(self, variance: float, signal: float, batch: int, count: float) -> None:
        self.noise.observe(variance, signal, batch / self.reference)
        self.noise_scale = self.noise.scale * batch / count

    def gain(self, batch: int, count: float) -> float:
        """Noise is measured in what the loss counts, so the baseline is converted at this step's own ratio."""
        count = count or batch
        return self.noise.gain(self.reference * count / batch, count)

    def scaling(self, batch: int, count: float, rule: str | None = None) -> Scaling:
        config, schedule, reference = self.config, self.lengths.schedule, self.reference
        if config.own_clock:
            scheduled = schedule.at(math.floor(self.schedule_position) * reference, reference)
        else:
            scheduled = schedule.at(self.schedule_position, self._schedule_increment(batch, count))
        gain = self.gain(batch, count) if config.rule == "adascale" else 1.0
        return apply_rule(rule or config.rule, batch / reference, gain, scheduled, config.scale_decay)

    def _schedule_increment(self, batch: int, count: float) -> float:
        return count if self.lengths.in_tokens and not self._in_tokens else batch

    def next_rate(self) -> float:
        """The multiplier of the next step's rate, as far as it can be known."""
        batch = self.next_batch(0, self.past.size(self.step - 1) if self.step else 1) or 1
        return self.scaling(batch, batch * (self.tokens / self.past.samples if self.samples else 1)).effective_rate

    def advance(self, span: range, micro_batches: int, count: float | None, updated: bool, tokens: int = 0) -> None:
        """`count` is what the loss counted in the whole batch, or None where only other replicas know some of it.

        `tokens` are those of a batch in tokens.
        """
        batch = tokens or len(span)
        self._last_requested_batch = self.next_batch(0, 0) if tokens else 0
        if count is None:
            self._tokens_known, count = False, batch
        self._tokens_known &= count == int(count)  # or it is a sum of weights
        if not self._schedule_recorded:
            self._record_schedule()
        self.past.append(batch)
        self.position = self.position.after(span, micro_batches)
        self.tokens += tokens or batch * (self.data_info.tokens_per_sample or 0) or round(count)
        if updated:
            self.updates += 1
            if self.config.own_clock:
                self.schedule_position += self.gain(batch, count)
            else:
                self.schedule_position += self._schedule_increment(batch, count)
        if any(entry["step"] == self.step for entry in self.replayed):
            self.follow(self.config)

    def _record_schedule(self) -> None:
        entry = self.lengths.schedule.pack() | {"in_tokens": self.lengths.in_tokens, "reference": self.reference}
        if not self.schedules or self.schedules[-1] | entry != self.schedules[-1]:
            self.schedules.append({"step": self.step, "per_worker": self.chose_reference} | entry)
        self._schedule_recorded = True
        if self.chose_reference and not self.config.reference_batch:
            self.follow(replace(self.config, reference_batch=self.reference))

    @property
    def chose_reference(self) -> bool:
        """A batch that follows the workers has no first size but the one that the run took."""
        return isinstance(self.config.batches, PerWorker) or any(each["per_worker"] for each in self.schedules[-1:])

    def state_dict(self, with_past: bool = True) -> dict[str, Any]:
        return {
            "position": asdict(self.position),
            "tokens": self.tokens,
            "tokens_known": self._tokens_known,
            "stream_read": list(self.stream_read),
            "updates": self.updates,
            "progress": self.schedule_position,
            "clock": self._clock,
            "noise": asdict(self.noise),
            "noise_scale": repr(self.noise_scale),
            "pace": asdict(self.pace),
            "chosen": self.past.runs().tolist() if with_past else [],
            "in_tokens": self._in_tokens,
            "asked": self._last_requested_batch,
            "guessed": self.guessed,
            "source": [self._source, self._shift],
            "schedules": list(self.schedules),
            "last_rate": self.last_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.tokens, self.updates, self.schedule_position = state["tokens"], state["updates"], state["progress"]
        self._tokens_known = state["tokens_known"]
        self.noise, self.pace = Noise(**state["noise"]), Pace(**state["pace"])
        self.noise_scale, self.last_rate = float(state["noise_scale"]), state["last_rate"]
        self._clock, self.stream_read = state["clock"], state["stream_read"]
        past = Past(state["chosen"], self.step)
        self._in_tokens, self._last_requested_batch = state.get("in_tokens", False), state.get("asked", 0)
        self.past = past if self._in_tokens or (past.steps, past.samples) == (self.step, self.samples) else Past()
        self.guessed, (self._source, self._shift) = state["guessed"], state["source"]
        self.schedules, config = list(state["schedules"]), self.config
        if self.schedules and self.chose_reference and not config.reference_batch:
            config = replace(config, reference_batch=sized(self.schedules[-1]["reference"], config.in_tokens))
        self._loading = False
        self.follow(config)

    def _set_clock(self) -> None:
        clock = "adascale" if self.config.own_clock else "tokens" if self.lengths.in_tokens else "samples"
        if clock != self._clock:  # progress on another clock means nothing on this one; what was seen does
            consumed = self.tokens if clock == "tokens" or self._in_tokens else self.position.samples
            self.schedule_position = consumed / self.reference if self.config.own_clock else consumed
        self._clock = clock
