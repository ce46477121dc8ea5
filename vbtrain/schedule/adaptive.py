"""Choose batch sizes during the run, from the gradient noise, a target step time, the workers or the data."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from vbtrain.errors import InputError, require_choice
from vbtrain.sizes import are_tokens, parse_size

_STEPS_BETWEEN_CHANGES = 10  # the batch stays the same in between, so that loaders can still prefetch
_LARGEST_CHANGE = 1.2


@dataclass(frozen=True)
class Adaptive:
    """A batch size that follows `factor` times the gradient noise scale, between `min` and `max`.

    With `goal="goodput"`, it follows the batch size that makes the most progress a second.
    """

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
        """Return the batch size for `step`, moving from `batch` toward the target by a limited factor."""
        if step % _STEPS_BETWEEN_CHANGES or math.isnan(noise_scale):
            return batch
        target = self.factor * noise_scale
        if self.goal == "goodput" and math.isfinite(target):
            target = pace.best_batch(target, self.min, self.max)
        limited = min(max(target, math.floor(batch / _LARGEST_CHANGE)), math.ceil(batch * _LARGEST_CHANGE))
        return min(max(round(limited), self.min), self.max)


@dataclass(frozen=True)
class Timed:
    """A batch size for swarms: as many samples as the members can process in `seconds`."""

    seconds: float
    in_tokens: ClassVar[bool] = False


@dataclass(frozen=True)
class PerWorker:
    """A batch of `size` samples for each worker that takes part in the step (André, Strati and Klimovic 2022)."""

    size: int
    in_tokens: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        _parse_size_fields(self, "size")
        if not isinstance(self.size, int) or self.size < 1:
            raise InputError(f"A batch for each worker is a positive whole number, not {self.size!r}.")


@dataclass(frozen=True)
class Given:
    """With this as the trace, the data sizes the steps: each of its items is the list of one step's samples."""

    in_tokens: ClassVar[bool] = False


def _parse_size_fields(source: Adaptive | PerWorker, *names: str) -> None:
    """Replace the named fields, which may be text like '4096 tokens', with integers, and set `in_tokens`."""
    sizes = {name: parse_size(getattr(source, name)) for name in names}
    if source.in_tokens or are_tokens(sizes.values()):
        sizes = {name: int(size) for name, size in sizes.items()} | {"in_tokens": True}
    vars(source).update(sizes)


def step_seconds(rounds: float, compute: float, sync: float, overlap: float = 1.0) -> float:
    """Predict the duration of a step with `rounds` micro-batches on the busiest worker.

    This is the step-time model of Pollux (Qiao et al. 2021).
    """
    return (rounds - 1) * compute + (compute**overlap + sync**overlap) ** (1 / overlap)


def goodput(batch: int, seconds: float, noise_scale: float, baseline: int) -> float:
    """Return the throughput in samples per second, times the statistical efficiency relative to `baseline`."""
    return batch / seconds * (noise_scale + baseline) / (noise_scale + batch)


@dataclass
class Pace:
    """Moving averages of the compute time per sample and of the overhead per step, in seconds.

    `overhead` is measured after any overlap of compute and communication, so `step_seconds` needs no exponent for it.
    """

    per_sample: float = 0.0
    overhead: float = 0.0

    def observe(self, per_sample: float, overhead: float) -> None:
        """Add one step's timings to the moving averages."""
        decay = 0.9 if self.per_sample else 0.0
        self.per_sample = decay * self.per_sample + (1 - decay) * per_sample
        self.overhead = decay * self.overhead + (1 - decay) * overhead

    def best_batch(self, noise_scale: float, smallest: int, largest: int) -> int:
        """Return the batch size with the highest goodput, on a geometric grid from `smallest` to `largest`."""

        def goodput_at(batch: int) -> float:
            seconds = step_seconds(batch / smallest, self.per_sample * smallest, self.overhead)
            return goodput(batch, seconds, noise_scale, smallest)

        candidates = (round(smallest * (largest / smallest) ** (i / 64)) for i in range(65))
        return max(candidates, key=goodput_at)
