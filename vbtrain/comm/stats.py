"""Define the per-step statistics that workers exchange. Merging them gives the same bits in any order."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

# A fixed-point number: a Python integer in units of 2**-POINT, which holds any float32 and its square exactly.
# NaN represents any value that is not finite, and propagates through addition.
Fixed = int | float
POINT = 400

Votes = dict[str, int]  # requests by name; one worker's request applies to all, and the largest value wins


def to_fixed(value: float) -> Fixed:
    """Convert a float to fixed point. A value that is not finite, or is 1e150 or more in size, becomes NaN."""
    return int(math.ldexp(value, POINT)) if abs(value) < 1e150 else math.nan


def from_fixed(value: Fixed) -> float:
    return math.ldexp(value, -POINT)


def merge_votes(all_votes: Iterable[Mapping[str, int]]) -> Votes:
    """Return the largest value for each name."""
    merged: Votes = {}
    for votes in all_votes:
        for name, value in votes.items():
            merged[name] = max(value, merged.get(name, value))
    return merged


class Retry(StrEnum):
    """A reason why an attempt at a step does not commit. The step is then tried again with the same samples."""

    ABANDONED = "a worker gave it up"  # for lack of memory, after an error, or on a signal
    LAYOUT = "the trained parameters changed"
    SCALE = "the integer gradient sums needed another scale"
    LATE_GRADIENT = "a gradient came after its bucket was sent"
    WHOLE_BATCH = "the loss needs the rows of all workers"
    EDIT = "a parameter was edited in place for the first time"
    BUFFER = "a buffer without a rule changed for the first time"
    ROUNDED = "a weight that was gathered in 16 bits was used in float32"
    MEMBERS = "a member was lost, or its weights differed"


class Finding(StrEnum):
    """An event that one worker observed on some of the model's tensors, and that all workers must act on."""

    UNFROZEN = "unfrozen"  # it should now be trained, but is not in the layout
    RENAMED = "renamed"  # it is trained, and now has another name in the model
    UNSHARE = "unshare"  # other code writes to it, so workers can no longer share one copy
    UNSHARD = "unshard"  # other code uses this optimizer in a way that needs its whole state or gradients
    STRAY = "stray"  # it got a gradient from a backward pass that was not the engine's
    LATE = "late"  # it got a gradient after its bucket was sent
    EDITED = "edited"  # a forward pass modified it
    CONFLICT = "conflict"  # two forward passes modified it differently
    OVERWRITTEN = "overwritten"  # it was modified in place while no copy of it was kept
    REPEATED = "repeated"  # such a modification was made more than once, and each time has an effect
    STEPPED = "stepped"  # an optimizer that the engine does not know updated it
    WIDE = "wide"  # it is sharded, and may be used in float32, so it cannot be gathered in 16 bits
    CHANGED = "changed"  # a buffer changed, other than a normalisation layer's statistics
    GATHERED = "gathered"  # such a buffer changed in a way that cannot be merged by a sum
    UNTRIED = "untried"  # such a buffer has no rule, and its batch was cut
    MEAN_FITS = "mean fits"  # trial passes have shown that the rule `mean` is right for it
    MEAN_IS_WRONG = "mean is wrong"
    FROM_LOSS = "from loss"  # a buffer was changed by the function of a `whole_batch` loss
    UNSAVED = "unsaved"  # a buffer changed that is not saved in checkpoints


