"""Count the tokens in any part of the sample stream. Nothing here imports torch."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError
from vbtrain.schedule.order import Positions
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.schedule.skips import NO_SKIPS, Skips

_CHUNK = 1 << 16


class TokenIndex:
    """Looks up token counts by position in the sample stream.

    A data set's `lengths` are each sample's tokens in the forward pass. Its `counts` are those that the loss counts.
    """

    def __init__(self, dataset: Any, order: SampleOrder) -> None:
        self._dataset = dataset
        self._order = order
        self._size = len(dataset)

    @staticmethod
    def possible(dataset: Any) -> bool:
        """Return whether the data set says how many tokens its samples have."""
        return getattr(dataset, "lengths", None) is not None or bool(getattr(dataset, "tokens_per_sample", None))

    def _per_sample(self, name: str) -> Any:
        """Return the data set's `lengths` or `counts` as an object with `take(indices)`.

        `counts` defaults to `lengths`, and `lengths` defaults to `tokens_per_sample`.
        """
        provided = getattr(self._dataset, name, None)
        if provided is None:
            if name == "counts":
                return self._lengths
            return _ConstantLengths(self._dataset.tokens_per_sample)
        if hasattr(provided, "take") and not hasattr(provided, "shape"):  # a lazy lookup from a built-in data set
            return provided
        values = np.asarray(provided)
        if values.shape != (self._size,) or values.dtype.kind not in "iu" or values.min() < 1:
            raise InputError(
                f"The data set's `{name}` must have a whole number from 1 up for each of its {self._size:,} samples."
            )
        return values

    @cached_property
    def _lengths(self) -> Any:
        return self._per_sample("lengths")

    @cached_property
    def _counts(self) -> Any:
        return self._per_sample("counts")

    def lengths(self, positions: Positions) -> NDArray[np.int64]:
        return self._lengths.take(self._order(positions)).astype(np.int64)

    def counts(self, positions: Positions) -> NDArray[np.int64]:
        return self._counts.take(self._order(positions)).astype(np.int64)

    @cached_property
    def _epoch_tokens(self) -> int:
        chunks = (np.arange(start, min(start + _CHUNK, self._size)) for start in range(0, self._size, _CHUNK))
        return sum(int(self._counts.take(chunk).sum(dtype=np.int64)) for chunk in chunks)

    @cached_property
    def mean(self) -> float:
        """Return the mean of `counts` over the first samples of the stream."""
        return float(self.counts(range(min(self._size, _CHUNK))).mean())

    def tokens_in(self, span: range) -> int:
        """Return the number of tokens that the loss counts in `span`."""
        epochs = 0
        if len(span) >= self._size and span.start % self._size == 0 and self._order.has_whole_epochs:
            epochs = len(span) // self._size
        rest = span[epochs * self._size :]
        chunks = (rest[start : start + _CHUNK] for start in range(0, len(rest), _CHUNK))
        in_whole_epochs = epochs * self._epoch_tokens if epochs else 0
        return in_whole_epochs + sum(int(self.counts(chunk).sum()) for chunk in chunks)

    def tokens_in_first(self, samples: int, skips: Skips = NO_SKIPS) -> int:
        """Return the number of tokens that the loss counts in a run's first `samples` samples."""
        return sum(map(self.tokens_in, skips.next_kept(0, samples)))

    def take(self, start: int, budget: int, skips: Skips = NO_SKIPS) -> tuple[Positions, int]:
        """Return the longest span from `start` within `budget` tokens (at least one sample), and its token count."""
        lookahead = int(1.25 * budget / self.mean) + 8
        totals = self.counts(skips.take(start, lookahead)).cumsum()
        while totals[-1] < budget:
            lookahead *= 2
            totals = self.counts(skips.take(start, lookahead)).cumsum()
        taken = max(1, int(totals.searchsorted(budget, "right")))
        return skips.take(start, taken), int(totals[taken - 1])


class _ConstantLengths:
    """Stands in for an array in which all samples have the same length."""

    def __init__(self, length: int) -> None:
        self._length = length

    def take(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.full(len(indices), self._length)
