"""Stop a run whose validation metric no longer improves."""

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
    """This callback stops the run when `metric` has stopped improving.

    That is after `patience` evaluations in a row that do not beat the best value by more than `min_delta`.
    """

    def __init__(
        self,
        metric: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        best_is: Literal["auto", "min", "max"] = "auto",
    ) -> None:
        require_choice("`best_is`", best_is, ("auto", "min", "max"))
        if patience < 1 or min_delta < 0:
            raise InputError("`patience` is at least 1, and `min_delta` at least 0.")
        self.metric = metric
        self._patience = patience
        self._min_delta = min_delta
        self._sign = 1 if CheckpointOptions(best=metric, best_is=best_is).higher_is_better() else -1
        self._best: float | None = None
        self._waited = 0
        self._last_loss: float | None = None

    def on_start(self, trainer: "Trainer") -> None:
        if trainer.val is None:
            raise InputError("`early-stop` has no validation data to judge by. Remove it.")
        self._stop_if_due(trainer)  # a run that had stopped early must not train on when it is resumed

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if row["kind"] != "eval":
            return
        check_metric("callbacks", self.metric, row.keys() - {"kind", "step", "samples"})
        state = trainer.engine.state
        # All workers use the first worker's values, since a callback's metric may differ among them.
        value, loss = state.group.gather([row[self.metric], row.get("val_loss")])[0]
        if math.isnan(value):
            trainer.engine.warn(f"{self.metric} is nan in an evaluation, which `early-stop` counts as no improvement.")
        if state.strategy.evaluates_in_rounds and loss == self._last_loss:  # the same weights as in the last evaluation
            return
        self._last_loss = loss
        if math.isfinite(value) and (self._best is None or (value - self._best) * self._sign > self._min_delta):
            self._best = value
            self._waited = 0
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
            self._best = state["best"]
            self._waited = state["waited"]
            self._last_loss = state.get("last_loss")
