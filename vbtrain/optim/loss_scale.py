"""The loss scale that keeps fp16 gradients in range. It moves on agreed facts only, so all workers have the same."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_MAX_SCALE = 2.0**24


@dataclass
class LossScale:
    value: float = 2.0**16
    good_steps: int = 0

    def factor(self, batch: int) -> float:
        """Losses are sums, so dividing by a power of two near the batch keeps the scale valid as that changes."""
        return self.value / (1 << (batch.bit_length() - 1))

    def update(self, finite: bool) -> None:
        self.good_steps = (self.good_steps + 1) % _GROWTH_INTERVAL if finite else 0
        if not finite:
            self.value = max(self.value / 2, 1 / _MAX_SCALE)
        elif not self.good_steps:
            self.value = min(self.value * 2, _MAX_SCALE)
