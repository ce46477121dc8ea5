"""Keep fp16 gradients in range with a dynamic loss scale.

It changes only on results that all workers have agreed on, so they all have the same scale.
"""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_MAX_SCALE = 2.0**24


@dataclass
class LossScale:
    """Holds the loss scale, and the number of finite steps since it last changed."""

    value: float = 2.0**16
    good_steps: int = 0

    def factor(self, batch: int) -> float:
        """Return the factor for the loss: the scale divided by a power of two near the batch size.

        Losses are sums over samples, so this keeps the scale valid when the batch size changes.
        """
        return self.value / (1 << (batch.bit_length() - 1))

    def update(self, finite: bool) -> None:
        """Halve the scale after a gradient that was not finite, and double it after enough finite ones in a row."""
        self.good_steps = (self.good_steps + 1) % _GROWTH_INTERVAL if finite else 0
        if not finite:
            self.value = max(self.value / 2, 1 / _MAX_SCALE)
        elif not self.good_steps:
            self.value = min(self.value * 2, _MAX_SCALE)
