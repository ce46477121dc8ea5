"""Define the batch-size trace, whose queries cost the same at any step."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError, require_choice
from vbtrain.sizes import MAX_BATCH, Tokens, sized

MAX_ROWS = 20_000_000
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
        """Validate the sizes. `source` and `lines` say where they came from, for error messages.

        A run that switches to a trace with `by_samples` enters it at the samples it has consumed, and not at its step
        number. With `in_tokens`, everything that this class calls samples is tokens.
        """
        require_choice("trace_end", end, ENDS)
        values = np.asarray(sizes)
        self.in_tokens = in_tokens
        if values.ndim != 1 or not values.size or values.dtype.kind not in "iu":
            raise InputError(f"{source} must be a list of whole batch sizes, with at least one.")
        self.sizes = values.astype(np.int64, copy=False)
        self.end = end
        self.source = source
        self.lines = lines
        self.by_samples = by_samples
        bad_rows = np.flatnonzero((self.sizes < 1) | (self.sizes > MAX_BATCH))
        if len(bad_rows):
            row = int(bad_rows[0])
            raise InputError(f"{self.locate(row)}: a batch size is from 1 to {MAX_BATCH}, not {self.sizes[row]}.")
        self._cumulative = np.concatenate([[0], np.cumsum(self.sizes)])
        self.rows = len(self.sizes)
        self.total = int(self._cumulative[-1])

    @classmethod
    def constant(cls, size: int) -> "Trace":
        return cls([size], "hold", "the batch size", in_tokens=isinstance(size, Tokens))

    @property
    def steps(self) -> int | None:
        """Return the number of steps, or None if the trace never ends."""
        return self.rows if self.end == "stop" else None

    def size(self, step: int) -> int | None:
        """Return a step's batch size, or None if the trace has ended by then."""
        if step < self.rows or self.end == "repeat":
            return int(self.sizes[step % self.rows])
        return int(self.sizes[-1]) if self.end == "hold" else None

    def first(self, steps: int) -> NDArray[np.int64]:
        """Return the sizes of the first `steps` steps. A trace that stops is extended by its last row."""
        rows = np.arange(steps)
        return self.sizes[rows % self.rows if self.end == "repeat" else np.minimum(rows, self.rows - 1)]

    def samples_before(self, step: int) -> int:
        """Return the number of samples in the first `step` steps. A trace that stops is extended by its last row."""
        if step <= self.rows or self.end == "repeat":
            repeats, rest = divmod(step, self.rows)
            return repeats * self.total + int(self._cumulative[rest])
        return self.total + (step - self.rows) * int(self.sizes[-1])

    def steps_within(self, samples: int) -> int:
        """Return the most steps that together take at most `samples`."""
        if samples < self.total or self.end == "repeat":
            repeats, rest = divmod(samples, self.total)
            return repeats * self.rows + int(self._cumulative.searchsorted(rest, side="right")) - 1
        return self.rows + ((samples - self.total) // int(self.sizes[-1]) if self.end == "hold" else 0)

    def steps_to_reach(self, samples: int) -> int:
        """Return the fewest steps that take at least `samples`, or all steps if they take fewer."""
        steps = self.steps_within(samples - 1) + 1 if samples > 0 else 0
        return min(steps, self.steps or steps)

    def epoch_ends(self, dataset_size: int) -> Iterator[int]:
        """Yield the number of completed steps at the end of each epoch, under `epoch_end: drop`."""
        self.require_within(dataset_size)
        step = 0
        while step != self.steps:
            step = self.steps_within(self.samples_before(step) + dataset_size)
            yield step

    def require_within(self, dataset_size: int) -> None:
        """Raise InputError if any batch is larger than the data set."""
        bad_rows = np.flatnonzero(self.sizes > dataset_size)
        if len(bad_rows):
            row = int(bad_rows[0])
            raise InputError(
                f"{self.locate(row)}: a batch of {self.sizes[row]} does not fit an epoch of {dataset_size} "
                "samples. Lower it, or use `epoch_end: carry`."
            )

    def locate(self, row: int) -> str:
        """Describe where a row came from, for an error message."""
        if self.lines is not None:
            return f"{self.source}, line {self.lines[row]} (step {row + 1})"
        return self.source if len(self.sizes) == 1 else f"{self.source}, step {row + 1}"

    def __str__(self) -> str:
        """Return a description that is the same for equal traces, wherever they came from."""
        if self.rows == 1 and self.end != "stop":
            return f"always {sized(self.total, self.in_tokens)}"
        digest = hashlib.sha256(self.sizes.tobytes() + self.end.encode()).hexdigest()[:12]
        return f"a trace of {self.rows} steps and {self.total} {'tokens' if self.in_tokens else 'samples'} ({digest})"
