"""Evaluates the model whenever an evaluation is due."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.step import Report, Step
from vbtrain.errors import EvaluationStopped
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.evaluator import Evaluator
from vbtrain.trainer.interval import Interval

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer


class Evaluation(BuiltinCallback):
    """Evaluates on the validation data at each `interval`, and passes the metrics to `publish`."""

    def __init__(
        self, run: RunState, evaluator: Evaluator, interval: Interval, publish: Callable[[dict[str, float]], None]
    ) -> None:
        self._run = run
        self._evaluator = evaluator
        self._interval = interval
        self._publish = publish

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        self._interval.begin_step()

    def votes(self) -> Votes:
        return self._interval.votes()

    def needs_sync(self) -> bool:
        return self._interval.crossed()

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        self._run.eval_due |= bool(steps) and self._interval.take(votes)

    def between_steps(self, trainer: "Trainer") -> None:
        """Evaluate if that is due. An evaluation that a signal interrupts stays due, so a resume begins with it."""
        if self._run.eval_due and not self._run.signal:
            with suppress(EvaluationStopped), self._evaluator.consensus() as replica_metrics:
                self._publish(self._evaluator.run(trainer.val) | replica_metrics)
