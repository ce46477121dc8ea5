"""Tell a spike of the loss from the noise of a batch of that size. docs/rollback.md states the rule."""

import itertools
import math
from dataclasses import dataclass, field
from statistics import fmean

_WINDOW = 64  # steps, from which the noise is estimated
_RECENT = 16  # steps, whose mean is the level of a falling loss; none is judged before so many are known
_START_SAMPLES = 64
_LOST_SHARE = 0.05  # of what the model has learnt; a smaller rise is no spike, however steady the loss
_WORST_ITEM = 10  # the loss of one counted item, such as a token, may be this multiple of the loss at the start


@dataclass
class SpikeDetector:
    """Holds the losses of recent normal steps. Its fields are JSON values, and are saved with the run."""

    losses: list[float] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)  # of the same steps
    start: float = 0.0  # the mean loss of the first samples
    start_samples: int = 0

    def observe(self, loss: float, samples: int) -> None:
        """Record a step that is not rolled back."""
        if not math.isfinite(loss):
            return
        self.losses = [*self.losses[1 - _WINDOW :], loss]
        self.samples = [*self.samples[1 - _WINDOW :], samples]
        if self.start_samples < _START_SAMPLES:
            self.start_samples += samples
            self.start += (loss - self.start) * samples / self.start_samples

    def forget_level(self) -> None:
        """Let the next steps set a new normal level."""
        self.losses = []
        self.samples = []

    def limit(self, samples: int, count: float, deviations: float) -> float | None:
        """Return the highest normal loss for a step with these samples and this count, or None if it is not known."""
        if len(self.losses) < _RECENT:
            return None
        recent_samples = self.samples[-_RECENT:]
        level = min(fmean(self.losses[-_RECENT:], recent_samples), fmean(self.losses, self.samples))
        noise = math.sqrt(self._variance_of_one_sample() * (1 / samples + 1 / sum(recent_samples)))
        # The losses of single samples have heavy tails, which a few dozen steps need not have shown.
        one_outlier = max(1.0, abs(self.start)) * max(_WORST_ITEM / max(count, 1), 1 / samples)
        small_rise = _LOST_SHARE * max(abs(level), self.start - level)
        return level + deviations * noise + one_outlier + small_rise

    def _variance_of_one_sample(self) -> float:
        """Estimate it from the differences between neighbouring steps, which a trend hardly affects."""
        pairs = itertools.pairwise(zip(self.losses, self.samples, strict=True))
        return fmean((a - b) * (a - b) / (1 / size_a + 1 / size_b) for (a, size_a), (b, size_b) in pairs)
