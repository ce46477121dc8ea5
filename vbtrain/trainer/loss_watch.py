"""Tells a loss that has blown up from one that is noisy, or has risen with a change of data. No torch is imported.

docs/checkpoints.md states the rule. Each ceiling is relative to the loss at the start, and never to the lowest loss,
so that a loss near zero may rise a thousandfold.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, median

from vbtrain.trainer.options import MaxLoss

WINDOW = 20  # steps, whose median is the level of the loss
_FEW_STEPS = 5
_NORMAL_STEPS = 3  # in a row, to vouch for the weights
_NEW_NORMAL_STEPS = 200  # a level that has stayed high for so long, without blowing up, is normal from then on
_STEPS_AFTER_JUMP = 100  # for which a jump of the learning rate counts as the cause of a rise
_FEW_SAMPLES = 16  # the loss of fewer samples may be ten times the mean by chance

# Ceilings, as multiples of the loss at the start, or of 1 if that is more.
_CEILING_AFTER_RATE_JUMP = 4
_LOW_CEILING = 30
_HIGH_CEILING = 1000
_HOPELESS = 1e6

_GROWTH = 50  # other data moves the loss at once, and a blow-up makes it grow on by at least this factor


@dataclass
class LossWatch:
    """All workers give it the same losses. Its fields are JSON values, and are saved with the run."""

    good_step: int  # the last step whose weights are known to have had a normal loss
    steps: int = 0  # that it has seen
    losses: list[float] = field(default_factory=list)  # of the steps in the window
    samples: list[int] = field(default_factory=list)  # of the same steps
    last_was_finite: bool = True
    last_rate: float = 0.0
    steps_since_rate_jump: int = _STEPS_AFTER_JUMP
    start: float = 0.0  # the loss at the start
    start_samples: int = 0
    best: float = 0.0  # the lowest level so far
    # While the level is high:
    high_steps: int = 0
    ceiling: float = 0.0
    peak: float = 0.0  # around the time when it rose
    earlier_level: float = 0.0  # one window ago
    # Once a high level has become normal: the last good step before it, and the level at which that is forgotten.
    pinned_step: int | None = None
    pinned_limit: float = 0.0

    @property
    def level(self) -> float:
        return median(self.losses)

    @property
    def limit(self) -> float:
        """The loss above which the model has lost much of what it had learnt. A level above it is high."""
        return self.best + max((self.start - self.best) / 4, abs(self.best) / 2)

    @property
    def is_high(self) -> bool:
        """Whether there is any doubt about the present weights."""
        return bool(self.high_steps) or self._is_high_now or not self.last_was_finite

    @property
    def has_risen(self) -> bool:
        """Whether the level is high, or the last finite loss was far above that at the start."""
        return bool(self.high_steps) or max(self.losses[-1:], default=0) > _CEILING_AFTER_RATE_JUMP * self._scale

    @property
    def _is_high_now(self) -> bool:
        return bool(self.losses) and median(self.losses[-_FEW_STEPS:]) > self.limit

    @property
    def _scale(self) -> float:
        return max(1.0, abs(self.start))

    def observe(self, step: int, loss: float, samples: int, rate: float) -> None:
        """Take note of a committed step."""
        self.last_was_finite = math.isfinite(loss)
        if not self.last_was_finite:
            return
        self.steps += 1
        self._observe_rate(rate, samples)
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.samples = [*self.samples[1 - WINDOW :], samples]
        is_first_steps = self.steps <= _FEW_STEPS and loss <= _LOW_CEILING * self._scale
        if self.start_samples < _FEW_SAMPLES or is_first_steps:
            self._observe_start(loss, samples)
        level = self.level
        if level > self.limit:
            self._observe_high_level()
        else:
            self._observe_normal_level(step, level)

    def _observe_rate(self, rate: float, samples: int) -> None:
        """Note a rate that doubles from one step to the next, beyond what a rule makes of a larger batch."""
        self.steps_since_rate_jump += 1
        if not math.isfinite(rate):
            return
        is_past_first_steps = self.steps > _FEW_STEPS  # a warm-up doubles the rate in those
        if is_past_first_steps and rate > 1.99 * self.last_rate * max(1, samples / self.samples[-1]):
            self.steps_since_rate_jump = 0
        self.last_rate = rate

    def _observe_start(self, loss: float, samples: int) -> None:
        self.start_samples += samples
        self.start += (loss - self.start) * samples / self.start_samples
        self.best = self.start

    def _observe_normal_level(self, step: int, level: float) -> None:
        self.high_steps = 0
        if len(self.losses) == WINDOW and level < self.best:
            # The median of small batches lies below the mean, to which a larger batch would raise it.
            self.best = min(self.best, max(level, fmean(self.losses, self.samples)))
        if max(self.losses[-_NORMAL_STEPS:]) <= self.limit:
            self.good_step = max(self.good_step, step - 1)  # whose weights this step's loss was computed with
        if level <= self.pinned_limit:
            self.pinned_step = None

    def _observe_high_level(self) -> None:
        if not self.high_steps:
            self.ceiling = self._choose_ceiling() * self._scale
            self.peak = -math.inf
        if self.steps_since_rate_jump == 0:
            self.ceiling = _CEILING_AFTER_RATE_JUMP * self._scale
        if self.high_steps < WINDOW or self.steps_since_rate_jump < WINDOW:
            self.peak = max(self.peak, *map(_without_noise, self.losses, self.samples))
        if self.high_steps % WINDOW == 0:
            self.earlier_level = self.level
        self.high_steps += 1
        if self.high_steps > _NEW_NORMAL_STEPS and self.level <= self.ceiling:
            self._pin()
            self.best = self.level
            self.start = max(self.start, self.best)
            self.high_steps = 0

    def _choose_ceiling(self) -> float:
        """Return the ceiling for a level that has just become high. It is lower where new data is an unlikely cause."""
        if self.steps_since_rate_jump < _STEPS_AFTER_JUMP:
            return _CEILING_AFTER_RATE_JUMP
        if self.steps <= WINDOW:
            return _LOW_CEILING
        first_jump = median(self.losses[-WINDOW // 2 :]) / self._scale
        return min(_HIGH_CEILING, max(_LOW_CEILING, _GROWTH * first_jump))

    def _pin(self) -> None:
        if self.pinned_step is None:
            self.pinned_step = self.good_step
            self.pinned_limit = self.limit

    def has_blown_up(self, max_loss: MaxLoss, finished: bool, stopping: bool = False) -> bool:
        """Return whether the loss has blown up and stayed up.

        A run that has `finished` has no time to recover. One that is `stopping` is about to write its model.
        """
        if max_loss is False or not self.losses:
            return False
        is_full = len(self.losses) == WINDOW
        if max_loss != "auto":
            return self.level > max_loss and (is_full or finished)
        if (finished or stopping) and self._is_above_ceiling():
            return True
        if not self.high_steps:
            return False
        if is_full and self.level > _HOPELESS * self._scale:
            return True
        is_time_to_judge = self.high_steps >= 2 * WINDOW and self.high_steps % WINDOW == 0
        is_falling = self.level < 0.9 * self.earlier_level
        if not finished and (is_falling or not is_time_to_judge):
            return False
        return self._is_high_now and (self.level > self.ceiling or self._has_collapsed())

    def _is_above_ceiling(self) -> bool:
        """Return whether the last few losses have all been those of a model that has blown up."""
        last = self.losses[-_FEW_STEPS:]
        if len(last) > 1 and min(last[-2:]) > _HOPELESS * self._scale:
            return True
        ceiling = self.ceiling if self.high_steps else _HIGH_CEILING * self._scale
        return len(last) == _FEW_STEPS and min(last) > ceiling

    def _has_collapsed(self) -> bool:
        """Return whether a peak has left the loss near that of an untrained model, as when all units have died."""
        had_learnt = self.best < self.start / 2
        peak_limit = self.ceiling if had_learnt else _HIGH_CEILING * self._scale  # or it may be a heavy tail
        is_far_above_limit = self.level > self.limit + abs(self.limit)
        return self.peak > peak_limit and is_far_above_limit and self.level > 0.75 * self.start

    def end_at(self, step: int, finished: bool) -> None:
        """Accept the last weights of a launch, for which no later loss will vouch."""
        if self.is_high and finished:
            self._pin()
        if finished or not self.is_high:
            self.good_step = step

    def restarted(self, good_step: int) -> "LossWatch":
        """Return a watch for losses that do not follow on these, as after a change of data or a restore."""
        return LossWatch(good_step, pinned_step=self.pinned_step, pinned_limit=self.pinned_limit)

    def good_steps(self) -> list[int]:
        """Return the steps at or before which pruning must leave a checkpoint."""
        return [self.good_step] if self.pinned_step is None else [self.good_step, self.pinned_step]


def _without_noise(loss: float, samples: int) -> float:
    """Return a low estimate of the model's loss from that of one step."""
    return loss if samples >= _FEW_SAMPLES else loss / 10
