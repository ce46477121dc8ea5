"""How far a run has come: the clocks, the next batch and the rate."""

import bisect
import math
from dataclasses import asdict
from typing import Any

from vbtrain.schedule.adaptive import Adaptive, Pace, Timed
from vbtrain.schedule.config import DatasetInfo, Lengths, ScheduleConfig
from vbtrain.schedule.noise import Noise
from vbtrain.schedule.plan import Position
from vbtrain.schedule.rules import Scaling, Schedule, apply_rule


class Progress:
    """Three clocks: `position` moves with every step, `updates` and `schedule_position` only with an update."""

    def __init__(self, config: ScheduleConfig) -> None:
        self.config = config
        self.data_info = DatasetInfo()
        self.lengths = Lengths(Schedule())
        self.position = Position()
        self.tokens = 0
        self._tokens_known = True  # false once a step has gone by whose tokens this worker did not learn
        self.stream_read: list[int] = []  # items taken from the current stream: one count, or one for each worker
        self.updates = 0
        self.schedule_position = 0.0  # in the unit of `lengths`, or in baseline steps on AdaScale's clock
        self.noise = Noise()
        self.pace = Pace()
        self.noise_scale = math.nan  # in samples
        self._clock: str | None = None  # what `schedule_position` counts
        self._bound = False
        self._chosen: list[list[int]] = []  # without a trace: [first step, batch] at each change

    def bind(self, data_info: DatasetInfo) -> None:
        self.data_info, self.lengths = data_info, self.config.lengths(data_info)
        self._bound = True
        self._set_clock()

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

    def span(self, position: Position, batch: int) -> range:
        """The stream positions of the step that begins at `position`."""
        size = self.data_info.size
        return position.span(
            min(batch, size - position.offset % size) if size and self.data_info.keep else batch, self.drop_at
        )

    @property
    def completion(self) -> float:
        """The part of the run that is done, or 0 if it has no known end."""
        if self.lengths.steps:
            return self.position.step / self.lengths.steps
        if self.config.own_clock:
            return self.schedule_position * self.config.reference / self.lengths.stop
        return (self.tokens if self.lengths.in_tokens else self.position.samples) / self.lengths.stop

    @property
    def finished(self) -> bool:
        trace = self.config.trace
        return self.completion >= 1 or (trace is not None and trace.size(self.position.step) is None)

    @property
    def epochs(self) -> float:
        """Epochs done. Under `drop` an epoch is over as soon as the next step does not fit it."""
        upcoming = self.config.trace.size(self.position.step) if self.config.trace else None
        return self.position.span(upcoming or 1, self.drop_at).start / (self.data_info.size or math.inf)

    @property
    def counts_tokens(self) -> bool:
        """Whether `tokens` is the whole run's, and says more than the samples do."""
        return bool(self.data_info.tokens_per_sample) or (self._tokens_known and self.tokens != self.position.samples)

    def next_batch(self, samples_per_second: float, micro: int) -> int:
        batches, step = self.config.batches, self.position.step
        if isinstance(batches, Timed):
            return max(2, round(batches.seconds * samples_per_second)) if samples_per_second else micro
        if isinstance(batches, Adaptive):
            last = self._chosen[-1][1] if self._chosen else batches.min
            return batches.next_batch(step, last, self.noise_scale, self.pace)
        return batches.size(step) or 0

    def batch_of(self, step: int) -> int:
        """The batch that an earlier step, counted from 0, has used."""
        if self.lengths.taken:
            return self.lengths.taken.size(step) or 0
        return self._chosen[max(0, bisect.bisect_right(self._chosen, step, key=lambda change: change[0]) - 1)][1]

    def observe_noise(self, variance: float, signal: float, batch: int, count: float) -> None:
        self.noise.observe(variance, signal, batch / self.config.reference)
        self.noise_scale = self.noise.scale * batch / count

    def gain(self, batch: int, count: float) -> float:
        """Noise is measured in what the loss counts, so the baseline is converted at this step's own ratio."""
        count = count or batch
        return self.noise.gain(self.config.reference * count / batch, count)

    def scaling(self, batch: int, count: float, rule: str | None = None) -> Scaling:
        config, schedule = self.config, self.lengths.schedule
        if config.own_clock:
            scheduled = schedule.at(math.floor(self.schedule_position) * config.reference, config.reference)
        else:
            scheduled = schedule.at(self.schedule_position, count if self.lengths.in_tokens else batch)
        gain = self.gain(batch, count) if config.rule == "adascale" else 1.0
        return apply_rule(rule or config.rule, batch / config.reference, gain, scheduled)

    def advance(self, span: range, micro_batches: int, count: float | None, updated: bool) -> None:
        """`count` is what the loss counted in the whole batch, or None where only other replicas know some of it."""
        batch = len(span)
        if count is None:
            self._tokens_known, count = False, batch
        self._tokens_known &= count == int(count)  # or it is a sum of weights
        if self.config.trace is None and (not self._chosen or self._chosen[-1][1] != batch):
            self._chosen.append([self.position.step, batch])
        self.position = self.position.after(span, micro_batches)
        self.tokens += batch * self.data_info.tokens_per_sample if self.data_info.tokens_per_sample else round(count)
        if updated:
            self.updates += 1
            if self.config.own_clock:
                self.schedule_position += self.gain(batch, count)
            else:
                self.schedule_position += count if self.lengths.in_tokens else batch

    def state_dict(self) -> dict[str, Any]:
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
            "chosen": [list(change) for change in self._chosen],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.tokens, self.updates, self.schedule_position = state["tokens"], state["updates"], state["progress"]
        self._tokens_known = state["tokens_known"]
        self.noise, self.pace = Noise(**state["noise"]), Pace(**state["pace"])
        self.noise_scale, self._chosen = float(state["noise_scale"]), state["chosen"]
        self._clock, self.stream_read = state["clock"], state["stream_read"]
        if self._bound:
            self._set_clock()

    def _set_clock(self) -> None:
        clock = "adascale" if self.config.own_clock else "tokens" if self.lengths.in_tokens else "samples"
        if clock != self._clock:  # progress on another clock means nothing on this one; what was seen does
            seen = self.tokens if clock == "tokens" else self.position.samples
            self.schedule_position = seen / self.config.reference if self.config.own_clock else seen
        self._clock = clock
