"""Decide which sample of a data set lies at each position of the sample stream."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vbtrain.schedule.mixture import MixedSource, MixtureHistory, MixtureOrder, WeightSchedule
from vbtrain.schedule.order import Positions, derive_seed, sample_indices, scramble

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
_LARGEST_GAP = 4096  # positions that lie further apart, as around a skip, are looked up separately


class SampleOrder:
    """Maps positions to a data set's indices: epoch by epoch, as a mixture, or in proportion to `weights`.

    A mixture has the weights of a run's start, until it is told to `follow` the run's history.
    """

    def __init__(self, dataset: Any, seed: int, shuffle: bool, weights: NDArray[np.float64] | None = None) -> None:
        self._size = len(dataset)
        self._seed = seed
        self._shuffle = shuffle
        self._cumulative = None
        self.digest = None  # of the weights
        if weights is not None:
            totals = np.cumsum(weights)
            self._cumulative = totals / totals[-1]
            self.digest = hashlib.sha256(weights.astype(np.float32).tobytes()).hexdigest()[:12]
        self.sources: list[MixedSource] = mixed_sources(dataset)
        self.mixture: MixtureOrder | None = None
        if self.sources:
            quotas = WeightSchedule([source.weight for source in self.sources]).quotas(0)
            by_name = {source.name: quota for source, quota in zip(self.sources, quotas, strict=True)}
            self.follow(MixtureHistory().recognising(self.sources).continued(0, by_name))

    def follow(self, history: MixtureHistory) -> None:
        if len(history.slots) == 1:  # nothing has ever been mixed in
            self.mixture = None
        elif not self.mixture or self.mixture.history != history:
            self.mixture = MixtureOrder(history, self.sources, self._seed, self._shuffle)

    @property
    def has_whole_epochs(self) -> bool:
        """Return whether each epoch holds every sample once."""
        return self.mixture is None and self._cumulative is None

    def __call__(self, positions: Positions) -> NDArray[np.int64]:
        if not isinstance(positions, range):
            return self._at_scattered(np.array(positions))
        if self._cumulative is not None:
            counters = np.arange(positions.start, positions.stop).astype(np.uint64) * _GOLDEN_GAMMA
            bits = scramble(counters + np.uint64(derive_seed("weights", self._seed))) >> np.uint64(11)
            return self._cumulative.searchsorted(bits / 2**53, "right").astype(np.int64)
        if self.mixture:
            return self.mixture(positions)
        return sample_indices(positions, self._size, self._seed, self._shuffle)

    def _at_scattered(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        ordered = np.sort(positions)
        indices = np.empty(len(positions), np.int64)
        for near in np.split(ordered, np.flatnonzero(np.diff(ordered) > _LARGEST_GAP) + 1):
            covering = range(int(near[0]), int(near[-1]) + 1)
            inside = (positions >= covering.start) & (positions < covering.stop)
            indices[inside] = self(covering)[positions[inside] - covering.start]
        return indices


def mixed_sources(dataset: Any) -> list[MixedSource]:
    """Return the sources that a data set mixes, which only the built-in language data has."""
    return getattr(dataset, "mixed_sources", [])
