"""Holds back an error in the user's code until all workers know of it, so that they can save before they stop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from vbtrain.engine.engine import Engine
from vbtrain.errors import Diverged, EvaluationStopped, FolderGone, Interrupted, PeerLost, WorkerFailed
from vbtrain.trainer.callback import Callback, overrides

FAILED = "failed"  # the name of the vote with which a worker reports an error
_LEAST_PATIENCE = 30.0  # seconds


class HeldError:
    """The first error that this worker has met. With several replicas none is held, as their steps may differ."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.clear()

    def clear(self) -> None:
        self._timeout = self._engine.state.group.timeout
        self._step_began = self._last_step_began = time.monotonic()
        self.error: Exception | None = None
        self.can_save = False  # all workers have stopped after the same step
        self.broken_callback: str | None = None  # one with a state, which an error may have left half updated

    def begin_step(self) -> None:
        self._last_step_began = self._step_began
        self._step_began = time.monotonic()

    @contextmanager
    def catching(self, hurry: bool = True, callback: Callback | None = None) -> Iterator[None]:
        """Hold any error from the block. `callback` is one that the block tells of a step or a row.

        With `hurry`, this worker then waits only a few steps' time for the others. They may be stuck in a collective
        of the user's own, which this worker will never join.
        """
        try:
            yield
        except (Interrupted, EvaluationStopped, PeerLost, Diverged, FolderGone):
            raise
        except Exception as error:
            if callback is not None and overrides(callback, "state_dict"):
                self.broken_callback = type(callback).__name__
            if self.can_save or self._engine.state.strategy.replica_count > 1:
                raise
            self.error = self.error or error
            if hurry:
                patience = _LEAST_PATIENCE + 3 * (time.monotonic() - self._last_step_began)
                self._engine.state.group.set_timeout(min(self._timeout, patience))

    def raise_on_all_workers(self) -> NoReturn:
        """Raise this worker's error, or else one that names the worker which has one. All workers call this."""
        group = self._engine.state.group
        step = self._engine.step
        answers = group.gather([FAILED, step, self.error and f"{type(self.error).__name__}: {self.error}"])
        group.set_timeout(self._timeout)
        self.can_save = all(isinstance(answer, list) and answer[:2] == [FAILED, step] for answer in answers)
        if self.error:
            raise self.error
        messages = [
            f"Worker {rank} failed with {each[2]}" for rank, each in enumerate(answers) if self.can_save and each[2]
        ]
        raise WorkerFailed(messages[0] if messages else "Another worker has failed.")
