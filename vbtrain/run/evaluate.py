"""Evaluate a checkpoint on any split, and write nothing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vbtrain.checkpoint.manifest import latest_checkpoint, read_verified
from vbtrain.checkpoint.read import Reader
from vbtrain.comm.group import find_group
from vbtrain.config.sync import AllReduceSync
from vbtrain.errors import InputError
from vbtrain.run.check_config import check_job, thread_count
from vbtrain.run.extras import build_callbacks, build_metrics
from vbtrain.run.job import Job, resumed_job, with_trace
from vbtrain.run.task import held_out_split
from vbtrain.run.worker import WorkerContext, build_engine
from vbtrain.strategies.base import WEIGHTS_STEP
from vbtrain.trainer.callback import Callback, by_name
from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


def checkpoint_job(path: Path, overrides: Sequence[str], trust_code: bool = False) -> Job:
    """Return a job that reads a checkpoint, outside any swarm, and on one worker unless `workers` is overridden."""
    job = resumed_job(path, overrides, trust_code=trust_code, trains=False)
    if ("output",) in job.locations.overrides:
        raise InputError("This command writes nothing to a run folder. Remove `output`.")
    manifest = read_verified(job.checkpoint) if job.checkpoint else latest_checkpoint(job.output / "checkpoints")
    if manifest is None:
        raise InputError(f"{path} has no checkpoint yet.")
    weights_step = Reader(manifest).state.get(WEIGHTS_STEP, manifest.step)
    if weights_step < manifest.step:
        log.warning(
            f"Step {manifest.step:,} is in the middle of a round, so these weights are those of step {weights_step:,}."
        )
    config = job.config.model_copy(deep=True)
    config.workers = config.workers if ("workers",) in job.locations.overrides else 1
    config.sync = AllReduceSync()
    config.optimizer.shards = "auto"
    config.compile = False
    config.model.shards = 1 if config.model.shards == 1 else "all"
    if config.batch.seconds:
        config.batch.seconds = None
        config.batch.size = 1
    return check_job(with_trace(replace(job, config=config, checkpoint=manifest.folder), manifest), config.workers)


@contextmanager
def restored(job: Job) -> Iterator[tuple[Trainer, list[Callback]]]:
    """Yield a Trainer that has loaded the job's checkpoint, and the callbacks.

    Only `ema` callbacks are built, as the user's own may write files.
    """
    config = job.config
    group = find_group(None)
    assert job.checkpoint
    torch.set_num_threads(thread_count(config, group.size))
    task, engine, _ = build_engine(job, WorkerContext(group, group.rank, group.size, lambda *_: None, lambda: None))
    try:
        callbacks = build_callbacks(config, job.locations, only=["ema"])
        trainer = Trainer(
            engine,
            task.loss,
            task.train,
            task.val,
            collate=task.collate,
            metrics=None if task.val is None else build_metrics(config, job.locations),
        )
        engine.state.run_settings.quiet = True  # nothing is trained, so nothing will differ
        engine.load(job.checkpoint)
        engine.state.callbacks.track(by_name(callbacks))
        yield trainer, callbacks
    finally:
        engine.state.close(release=False)


def evaluate(job: Job, split: str) -> dict[str, Any]:
    """Evaluate the job's checkpoint on a split, and return the result as an `eval` row of the log."""
    with restored(job) as (trainer, callbacks):
        trainer.val = trainer.val if split == "val" else held_out_split(job.config, job.locations, split)
        if trainer.val is None:
            raise InputError(f"The data has no split '{split}'. Name another with --split.")
        metrics = trainer.evaluate()
        for callback in callbacks:
            callback.on_eval_end(trainer, metrics)
        return {"kind": "eval", "step": trainer.engine.step, "samples": trainer.engine.progress.samples, **metrics}
