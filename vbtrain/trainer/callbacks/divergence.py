"""Ends a run whose loss has blown up, or whose gradients have stopped being finite."""

import logging
from typing import TYPE_CHECKING, NoReturn

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report
from vbtrain.errors import Diverged
from vbtrain.params.dtensor import local_shard
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.callbacks.checkpoint import Checkpoints
from vbtrain.trainer.options import MaxLoss

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

MOST_SKIPS = 20
_MOST_SKIPS_AT_END = 5
_HUGE_WEIGHT = 1e4
_ADVICE = "Lower optimizer.lr, or add lr.warmup or optimizer.clip_norm."


class DivergenceGuard(BuiltinCallback):
    """Raises `Diverged` on all workers, after setting aside the checkpoints that follow the last good one."""

    def __init__(self, run: RunState, max_loss: MaxLoss, checkpoints: Checkpoints | None) -> None:
        self._run = run
        self._max_loss = max_loss
        self._checkpoints = checkpoints
        self._skips = 0

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        watch = self._run.loss_watch
        progress = trainer.engine.progress
        for report, stats in steps:
            self._count_skip(report, stats)
            watch.observe(report["step"], report["loss"], report["batch_size"], report["lr"])
            is_latest = report["step"] == progress.step
            if watch.has_blown_up(self._max_loss, is_latest and progress.finished, is_latest and trainer.ending):
                highest = max(watch.peak, *watch.losses)
                self._fail(
                    f"The loss has blown up from {watch.best:.3g} to {highest:.3g}, and is still up at step "
                    f"{report['step']:,}, at about {watch.level:.3g}. {_ADVICE} If bad data is the cause, skip it with "
                    "`data.skip` or the callback `rollback`. If such a loss is normal for this job, set `max_loss`."
                )
        self._run.diverging = self._skips > 0
        most_skips = min(_MOST_SKIPS_AT_END, max(3, progress.step / 2)) if progress.finished else MOST_SKIPS
        if self._skips >= most_skips:
            # Skipped steps change nothing, so the weights are still good unless they were bad before.
            if not (watch.has_risen or _has_huge_weights(trainer.engine)):
                watch.good_step = progress.step
            self._fail(
                f"The gradient was not finite in {self._skips} steps in a row, up to step {progress.step}. "
                f"{_ADVICE} Or look for NaN in the data."
            )

    def on_rewind(self, trainer: "Trainer") -> None:
        self._skips = 0

    def _count_skip(self, report: Report, stats: StepStats) -> None:
        if not stats.not_finite:
            self._skips = 0
        elif report.get("loss_scale", 1) <= 1:  # above that, fp16 is still finding its scale
            self._skips += 1
            if self._skips == 1:
                log.warning(
                    f"Step {report['step']} had a gradient that is not finite, and made no update. "
                    f"`vbtrain show RUN --step {report['step']}` prints its samples."
                )

    def _fail(self, message: str) -> NoReturn:
        self._run.diverging = True
        if self._checkpoints is None:
            raise Diverged(message)
        good, changed = self._checkpoints.go_back_to(self._run.loss_watch.good_step)
        if good is None:
            raise Diverged(f"{message} There is no checkpoint from before that.")
        message += f" The last good checkpoint is {good}."
        if changed:
            message += (
                f" It was saved before you changed {' and '.join(changed)}. When you resume, give the changes that "
                "you want to keep again."
            )
        raise Diverged(message)


def _has_huge_weights(engine: Engine) -> bool:
    """Return whether an update has wrecked the weights, as opposed to the data having NaN. All workers call this."""
    engine.state.weights.reducer.wait()
    weights = [local_shard(parameter).detach() for parameter in engine.state.weights.trained.values()]
    is_normal = all(bool((tensor.abs() < _HUGE_WEIGHT).all()) for tensor in weights)
    return not all(engine.state.group.gather(is_normal))
