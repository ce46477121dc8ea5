"""Track how far a run has come, and derive the next batch size and learning rate from that."""

import math
from dataclasses import asdict, replace
from typing import Any

from numpy.typing import ArrayLike

from vbtrain.errors import InputError
from vbtrain.schedule.adaptive import Adaptive, Given, Pace, PerWorker, Timed
from vbtrain.schedule.config import DatasetInfo, Lengths, ScheduleConfig
from vbtrain.schedule.curriculum import Curriculum
from vbtrain.schedule.history import BatchHistory
from vbtrain.schedule.noise import Noise
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position
from vbtrain.schedule.rules import Scaling, Schedule, apply_rule
from vbtrain.schedule.skips import Skips
from vbtrain.schedule.streams import StreamProgress
from vbtrain.schedule.timeline import Start
from vbtrain.sizes import sized


class Progress:
    """A run's counters, batch history and schedule.

    `position` advances with every step. `updates` and `schedule_position` advance only when the optimizer updates.
    """

    def __init__(self, config: ScheduleConfig, workers: int = 1) -> None:
        self.config = config
        self.revision = 0  # counts the changes of the settings, each of which may change any later step
        self.workers = workers
        self.data_info = DatasetInfo()
        self.lengths = Lengths(Schedule())
        self.position = Position()
        self.history = BatchHistory()
        self.curriculum = Curriculum()
        self.estimated_steps = 0  # how many initial steps have estimated batch sizes, as checkpoint format 1 lacks them
        self.tokens = 0
        self._tokens_known = True  # False after any step whose token count this worker did not learn
        self.streams = StreamProgress()
        self.updates = 0
        self.schedule_position = 0.0  # in the unit of `lengths`, or in baseline steps on AdaScale's clock
        self.noise = Noise()
        self.pace = Pace()
        self.noise_scale = math.nan  # in samples
        self.last_rate: float | None = None
        self.schedules: list[dict[str, Any]] = []  # every schedule that the run has used, with its first step
        self.audited_schedules: list[dict[str, Any]] = []  # in an audit, the recorded ones override the config
        self._in_tokens = config.in_tokens  # the unit of `history`
        self._last_requested_batch = 0  # for batches in tokens, where a step seldom fills the requested size
        self._clock: str | None = None  # what `schedule_position` counts
        self._bound = False
        self._schedule_recorded = False
        self._loading = False
        self._source = str(config.batches)
        self._shift = 0  # see `Start.shift`

    def bind(self, data_info: DatasetInfo) -> None:
        """Set the data set, and resolve the schedule's durations for it."""
        self.data_info = data_info
        self._bound = True
        self.set_config(self.config)

    def begin_loading(self) -> None:
        """Defer resolving durations until `load_state_dict`, which is about to replace the batch history."""
        self._loading = True

    def set_config(self, config: ScheduleConfig) -> None:
        """Use `config` from this step on, and resolve its durations again."""
        self.config = config
        self.revision += 1
        if self._loading or not self._bound:
            return
        self.curriculum.apply(self.position.offset, self._done(), self.data_info.order)
        start = self._current_start(config)
        self.lengths = config.lengths(self.data_info, start)
        self._schedule_recorded = False
        self._source = str(config.batches)
        self._shift = start.shift
        if self.audited_schedules:
            started = [entry for entry in self.audited_schedules if entry["step"] <= self.step]
            entry = started[-1] if started else self.audited_schedules[0]
            units = {"in_tokens": entry["in_tokens"], "in_steps": entry.get("in_steps", False)}
            self.lengths = replace(self.lengths, schedule=Schedule.unpack(entry), **units)
            self.config = replace(config, reference_batch=sized(entry["reference"], config.in_tokens))
        self._set_clock()

    def measure(self, config: ScheduleConfig, data_info: DatasetInfo, skip: Skips | None = None) -> Lengths:
        """Return the lengths that `set_config` would compute, without adopting `config`, or `skip` as `data.skip`."""
        skips = self.curriculum.skips if skip is None else self.curriculum.skips_with(skip, self.position.offset)
        return config.lengths(data_info, replace(self._current_start(config), skips=skips))

    def _current_start(self, config: ScheduleConfig) -> Start:
        """Return the point from which `config` applies. If the batch history is missing, rebuild or estimate it."""
        if self.step and config.in_tokens != self._in_tokens:
            raise InputError(f"This run's batches have not been in {config.unit}, and a run keeps one unit. Keep that.")
        if self.history.steps != self.step and not (
            config.trace and self.restore_history(config.trace.first(self.step))
        ):
            size, larger = divmod(self.samples, self.step)
            self.history = BatchHistory([(0, size + 1), (larger, size)], self.step)
            self.estimated_steps = self.step if larger else 0
        trace = config.trace
        shift = self._shift
        if str(config.batches) != self._source:  # a new trace `by_samples` is entered at the samples consumed so far
            shift = trace.steps_within(self.history.samples) - self.step if trace and trace.by_samples else 0
        position = replace(self.position, samples=self.history.samples)
        return Start(self.history, position, shift, self.workers, self.curriculum.skips)

    def restore_history(self, sizes: ArrayLike) -> bool:
        """Use `sizes` as the batch history, which checkpoint format 1 lacks, if they add up. Return whether they do."""
        history = BatchHistory.of(sizes)
        fits = (history.steps, history.samples) == (self.step, self.samples)
        if fits:
            self.history = history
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
        """Return the epoch length under `epoch_end: drop`, and None otherwise."""
        return self.data_info.size if self.data_info.drop else None

    @property
    def completion(self) -> float:
        """Return the fraction of the run that is done, or 0 if it has no known end."""
        if self.lengths.steps:
            return self.position.step / self.lengths.steps
        if self.config.uses_adascale_clock:
            return self.schedule_position * self.reference / self.lengths.stop
        return (self.tokens if self.lengths.in_tokens else self.position.samples) / self.lengths.stop

    @property
    def finished(self) -> bool:
        timeline = self.lengths.timeline
        return self.completion >= 1 or (timeline is not None and timeline.size(self.step) is None)

    @property
    def epochs(self) -> float:
        """Return the epochs done. Under `drop`, an epoch is over as soon as the next step does not fit in it."""
        next_size = self.lengths.timeline.size(self.step) if self.lengths.timeline else None
        next_samples = next_size if next_size and self.drop_at else 1
        return self.position.span(next_samples, self.drop_at, self.curriculum.skips)[0] / (
            self.data_info.size or math.inf
        )

    @property
    def counts_tokens(self) -> bool:
        """Return whether `tokens` is a true count of the whole run's tokens, and not of its samples or fewer."""
        known_from_data = self._in_tokens or bool(self.data_info.tokens_per_sample)
        return known_from_data or (self._tokens_known and self.tokens > self.position.samples)

    def set_workers(self, workers: int) -> bool:
        """Set the number of workers for the next step, and return whether that changes the batch size."""
        changed = workers != self.workers and isinstance(self.config.batches, PerWorker)
        self.workers = workers
        if changed:
            self.set_config(self.config)
        return changed

    @property
    def reference(self) -> int:
        """Return the batch size at which the base learning rate applies unscaled."""
        if isinstance(self.config.batches, PerWorker) and not self.config.reference_batch:  # before the first step
            return sized(self.config.batches.size * self.workers, self._in_tokens)
        return self.config.reference

    def next_batch(self, samples_per_second: float, micro: int) -> int:
        """Return the next batch size, or 0 after the trace's end. Only a `Timed` batch uses the arguments."""
        batches = self.config.batches
        step = self.position.step
        if isinstance(batches, Timed):
            return max(2, round(batches.seconds * samples_per_second)) if samples_per_second else micro
        if isinstance(batches, Adaptive):
            previous = self._last_requested_batch if self._in_tokens or not step else self.history.size(step - 1)
            clamped = min(max(previous, batches.min), batches.max)
            return batches.next_batch(step, clamped, self.noise_scale, self.pace)
        return (self.lengths.timeline and self.lengths.timeline.size(step)) or 0

    def begin_given_step(self, batch: int) -> None:
        """Learn the size of a step under `Given`. The first is the default reference."""
        if not self.config.reference_batch:
            self.set_config(replace(self.config, reference_batch=batch))

    def batch_of(self, step: int) -> int:
        """Return the batch size of a completed step, counted from 0."""
        return self.history.size(step)

    def observe_noise(self, variance: float, signal: float, batch: int, count: float) -> None:
        """Add a step's noise estimates, and convert the noise scale from the loss's unit to the batch's."""
        self.noise.observe(variance, signal, batch / self.reference)
        self.noise_scale = self.noise.scale * batch / count

    def gain(self, batch: int, count: float) -> float:
        """Return AdaScale's gain for a step whose loss counted `count` items.

        Noise is measured in the loss's unit, so the reference batch is converted to it at this step's ratio.
        """
        count = count or batch
        return self.noise.gain(self.reference * count / batch, count)

    def scaling(self, batch: int, count: float, rule: str | None = None) -> Scaling:
        """Return the scaling of this step's update, from the schedule and `rule` (by default the configured one)."""
        config = self.config
        schedule = self.lengths.schedule
        reference = self.reference
        if config.uses_adascale_clock:
            scheduled = schedule.at(math.floor(self.schedule_position) * reference, reference)
        else:
            scheduled = schedule.at(self.schedule_position, self._schedule_increment(batch, count))
        gain = self.gain(batch, count) if config.rule == "adascale" else 1.0
        return apply_rule(rule or config.rule, batch / reference, gain, scheduled, config.scale_decay)

    def _schedule_increment(self, batch: int, count: float) -> float:
        """Return how far a step advances the schedule, in the unit of `lengths`."""
        if self.lengths.in_steps:
            return 1
        return count if self.lengths.in_tokens and not self._in_tokens else batch

    def next_rate(self) -> float:
        """Return the next step's learning-rate multiplier, as far as it can be known in advance."""
        batch = self.next_batch(0, self.history.size(self.step - 1) if self.step else 1) or 1
        if self.config.is_given and self.step:
            batch = self.history.size(self.step - 1)
        return self.scaling(batch, batch * (self.tokens / self.history.samples if self.samples else 1)).effective_rate

    def advance(self, span: Positions, micro_batches: int, count: float | None, updated: bool, tokens: int = 0) -> None:
        """Record a completed step.

        `count` is what the loss counted in the whole batch, or None if only other replicas know a part of it. `tokens`
        is the step's size if the batch is in tokens.
        """
        batch = tokens or len(span)
        self._last_requested_batch = self.next_batch(0, 0) if tokens else 0
        if count is None:
            self._tokens_known = False
            count = batch
        self._tokens_known &= count == int(count)  # a fractional count is a sum of loss weights, not of tokens
        if not self._schedule_recorded:
            self._record_schedule()
        self.history.append(batch)
        self.position = self.position.after(span, micro_batches)
        self.tokens += tokens or batch * (self.data_info.tokens_per_sample or 0) or round(count)
        if updated:
            self.updates += 1
            if self.config.uses_adascale_clock:
                self.schedule_position += self.gain(batch, count)
            else:
                self.schedule_position += self._schedule_increment(batch, count)
        if self.curriculum.is_due(self._done()) or any(entry["step"] == self.step for entry in self.audited_schedules):
            self.set_config(self.config)

    def _done(self) -> dict[str, float]:
        epochs = self.position.offset / (self.data_info.size or math.inf)
        return {"steps": self.step, "samples": self.samples, "tokens": self.tokens, "epochs": epochs}

    def _record_schedule(self) -> None:
        """Append the current schedule to `schedules` if it has changed, and pin a reference that the run chose."""
        entry = self.lengths.schedule.pack() | {"in_tokens": self.lengths.in_tokens, "reference": self.reference}
        entry |= {"in_steps": self.lengths.in_steps} if self.config.is_given else {}
        if not self.schedules or self.schedules[-1] | entry != self.schedules[-1]:
            self.schedules.append({"step": self.step, "per_worker": self.chose_reference} | entry)
        self._schedule_recorded = True
        if self.chose_reference and not self.config.reference_batch:
            self.set_config(replace(self.config, reference_batch=self.reference))

    @property
    def chose_reference(self) -> bool:
        """Return whether the batch is or was `per_worker` or given, so that the default reference is its first."""
        did_before = bool(self.schedules and self.schedules[-1]["per_worker"])
        return did_before or isinstance(self.config.batches, PerWorker | Given)

    def state_dict(self, with_history: bool = True) -> dict[str, Any]:
        return {
            "position": asdict(self.position),
            "tokens": self.tokens,
            "tokens_known": self._tokens_known,
            **self.streams.state_dict(),
            "updates": self.updates,
            "progress": self.schedule_position,
            "clock": self._clock,
            "noise": asdict(self.noise),
            "noise_scale": repr(self.noise_scale),
            "pace": asdict(self.pace),
            "chosen": self.history.runs().tolist() if with_history else [],
            "in_tokens": self._in_tokens,
            "asked": self._last_requested_batch,
            "guessed": self.estimated_steps,
            "source": [self._source, self._shift],
            "schedules": list(self.schedules),
            "last_rate": self.last_rate,
            "curriculum": self.curriculum.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.tokens = state["tokens"]
        self.updates = state["updates"]
        self.schedule_position = state["progress"]
        self._tokens_known = state["tokens_known"]
        self.noise = Noise(**state["noise"])
        self.pace = Pace(**state["pace"])
        self.noise_scale = float(state["noise_scale"])
        self.last_rate = state["last_rate"]
        self._clock = state["clock"]
        self.curriculum.load_state_dict(state["curriculum"])
        self.streams = StreamProgress.from_state_dict(state)
        history = BatchHistory(state["chosen"], self.step)
        self._in_tokens = state.get("in_tokens", False)
        self._last_requested_batch = state.get("asked", 0)
        adds_up = self._in_tokens or (history.steps, history.samples) == (self.step, self.samples)
        self.history = history if adds_up else BatchHistory()
        self.estimated_steps = state["guessed"]
        self._source, self._shift = state["source"]
        self.schedules = list(state["schedules"])
        config = self.config
        if self.schedules and self.chose_reference and not config.reference_batch:
            config = replace(config, reference_batch=sized(self.schedules[-1]["reference"], config.in_tokens))
        self._loading = False
        self.set_config(config)

    def _set_clock(self) -> None:
        """Choose the unit of `schedule_position`, and recompute the position if the unit has changed."""
        if self.config.uses_adascale_clock:
            clock = "adascale"
        elif self.lengths.in_steps:
            clock = "steps"
        elif self.lengths.in_tokens:
            clock = "tokens"
        else:
            clock = "samples"
        if clock != self._clock:  # the old position is in another unit, so derive it from the data consumed
            consumed = self.tokens if clock == "tokens" or self._in_tokens else self.position.samples
            consumed = self.updates if clock == "steps" else consumed
            self.schedule_position = consumed / self.reference if self.config.uses_adascale_clock else consumed
        self._clock = clock
