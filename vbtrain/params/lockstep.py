"""Keep workers whose passes contain collectives in the same sequence of them.

One worker that drops out of such a pass would hang the rest. The workers therefore exchange the name of each
collective. A worker that has given up the step, as after running out of memory, reports that instead.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vbtrain.comm.stats import StepStats
from vbtrain.errors import PeerLost, UsageError
from vbtrain.interrupts import uninterruptible
from vbtrain.params.observer import Observer

_GAVE_UP = "gave up"
_END = "the end of its passes"


class Lockstep(Observer):
    """Makes the workers agree on each collective, so that a mismatch or a failure does not hang them."""

    def __init__(self, gather: Callable[[Any], list[Any]], advice: str) -> None:
        """`gather` returns every worker's JSON value. `advice` ends the error for workers that are out of step."""
        self._gather = gather
        self._advice = advice
        self.is_idle = False  # this worker makes no pass, so it waits out the collectives of those that do
        self.is_over = False  # all workers know that this attempt at the step has no more collectives

    def begin_step(self, stats: StepStats) -> None:
        self.is_over = False

    def meet(self, name: str, value: Any = None) -> list[Any]:
        """Wait until all workers have come to `name` and return their values, or none if the attempt is over.

        Raise UsageError if a worker has come to something else.
        """
        while not self.is_over:
            with uninterruptible():
                messages = self._gather([name, value, self.is_idle])
            messages = [message if _is_well_formed(message) else [None, None, False] for message in messages]
            reached = {other for other, _, is_idle in messages if not is_idle} or {name}
            if reached == {_END} or any(other == _GAVE_UP for other, _, _ in messages):
                self.is_over = True
            elif reached == {name}:
                return [other_value for other, other_value, _ in messages if other == name]
            elif len(reached) > 1:
                first, second, *_ = [*sorted(f"to {other}" for other in reached if other), "has not"]
                raise UsageError(f"One worker has come {first}, and another {second}. {self._advice}")
        return []

    def finish(self) -> None:
        """Announce that this worker has no more collectives in this attempt."""
        self.meet(_END)

    def rollback(self) -> None:
        with suppress(PeerLost):
            self.meet(_GAVE_UP)

    def end_backward(self, stats: StepStats) -> None:
        if stats.redo:
            self.rollback()
        else:
            self.finish()
        self.is_over = False  # a sharded model has collectives between steps too


class OnePassLockstep(Lockstep):
    """Each worker makes one pass or none, and after it may wait for the gradient sums of the others."""

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        if samples:  # and not a trial pass
            self.finish()  # idle workers send their sums only after this


def _is_well_formed(message: Any) -> bool:
    """Return whether a message comes from `meet`, and not from a worker that is in another exchange altogether."""
    return isinstance(message, list) and len(message) == 3 and isinstance(message[2], bool)
