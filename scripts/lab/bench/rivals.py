"""The same training under DDP, Accelerate, Lightning and fairscale, each with its best settings.

They get vbtrain's own batched data fetch, its allocator setting and the same samples, so only the trainer differs.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lab.bench.common import start_gloo
from vbtrain.config.load import load_config
from vbtrain.data.batches import Batches
from vbtrain.devices.base import Device
from vbtrain.devices.malloc import keep_freed_memory
from vbtrain.run.optimizers import arguments_of, optimizer_class
from vbtrain.run.task import build_task

DDP_OPTIONS = {"gradient_as_bucket_view": True, "broadcast_buffers": False}


def mean_loss(model: Any, batch: Any) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def run(group: Any, rival: str, path: Path, overrides: list[str], warm: int, steps: int) -> tuple[float, float]:
    """Returns samples a second after `warm` steps, and the mean loss over those steps."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    keep_freed_memory()
    config, locations = load_config(path, overrides)
    task, size, micro = build_task(config, locations, Device()), config.batch.size, config.batch.micro
    if "channels_last" in rival:
        task.model.to(memory_format=torch.channels_last)
    optimizer = optimizer_class(config.optimizer.name)(
        task.model.parameters(), **arguments_of(config.optimizer), fused=True
    )
    source, each, marks = Batches(task.train, config.seed, True), size // micro // group.size, []

    def batches() -> Iterator[Any]:
        for number in range(steps * each):
            if number == warm * each:
                marks.append(time.perf_counter())
            start = (number * group.size + group.rank) * micro
            yield source[range(start, start + micro)]
        marks.append(time.perf_counter())

    start_gloo(group)
    losses = TRAINERS[rival.split()[0]](task.model, optimizer, batches(), each)
    loss = statistics.fmean(group.gather(float(torch.stack(losses[warm * each :]).mean())))
    return (steps - warm) * size / max(group.gather(marks[1] - marks[0])), loss


def limit(model: Any, _: Any, batches: Iterator[Any], each: int) -> list[torch.Tensor]:
    """Run the forward and backward passes alone, on all workers at once."""
    losses = []
    for number, batch in enumerate(batches):
        if number % each == 0:
            model.zero_grad()
        (loss := mean_loss(model, batch)).backward()
        losses.append(loss.detach())
    return losses


def _loop(model: Any, optimizer: Any, batches: Iterator[Any], each: int, backward: Any) -> list[torch.Tensor]:
    losses = []
    for number, batch in enumerate(batches, 1):
        model.require_backward_grad_sync = number % each == 0  # what `no_sync` sets
        backward((loss := mean_loss(model, batch)) / each)
        losses.append(loss.detach())
        if number % each == 0:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def ddp(model: Any, optimizer: Any, batches: Iterator[Any], each: int) -> list[torch.Tensor]:
    return _loop(DistributedDataParallel(model, **DDP_OPTIONS), optimizer, batches, each, torch.Tensor.backward)


def fairscale(model: Any, optimizer: Any, batches: Iterator[Any], each: int) -> list[torch.Tensor]:
    from fairscale.optim import AdaScale

    wrapped = DistributedDataParallel(model, **DDP_OPTIONS)
    return _loop(wrapped, AdaScale(optimizer, num_gradients_to_accumulate=each), batches, each, torch.Tensor.backward)


def accelerate(model: Any, optimizer: Any, batches: Iterator[Any], each: int) -> list[torch.Tensor]:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(**DDP_OPTIONS)])
    model, optimizer = accelerator.prepare(model, optimizer)
    assert isinstance(model, DistributedDataParallel)
    return _loop(model, optimizer, batches, each, accelerator.backward)


def lightning(model: Any, optimizer: Any, batches: Iterator[Any], each: int) -> list[torch.Tensor]:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    losses = []

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            losses.append((loss := mean_loss(self.model, batch)).detach())
            return loss

        def configure_optimizers(self) -> Any:
            return optimizer

    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "accumulate_grad_batches": each, "barebones": True}
    Trainer(strategy=DDPStrategy(**DDP_OPTIONS), **options).fit(Module(), batches)
    return losses


TRAINERS = {"limit": limit, "DDP": ddp, "fairscale": fairscale, "Accelerate": accelerate, "Lightning": lightning}
