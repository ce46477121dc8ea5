"""Keep a worker's model and data from one group to the next, so that a survivor need not load them again."""

from collections import OrderedDict
from typing import Any

from torch import nn

from vbtrain.devices.base import Device
from vbtrain.params.base_weights import BaseWeights
from vbtrain.run.code import code_digests
from vbtrain.run.job import Job
from vbtrain.run.prepare_model import prepare_task
from vbtrain.run.task import Task, training_split


class KeptTask:
    """Builds the task once, and gives it to each new engine as a new process would have built it."""

    def __init__(self) -> None:
        self._code: dict[str, str] | None = None
        self._task: Task | None = None
        self._was_taken = False  # whether an engine has had the model
        self._structure: _Structure | None = None  # the model as it was before that, if it can be used again
        self.base: BaseWeights | None = None  # the first engine's record of the frozen weights, as they were loaded

    def code(self, job: Job) -> dict[str, str]:
        """Return the hashes that the user's files had when this process first used them."""
        if self._code is None:
            self._code = code_digests(job.config)
        return self._code

    def build(self, job: Job, device: Device, place: tuple[int, int] = (0, 1)) -> Task:
        self._task = self._structure = self.base = None  # so that two models are never in memory together
        self._was_taken = False
        self._task = prepare_task(job.config, job.locations, device, place=place)
        return self._task

    def take(self, job: Job, device: Device, place: tuple[int, int], from_memory: bool) -> Task:
        """Return the task for a new engine. `place` is the worker's rank and the number of workers.

        A model that has trained is used again only if its state is about to be replaced `from_memory`. A checkpoint on
        disk is older, and may lack weights that have changed since.
        """
        config = job.config
        can_reuse = from_memory and self._structure is not None
        if self._task is None or (self._was_taken and not can_reuse):
            self.build(job, device, place)
        elif self._task.data_info.size is None:  # a stream can be read only once, and may depend on the place
            self._task.train = training_split(config, job.locations, place)
        assert self._task
        # Sharding and XLA replace the parameters for good. A record of the old ones would keep them all in memory.
        keeps_parameters = config.model.shards == 1 and config.device != "xla"
        if self._structure:
            self._structure.restore()
        elif keeps_parameters:
            self._structure = _Structure(self._task.model)
        self._was_taken = True
        return self._task


class _Structure:
    """A model's modules, hooks, flags and buffers. Callbacks start again in each group, and may change them again."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        tables: list[Any] = [vars(module) for module in model.modules()]
        tables += [value for table in tables for value in table.values() if type(value) in (dict, OrderedDict, list)]
        self._tables = [(table, table.copy()) for table in tables]
        self._buffers = [(buffer, buffer.shape) for buffer in model.buffers()]
        self._hooks = [(parameter, set(_hooks_of(parameter))) for parameter in model.parameters()]

    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            if isinstance(table, list):
                table.extend(content)
            else:
                table.update(content)
        for parameter, requires_grad in self._parameters:
            parameter.requires_grad_(requires_grad)
            parameter.grad = None
        for buffer, shape in self._buffers:
            if buffer.shape != shape:  # its values come with the state
                buffer.data = buffer.new_zeros(shape)
        for parameter, known in self._hooks:
            for key, table in _hooks_of(parameter).items():
                if key not in known:
                    del table[key]


def _hooks_of(parameter: nn.Parameter) -> dict[int, Any]:
    """Return the table that holds each of a parameter's gradient hooks, by the hook's id."""
    tables = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)  # noqa: SLF001
    return {key: table for table in tables if table for key in table}
