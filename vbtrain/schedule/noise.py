"""Estimate the gradient noise scale (McCandlish et al. 2018) and AdaScale's gain (Johnson et al. 2020)."""

import math
from dataclasses import dataclass


def estimate(
    weighted_squares: float, mean_square: float, count: float, micro_batches: int, replicas: int = 1
) -> tuple[float, float]:
    """Return unbiased estimates of the per-sample gradient variance and of the true gradient's squared norm.

    `weighted_squares` is the sum of n_k |g_k|^2 over two or more micro-batches, where g_k is a mean over n_k samples.
    `mean_square` is |mean gradient|^2. If each of several `replicas` has its own mean gradient, it is the average of
    their squared norms.
    """
    variance = (weighted_squares - count * mean_square) / (micro_batches - replicas)
    return variance, mean_square - replicas * variance / count


@dataclass
class Noise:
    """Moving averages of the gradient's variance and squared norm (the signal).

    They are clipped at zero after averaging, as in Qiao et al. 2021.
    """

    variance_sum: float = 0.0
    signal_sum: float = 0.0
    weight: float = 0.0

    def observe(self, variance: float, signal: float, scale: float) -> None:
        """Add one step's estimates, unless they are not finite. `scale` is the batch size over the reference batch."""
        if not (math.isfinite(variance) and math.isfinite(signal)):
            return
        decay = max(0.0, 1 - scale / 1000)
        self.variance_sum = decay * self.variance_sum + (1 - decay) * variance
        self.signal_sum = decay * self.signal_sum + (1 - decay) * signal
        self.weight = decay * self.weight + (1 - decay)

    @property
    def variance(self) -> float:
        return max(self.variance_sum / self.weight, 0.0) if self.weight else 0.0

    @property
    def signal(self) -> float:
        return max(self.signal_sum / self.weight, 0.0) if self.weight else 0.0

    @property
    def scale(self) -> float:
        """Return the batch size at which noise and signal are equal, or NaN if there is no estimate yet."""
        if self.signal:
            return self.variance / self.signal
        return math.inf if self.variance else math.nan

    def gain(self, baseline: float, batch: float) -> float:
        """Return how many steps at the `baseline` batch size one step at `batch` is worth."""
        if not self.variance and not self.signal:
            return min(1.0, batch / baseline)
        return (self.variance / baseline + self.signal) / (self.variance / batch + self.signal)
