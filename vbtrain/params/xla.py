"""Hold the parameters on XLA, where each keeps a tensor of its own.

A micro-batch is one graph and the update is another, so neither depends on the number of micro-batches.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Number
from vbtrain.devices.xla import XlaDevice
from vbtrain.errors import UsageError
from vbtrain.names import listed
from vbtrain.params.accumulator import refuse_stray_gradients
from vbtrain.params.base import ParamShard, SpecialParameters, Weights
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer
from vbtrain.params.layout import Layout
from vbtrain.params.merging import add_change, weighted_change
from vbtrain.params.model_buffers import ModelBuffers
from vbtrain.params.observer import Observer
from vbtrain.params.sums import GradientSum
from vbtrain.params.untrained import load_untrained, save_untrained
from vbtrain.params.watch import named_parameters
from vbtrain.params.xla_sums import XlaGradientSum, square_norm_on_device


class XlaBuffers(ModelBuffers):
    """Averages the micro-batches' changes to every buffer, without reading whether there are any."""

    sums: GradientSum

    def __init__(self, model: nn.Module, device: XlaDevice) -> None:
        super().__init__(model, device, {})
        self._names = [name for name, each in self._all.items() if each.current is not None and each.current.numel()]

    def tensors(self) -> dict[str, Any]:
        """Return the buffers that are not empty, by name, in the order of their slots."""
        return {name: self._all[name].current for name in self._names}

    def begin_step(self, stats: StepStats) -> None:
        self._before = [tensor.detach().clone() for tensor in self.tensors().values()]

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        if resized := self.resized():
            raise UsageError(f"The buffer {listed(resized)} changes its shape, for which XLA would compile each time.")
        dtype = self.sums.buffer.means.dtype
        pairs = zip(self._before, self.tensors().values(), strict=True)
        changes = [weighted_change(before, after, samples, dtype).flatten() for before, after in pairs]
        self.sums.add_buffer_changes(dict(enumerate(changes)))
        self.rollback()
        self._device.synchronize()  # ends the micro-batch's graph

    def rollback(self) -> None:
        _write(list(self.tensors().values()), self._before)

    def commit(self, stats: StepStats) -> None:
        pairs = zip(self._before, self.sums.buffer_means, strict=True)
        updated = [add_change(before, change.view(before.shape)) for before, change in pairs]
        _write(list(self.tensors().values()), updated)


class XlaWeights(Weights, Observer):
    """Each worker holds all weights. This also observes the step, to refuse changes that XLA cannot follow."""

    buffers: XlaBuffers
    sums: XlaGradientSum

    def __init__(self, model: nn.Module, device: XlaDevice, reducer: Reducer, exact: bool) -> None:
        self._model = model
        self._device = device
        self._exact = exact
        self.reducer = reducer
        self.buffers = XlaBuffers(model, device)
        self.observers = [self, self.buffers]
        self.trained = {}

    @torch.no_grad()
    def bind(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        saved_scales = self.sums.buffer.state_dict() if self.trained else None
        self.trained = trained
        dtype = next(iter(trained.values())).dtype
        meta_tensors = {name: torch.empty(parameter.shape, device="meta") for name, parameter in trained.items()}
        buffer_sizes = {name: tensor.numel() for name, tensor in self.buffers.tensors().items()}
        layout = Layout(meta_tensors, special.keep_fp32, buffer_sizes, 1)
        self.local_shards = [
            ParamShard(index, slot, None, parameter, parameter, parameter, slot.name not in special.keep_fp32)
            for index, (parameter, slot) in enumerate(zip(trained.values(), layout.slots, strict=False))
        ]
        flat = torch.empty(layout.size, dtype=torch.int64 if self._exact else dtype, device="meta")
        if self._exact or not self.reducer.is_local:
            self.reducer.allocate(layout.buckets, flat[:0], flat, share_weights=False)
            flat = self.reducer.sums
        buffer = (ExactGradBuffer if self._exact else GradBuffer)(layout, flat, dtype)
        if saved_scales:
            buffer.load_state_dict(saved_scales)
        self.sums = XlaGradientSum(self.local_shards, buffer, self.reducer, self._device)
        self.buffers.sums = self.sums

    def check(self) -> None:
        current = named_parameters(self._model)
        if missing := [name for name, parameter in self.trained.items() if current.get(name) is not parameter]:
            raise UsageError(
                f"The parameter {listed(missing)} was replaced or renamed. Do that before making the engine."
            )

    def begin_step(self, stats: StepStats) -> None:
        self.check()
        self._model.zero_grad()

    def forward(self) -> AbstractContextManager[Any]:
        self._versions = {name: parameter._version for name, parameter in self.trained.items()}
        return nullcontext()

    def backward(self, output: Tensor, gradient: Tensor | None, *, last: bool, discard: bool) -> Number:
        if discard:
            return 0.0
        if edited := [name for name, parameter in self.trained.items() if parameter._version != self._versions[name]]:
            raise UsageError(
                f"The forward pass writes to the parameter {listed(edited)}, which XLA's workers cannot merge."
            )
        with_gradient = {name: each.grad for name, each in self.trained.items() if each.grad is not None}
        refuse_stray_gradients([name for name, gradient in with_gradient.items() if gradient.any()])
        if output.requires_grad:
            torch.autograd.backward(output, gradient)
        terms = {
            index: parameter.grad for index, parameter in enumerate(self.trained.values()) if parameter.grad is not None
        }
        self._model.zero_grad()
        self.sums.used |= sum(1 << index for index in terms)
        self.sums.add(terms)
        return square_norm_on_device(list(terms.values())) if self.sums.measures_noise else 0.0

    def rollback(self) -> None:
        self._model.zero_grad()

    def after_update(self, used: int) -> None:
        self.sums.clear()
        self._device.synchronize()  # ends the update's graph
        self._device.check_compilations()

    def shard_checksum(self) -> int:
        """Return 0. Reading the weights would cost a second transfer, and they affect the next step's sums anyway."""
        return 0

    def preserving(self, thorough: bool) -> AbstractContextManager[None]:
        buffers = list(self.buffers.tensors().values())
        return self.substituting(buffers, buffers) if thorough else nullcontext()

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        before = [tensor.detach().clone() for tensor in tensors]
        _write(tensors, values)
        self._device.synchronize()
        try:
            yield
        finally:
            _write(tensors, before)
            self._device.synchronize()

    def state_dict(self) -> dict[str, Any]:
        state = save_untrained(self._model, self.trained, with_tensors=True)
        return state | {f"model/{name}": parameter.detach() for name, parameter in self.trained.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(state[f"model/{name}"].contiguous())
        load_untrained(self._model, self.trained, state)


def _write(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.detach().copy_(value)
