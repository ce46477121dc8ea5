"""Ends a run whose gradients have stopped being finite."""

import logging
from typing import TYPE_CHECKING

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.step import Report
from vbtrain.errors import Diverged
from vbtrain.trainer.callback import BuiltinCallback, RunState

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

MOST_SKIPS = 20


class DivergenceGuard(BuiltinCallback):
    def __init__(self, run: RunState) -> None:
        self._run, self._skips = run, 0

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        for report, stats in steps:
            if not stats.not_finite:
                self._skips = 0
            elif report.get("loss_scale", 1) <= 1:  # above that, fp16 is still finding its scale
                self._skips += 1
                if self._skips == 1:
                    log.warning(f"Step {report['step']} had a gradient that is not finite, and made no update.")
        self._run.diverging, progress = self._skips > 0, trainer.engine.progress
        if self._skips >= MOST_SKIPS or (progress.finished and self._skips >= max(3, progress.step / 2)):
            raise Diverged(
                f"The gradient was not finite in {self._skips} steps in a row, up to step {progress.step}. "
                "Lower optimizer.lr, add lr.warmup or optimizer.clip_norm, or look for NaN in the data. "
                "Any checkpoints from before are kept."
            )
