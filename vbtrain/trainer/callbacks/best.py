"""Keeps the checkpoint and the model that are best by a validation metric."""

import logging
import math
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from vbtrain.checkpoint.manifest import read_manifest
from vbtrain.errors import InputError
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.callbacks.checkpoint import Checkpoints
from vbtrain.trainer.callbacks.ema import EMA, PREFIX
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.options import CheckpointOptions, check_metric
from vbtrain.trainer.summary import save_model

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class BestCheckpoint(BuiltinCallback):
    """Saves checkpoints/best and best.safetensors whenever the `checkpoint.best` metric improves."""

    def __init__(self, run: RunState, checkpoints: Checkpoints, folder: RunFolder, options: CheckpointOptions) -> None:
        self._run = run
        self._checkpoints = checkpoints
        self._folder = folder
        self._path = folder.checkpoints / "best"
        self._metric = options.best or ""
        self._improved = False
        self._options = options
        self._sign = 1 if options.higher_is_better() else -1
        self._best: float | None = None

    def on_start(self, trainer: "Trainer") -> None:
        log.log(*self._options.describe_best())
        self._read_best(trainer)
        if self._run.best and self._run.best[1] != self._best:  # a worker was lost while that was being written
            step, self._best = self._run.best
            self._improved = step == trainer.engine.step
            if not self._improved:
                log.warning(f"The checkpoint `best` of step {step:,} was cut short. best.safetensors has its model.")

    def on_rewind(self, trainer: "Trainer") -> None:
        self._improved = False
        self._run.best = None
        self._read_best(trainer)

    def _read_best(self, trainer: "Trainer") -> None:
        """Read the best value so far from the best checkpoint's manifest. All workers call this."""
        self._best = None
        if trainer.engine.rank == 0:
            with suppress(InputError):  # there is no best checkpoint, or it is damaged
                self._best = read_manifest(self._path).run["last_eval"].get(self._metric)
        self._best = trainer.engine.state.group.gather(self._best)[0]

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if row["kind"] != "eval":
            return
        check_metric("checkpoint.best", self._metric, row.keys() - {"kind", "step", "samples"})
        # A metric that a callback logs may differ among workers, so all use the first worker's value.
        value = trainer.engine.state.group.gather(row[self._metric])[0]
        if not math.isfinite(value):
            trainer.engine.warn(f"{self._metric} is {value} in an evaluation, so `checkpoint.best` cannot use it.")
        elif self._best is None or (value - self._best) * self._sign > 0:
            self._best = value
            self._improved = True
            ema = next((callback for callback in trainer.callbacks if isinstance(callback, EMA)), None)
            with ema.applied(trainer) if ema and self._metric.startswith(PREFIX) else nullcontext():
                save_model(trainer.engine, self._folder.best_model)

    def between_steps(self, trainer: "Trainer") -> None:
        if self._improved:  # not in `on_log`, where replicas hold the consensus weights instead of their own
            self._improved = False
            if self._checkpoints.queue_is_full and not trainer.ending:
                self._checkpoints.warn_of_skip("checkpoint.best")
            else:
                self._checkpoints.save(self._path)
                self._run.best = None if self._best is None else (trainer.engine.step, self._best)

    def on_failure(self, trainer: "Trainer", obstacle: str | None) -> None:
        """Save a best step whose evaluation was logged just before the error, since a resume will not repeat that."""
        if self._improved and not obstacle:
            self._checkpoints.save(self._path)
            trainer.engine.state.writer.wait()
            trainer.engine.state.group.barrier()
