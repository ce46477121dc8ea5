"""Prepares a Trainer for its first step: checks its arguments, claims its folder and builds its callbacks."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vbtrain.checkpoint.manifest import latest_checkpoint
from vbtrain.data.batches import Batches
from vbtrain.data.sources import describe_dataset
from vbtrain.errors import Diverged, InputError, Interrupted, OptionError, TrainingError, UsageError, suggest
from vbtrain.schedule.adaptive import PerWorker
from vbtrain.schedule.sources import BatchSizeSource
from vbtrain.schedule.trace import Trace
from vbtrain.sizes import Tokens
from vbtrain.tasks.losses import Loss
from vbtrain.trainer.callback import BuiltinCallback, Callback, RunState
from vbtrain.trainer.callbacks.best import BestCheckpoint
from vbtrain.trainer.callbacks.checkpoint import Checkpoints
from vbtrain.trainer.callbacks.control import Control
from vbtrain.trainer.callbacks.divergence import DivergenceGuard
from vbtrain.trainer.callbacks.evaluate import Evaluation
from vbtrain.trainer.callbacks.logger import Logger
from vbtrain.trainer.callbacks.memory import OutOfMemoryRetry
from vbtrain.trainer.callbacks.signals import Signals
from vbtrain.trainer.callbacks.utilisation import Utilisation
from vbtrain.trainer.claim import Claim, claim_folder
from vbtrain.trainer.compiled import CompiledLoss, commonest_size
from vbtrain.trainer.evaluator import Evaluator
from vbtrain.trainer.graphs import GraphedLoss
from vbtrain.trainer.interval import Interval
from vbtrain.trainer.metrics import Metrics
from vbtrain.trainer.options import CheckpointOptions
from vbtrain.trainer.preflight.checks import Rehearsal, check_savable
from vbtrain.trainer.summary import model_tensors
from vbtrain.trainer.trackers.base import chosen_trackers
from vbtrain.trainer.trackers.feed import Trackers

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


def check_arguments(trainer: "Trainer") -> None:
    """Raise if the Trainer's arguments are invalid, or do not fit each other or the engine."""
    options = trainer.options
    state = trainer.engine.state
    for callback in trainer.callbacks:
        if not isinstance(callback, Callback):
            raise UsageError(f"`callbacks` takes instances of subclasses of vbtrain.Callback, not {callback!r}.")
        _warn_of_unknown_hooks(callback)
    needs_folder = chosen_trackers(options) or options.checkpoint != CheckpointOptions()
    if trainer.output is None and (needs_folder or not isinstance(options.resume, bool)):
        raise InputError("`checkpoint`, `resume` and trackers need a run folder. Give the Trainer an `output`.")
    if options.graphs and trainer.engine.options.model_shards != 1:
        raise OptionError("graphs", "a sharded model's passes are collectives, which are not captured. Remove this.")
    if options.compile and state.device.where.type == "xla":
        raise OptionError("compile", "XLA compiles every step itself. Remove this.")
    if options.metrics and trainer.val is None:
        raise OptionError("metrics", "there is no validation data to compute them on. Remove this key.")
    if trainer.val is not None and not describe_dataset(trainer.val, "carry", split="validation").size:
        raise InputError("The validation set needs `__len__` and `__getitem__`, so that each sample counts once.")
    if options.checkpoint.best and trainer.val is None:
        raise OptionError("checkpoint.best", "there is no validation data to judge by. Remove this key.")
    in_tokens = "tokens" in (options.eval.every.unit, *options.checkpoint.units())
    tokens_known = (
        state.progress.config.in_tokens or describe_dataset(trainer.train, options.epoch_end).tokens_per_sample
    )
    if in_tokens and not tokens_known:
        state.strategy.check(replace(state.requirements, token_counts=True), trainer.engine.workers)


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
        newest = latest_checkpoint(Path(resume) / "checkpoints")
        return newest.folder if newest else Path(resume)
    at_loaded_step = loaded and loaded.step == trainer.engine.step
    if loaded and at_loaded_step and loaded.folder.resolve().parent == (output / "checkpoints").resolve():
        return loaded.folder  # `engine.load` has gone back within this run
    return resume


def _rehearsal(trainer: "Trainer") -> tuple[Any, Rehearsal]:
    """Return the training data, or None if it is a stream, and the object that runs the preflight checks."""
    engine = trainer.engine
    options = trainer.options
    guard = partial(engine.state.params.without_trace, thorough=True)
    train = trainer.train if describe_dataset(trainer.train, options.epoch_end).size else None
    metrics = Metrics(options.metrics or {})
    rehearsal = Rehearsal(
        engine.model, trainer.loss, options.collate, engine.options, engine.state.device, guard, metrics
    )
    return train, rehearsal


