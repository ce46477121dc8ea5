"""Prepares a Trainer for its first step: checks its arguments, claims its folder and builds its callbacks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vbtrain.buckets.pull import pulled
from vbtrain.checkpoint.manifest import latest_checkpoint
from vbtrain.errors import Diverged, InputError, Interrupted, TrainingError, UsageError, suggest
from vbtrain.tasks.losses import Loss
from vbtrain.trainer.callback import BuiltinCallback, Callback, RunState
from vbtrain.trainer.callbacks.best import BestCheckpoint
from vbtrain.trainer.callbacks.checkpoint import Checkpoints
from vbtrain.trainer.callbacks.control import Control
from vbtrain.trainer.callbacks.divergence import DivergenceGuard
from vbtrain.trainer.callbacks.evaluate import Evaluation
from vbtrain.trainer.callbacks.logger import Logger
from vbtrain.trainer.callbacks.memory import OutOfMemoryRetry
from vbtrain.trainer.callbacks.preflight import Preflight
from vbtrain.trainer.callbacks.regroup import Regrouping
from vbtrain.trainer.callbacks.signals import Signals
from vbtrain.trainer.callbacks.utilisation import Utilisation
from vbtrain.trainer.claim import Claim, claim_folder
from vbtrain.trainer.compiled import CompiledLoss, commonest_size
from vbtrain.trainer.evaluator import Evaluator
from vbtrain.trainer.failure import HeldError
from vbtrain.trainer.graphs import GraphedLoss
from vbtrain.trainer.interval import Interval
from vbtrain.trainer.options import CheckpointOptions
from vbtrain.trainer.preflight.checks import check_options
from vbtrain.trainer.preflight.trials import trials_of
from vbtrain.trainer.rollback.callback import Rollback, check_rollback
from vbtrain.trainer.rollback.recovery import Recovery
from vbtrain.trainer.trackers.base import chosen_trackers
from vbtrain.trainer.trackers.feed import Trackers

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


def check_arguments(trainer: "Trainer") -> None:
    """Raise if the Trainer's arguments are invalid, or do not fit each other or the engine."""
    options = trainer.options
    for callback in trainer.callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"`callbacks` takes instances of subclasses of vbtrain.Callback, not {callback!r}.")
        _warn_of_unknown_hooks(callback)
    needs_folder = chosen_trackers(options) or options.checkpoint != CheckpointOptions()
    if trainer.output is None and (needs_folder or not isinstance(options.resume, bool)):
        raise InputError("`checkpoint`, `resume` and trackers need a run folder. Give the Trainer an `output`.")
    check_rollback(trainer.callbacks, trainer.engine.state.strategy, trainer.engine.state.membership, trainer.train)
    check_options(options, trainer.engine.state.requirements, trainer.val)


def _warn_of_unknown_hooks(callback: Callback) -> None:
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and not hasattr(Callback, name):
            log.warning(f"{type(callback).__name__}.{name} is no hook, so it is never called. {suggest(name, hooks)}")


@contextmanager
def claiming(trainer: "Trainer") -> Iterator[Claim | None]:
    """Claim the run folder for the block, or yield None if the Trainer has no `output`.

    If the block raises after the logs were opened, write a summary that says how the run ended.
    """
    state = trainer.engine.state
    if trainer.output is None:
        yield None
        return
    claim = claim_folder(trainer.output, state.group, _what_to_resume(trainer, trainer.output))
    try:
        yield claim
    except BaseException as error:
        if claim.folder.logs.is_open:
            status = "stopped" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
            claim.folder.mark_ended(status, str(error) or repr(error), isinstance(error, Diverged))
        raise
    finally:
        with suppress(TrainingError):  # after an error, a save may still be under way
            state.writer.wait()
        claim.folder.release()


def _what_to_resume(trainer: "Trainer", output: Path) -> bool | Path:
    """Return the checkpoint to resume from, or else whether to continue the run in `output`."""
    resume = trainer.options.resume
    loaded = trainer.engine.state.loaded
    if not isinstance(resume, bool):
        newest = latest_checkpoint(pulled(resume) / "checkpoints")
        return newest.folder if newest else Path(resume)
    at_loaded_step = loaded and loaded.step == trainer.engine.step
    if loaded and at_loaded_step and loaded.folder.resolve().parent == (output / "checkpoints").resolve():
        return loaded.folder  # `engine.load` has gone back within this run
    return resume


def training_loss(trainer: "Trainer") -> Loss:
    """Return the user's loss, wrapped in torch.compile and CUDA graphs if the options ask for them."""
    engine = trainer.engine
    options = trainer.options
    loss = trainer.loss
    if options.compile:
        trials = trials_of(trainer)
        is_stream = trials.examples is not trainer.train
        loss = CompiledLoss(loss, None if is_stream else trials.first_batch(commonest_size(engine)))
    if options.graphs and engine.state.device.graphs:
        loss = GraphedLoss(loss, engine, engine.state.device.graphs)
    elif options.graphs:
        log.warning("`graphs` needs CUDA, so this run trains without them.")
    return loss


def builtin_callbacks(
    trainer: "Trainer",
    run: RunState,
    preflight: Preflight,
    claim: Claim | None,
    held: HeldError,
    evaluator: Evaluator,
    publish: Callable[[dict[str, float]], None],
) -> list[BuiltinCallback]:
    """Return this worker's built-in callbacks. Their order matters: save, log, check for divergence, evaluate."""
    engine = trainer.engine
    options = trainer.options
    signals = Signals(run, shares_signal=not (claim and claim.handover and claim.handover.has_other_nodes))
    callbacks: list[BuiltinCallback] = [preflight, OutOfMemoryRetry(run)]
    if engine.state.device.peak_flops or engine.state.device.graphs:
        callbacks.append(Utilisation(run, trials_of(trainer)))
    for rollback in [callback for callback in trainer.callbacks if isinstance(callback, Rollback)]:
        callbacks.insert(0, Recovery(rollback, run, engine, claim.folder if claim else None))
    checkpoints = Checkpoints(run, engine, claim.folder, options.checkpoint, held) if claim else None
    if checkpoints:
        callbacks.append(checkpoints)
    if claim and engine.rank == 0:
        callbacks.append(Logger(run, claim))
        callbacks.append(Control(run, claim.folder, signals.end_waits, preflight.check_live_batch))
        callbacks.append(Trackers(run, claim))
    callbacks.append(DivergenceGuard(run, options.max_loss, checkpoints))
    if trainer.val is not None:
        interval = Interval(
            "eval.every", engine.progress, lambda: engine.state.steering.intervals["eval.every"], run.period_starts
        )
        callbacks.append(Evaluation(run, evaluator, interval, publish))
    if claim and checkpoints and options.checkpoint.best:
        callbacks.append(BestCheckpoint(run, checkpoints, claim.folder, options.checkpoint))
    evaluator.signals = signals
    callbacks.append(signals)
    if claim and checkpoints and (claim.handover or engine.workers > 1):
        callbacks.append(Regrouping(run, claim, checkpoints, signals))
    return callbacks
