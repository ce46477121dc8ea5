"""Define the learning-rate schedules, and the rules that adapt an update to its batch size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vbtrain.errors import InputError
from vbtrain.usercode import check_arguments, load_function

SCHEDULES = ("constant", "cosine", "linear", "step", "wsd")
Shape = str | Callable[[float], float]  # a name in SCHEDULES, file.py:function, or a function of the fraction done


@dataclass(frozen=True)
class Scaling:
    """The factors that a rule applies to one update."""

    rate: float  # multiplies the learning rate
    gradient: float = 1.0  # multiplies the clipped gradient and the weight decay
    betas: float | None = None  # Adam's betas are raised to this power, and its epsilon is divided by its square root
    decay: float = 1.0  # multiplies the weight decay alone

    @property
    def effective_rate(self) -> float:
        return self.rate * self.gradient


# Each rule takes the ratio of the batch size to the reference batch, and AdaScale's gain.
RULES: dict[str, Callable[[float, float], Scaling]] = {
    "constant": lambda scale, gain: Scaling(1.0),
    "linear": lambda scale, gain: Scaling(scale),  # Goyal et al. 2017
    "root": lambda scale, gain: Scaling(math.sqrt(scale)),  # Krizhevsky 2014; Hoffer et al. 2017
    # Scaling the gradient instead of the rate keeps each gradient's weight in the momentum fixed (André et al. 2022).
    "linear-momentum": lambda scale, gain: Scaling(1.0, gradient=scale),
    "adascale": lambda scale, gain: Scaling(gain),  # Johnson et al. 2020
    "adam": lambda scale, gain: Scaling(math.sqrt(scale), betas=scale),  # Malladi et al. 2022; Marek et al. 2025
}


def apply_rule(rule: str, scale: float, gain: float, schedule: float, scale_decay: bool = False) -> Scaling:
    """Return the scaling for a batch of `scale` times the reference, given the schedule's multiplier `schedule`."""
    scaling = RULES[rule](scale, gain)
    decay = scale / scaling.effective_rate if scale_decay else 1.0  # Bergsma et al. 2025
    return Scaling(schedule * scaling.rate, scaling.gradient, scaling.betas, decay)


@dataclass(frozen=True)
class Schedule:
    """A learning-rate warm-up and decay, with all lengths in one unit."""

    kind: Shape = "constant"
    warmup: float = 0
    length: float = math.inf
    milestones: tuple[float, ...] = ()
    factor: float = 0.1
    stable: float = 0  # where the decay of `wsd` begins
    floor: float = 0  # the fraction of the rate that remains after the decay

    def pack(self) -> dict[str, Any]:
        """Return the schedule as a JSON-compatible dict. A callable is stored by name only."""
        length = None if self.length == math.inf else self.length
        return {name: getattr(self, name) for name in ("warmup", "factor", "stable", "floor")} | {
            "kind": schedule_name(self.kind),
            "length": length,
            "milestones": list(self.milestones),
        }

    @classmethod
    def unpack(cls, packed: dict[str, Any]) -> "Schedule":
        """Rebuild a schedule from the result of `pack`."""
        length = math.inf if packed["length"] is None else packed["length"]
        return cls(
            kind=packed["kind"],
            warmup=packed["warmup"],
            length=length,
            milestones=tuple(packed["milestones"]),
            factor=packed["factor"],
            stable=packed.get("stable", 0),
            floor=packed.get("floor", 0),
        )

    def at(self, progress: float, stride: float) -> float:
        """Return the learning-rate multiplier for a step that starts at `progress` and covers `stride`."""
        warmup_factor = min(1.0, (progress + stride) / self.warmup) if self.warmup else 1.0
        return warmup_factor * self.decay(progress)

    def decay(self, progress: float) -> float:
        """Return the multiplier at `progress`, without the warm-up."""
        if self.kind == "step":
            return max(self.floor, self.factor ** sum(progress >= milestone for milestone in self.milestones))
        start = max(self.warmup, self.stable)
        if self.kind not in SCHEDULES:
            remaining = self._call_custom(min(1.0, progress / self.length))
        elif self.kind == "constant" or progress <= start:
            return 1.0
        else:
            done = 1.0 if progress >= self.length else (progress - start) / (self.length - start)
            remaining = (1 + math.cos(math.pi * done)) / 2 if self.kind == "cosine" else 1 - done
        return self.floor + (1 - self.floor) * remaining

    @cached_property
    def _function(self) -> Callable[[float], float]:
        """Load the user's schedule function, and check that it takes one argument."""
        function = load_function(self.kind) if isinstance(self.kind, str) else self.kind
        check_arguments(function, 1, {})
        return function

    def _call_custom(self, fraction: float) -> float:
        """Call the user's schedule function, and check its result."""
        value = self._function(fraction)
        if not (hasattr(value, "__float__") and 0 <= value < math.inf):
            raise InputError(
                f"The schedule {schedule_name(self.kind)} returned {value!r} at {fraction:.4g}. It multiplies the "
                "rate, so it must be a number from 0 up."
            )
        return float(value)


def schedule_name(kind: Shape) -> str:
    return kind if isinstance(kind, str) else getattr(kind, "__qualname__", type(kind).__name__)
