"""Tells a loss that has blown up from one that is noisy, or has risen with a change of data. No torch is imported.

docs/checkpoints.md states the rule. Each threshold is relative to the loss at the start, and never to the lowest one,
so that a loss near zero may rise a thousandfold.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, median

from vbtrain.trainer.options import MaxLoss

WINDOW = 20  # steps, whose median is the level of the loss
_ENOUGH_SAMPLES = 16  # for a loss that is more than noise; the loss at the start is the mean over as many
_FEW_STEPS = 5
_NORMAL_STEPS = 3  # in a row, to vouch for the weights
_NEW_NORMAL_STEPS = 200  # a level that has stayed high for so long, without blowing up, is normal from then on

# The next four are multiples of the loss at the start, or of 1 if that is more.
_CEILING_AFTER_HIGHER_RATE = 4
_CEILING_IN_FIRST_STEPS = 10
_CEILING = 1000  # otherwise, since other data may have a much higher loss
_HOPELESS = 1e6
_GROWTH = 50  # other data moves the loss at once, and a blow-up makes it grow on by at least this factor


@dataclass
class LossWatch:
    """All workers give it the same losses. Its fields are JSON values, and are saved with the run."""

    good_step: int  # the last step whose weights are known to have had a normal loss
    steps: int = 0  # that it has seen
    losses: list[float] = field(default_factory=list)  # these three are of the steps in the window
    samples: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    last_was_finite: bool = True
    start: float = 0.0
    start_samples: int = 0
    best: float = 0.0  # the lowest level so far
    rate_at_best: float = 0.0
    samples_at_best: int = 1
    rate_has_doubled: bool = False  # since then, beyond what a rule makes of a larger batch
    # While the level is high:
    high_steps: int = 0
    first_high_level: float = 0.0
    peak: float = 0.0
    earlier_level: float = 0.0  # one window ago
    began_early: bool = False
    # Once a high level has become normal: the last good step before it, and the level at which that is forgotten.
    pinned_step: int | None = None
    pinned_limit: float = 0.0

    @property
    def level(self) -> float:
        return median(self.losses)

    @property
    def limit(self) -> float:
        """The loss above which the model has lost much of what it had learnt."""
        return self.best + max((self.start - self.best) / 4, abs(self.best) / 2)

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
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.samples = [*self.samples[1 - WINDOW :], samples]
        self.rates = [*self.rates[1 - WINDOW :], rate]
        self.rate_has_doubled |= self._is_doubled(rate, samples)
        if self.start_samples < _ENOUGH_SAMPLES:
            self.start_samples += samples
            self.start += (loss - self.start) * samples / self.start_samples
            self._set_best(self.start)
        elif self.level > self.limit:
            self._observe_high_level()
        else:
            self._observe_normal_level(step)

    def _observe_normal_level(self, step: int) -> None:
        self.high_steps, level = 0, self.level
        # The median of small batches lies below the mean, to which a larger batch would raise it.
        typical = max(level, fmean(self.losses, self.samples))
        if len(self.losses) == WINDOW and typical < self.best:
            self._set_best(typical)
        if max(self.losses[-_NORMAL_STEPS:]) <= self.limit:
            self.good_step = max(self.good_step, step - 1)  # whose weights this step's loss was computed with
        if level <= self.pinned_limit:
            self.pinned_step = None

    def _observe_high_level(self) -> None:
        if not self.high_steps:
            self.first_high_level = median(self.losses[-WINDOW // 2 :])
            self.peak = max(map(_without_noise, self.losses, self.samples))
            self.began_early = self.steps <= WINDOW
        if self.high_steps % WINDOW == 0:
            self.earlier_level = self.level
        self.high_steps += 1
        self.peak = max(self.peak, _without_noise(self.losses[-1], self.samples[-1]))
        if self.high_steps > _NEW_NORMAL_STEPS and self.level <= self._ceiling:
            self._pin()
            self.start, self.high_steps = max(self.start, self.level), 0
            self._set_best(self.level)

    def _pin(self) -> None:
        if self.pinned_step is None:
            self.pinned_step, self.pinned_limit = self.good_step, self.limit

    def _set_best(self, level: float) -> None:
        self.best = level
        self.rate_at_best, self.samples_at_best = min(zip(self.rates, self.samples, strict=True))
        self.rate_has_doubled = any(map(self._is_doubled, self.rates, self.samples))

    def _is_doubled(self, rate: float, samples: int) -> bool:
        return rate > 1.99 * self.rate_at_best * max(1, samples / self.samples_at_best)

    @property
    def _ceiling(self) -> float:
        if not self.high_steps:
            return _CEILING * self._scale
        if self.began_early:
            return _CEILING_IN_FIRST_STEPS * self._scale
        if self.rate_has_doubled:
            return _CEILING_AFTER_HIGHER_RATE * self._scale
        after_growth = max(_CEILING_IN_FIRST_STEPS * self._scale, _GROWTH * self.first_high_level)
        return min(_CEILING * self._scale, after_growth)

    def _is_above_ceiling(self) -> bool:
        """Return whether the last few losses have all been those of a model that has blown up."""
        last = self.losses[-_FEW_STEPS:]
        hopeless = len(last) > 1 and min(last[-2:]) > _HOPELESS * self._scale
        return hopeless or (len(last) == _FEW_STEPS and min(last) > self._ceiling)

    def has_blown_up(self, max_loss: MaxLoss, finished: bool) -> bool:
        """Return whether the loss has blown up and stayed up. A run that has `finished` has no time to recover."""
        if max_loss is False or not self.losses:
            return False
        level, is_full = self.level, len(self.losses) == WINDOW
        if max_loss != "auto":
            return level > max_loss and (is_full or finished)
        if finished and self._is_above_ceiling():
            return True
        if not self.high_steps:
            return False
        if is_full and level > _HOPELESS * self._scale:
            return True
        is_time_to_judge = self.high_steps >= 2 * WINDOW and self.high_steps % WINDOW == 0
        is_falling = level < 0.9 * self.earlier_level
        if not finished and (is_falling or not is_time_to_judge):
            return False
        # After a blow-up, a model whose units have all died has the loss of an untrained one.
        has_collapsed = self.peak > self._ceiling and level > max(self.limit + abs(self.limit), 0.75 * self.start)
        return self._is_high_now and (level > self._ceiling or has_collapsed)

    def end_at(self, step: int, finished: bool) -> None:
        """Accept the last weights of a launch, for which no later loss will vouch."""
        is_high = bool(self.high_steps) or self._is_high_now or not self.last_was_finite
        if is_high and finished:
            self._pin()
        if finished or not is_high:
            self.good_step = step

    def restarted(self, good_step: int) -> "LossWatch":
        """Return a watch for losses that do not follow on these, as after a change of data or a restore."""
        return LossWatch(good_step, pinned_step=self.pinned_step, pinned_limit=self.pinned_limit)

    def good_steps(self) -> list[int]:
        """Return the steps at or before which pruning must leave a checkpoint."""
        return [self.good_step] if self.pinned_step is None else [self.good_step, self.pinned_step]


def _without_noise(loss: float, samples: int) -> float:
    """Return a low estimate of the model's loss. That of a few samples may be ten times the mean by chance."""
    return loss if samples >= _ENOUGH_SAMPLES else loss / 10
