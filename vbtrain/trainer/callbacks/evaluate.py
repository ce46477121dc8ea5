"""Evaluation in which each sample counts once, and whose result does not depend on the workers."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches, seed_everything, to_device
from vbtrain.engine.options import low_precision_dtype
from vbtrain.run.task import Task
from vbtrain.schedule.order import derive_seed
from vbtrain.tasks.losses import unpack
from vbtrain.trainer.callbacks.signals import StepCancelled, Stopper


def evaluate(
    task: Task, config: Config, group: WorkerGroup, micro: int, stopper: Stopper, beat: Callable[[], None]
) -> tuple[dict[str, float], int | None]:
    """The `val_` metrics; or nothing, and the signal that cut the evaluation short."""
    batches, size = Batches(task.val, derive_seed("val", config.seed), False, task.collate), len(task.val)
    modes = {module: module.training for module in task.model.modules()}
    dtype, stats = low_precision_dtype(config.precision), StepStats()
    task.model.eval()
    try:
        with stopper.droppable(0), torch.no_grad(), torch.autocast(task.device.type, dtype) if dtype else nullcontext():
            for start in range(group.rank * micro, size, group.size * micro):
                batch = to_device(batches[range(start, min(start + micro, size))], task.device)
                seed_everything(derive_seed("val", config.seed, start), task.device)
                total, count, metrics = unpack(task.loss(task.model, batch))
                if int(count):
                    stats.count += int(count)
                    for name, value in {"loss": total, **metrics}.items():
                        stats.add(name, float(value))
                beat()
    except StepCancelled:
        stats.votes = stopper.votes()
    finally:
        for module, training in modes.items():
            module.training = training
    stats = StepStats.merge(group.gather(stats.pack()))
    if number := Stopper.agreed(stats.votes):
        return {}, number
    means = {"loss": math.nan, "accuracy": math.nan} | stats.means()
    if stats.count != size or task.data_info.tokens_per_sample:
        means.setdefault("perplexity", math.exp(means["loss"]) if means["loss"] < 700 else math.inf)
    return {f"val_{name}": value for name, value in means.items()}, None
