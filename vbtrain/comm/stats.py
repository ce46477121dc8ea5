"""The small record that travels with the gradients. Merging records gives the same bits in any order."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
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


def merge_votes(all_votes: Iterable[Mapping[str, int]]) -> Votes:
    merged: Votes = {}
    for votes in all_votes:
        for name, value in votes.items():
            merged[name] = max(value, merged.get(name, value))
    return merged


class Finding(StrEnum):
    """What a worker may have seen happen to some of the model's tensors, which all must then act on."""

    UNFROZEN = "unfrozen"  # is to be trained, and has no place in the layout
    RENAMED = "renamed"  # is trained, and now has another name in the model
    UNSHARE = "unshare"  # other code writes to it, so workers can no longer share one copy
    EDITED = "edited"  # by a forward pass
    CONFLICT = "conflict"  # by two forward passes that disagree
    OVERWRITTEN = "overwritten"  # in place, while it had no copy
    STEPPED = "stepped"  # by an optimizer that the engine does not know
    CHANGED = "changed"  # a buffer other than a normalisation's statistics
    GATHERED = "gathered"  # such a buffer, whose changes cannot be merged by a sum
    UNSAVED = "unsaved"  # a buffer that changed and is in no checkpoint


@dataclass
class StepStats:
    samples: int = 0
    tokens: int = 0  # of a batch in tokens, as planned
    count: int = 0  # what the loss summed over: samples or tokens
    fraction: Fixed = 0  # the rest of that, where the loss has weights
    micro_batches: int = 0  # those with a count above 0
    sums: dict[str, Fixed] = field(default_factory=dict)  # the loss, and the user's own metrics
    counts: dict[str, Fixed] = field(default_factory=dict)  # of the metrics that have a count of their own
    squares: Fixed = 0  # the sum of count * |micro-batch gradient|^2, when noise is measured
    replicas: int = 0  # that have a finite mean gradient of their own
    replica_squares: Fixed = 0  # the sum of count * |that gradient|^2
    misfit: bool = False  # a replica's integer sums did not fit their units
    used: int = 0  # a bit for each parameter that got a gradient
    late: int = 0  # a bit for each parameter whose gradient came after its bucket had left
    peaks: list[int] = field(default_factory=list)  # exact mode: the largest binary exponent in each tensor
    busy: float = 0.0  # seconds that the slowest worker computed
    overhead: float = 0.0  # seconds that the last step took beyond that, on the worker that waited least
    redo: bool = False  # nothing commits, and the step is tried again
    not_finite: bool = False  # the gradient was not, so the update was skipped
    votes: Votes = field(default_factory=dict)
    orders: dict[str, Any] = field(default_factory=dict)  # changes to a live run, by id; in a swarm they bind all
    findings: dict[str, list[str]] = field(default_factory=dict)  # for each kind of `Finding`, the tensors' names
    checksums: dict[str, list[int]] = field(default_factory=dict)  # for each part of the weights, the values seen

    @property
    def total_count(self) -> float:
        return self.count + from_fixed(self.fraction) if self.fraction else self.count

    def note(self, finding: str, names: Iterable[str]) -> None:
        if names := {*names, *self.found(finding)}:
            self.findings[finding] = sorted(names)

    def found(self, finding: str) -> list[str]:
        return self.findings.get(finding, [])

    def add_micro_batch(
        self, count: float, square_norm: float, sums: Mapping[str, float], counts: Mapping[str, float] | None = None
    ) -> None:
        """A sum over nothing may be NaN, so it is left out."""
        counts = counts or {}
        if count:
            self.count += int(count)
            self.fraction += to_fixed(count % 1)
            self.micro_batches += 1
            self.squares += to_fixed(square_norm / count)
        _add(self.counts, {name: to_fixed(value) for name, value in counts.items()})
        _add(self.sums, {name: to_fixed(value) for name, value in sums.items() if counts.get(name, count)})

    def means(self) -> dict[str, float]:
        counts = {name: from_fixed(count) for name, count in self.counts.items()}
        return {
            name: from_fixed(self.sums.get(name, 0)) / (counts.get(name, self.total_count) or math.nan)
            for name in self.sums | counts
        }

    def pack(self) -> dict[str, Any]:
        packed = {name: value for name, value in vars(self).items() if value}
        return packed | {"used": f"{self.used:x}", "late": f"{self.late:x}"}

    @classmethod
    def merge(cls, packed: Iterable[dict[str, Any]]) -> "StepStats":
        total = cls(overhead=math.inf)
        for fields in packed:
            masks: dict[str, Any] = {name: int(fields[name], 16) for name in ("used", "late")}
            other = cls(
                **{name: fields[name] for name in fields.keys() & vars(total).keys()} | masks
            )  # a later release may have more
            total.samples += other.samples
            total.tokens += other.tokens
            total.count += other.count
            total.fraction += other.fraction
            total.micro_batches += other.micro_batches
            total.squares += other.squares
            total.replicas += other.replicas
            total.replica_squares += other.replica_squares
            total.misfit |= other.misfit
            total.used |= other.used
            total.late |= other.late
            total.peaks = list(map(max, total.peaks or other.peaks, other.peaks or total.peaks))
            total.busy = max(total.busy, other.busy)
            total.overhead = min(total.overhead, other.overhead)
            total.redo |= other.redo
            total.not_finite |= other.not_finite
            total.votes = merge_votes([total.votes, other.votes])
            total.orders |= other.orders
            _add(total.sums, other.sums)
            _add(total.counts, other.counts)
            for finding, names in other.findings.items():
                total.note(finding, names)
            for part, values in other.checksums.items():
                total.checksums[part] = sorted({*values, *total.checksums.get(part, ())})
        return total


def _add(totals: dict[str, Fixed], terms: Mapping[str, Fixed]) -> None:
    for name, value in terms.items():
        totals[name] = totals.get(name, 0) + value
