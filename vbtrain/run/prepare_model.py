"""Finishes a config's model with the help of its data: lazy layers, the memory format, and attention on packed rows."""

from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch import nn

from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import Config
from vbtrain.devices import device_for
from vbtrain.devices.base import Device
from vbtrain.engine.batch_norm import adopt_sync_layers
from vbtrain.nested import map_tensors
from vbtrain.run.task import Task, build_task
from vbtrain.tasks.lm.packed_attention import keep_documents_apart, refusing_joined_documents, watching_calls
from vbtrain.tasks.lm.trials import portable_attention
from vbtrain.tasks.losses import is_built_in
from vbtrain.trainer.preflight.trials import Trials

# On a CPU, channels_last saves reordering the activations, and costs more in reordering the weights. The choice is made
# by sizes and not by timing, because the format changes the bits. ResNet-18 and VGG-11 lost 5 to 10% below this ratio.
_LEAST_OUTPUTS_PER_WEIGHT = 0.3
_TRIAL_TOKENS = 16


def prepare_task(
    config: Config,
    locations: ConfigLocations,
    device: Device,
    download: bool = True,
    place: tuple[int, int] = (0, 1),
    weightless: bool = False,
) -> Task:
    """Build the task, and finish its model. `place` is the worker's rank and the number of workers."""
    on_xla = device.torch_device.type == "xla"  # its trial passes run on the host, where they compile nothing
    task = build_task(config, locations, Device() if on_xla else device, download, place, weightless)
    if not weightless:
        with locations.errors_at("loss"):
            separate_packed_documents(task, config)
    if config.model.shards == 1 and not weightless:
        initialize_lazy_layers(task, config)
        choose_memory_format(task, config)
    if on_xla:
        device.place(task.model)
        task.device = device
    return task


def task_trials(task: Task, config: Config) -> Trials:
    options = config.engine_options()
    adopt_sync_layers(task.model, options)
    return Trials(task.model, task.loss, task.examples, task.collate, options, task.device)


def _float32_trials(task: Task, config: Config) -> Trials:
    trials = task_trials(task, config)
    return replace(trials, options=replace(trials.options, precision="fp32"))


def initialize_lazy_layers(task: Task, config: Config) -> None:
    if any(map(nn.parameter.is_lazy, task.model.parameters())):
        _float32_trials(task, config).forward_and_backward()


def choose_memory_format(task: Task, config: Config) -> None:
    """Give the convolutions' weights the format channels_last, if the config asks for it or `auto` expects a gain."""
    if config.device == "xla" or not config.model.channels_last:  # XLA's compiler chooses the layouts
        return
    if config.model.channels_last != "auto":
        _set_memory_format(task.model, torch.channels_last)
        return
    on_cpu = task.device.torch_device.type == "cpu"
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in task.model.modules())
    if not has_convolutions or (not on_cpu and config.precision == "fp32"):  # a GPU gains only with tensor cores
        return
    _set_memory_format(task.model, torch.channels_last)
    with suppress(Exception):  # usually from `.view` after a convolution; any other error recurs in the first step
        if _outputs_per_weight(task, config) >= _LEAST_OUTPUTS_PER_WEIGHT or not on_cpu:
            return
    _set_memory_format(task.model, torch.contiguous_format)


def _outputs_per_weight(task: Task, config: Config) -> float:
    """Return how many values the convolutions put out in a micro-batch, for each of their weights."""
    convolutions = [module for module in task.model.modules() if isinstance(module, nn.Conv2d)]
    micro = config.engine_options().micro
    samples = min(2, micro)
    outputs = []
    with ExitStack() as hooks:
        for module in convolutions:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output.numel())))
        _float32_trials(task, config).forward_and_backward(samples)
    return sum(outputs) / samples * micro / sum(module.weight.numel() for module in convolutions)


def _set_memory_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = torch.empty_like(module.weight, memory_format=memory_format).copy_(module.weight.data)


def separate_packed_documents(task: Task, config: Config) -> None:
    """Make the models that the user's loss calls keep packed documents apart, and refuse a call that joins them."""
    if not getattr(task.train, "packed", False) or is_built_in(task.loss):
        return
    where = next(task.model.parameters()).device  # a model that is to be sharded is still on the host
    trials = replace(task_trials(task, config), device=device_for(where))
    batch = map_tensors(trials.first_batch(1), lambda each: each[:, :_TRIAL_TOKENS] if each.dim() == 2 else each)
    with watching_calls() as called, portable_attention(task.model):
        trials.try_loss(batch)
    for model in called:
        keep_documents_apart(model)
    with refusing_joined_documents(called), portable_attention(task.model):
        trials.try_loss(batch)
