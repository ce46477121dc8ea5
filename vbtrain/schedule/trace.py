"""A batch-size trace, and arithmetic on it that costs the same at any step."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError, require_choice
from vbtrain.schedule.tokens import Tokens, sized

MAX_ROWS = 20_000_000
MAX_BATCH = 2**31 - 1
ENDS = ("stop", "hold", "repeat")


class Trace:
    """The batch size of every step, counted from 0. After the last row it stops, holds that row or repeats."""

    def __init__(
        self,
        sizes: Sequence[int] | NDArray[np.integer],
        end: str = "stop",
        source: str = "the trace",
        lines: NDArray[np.int64] | None = None,
        by_samples: bool = False,
        in_tokens: bool = False,
    ) -> None:
        """A run that changes to a trace `by_samples` enters it where its samples put it, and not at its step."""
        require_choice("trace_end", end, ENDS)
        given, self.in_tokens = np.asarray(sizes), in_tokens  # then all that is called samples here is tokens
        if given.ndim != 1 or not given.size or given.dtype.kind not in "iu":
            raise InputError(f"{source} must be a list of whole batch sizes, with at least one.")
        self.sizes = given.astype(np.int64, copy=False)
        self.end, self.source, self.lines, self.by_samples = end, source, lines, by_samples
        for row in np.flatnonzero((self.sizes < 1) | (self.sizes > MAX_BATCH))[:1]:
            raise InputError(f"{self.locate(int(row))}: a batch size is from 1 to {MAX_BATCH}, not {self.sizes[row]}.")
        self._cumulative = np.concatenate([[0], np.cumsum(self.sizes)])
        self.rows, self.total = len(self.sizes), int(self._cumulative[-1])

    @classmethod
    def constant(cls, size: int) -> "Trace":
        return cls([size], "hold", "the batch size", in_tokens=isinstance(size, Tokens))

    @property
    def steps(self) -> int | None:
        """How many steps there are, or None if the trace never ends."""
        return self.rows if self.end == "stop" else None

    def size(self, step: int) -> int | None:
        if step < self.rows or self.end == "repeat":
            return int(self.sizes[step % self.rows])
        return int(self.sizes[-1]) if self.end == "hold" else None

    def first(self, steps: int) -> NDArray[np.int64]:
        """The sizes of that many steps. A trace that stops is extended by its last row."""
        rows = np.arange(steps)
        return self.sizes[rows % self.rows if self.end == "repeat" else np.minimum(rows, self.rows - 1)]

    def samples_before(self, step: int) -> int:
        """Samples in the first `step` steps. A trace that stops is extended by its last row."""
        if step <= self.rows or self.end == "repeat":
            repeats, rest = divmod(step, self.rows)
            return repeats * self.total + int(self._cumulative[rest])
        return self.total + (step - self.rows) * int(self.sizes[-1])

    def steps_within(self, samples: int) -> int:
        """The most steps that take no more than `samples`."""
        if samples < self.total or self.end == "repeat":
            repeats, rest = divmod(samples, self.total)
            return repeats * self.rows + int(self._cumulative.searchsorted(rest, side="right")) - 1
        return self.rows + ((samples - self.total) // int(self.sizes[-1]) if self.end == "hold" else 0)

    def steps_to_reach(self, samples: int) -> int:
        """The fewest steps that take at least `samples`, or all there are."""
        steps = self.steps_within(samples - 1) + 1 if samples > 0 else 0
        return min(steps, self.steps or steps)

    def epoch_ends(self, dataset_size: int) -> Iterator[int]:
        """Under `epoch_end: drop`, the number of steps done at the end of each epoch."""
        self.require_within(dataset_size)
        step = 0
        while step != self.steps:
            step = self.steps_within(self.samples_before(step) + dataset_size)
            yield step

    def require_within(self, dataset_size: int) -> None:
        for row in np.flatnonzero(self.sizes > dataset_size)[:1]:
            raise InputError(
                f"{self.locate(int(row))}: a batch of {self.sizes[row]} does not fit an epoch of {dataset_size} "
                "samples. Lower it, or use `epoch_end: carry`."
            )

    def locate(self, row: int) -> str:
        """Name a row for an error message."""
        if self.lines is not None:
            return f"{self.source}, line {self.lines[row]} (step {row + 1})"
        return self.source if len(self.sizes) == 1 else f"{self.source}, step {row + 1}"

    def __str__(self) -> str:
        """Equal for equal traces, wherever they came from."""
        if self.rows == 1 and self.end != "stop":
            return f"always {sized(self.total, self.in_tokens)}"
        digest = hashlib.sha256(self.sizes.tobytes() + self.end.encode()).hexdigest()[:12]
        return f"a trace of {self.rows} steps and {self.total} {'tokens' if self.in_tokens else 'samples'} ({digest})"
