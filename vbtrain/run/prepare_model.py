"""Trial passes before training: they fill in lazy layers, choose the memory format and try a batch of one."""

from contextlib import ExitStack, suppress

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches
from vbtrain.devices import device_for
from vbtrain.duration import Duration
from vbtrain.nested import map_tensors
from vbtrain.run.task import Task
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.shapes import fit
from vbtrain.schedule.trace import MAX_ROWS
from vbtrain.sizes import Tokens
from vbtrain.tasks.lm.packed_attention import keep_documents_apart, refusing_joined_documents, watching_calls
from vbtrain.tasks.lm.trials import portable_attention
from vbtrain.tasks.losses import is_built_in
from vbtrain.trainer.preflight.checks import Rehearsal
from vbtrain.trainer.preflight.trials import trial_pass

# On a CPU, channels_last saves reordering the activations and costs more in reordering the weights. Sizes decide,
# not a stopwatch, because the format changes the bits. ResNet-18 and VGG-11 lost 5 to 10% below this ratio.
_WORTH_REORDERING = 0.3
_PROBED_TOKENS = 16


def probe_model(task: Task, config: Config, schedule_config: ScheduleConfig) -> None:
    model = task.model
    if any(map(nn.parameter.is_lazy, model.parameters())):
        _try_pass(task, config.seed, 2)
    by_samples = not (schedule_config.in_tokens or isinstance(config.batch.micro, Tokens))
    if by_samples and any(isinstance(module, _BatchNorm) for module in model.modules()):
        _check_single_samples(task, config, schedule_config)
    wanted = config.device != "xla" and config.model.channels_last  # its compiler chooses layouts
    if wanted == "auto":  # on CUDA it pays only with tensor cores
        convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
        wanted = convolves and (task.device.where.type == "cpu" or config.precision != "fp32")
    if wanted:
        _set_memory_format(model, torch.channels_last)
        if config.model.channels_last == "auto":
            with suppress(Exception):  # `.view` after a convolution, usually; any other error returns in step 1
                if _outputs_per_weight(task, config) >= _WORTH_REORDERING or task.device.where.type != "cpu":
                    return
            _set_memory_format(model, torch.contiguous_format)


def probe_packed_loss(task: Task, config: Config) -> None:
    """Try the user's loss on packed rows, to prepare the models that it calls and to refuse a call that joins them."""
    if not getattr(task.train, "packed", False) or is_built_in(task.loss):
        return
    where = next(task.model.parameters()).device  # a model that is to be sharded is still on the host
    batch = Batches(task.examples, config.seed, False, task.collate)[range(1)]
    batch = map_tensors(batch, lambda each: (each[:, :_PROBED_TOKENS] if each.dim() == 2 else each).to(where))
    rehearsal = Rehearsal(task.model, task.loss, task.collate, config.engine_options(), device_for(where))
    with watching_calls() as called, portable_attention(task.model):
        rehearsal.try_loss(batch)
    for model in called:
        keep_documents_apart(model)
    with refusing_joined_documents(called), portable_attention(task.model):
        rehearsal.try_loss(batch)


def _outputs_per_weight(task: Task, config: Config) -> float:
    """How many values the convolutions put out in a micro-batch for each of their weights, by a trial pass."""
    convolutions = [module for module in task.model.modules() if isinstance(module, nn.Conv2d)]
    samples, outputs = min(2, config.batch.micro), []
    with ExitStack() as hooks:
        for module in convolutions:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output.numel())))
        _try_pass(task, config.seed, samples)
    return sum(outputs) / samples * config.batch.micro / sum(module.weight.numel() for module in convolutions)


def _set_memory_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = torch.empty_like(module.weight, memory_format=memory_format).copy_(module.weight.data)


def _try_pass(task: Task, seed: int, samples: int) -> None:
    batch = Batches(task.examples, seed, False, task.collate)[range(samples)]
    task.device.seed(seed)
    trial_pass(task.model, task.loss, batch, task.device)


def _check_single_samples(task: Task, config: Config, schedule_config: ScheduleConfig) -> None:
    micro, trace, instead = config.batch.micro, schedule_config.trace, ""
    if trace:
        info, steps = task.data_info, schedule_config.lengths(task.data_info).steps
        sizes = trace.sizes[:steps]
        rows = np.flatnonzero(sizes // -(-sizes // micro) == 1)
        where = f"{trace.locate(int(rows[0]))}: a batch of {sizes[rows[0]]}" if len(rows) else None
        if info.keep and steps and steps <= MAX_ROWS and not where:
            sizes = info.as_taken(fit(trace, Duration(steps, "steps"), info)).sizes
            for row in np.flatnonzero(sizes // -(-sizes // micro) == 1)[:1]:
                where = f"With `epoch_end: keep`, step {row + 1} has a batch of {sizes[row]} and"
                instead = "`drop`, `carry` or another batch size"
    else:
        where = (
            f"batch.micro: {micro}" if micro <= 2 else "batch.per_worker: 1" if config.batch.per_worker == 1 else None
        )
    if where:
        Rehearsal(task.model, task.loss, task.collate, config.engine_options(), task.device).check_single_sample(
            task.examples, where, instead
        )