def _check_batch_sizes(trainer: "Trainer", batches: BatchSizeSource) -> None:
    """Check a new batch schedule: if it gives a micro-batch of one sample, the model must accept that."""
    if batches.in_tokens or isinstance(trainer.engine.options.micro, Tokens) or trainer.engine.state.params.lockstep:
        return
    train, rehearsal = _rehearsal(trainer)
    progress = trainer.engine.progress
    if isinstance(batches, Trace):
        sizes = np.unique(batches.sizes)
    elif isinstance(batches, PerWorker):
        sizes = np.array([batches.size])
    else:
        sizes = np.array([2])
    epoch_size = progress.data_info.size
    if progress.data_info.keep and epoch_size and isinstance(batches, Trace) and batches.rows == 1:
        # Add the short last batches of a full epoch and of the current one.
        left_in_epoch = epoch_size - progress.position.offset % epoch_size
        remainders = np.array([epoch_size, left_in_epoch]) % batches.total
        sizes = np.append(sizes, remainders[remainders > 0])
    micro_batch_counts = -(-sizes // trainer.engine.options.micro)  # rounded up
    with_single_sample = sizes[sizes // micro_batch_counts == 1]
    if len(with_single_sample) and train is not None:
        rehearsal.check_single_sample(train, f"A batch of {with_single_sample[0]}")


def rehearse(trainer: "Trainer") -> None:
    """Run the preflight checks, which find errors before the first step. All workers call this."""
    engine = trainer.engine
    options = trainer.options
    state = engine.state
    train, rehearsal = _rehearsal(trainer)
    check_savable(model_tensors(engine.model))
    deterministic = engine.options.exact and torch.are_deterministic_algorithms_enabled()
    if train is not None and deterministic and not state.params.lockstep:
        rehearsal.train_on(train)  # an operation without a deterministic kernel would fail the first step
    if engine.rank == 0 or state.params.lockstep:
        warnings = rehearsal.check(train, trainer.val, engine.row_fields, options.checkpoint.best, trainer.callbacks)
        for warning in warnings:
            engine.warn(warning)
    state.group.barrier()


def training_loss(trainer: "Trainer") -> Loss:
    """Return the user's loss, wrapped in torch.compile and CUDA graphs if the options ask for them."""
    engine = trainer.engine
    options = trainer.options
    loss = trainer.loss
    if options.compile:
        train, _ = _rehearsal(trainer)
        batches = None if train is None else Batches(train, engine.options.seed, False, options.collate)
        loss = CompiledLoss(loss, batches and batches[range(commonest_size(engine))])
    if options.graphs and not engine.state.device.has_graphs:
        log.warning("`graphs` needs CUDA, so this run trains without them.")
    elif options.graphs:
        loss = GraphedLoss(loss, engine)
    return loss


def builtin_callbacks(
    trainer: "Trainer",
    run: RunState,
    claim: Claim | None,
    evaluator: Evaluator,
    publish: Callable[[dict[str, float]], None],
) -> list[BuiltinCallback]:
    """Return this worker's built-in callbacks. Their order matters: save, log, check for divergence, evaluate."""
    engine = trainer.engine
    options = trainer.options
    signals = Signals(run)
    callbacks: list[BuiltinCallback] = [OutOfMemoryRetry(), Utilisation(run, *_rehearsal(trainer))]
    checkpoints = Checkpoints(run, engine, claim.folder, options.checkpoint) if claim else None
    if checkpoints:
        callbacks.append(checkpoints)
    if claim and engine.rank == 0:
        callbacks.append(Logger(run, claim))
        callbacks.append(Control(claim.folder, signals.end_waits, partial(_check_batch_sizes, trainer)))
        callbacks.append(Trackers(run, claim.folder))
    callbacks.append(DivergenceGuard(run, options.max_loss, checkpoints))
    if trainer.val is not None:
        interval = Interval("eval.every", engine.progress, lambda: engine.state.steering.intervals["eval.every"])
        callbacks.append(Evaluation(run, evaluator, interval, publish))
    if claim and checkpoints and options.checkpoint.best:
        callbacks.append(BestCheckpoint(checkpoints, claim.folder, options.checkpoint))
    evaluator.signals = signals
    return [*callbacks, signals]
