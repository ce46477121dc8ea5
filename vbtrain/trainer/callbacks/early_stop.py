"""Stops a run whose validation metric no longer improves."""

import logging
import math
from typing import TYPE_CHECKING, Any, Literal

from vbtrain.errors import InputError, require_choice
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.options import CheckpointOptions, check_metric

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class EarlyStop(Callback):
    def __init__(
        self,
        metric: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        best_is: Literal["auto", "min", "max"] = "auto",
    ) -> None:
        """It stops after `patience` evaluations in a row that are not better than the best by more than `min_delta`."""
        require_choice("`best_is`", best_is, ("auto", "min", "max"))
        if patience < 1 or min_delta < 0:
            raise InputError("`patience` is at least 1, and `min_delta` at least 0.")
        self.metric, self._patience, self._min_delta = metric, patience, min_delta
        self._sign = 1 if CheckpointOptions(best=metric, best_is=best_is).higher_is_better() else -1
        self._best: float | None = None
        self._waited = 0
        self._last_loss: float | None = None

    def on_start(self, trainer: "Trainer") -> None:
        if trainer.val is None:
            raise InputError("`early-stop` has no validation data to judge by. Remove it.")
        self._stop_if_due(trainer)  # so that a job that is started again does not train on

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if row["kind"] != "eval":
            return
        check_metric("callbacks", self.metric, row.keys() - {"kind", "step", "samples"})
        state = trainer.engine.state
        value, loss = state.group.gather([row[self.metric], row.get("val_loss")])[0]  # a callback's may differ
        if state.strategy.in_rounds and loss == self._last_loss:  # these weights have been judged
            return
        self._last_loss = loss
        if math.isfinite(value) and (self._best is None or (value - self._best) * self._sign > self._min_delta):
            self._best, self._waited = value, 0
        else:
            self._waited += 1
        self._stop_if_due(trainer)

    def _stop_if_due(self, trainer: "Trainer") -> None:
        if self._waited >= self._patience:
            direction = "risen" if self._sign > 0 else "fallen"
            log.info(f"Stopping early: {self.metric} has not {direction} in {self._waited} evaluation(s).")
            trainer.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "best": self._best, "waited": self._waited, "last_loss": self._last_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self._best, self._waited, self._last_loss = state["best"], state["waited"], state.get("last_loss")
