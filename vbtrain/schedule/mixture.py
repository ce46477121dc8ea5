"""Draw from several sources by weight, as Levanter does, with weights that may change during a run.

Each source has its own count of draws. So after a change it goes on where it was, with no sample repeated or left out.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.schedule.order import derive_seed, permute, sample_indices

BLOCK = 1000  # a mixture's weights hold exactly within each block of this many positions
_FORM = "a number from 0 up, or pairs of a point in the run and a weight, like [[0, 0.8], [10k steps, 0.2]]"

Weight = float | list[list[Any]]  # a number, or pairs of a duration and the weight that holds from then on


def parse_weight(value: Any) -> Weight:
    """Check a source's weight, and return it in the form in which weights are compared and saved."""
    if not isinstance(value, list):
        return _parse_number(value)
    if not value or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise InputError(f"a weight is {_FORM}, and not {value!r:.60}.")
    points = [Duration.parse(point) for point, _ in value]
    if any(earlier.amount >= later.amount for earlier, later in itertools.pairwise(points)):
        raise InputError(f"the points of a weight must rise, and {[str(point) for point in points]} do not.")
    return [[str(point), _parse_number(weight)] for point, (_, weight) in zip(points, value, strict=True)]


def _parse_number(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise InputError(f"a weight is {_FORM}, and not {value!r:.60}.")


class WeightSchedule:
    """The sources' shares of a block, at each point of a run."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        pairs = [weight if isinstance(weight, list) else [[0, weight]] for weight in weights]
        changes = [[(Duration.parse(point), weight) for point, weight in each] for each in pairs]
        points = {point for each in changes for point, _ in each if point}
        units = sorted({point.unit for point in points})
        if len(units) > 1:
            raise InputError(f"the weights change at points in {' and in '.join(units)}. Give all in one unit.")
        self.unit = units[0] if units else "steps"
        self._points = [0, *sorted(point.amount for point in points)]
        self._quotas = []
        for amount in self._points:
            reached = [[0.0, *(weight for point, weight in each if point.amount <= amount)] for each in changes]
            where = f" after {Duration(amount, self.unit)}" if amount else ""
            self._quotas.append(_share_out([each[-1] for each in reached], where))

    def quotas(self, done: float) -> list[int]:
        """Return each source's share of a block, once the run has done so many of `unit`."""
        return self._quotas[bisect.bisect_right(self._points, done + 1e-9) - 1]


def _share_out(weights: list[float], where: str) -> list[int]:
    if not 0 < sum(weights) < math.inf:
        raise InputError(f"the sources' weights add up to {sum(weights):g}{where}. Give at least one a weight.")
    quotas = np.floor(np.array(weights) / sum(weights) * BLOCK + 1e-9).astype(np.int64)
    if any(weight and not quota for weight, quota in zip(weights, quotas, strict=True)):
        raise InputError(
            f"a source's weight is under 1/{BLOCK} of the sum{where}, so it would never be drawn. Raise it, or give 0."
        )
    heaviest_first = np.argsort(np.negative(weights), kind="stable")
    quotas[heaviest_first[: BLOCK - quotas.sum()]] += 1  # what rounding down has left, one each
    return quotas.tolist()


@dataclass(frozen=True)
class MixedSource:
    """One source of a data set that has the attribute `mixed_sources`. Their samples lie end to end in the data set."""

    name: str
    digest: str
    size: int
    weight: Weight = 1.0


@dataclass(frozen=True)
class Slot:
    """A source that a run has known. It keeps its place when the config's list changes."""

    name: str | None  # None if an earlier version has written the checkpoint
    digest: str
    was_alone: bool = False  # the run began on it alone, and so reads it in the order of a plain data set


@dataclass(frozen=True)
class MixtureHistory:
    """All sources that a run has known, and the shares that they have had."""

    slots: tuple[Slot, ...] = ()
    stages: tuple[tuple[int, tuple[int, ...]], ...] = ()  # the position from which they hold, and each slot's quota

    def recognising(self, sources: Sequence[MixedSource]) -> "MixtureHistory":
        """Return the history with a slot of the right name for each source. A renamed one is known by its content."""
        slots = list(self.slots)
        names = {source.name for source in sources}

        def claim(source: MixedSource, candidates: list[int]) -> bool:
            for number in candidates[:1]:
                slots[number] = replace(slots[number], name=source.name, digest=source.digest)
            return bool(candidates)

        unknown = []
        for place, source in enumerate(sources):
            by_name = [n for n, slot in enumerate(slots) if slot.name == source.name]
            by_content = [n for n, slot in enumerate(slots) if slot.digest == source.digest and slot.name not in names]
            if not claim(source, by_name or by_content):
                unknown.append((place, source))
        for place, source in unknown:
            if not claim(source, [n for n, slot in enumerate(slots) if n == place and slot.name is None]):
                slots.append(Slot(source.name, source.digest, was_alone=not self.slots and len(sources) == 1))
        stages = tuple((start, quotas + (0,) * (len(slots) - len(quotas))) for start, quotas in self.stages)
        return MixtureHistory(tuple(slots), stages)

    def continued(self, offset: int, quotas: Mapping[str, int]) -> "MixtureHistory":
        """Return the history in which the sources have these quotas, by name, from the position `offset` on."""
        by_slot = tuple(quotas.get(slot.name or "", 0) for slot in self.slots)
        past = tuple(stage for stage in self.stages if stage[0] < offset)
        if past and past[-1][1] == by_slot:
            return replace(self, stages=past)
        return replace(self, stages=(*past, (offset if past else 0, by_slot)))

    def plain(self) -> dict[str, Any]:
        return {"slots": list(map(asdict, self.slots)), "stages": [[at, list(quotas)] for at, quotas in self.stages]}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "MixtureHistory":
        stages = tuple((start, tuple(quotas)) for start, quotas in plain["stages"])
        return cls(tuple(Slot(**slot) for slot in plain["slots"]), stages)


class MixtureOrder:
    """Maps positions to the indices of a mixture's samples. Each source goes through its own epochs."""

    def __init__(self, history: MixtureHistory, sources: Sequence[MixedSource], seed: int, shuffle: bool) -> None:
        self.history = history
        self._seed = seed
        self._shuffle = shuffle
        ends = np.cumsum([source.size for source in sources]).tolist()
        self._indices = {each.name: range(end - each.size, end) for each, end in zip(sources, ends, strict=True)}
        self._starts = [start for start, _ in history.stages]
        self._drawn = [np.zeros(len(history.slots), np.int64)]  # from each source, before each stage
        for stage, end in enumerate(self._starts[1:]):
            self._drawn.append(self._drawn_before(stage, end))
        self._block = functools.lru_cache(8)(self._make_block)

    def __call__(self, positions: range) -> NDArray[np.int64]:
        parts = []
        while positions:
            stage = bisect.bisect_right(self._starts, positions.start) - 1
            first = max(self._starts[stage], positions.start // BLOCK * BLOCK)
            parts.append(self._block(stage, first)[positions.start - first :][: len(positions)])
            positions = positions[len(parts[-1]) :]
        return np.concatenate(parts)

    def _slots_in_block(self, stage: int, block: int) -> NDArray[np.intp]:
        """Return the slot at each position of a block, if all of it had this stage's quotas."""
        order = permute(np.arange(BLOCK), BLOCK, derive_seed("mixture", self._seed), block)
        return np.cumsum(self.history.stages[stage][1]).searchsorted(order, "right")

    def _drawn_before(self, stage: int, position: int) -> NDArray[np.int64]:
        """Return how many samples each source has given before a position of this stage."""
        start, quotas = self.history.stages[stage]

        def drawn_at_these_quotas(end: int) -> NDArray[np.int64]:
            block, rest = divmod(end, BLOCK)
            in_block = np.bincount(self._slots_in_block(stage, block)[:rest], minlength=len(quotas))
            return block * np.array(quotas) + in_block

        return self._drawn[stage] + drawn_at_these_quotas(position) - drawn_at_these_quotas(start)

    def _make_block(self, stage: int, first: int) -> NDArray[np.int64]:
        """Return the indices from the position `first` to the end of its block or of its stage."""
        block, within = divmod(first, BLOCK)
        end = min([(block + 1) * BLOCK, *self._starts[stage + 1 : stage + 2]])
        slots = self._slots_in_block(stage, block)[within:][: end - first]
        drawn = self._drawn_before(stage, first).tolist()
        indices = np.zeros(len(slots), np.int64)  # a source that is gone has only past positions, which stay 0
        for number, slot in enumerate(self.history.slots):
            count = int((slots == number).sum())
            if count and (own := self._indices.get(slot.name or "")):
                seed = self._seed if slot.was_alone else derive_seed("source", self._seed, number)
                draws = range(drawn[number], drawn[number] + count)
                indices[slots == number] = own.start + sample_indices(draws, len(own), seed, self._shuffle)
        return indices