@dataclass
class StepStats:
    """One step's counts, metrics and control messages, from one worker or merged over all of them."""

    samples: int = 0
    tokens: int = 0  # the planned tokens, if the batch is in tokens
    count: int = 0  # how many items (samples or tokens) the loss summed over
    fraction: Fixed = 0  # the fractional parts of the count, if the loss has weights
    micro_batches: int = 0  # how many had a count above 0
    sums: dict[str, Fixed] = field(default_factory=dict)  # the loss and the user's metrics
    counts: dict[str, Fixed] = field(default_factory=dict)  # the denominators of the metrics that do not use `count`
    squares: Fixed = 0  # the sum of count * |micro-batch gradient|^2, when noise is measured
    replicas: int = 0  # how many replicas have a finite mean gradient
    replica_squares: Fixed = 0  # the sum of count * |replica's mean gradient|^2
    used: int = 0  # a bit mask of the parameters that got a gradient
    exponents: list[int] = field(default_factory=list)  # in exact mode: that of each slot's largest element
    busy: float = 0.0  # the slowest worker's compute time, in seconds
    overhead: float = 0.0  # the previous step's seconds beyond its compute time, on the worker that waited least
    retry_reasons: list[str] = field(default_factory=list)  # with any, nothing is committed
    not_finite: bool = False  # some replica's gradient was not finite, so it skipped its update
    votes: Votes = field(default_factory=dict)
    orders: dict[str, Any] = field(default_factory=dict)  # changes to a live run, by id; a whole swarm applies them
    findings: dict[str, list[str]] = field(default_factory=dict)  # the tensors' names for each kind of `Finding`
    checksums: dict[str, list[int]] = field(default_factory=dict)  # the distinct checksums of each part of the weights

    @property
    def redo(self) -> bool:
        """Whether the step will be tried again."""
        return bool(self.retry_reasons)

    def retry(self, *reasons: str) -> None:
        """Keep this attempt at the step from committing, on every worker that gets these statistics."""
        if reasons:
            self.retry_reasons = sorted({*self.retry_reasons, *reasons})

    @property
    def total_count(self) -> float:
        """Return the loss's count, including its fractional part."""
        return self.count + from_fixed(self.fraction) if self.fraction else self.count

    def add_finding(self, finding: str, names: Collection[str]) -> None:
        """Record that `finding` applies to the named tensors."""
        if names:
            self.findings[finding] = sorted({*names, *self.names_with(finding)})

    def names_with(self, finding: str) -> list[str]:
        """Return the names of the tensors to which `finding` applies."""
        return self.findings.get(finding, [])

    def add_micro_batch(
        self,
        count: float,
        square_norm: float,
        sums: Mapping[str, float],
        counts: Mapping[str, float] | None = None,
        share: float | None = None,
    ) -> None:
        """Add one micro-batch's results. A sum whose count is 0 may be NaN, so it is left out.

        `square_norm` is that of a gradient summed over `share` items, which by default are those of `count`.
        """
        counts = counts or {}
        share = count if share is None else share
        self.count += int(count)
        self.fraction += to_fixed(count % 1)
        if share:
            self.micro_batches += 1
            self.squares += to_fixed(square_norm / share)
        if counts:
            _add(self.counts, {name: to_fixed(value) for name, value in counts.items()})
        _add(self.sums, {name: to_fixed(value) for name, value in sums.items() if counts.get(name, count)})

    def means(self) -> dict[str, float]:
        """Return each metric's sum divided by its count, or NaN if the count is 0."""
        counts = {name: from_fixed(count) for name, count in self.counts.items()}
        return {
            name: from_fixed(self.sums.get(name, 0)) / (counts.get(name, self.total_count) or math.nan)
            for name in self.sums | counts
        }

    def add(self, other: "StepStats") -> None:
        """Add the statistics of another worker or replica to these, apart from `overhead`."""
        self.samples += other.samples
        self.tokens += other.tokens
        self.count += other.count
        self.fraction += other.fraction
        self.micro_batches += other.micro_batches
        self.squares += other.squares
        self.replicas += other.replicas
        self.replica_squares += other.replica_squares
        self.used |= other.used
        if other.exponents:
            self.exponents = list(map(max, self.exponents or other.exponents, other.exponents))
        self.busy = max(self.busy, other.busy)
        self.retry(*other.retry_reasons)
        self.not_finite |= other.not_finite
        if other.votes:
            self.votes = merge_votes([self.votes, other.votes])
        self.orders |= other.orders
        _add(self.sums, other.sums)
        _add(self.counts, other.counts)
        for finding, names in other.findings.items():
            self.add_finding(finding, names)
        for part, values in other.checksums.items():
            self.checksums[part] = sorted({*values, *self.checksums.get(part, ())})

    def pack(self) -> dict[str, Any]:
        """Return the fields as a JSON-compatible dict, leaving out empty ones. The bit mask is in hexadecimal."""
        return {name: value for name, value in vars(self).items() if value} | {"used": f"{self.used:x}"}

    @classmethod
    def merge(cls, packed: Iterable[dict[str, Any]]) -> "StepStats":
        """Combine several workers' packed statistics into one record."""
        total = cls(overhead=math.inf)
        for fields in packed:
            other = cls(**fields)
            other.used = int(fields["used"], 16)
            total.add(other)
            total.overhead = min(total.overhead, other.overhead)
        return total


def _add(totals: dict[str, Fixed], terms: Mapping[str, Fixed]) -> None:
    for name, value in terms.items():
        totals[name] = totals.get(name, 0) + value
