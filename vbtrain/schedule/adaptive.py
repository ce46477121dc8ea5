"""Batch sizes that the run chooses, from gradient noise, from the clock or from the workers."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from vbtrain.errors import InputError, require_choice
from vbtrain.schedule.tokens import are_tokens, parse_size

_STEPS_BETWEEN_CHANGES = 10  # steps between changes, so that loaders can still prefetch
_LARGEST_CHANGE = 1.2


@dataclass(frozen=True)
class Adaptive:
    """Follow `factor` times the gradient noise scale, or the batch of highest goodput, between `min` and `max`."""

    min: int
    max: int
    factor: float = 2.0
    goal: str = "noise"
    in_tokens: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        _parse_size_fields(self, "min", "max")
        require_choice("goal", self.goal, ("noise", "goodput"))
        if not 4 <= self.min <= self.max or self.factor <= 0:
            raise InputError("An adaptive batch needs 4 <= min <= max and a positive factor.")

    def next_batch(self, step: int, batch: int, noise_scale: float, pace: "Pace") -> int:
        if step % _STEPS_BETWEEN_CHANGES or math.isnan(noise_scale):
            return batch
        target = self.factor * noise_scale
        if self.goal == "goodput" and math.isfinite(target):
            target = pace.best_batch(target, self.min, self.max)
        limited = min(max(target, math.floor(batch / _LARGEST_CHANGE)), math.ceil(batch * _LARGEST_CHANGE))
        return min(max(round(limited), self.min), self.max)


@dataclass(frozen=True)
class Timed:
    """In a swarm: the batch that its members finish in `seconds`."""

    seconds: float
    in_tokens: ClassVar[bool] = False


@dataclass(frozen=True)
class PerWorker:
    """`size` samples for each worker that takes part in the step (André, Strati and Klimovic 2022)."""

    size: int
    in_tokens: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        _parse_size_fields(self, "size")
        if not isinstance(self.size, int) or self.size < 1:
            raise InputError(f"A batch for each worker is a positive whole number, not {self.size!r}.")


def _parse_size_fields(source: Adaptive | PerWorker, *names: str) -> None:
    """They may be given like '4096 tokens'."""
    sizes = {name: parse_size(getattr(source, name)) for name in names}
    if source.in_tokens or are_tokens(sizes.values()):
        sizes = {name: int(size) for name, size in sizes.items()} | {"in_tokens": True}
    vars(source).update(sizes)


def step_seconds(rounds: float, compute: float, sync: float, overlap: float = 1.0) -> float:
    """The step-time model of Pollux (Qiao et al. 2021), for `rounds` micro-batches on the busiest worker."""
    return (rounds - 1) * compute + (compute**overlap + sync**overlap) ** (1 / overlap)


def goodput(batch: int, seconds: float, noise_scale: float, baseline: int) -> float:
    return batch / seconds * (noise_scale + baseline) / (noise_scale + batch)


@dataclass
class Pace:
    """Smoothed step times. `overhead` is measured after any overlap, so the model needs no exponent for it."""

    per_sample: float = 0.0
    overhead: float = 0.0

    def observe(self, per_sample: float, overhead: float) -> None:
        decay = 0.9 if self.per_sample else 0.0
        self.per_sample = decay * self.per_sample + (1 - decay) * per_sample
        self.overhead = decay * self.overhead + (1 - decay) * overhead

    def best_batch(self, noise_scale: float, smallest: int, largest: int) -> int:
        def value(batch: int) -> float:
            seconds = step_seconds(batch / smallest, self.per_sample * smallest, self.overhead)
            return goodput(batch, seconds, noise_scale, smallest)

        return max((round(smallest * (largest / smallest) ** (i / 64)) for i in range(65)), key=value)
