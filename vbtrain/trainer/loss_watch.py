"""Tells a loss that has blown up from one that is noisy, or has risen with a change of data. No torch is imported.

docs/checkpoints.md states the rule. Each threshold is relative to the loss at the start, and never to the lowest one,
so that a loss near zero may rise a thousandfold.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, median

from vbtrain.trainer.options import MaxLoss

WINDOW = 20  # steps, whose median is the level of the loss
_START_SAMPLES = 16  # the loss at the start is the mean over at least this many samples
_FEW_STEPS = 5
_NORMAL_STEPS = 3  # in a row, to vouch for the weights
_NEW_NORMAL_STEPS = 200  # a level that has stayed high for so long, without blowing up, is normal from then on

# The next four are multiples of the loss at the start, or of 1 if that is more.
_CEILING_WITH_CAUSE = 4  # in the first steps, or once the rate has doubled
_CEILING = 1000  # otherwise, since other data may have a much higher loss
_PEAK_BEFORE_COLLAPSE = 40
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
    start: float = 0.0
    start_samples: int = 0
    best: float = 0.0  # the lowest level so far
    rate_at_best: float = 0.0
    highest_rate: float = 0.0  # since then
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
        if not math.isfinite(loss):
            return
        self.steps += 1
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.samples = [*self.samples[1 - WINDOW :], samples]
        self.rates = [*self.rates[1 - WINDOW :], rate]
        self.highest_rate = max(self.highest_rate, rate)
        if self.start_samples < _START_SAMPLES:
            self.start_samples += samples
            self.start += (loss - self.start) * samples / self.start_samples
            self._set_best(self.start)
        elif self.level > self.limit:
            self._observe_high_level(loss)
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

    def _observe_high_level(self, loss: float) -> None:
        if not self.high_steps:
            self.first_high_level = median(self.losses[-WINDOW // 2 :])
            self.peak = max(self.losses)
            self.began_early = self.steps <= WINDOW
        if self.high_steps % WINDOW == 0:
            self.earlier_level = self.level
        self.high_steps += 1
        self.peak = max(self.peak, loss)
        if self.high_steps > _NEW_NORMAL_STEPS and self.level <= self._ceiling("auto"):
            self._pin()
            self.start, self.high_steps = max(self.start, self.level), 0
            self._set_best(self.level)

    def _pin(self) -> None:
        if self.pinned_step is None:
            self.pinned_step, self.pinned_limit = self.good_step, self.limit

    def _set_best(self, level: float) -> None:
        self.best, self.rate_at_best, self.highest_rate = level, min(self.rates), max(self.rates)

    def _ceiling(self, max_loss: MaxLoss) -> float:
        if max_loss != "auto":
            return math.inf if max_loss is False else max_loss
        lowest, highest = _CEILING_WITH_CAUSE * self._scale, _CEILING * self._scale
        if self.highest_rate > 1.99 * self.rate_at_best or (self.high_steps and self.began_early):
            return lowest
        return min(highest, max(lowest, _GROWTH * self.first_high_level)) if self.high_steps else highest

    def is_above_ceiling(self, max_loss: MaxLoss) -> bool:
        """Return whether the last few losses have all been those of a model that has blown up."""
        last = self.losses[-_FEW_STEPS:]
        hopeless = max_loss == "auto" and len(last) > 1 and min(last[-2:]) > _HOPELESS * self._scale
        return hopeless or (len(last) == _FEW_STEPS and min(last) > self._ceiling(max_loss))

    def has_blown_up(self, max_loss: MaxLoss, finished: bool) -> bool:
        """Return whether the loss has blown up and stayed up. A run that has `finished` has no time to recover."""
        if finished and self.is_above_ceiling(max_loss):
            return True
        if not self.high_steps or max_loss is False:
            return False
        level, ceiling = self.level, self._ceiling(max_loss)
        if max_loss == "auto" and len(self.losses) == WINDOW and level > _HOPELESS * self._scale:
            return True
        if not finished and (
            self.high_steps < 2 * WINDOW or self.high_steps % WINDOW or level < 0.9 * self.earlier_level
        ):
            return False
        # After a blow-up, a model whose units have all died has the loss of an untrained one.
        has_collapsed = self.peak > max(ceiling, _PEAK_BEFORE_COLLAPSE * self._scale) and level > self.limit + abs(
            self.limit
        )
        return self._is_high_now and (level > ceiling or (max_loss == "auto" and has_collapsed))

    def end_at(self, step: int, finished: bool) -> None:
        """Accept the last weights of a launch, for which no later loss will vouch."""
        is_high = bool(self.high_steps) or self._is_high_now
        if is_high and finished:
            self._pin()
        if finished or not is_high:
            self.good_step = step

    def for_another_loss(self) -> "LossWatch":
        """Return a watch for a run that goes on with other data or code, whose losses do not compare with these."""
        return LossWatch(self.good_step, pinned_step=self.pinned_step, pinned_limit=self.pinned_limit)

    def good_steps(self) -> list[int]:
        """Return the steps at or before which pruning must leave a checkpoint."""
        return [self.good_step] if self.pinned_step is None else [self.good_step, self.pinned_step]
