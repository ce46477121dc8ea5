"""The small record that travels with the gradients. Merging records gives the same bits in any order."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# A real number as a Python integer in units of 2**-POINT, which holds any float32 and its square without rounding.
# NaN stands for whatever is not finite, and survives addition.
Fixed = int | float
POINT = 400

Votes = dict[str, int]  # a request by any one worker binds all; of several values for one name, the largest wins


def to_fixed(value: float) -> Fixed:
    return int(math.ldexp(value, POINT)) if abs(value) < 1e150 else math.nan


def from_fixed(value: Fixed) -> float:
    return math.ldexp(value, -POINT)


def merge_votes(ballots: Iterable[Mapping[str, int]]) -> Votes:
    merged: Votes = {}
    for ballot in ballots:
        for name, value in ballot.items():
            merged[name] = max(value, merged.get(name, value))
    return merged


@dataclass
class StepStats:
    samples: int = 0
    count: int = 0  # what the loss summed over: samples or tokens
    micro_batches: int = 0  # those with a count above 0
    sums: dict[str, Fixed] = field(default_factory=dict)  # the loss, and the user's own metrics
    squares: Fixed = 0  # the sum of count * |micro-batch gradient|^2, when noise is measured
    used: int = 0  # a bit for each parameter that got a gradient
    late: int = 0  # a bit for each parameter whose gradient came after its bucket had left
    peaks: list[int] = field(default_factory=list)  # exact mode: the largest binary exponent in each tensor
    busy: float = 0.0  # seconds that the slowest worker computed
    overhead: float = 0.0  # seconds that the last step took beyond that, on the worker that waited least
    redo: bool = False  # nothing commits, and the step is tried again
    not_finite: bool = False  # the gradient was not, so the update was skipped
    votes: Votes = field(default_factory=dict)

    def add(self, name: str, value: float) -> None:
        self.sums[name] = self.sums.get(name, 0) + to_fixed(value)

    def add_micro_batch(self, count: float, square_norm: float, sums: Mapping[str, float]) -> None:
        if count:
            self.count += int(count)
            self.micro_batches += 1
            self.squares += to_fixed(square_norm / count)
            for name, value in sums.items():
                self.add(name, value)

    def means(self) -> dict[str, float]:
        return {name: from_fixed(total) / self.count if self.count else math.nan for name, total in self.sums.items()}

    def pack(self) -> dict[str, Any]:
        packed = {name: value for name, value in vars(self).items() if value}
        return packed | {"used": f"{self.used:x}", "late": f"{self.late:x}"}

    @classmethod
    def merge(cls, packed: Iterable[dict[str, Any]]) -> "StepStats":
        total = cls(overhead=math.inf)
        for fields in packed:
            masks: dict[str, Any] = {name: int(fields[name], 16) for name in ("used", "late")}
            other = cls(**fields | masks)
            total.samples += other.samples
            total.count += other.count
            total.micro_batches += other.micro_batches
            total.squares += other.squares
            total.used |= other.used
            total.late |= other.late
            total.peaks = list(map(max, total.peaks or other.peaks, other.peaks or total.peaks))
            total.busy = max(total.busy, other.busy)
            total.overhead = min(total.overhead, other.overhead)
            total.redo |= other.redo
            total.not_finite |= other.not_finite
            total.votes = merge_votes([total.votes, other.votes])
            for name, value in other.sums.items():
                total.sums[name] = total.sums.get(name, 0) + value
        return total
