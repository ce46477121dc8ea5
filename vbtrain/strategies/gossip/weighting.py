"""Weight each replica's gradient by its part of the loss's count, so that their mean is the whole batch's gradient."""

import math

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import UsageError

_TRIAL_STEPS = 10
_PATIENCE_SECONDS = 30.0


class Weighting:
    """Finds this worker's part of a step's count, times the number of workers.

    That takes an exchange among all workers, which gossip otherwise avoids. So they stop exchanging counts if in their
    first steps those were one fixed multiple of the samples, or of the tokens of a batch in tokens.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._ratio: float | None = None  # of the count to the size of a share
        self._trials_left: float = _TRIAL_STEPS

    def weight(self, step: int, count: float, size: int, batch_size: int) -> float:
        """Return this worker's weight, from the `count` over its `size` samples or tokens. All workers call this."""
        workers = self._group.size
        if workers == 1:
            return 1.0
        if not self._trials_left:
            if self._fits_ratio(count, size):
                return workers * size / batch_size
            self._begin_exchanging(step)
        self._trials_left -= 1
        parts = self._group.gather([count, size])
        total = sum(part for part, _ in parts)
        if self._ratio is None:
            self._ratio = total / batch_size
        if not all(self._fits_ratio(*part) for part in parts):
            self._trials_left = math.inf
        return workers * count / total if total else workers * size / batch_size

    def _fits_ratio(self, count: float, size: int) -> bool:
        return math.isclose(count, (self._ratio or 0) * size, rel_tol=1e-6)

    def _begin_exchanging(self, step: int) -> None:
        """Go back to exchanging counts for good, which is possible only if all workers see a change in this step."""
        if not self._group.try_barrier(f"counts/{step}", min(_PATIENCE_SECONDS, self._group.timeout)):
            raise UsageError(
                f"Until step {step:,} the loss's count was in proportion to the samples, so gossip's workers stopped "
                "exchanging it. Now it is not on this worker, and the others cannot learn that in time to weight their "
                "gradients. Return the number of samples as the count, or use all-reduce."
            )
        self._trials_left = math.inf
