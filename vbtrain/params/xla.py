"""Store the parameters on XLA, where a view does not follow writes to a flat buffer, so each has its own sums.

A micro-batch is one graph and the update is another, so neither depends on the number of micro-batches. A single worker
keeps the sums on the device. For a sum over hosts, or in exact mode, they are copied to the host as one tensor.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats, from_fixed
from vbtrain.devices.base import Number
from vbtrain.devices.xla import XlaDevice
from vbtrain.errors import UsageError
from vbtrain.names import listed
from vbtrain.params.base import ParamShard, SpecialParameters, Weights
from vbtrain.params.buffers import find_buffers
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer
from vbtrain.params.layout import Layout
from vbtrain.params.merging import add_change, weighted_change
from vbtrain.params.untrained import load_untrained, save_untrained
from vbtrain.params.watch import named_parameters
from vbtrain.requirements import Requirements


class XlaWeights(Weights):
    """Implements `Weights` with separate tensors. params/base.py documents the methods."""

    shard = 0
    shards = 1
    _grads: GradBuffer
    _digest = 0

    def __init__(self, model: nn.Module, device: XlaDevice, reducer: Reducer, requirements: Requirements) -> None:
        self._model = model
        self._device = device
        self._reducer = reducer
        self._requirements = requirements
        self._on_host = requirements.exact or not reducer.is_local
        self.trained = {}
        found = find_buffers(model, {}).items()
        self._buffers: dict[str, Any] = {
            name: buffer for name, buffer in found if buffer.current is not None and buffer.current.numel()
        }

    @torch.no_grad()
    def lay_out(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        saved_exponents = self._grads.state_dict() if self.trained else None
        self.trained = trained
        exact = self._requirements.exact
        self._dtype = next(iter(trained.values())).dtype
        shapes = {name: torch.empty(parameter.shape, device="meta") for name, parameter in trained.items()}
        buffers = {name: buffer.current.numel() for name, buffer in self._buffers.items()}
        self._layout = layout = Layout(shapes, special.keep_fp32, buffers, 1)
        host_size = layout.size if self._on_host else 0
        sums = torch.empty(host_size, dtype=torch.int64 if exact else self._dtype, device="meta")
        self._reducer.allocate(layout.buckets, sums[:0], sums, share_weights=False)
        flat = self._reducer.sums if self._on_host else torch.empty(layout.size, dtype=self._dtype, device="meta")
        self._grads = (ExactGradBuffer if exact else GradBuffer)(layout, flat, self._dtype)
        if saved_exponents:
            self._grads.load_state_dict(saved_exponents)
        self._shapes = [tensor.shape for tensor in (*trained.values(), *self._current_buffers())]
        self._sums = [torch.zeros(shape, dtype=sums.dtype).to(self._device.torch_device) for shape in self._shapes]
        self._peaks = torch.zeros(len(self._shapes), dtype=self._dtype).to(self._device.torch_device)
        self._means: list[Tensor] = list(trained.values())
        self.local_shards = [
            ParamShard(index, slot, None, parameter, parameter, parameter, slot.name not in special.keep_fp32)
            for index, (parameter, slot) in enumerate(zip(trained.values(), layout.slots, strict=False))
        ]
        self._dirty = False

    def _current_buffers(self) -> list[Tensor]:
        return [buffer.current for buffer in self._buffers.values()]

    def measure_noise(self, measure: bool) -> None:
        self._requirements = replace(self._requirements, noise=measure)

    def check(self) -> None:
        current = named_parameters(self._model)
        if missing := [name for name, parameter in self.trained.items() if current.get(name) is not parameter]:
            raise UsageError(
                f"The parameter {listed(missing)} was replaced or renamed. Do that before making the engine."
            )

    @torch.no_grad()
    def begin_step(self, micro_batches: int) -> None:
        self.check()
        if self._dirty:  # the last attempt made no update, so its sums are still there
            self._clear()
        self._device.synchronize()  # keeps operations that callbacks have traced out of the micro-batch's graph
        self._grads.begin(micro_batches)
        self._used = 0
        self._dirty = True
        self._buffers_before = [buffer.clone() for buffer in self._current_buffers()]
        if self._requirements.exact:  # each scale is split into two factors, as it may be outside float32's range
            halves = [[2.0 ** (shift // 2), 2.0 ** (shift - shift // 2)] for shift in self._grads.shifts]
            self._scales = torch.tensor(halves, dtype=self._dtype).to(self._device.torch_device)

    def _clear(self) -> None:
        """Zero the sums and the peaks on the device."""
        for tensor in (*self._sums, self._peaks):
            tensor.zero_()
        self._dirty = False

    @property
    def outdated(self) -> bool:
        return False

    def forward_pass(self) -> AbstractContextManager[Any]:
        self._versions = {name: parameter._version for name, parameter in self.trained.items()}
        return nullcontext()

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        if edited := [name for name, parameter in self.trained.items() if parameter._version != self._versions[name]]:
            raise UsageError(
                f"The forward pass writes to the parameter {listed(edited)}, which XLA's workers cannot merge."
            )
        if output.requires_grad:
            torch.autograd.backward(output, gradient)
        terms = {
            index: parameter.grad for index, parameter in enumerate(self.trained.values()) if parameter.grad is not None
        }
        self._model.zero_grad()
        self._used |= sum(1 << index for index in terms)
        self._add(terms)
        return _square_norm(list(terms.values())) if self._requirements.noise else 0.0

    @torch.no_grad()
    def _add(self, terms: Mapping[int, Tensor]) -> None:
        """Add terms, keyed by slot index, to the sums. In exact mode, track their peaks and scale them to integers."""
        if self._requirements.exact and terms:
            largest = [
                terms[index].abs().max() if index in terms and terms[index].numel() else peak
                for index, peak in enumerate(self._peaks)
            ]
            # NaN counts as infinite, since XLA's maximum may drop it.
            has_nan = [
                terms[index].isnan().any() if index in terms else peak < 0 for index, peak in enumerate(self._peaks)
            ]
            self._peaks = torch.maximum(self._peaks, torch.stack(largest).masked_fill(torch.stack(has_nan), math.inf))
            terms = {
                index: (term * self._scales[index, 0] * self._scales[index, 1]).long() for index, term in terms.items()
            }
        for index, term in terms.items():
            self._sums[index].add_(term)

    @torch.no_grad()
    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        pairs = enumerate(zip(self._buffers_before, self._current_buffers(), strict=True), len(self.trained))
        resized = [
            name
            for name, before, current in zip(self._buffers, self._buffers_before, self._current_buffers(), strict=True)
            if before.shape != current.shape
        ]
        if resized:
            raise UsageError(f"The buffer {listed(resized)} changes its shape, for which XLA would compile each time.")
        self._add({index: weighted_change(before, current, samples, self._dtype) for index, (before, current) in pairs})
        self._write_buffers(self._buffers_before)
        self._device.synchronize()

    @torch.no_grad()
    def _write_buffers(self, values: Sequence[Tensor]) -> None:
        for buffer, value in zip(self._current_buffers(), values, strict=True):
            buffer.copy_(value)

    def abandon(self) -> None:
        self._model.zero_grad()
        self._write_buffers(self._buffers_before)

    @torch.no_grad()
    def end_backward(self, stats: StepStats) -> None:
        stats.used = self._used
        to_fetch = [_square_norm(self._sums[: len(self.trained)])]
        if self._on_host:
            flat = torch.cat([sums.flatten() for sums in self._sums])
            to_fetch = [self._device.sum_within_host(flat), self._peaks]
        self._fetched = self._device.with_next_read(to_fetch)

    def after_reading(self, stats: StepStats) -> None:
        if not self._on_host:
            self._mean_square_norm = float(self._fetched()[0])
            return
        flat, peaks = self._fetched()
        parts = flat.split([len(slot.span) for slot in self._layout.slots])
        self._grads.accumulate({index: part.view(self._layout.slots[index].shape) for index, part in enumerate(parts)})
        stats.peaks = self._grads.peaks_of(enumerate(peaks.tolist()))

    def reduce(self, stats: StepStats) -> None:
        self._reducer.reduce()

    def accept(self, stats: StepStats) -> bool:
        return not stats.redo and self._grads.update_exponents(stats.peaks)

    def average(self, stats: StepStats, factor: float, everywhere: bool) -> bool:
        if not self._grads.finite(stats.peaks):
            return False
        count = len(self.trained)
        weights = slice(0, self._layout.weights_size)
        if not self._on_host:
            weight_factor = self._device.scalar(factor, self._dtype)
            buffer_factor = self._device.scalar(1 / (stats.samples or 1), self._dtype)
            self._means = [
                sums * (weight_factor if index < count else buffer_factor) for index, sums in enumerate(self._sums)
            ]
            self._mean_square_norm *= factor**2
            return True
        self._digest = int(self._grads.flat.sum()) % 2**64 if self._requirements.exact else 0
        self._grads.divide([weights], factor)
        self._grads.divide([slice(weights.stop, self._layout.size)], 1 / (stats.samples or 1))
        self._mean_square_norm = from_fixed(self._grads.square_norm([weights]))
        means = self._grads.means.to(self._device.torch_device)
        self._means = [
            slot.flat(means).view(shape) for slot, shape in zip(self._layout.slots, self._shapes, strict=True)
        ]
        return True

    def square_norm(self) -> float:
        return self._mean_square_norm

    def expose_gradients(self, used: int) -> None:
        for index, parameter in enumerate(self.trained.values()):
            parameter.grad = self._means[index].clone() if used >> index & 1 else None

    def take_back_gradients(self) -> int:
        parameters = enumerate(self.trained.values())
        edited = {index: parameter.grad for index, parameter in parameters if parameter.grad is not None}
        self._model.zero_grad()
        self._means = [edited.get(index, mean) for index, mean in enumerate(self._means)]
        (self._mean_square_norm,) = self._device.read([_square_norm(list(edited.values()))])
        return sum(1 << index for index in edited)

    def begin_update(self, factor: float) -> None:
        multiplier = self._device.scalar(factor, self._dtype)
        for shard in self.local_shards:
            shard.gradient = self._means[shard.index] * multiplier

    def end_update(self, used: int, stats: StepStats) -> None:
        changes = self._means[len(self.trained) :]
        self._means = []
        self._write_buffers(
            [add_change(before, change) for before, change in zip(self._buffers_before, changes, strict=True)]
        )
        for shard in self.local_shards:
            shard.gradient = shard.weights  # drops the gradient, which would otherwise be an output of the graph
        self._clear()
        self._device.synchronize()
        self._device.check_compilations()

    def digest(self) -> int:
        """Return a checksum of the sums only. The weights would cost a second read, and affect the next sums anyway."""
        return self._digest

    @contextmanager
    def without_trace(self, thorough: bool) -> Iterator[None]:
        with self.substituting(self._current_buffers(), self._current_buffers()) if thorough else nullcontext():
            yield

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        def write(values: Sequence[Tensor]) -> None:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.detach().copy_(value)
            self._device.synchronize()

        before = [tensor.detach().clone() for tensor in tensors]
        write(values)
        try:
            yield
        finally:
            write(before)

    def float_buffers(self) -> Sequence[Tensor]:
        return [buffer for buffer in self._current_buffers() if buffer.is_floating_point()]

    def resized_buffers(self) -> list[str]:
        return []

    def release(self) -> None:
        """Do nothing, because each parameter already has storage of its own."""

    def state_dict(self) -> dict[str, Any]:
        state = save_untrained(self._model, self.trained, with_tensors=True)
        state |= {f"model/{name}": parameter.detach() for name, parameter in self.trained.items()}
        return state | self._grads.state_dict() | {"resized": []}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(state[f"model/{name}"].contiguous())
        load_untrained(self._model, self.trained, state)
        self._grads.load_state_dict(state)

    def close(self) -> None:
        self._reducer.close()


def _square_norm(tensors: Sequence[Tensor]) -> Any:
    return torch.stack([tensor.detach().square().sum() for tensor in tensors]).sum() if tensors else 0.0
