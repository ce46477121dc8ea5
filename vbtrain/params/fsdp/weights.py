"""Shard the model: each worker holds some rows of every parameter, with their gradient sums and optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import Finding, Retry, StepStats, from_fixed
from vbtrain.comm.tensors import gather_tensors
from vbtrain.devices.base import Device, Number
from vbtrain.errors import UsageError
from vbtrain.names import listed, unwrapped
from vbtrain.params.base import ParamShard, SpecialParameters, Weights
from vbtrain.params.buffers import Buffers
from vbtrain.params.fsdp.backward import ShardedBackward
from vbtrain.params.fsdp.lockstep import GatherWeights, Lockstep
from vbtrain.params.fsdp.norm import ExactNorm, word_sum
from vbtrain.params.fsdp.units import (
    OutputWatch,
    explain_dtensor_errors,
    fsdp_parameters,
    refuse_edits,
    reset_after_failed_pass,
    shard_size,
)
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer
from vbtrain.params.layout import Layout
from vbtrain.params.untrained import load_untrained, save_untrained
from vbtrain.params.watch import named_parameters
from vbtrain.requirements import Requirements


class FsdpWeights(Weights):
    """Implements `Weights` with FSDP2. params/base.py documents the methods.

    Each group of `shards` consecutive ranks holds one replica of the model.
    """

    lockstep = True

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Any],
        buffers: Buffers,
        group: WorkerGroup,
        device: Device,
        requirements: Requirements,
    ) -> None:
        self._model = model
        self._units = units
        self._buffers = buffers
        self._group = group
        self._requirements = requirements
        self._lockstep = Lockstep(group, device)
        self.shards = requirements.count_model_shards(group.size)
        self.shard = group.rank % self.shards
        self.trained = {}
        first_rank = group.rank - self.shard
        all_ranks = range(group.size)
        self._shard_comm = group.communicator(
            "shards", range(first_rank, first_rank + self.shards), device.torch_device
        )
        self._replica_comm = group.communicator("copies", all_ranks[self.shard :: self.shards], device.torch_device)
        self._world_comm = group.communicator("everyone", all_ranks)
        self._codec = Codec(requirements.gradient_dtype) if requirements.gradient_dtype else PLAIN
        self._all_parameters = named_parameters(model)
        self._outputs = OutputWatch()

    def lay_out(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        if self.trained:
            raise UsageError("A sharded model trains the same parameters from start to end. Unfreeze them before.")
        self.trained = trained
        exact = self._requirements.exact
        local_tensors = {name: self.local(parameter) for name, parameter in trained.items()}
        first = next(iter(local_tensors.values()))
        layout = Layout(local_tensors, set(), self._buffers.slot_sizes(), 1)
        sums = first.new_zeros(layout.size, dtype=torch.int64 if exact else first.dtype)
        self._grads = (ExactGradBuffer if exact else GradBuffer)(layout, sums, first.dtype)
        self._weights_span = slice(0, layout.weights_size)
        self._buffers_span = slice(layout.weights_size, layout.size)
        means = [slot.flat(self._grads.means) for slot in layout.slots]
        self._means = means[: len(local_tensors)]
        self._buffer_means = means[len(local_tensors) :]
        meta_tensors = {name: torch.empty(parameter.shape, device="meta") for name, parameter in trained.items()}
        full_layout = Layout(meta_tensors, special.keep_fp32, {}, 1)  # the layout of the unsharded model
        self.local_shards = []
        for index, (slot, values) in enumerate(zip(full_layout.slots, local_tensors.values(), strict=True)):
            if len(values):
                start = self._span(trained[slot.name]).start
                low_precision = slot.name not in special.keep_fp32
                self.local_shards.append(ParamShard(index, slot, start, values, values, means[index], low_precision))
        spans = [
            [slot.span[self._span(trained[slot.name], shard)] for slot in full_layout.slots]
            for shard in range(self.shards)
        ]
        self._norm = ExactNorm(spans, self._shard_comm)
        self._sums = ShardedBackward(trained, self._grads, self._shard_comm, self._lockstep, self._codec)
        self._sums.measures_noise = self._requirements.noise
        names = {module: unwrapped(name) for name, module in self._model.named_modules()}
        for unit in self._units:
            name = f"'{names[unit]}'" if names[unit] else "the model"
            unit.set_custom_all_gather(GatherWeights(name, self._shard_comm, self._lockstep))
            self._sums.attach(name, unit)
            self._outputs.attach(unit, name)
            refuse_edits(unit, name)
        self._identities = self._read_identities()

    def _span(self, parameter: Tensor, shard: int | None = None) -> slice:
        """Return the slice of the flattened parameter that `shard` holds. The default is this worker's shard."""
        size = parameter.numel()
        shard = self.shard if shard is None else shard
        per_shard = shard_size(parameter, self.shards)
        return slice(min(size, shard * per_shard), min(size, (shard + 1) * per_shard))

    def local(self, tensor: Tensor) -> Tensor:
        return tensor._local_tensor.detach().view(-1) if isinstance(tensor, DTensor) else tensor

    def cut(self, like: Tensor, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self._span(like)] if isinstance(like, DTensor) else whole

    def for_saving(self, like: Tensor, local: Tensor) -> Tensor | TensorSlice:
        if not isinstance(like, DTensor):
            return local
        return TensorSlice(local, tuple(like.shape), tuple(range(like.dim())), self._span(like).start)

    def whole(self, tensor: Tensor) -> Tensor:
        comm = self._shard_comm
        local = self.local(tensor)
        if not isinstance(tensor, DTensor) or self._group.rank >= self.shards:
            return tensor
        if comm.rank:
            comm.exchange({0: local} if len(local) else {}, {})
            return tensor
        whole = local.new_empty(tensor.numel())
        parts = {shard: whole[self._span(tensor, shard)] for shard in range(self.shards)}
        parts.pop(0).copy_(local)
        comm.exchange({}, {shard: part for shard, part in parts.items() if len(part)})
        return whole.view(tensor.shape)

    def sum_over_shards(self, values: Sequence[Any]) -> list[Any]:
        return [sum(terms) for terms in zip(*self._group.gather(list(values))[: self.shards], strict=True)]

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        before = [self.local(tensor).clone() for tensor in tensors]
        try:
            self._write(tensors, values)
            yield
        finally:
            self._write(tensors, before)

    @torch.no_grad()
    def _write(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        self._reshard()
        for tensor, value in zip(tensors, values, strict=True):
            self.local(tensor).copy_(value)

    def _reshard(self) -> None:
        """Free the unsharded weights. The root unit keeps them after a forward pass, and they would go stale."""
        for unit in self._units:
            unit.reshard()

    def _read_identities(self) -> dict[str, object]:
        """Return each parameter's id, `requires_grad` and address, which `check` requires to stay the same."""
        found = named_parameters(self._model)
        return {
            name: (id(parameter), parameter.requires_grad, self.local(parameter).data_ptr())
            for name, parameter in found.items()
        }

    def measure_noise(self, measure: bool) -> None:
        self._requirements = replace(self._requirements, noise=measure)
        self._sums.measures_noise = measure

    def check(self) -> None:
        self._reshard()
        if changed := dict(self._read_identities().items() ^ self._identities.items()):
            raise UsageError(
                f"The parameter {listed(changed)} was replaced, frozen or unfrozen, which a sharded model cannot "
                "follow. Do that before training, or change its values in place."
            )

    def rounds(self, own: int) -> int:
        return max(self._group.gather(own))

    def begin_step(self, micro_batches: int) -> None:
        self.check()
        self._lockstep.aborted = False
        self._sums.used = 0
        self._sums_digest = 0
        self._grads.begin(micro_batches)
        self._buffers.snapshot()

    @property
    def outdated(self) -> bool:
        return False

    def forward_pass(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        self._outputs.check()
        return self._sums.backward(output, gradient, accumulate=True)

    def skip_backward(self, output: Tensor, gradient: Tensor | None) -> None:
        self._outputs.check()
        self._sums.backward(output, gradient, accumulate=False)

    @torch.no_grad()
    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        if not samples:
            return self._buffers.restore()
        changes = self._buffers.take_changes(key, samples)
        self._grads.add({len(self.trained) + slot: change for slot, change in changes})

    def abandon(self) -> None:
        self._lockstep.finish(gave_up=True)
        reset_after_failed_pass(self._units[-1])
        self._reshard()
        for unit in self._units:
            for fsdp_param in fsdp_parameters(unit):
                if hasattr(fsdp_param, "_unsharded_param"):
                    fsdp_param.unsharded_param.grad = None
        self._buffers.restore()

    def end_backward(self, stats: StepStats) -> None:
        if not self._lockstep.finish(gave_up=stats.redo):
            stats.retry(Retry.ABANDONED)
        self._lockstep.aborted = False
        self._reshard()
        self._grads.complete(range(len(self._grads.layout.slots)))
        stats.used = self._sums.used
        stats.peaks = self._grads.peaks()
        self._buffers.end_backward(stats)

    def reduce(self, stats: StepStats) -> None:
        if stats.names_with(Finding.GATHERED):
            self._buffers.unpack(gather_tensors(self._world_comm, self._buffers.pack()))
        self._replica_comm.all_reduce(self._grads.flat[self._weights_span], self._codec)
        for comm in (self._shard_comm, self._replica_comm):
            comm.all_reduce(self._grads.flat[self._buffers_span])

    def accept(self, stats: StepStats) -> bool:
        return not stats.redo and self._grads.update_exponents(stats.peaks)

    def average(self, stats: StepStats, factor: float, everywhere: bool) -> bool:
        if not self._grads.finite(stats.peaks):
            return False
        if self._requirements.exact:
            span = self._weights_span if self.shard else slice(None)  # only the first shard counts the buffers
            self._sums_digest = int(self._grads.flat[span].sum())
        self._grads.divide([self._weights_span], factor)
        return True

    def square_norm(self) -> float:
        exact = self._requirements.exact
        local = self._norm.local_square_norm(self._means) if exact else self._grads.square_norm([self._weights_span])
        return from_fixed(self.sum_over_shards([local])[0])

    def expose_gradients(self, used: int) -> None:
        for index, (parameter, mean) in enumerate(zip(self.trained.values(), self._means, strict=True)):
            if used >> index & 1:
                parameter.grad = torch.empty_like(parameter)
                self.local(parameter.grad).copy_(mean)

    def take_back_gradients(self) -> int:
        used = 0
        for index, (parameter, mean) in enumerate(zip(self.trained.values(), self._means, strict=True)):
            if parameter.grad is None:
                mean.zero_()
            else:
                mean.copy_(self.local(parameter.grad))
                used |= 1 << index
            parameter.grad = None
        return used

    def begin_update(self, factor: float) -> None:
        if factor != 1:
            self._grads.means[self._weights_span].mul_(factor)

    def end_update(self, used: int, stats: StepStats) -> None:
        if stats.samples:
            self._grads.divide([self._buffers_span], 1 / stats.samples)
            self._buffers.apply(self._buffer_means, stats)

    def digest(self) -> int:
        weights = sum(word_sum(shard.master, shard.start or 0) for shard in self.local_shards)
        sums, weights = self.sum_over_shards([self._sums_digest, weights])
        return sums % 2**64 + (weights % 2**64 << 64)

    @contextmanager
    def without_trace(self, thorough: bool) -> Iterator[None]:
        try:
            with self._buffers.without_trace(), explain_dtensor_errors():
                yield
        except BaseException:
            reset_after_failed_pass(self._units[-1])
            raise
        finally:
            self._reshard()

    def float_buffers(self) -> Sequence[Tensor]:
        return self._buffers.floats()

    def resized_buffers(self) -> list[str]:
        return self._buffers.resized()

    def state_dict(self) -> dict[str, Any]:
        self._reshard()
        state = save_untrained(self._model, self._all_parameters, with_tensors=self.shard == 0)
        state |= {
            f"model/{name}": self.for_saving(parameter, self.local(parameter))
            for name, parameter in self._parameters_to_save().items()
        }
        return state | self._grads.state_dict() | {"resized": self.resized_buffers()}

    def _parameters_to_save(self) -> dict[str, Tensor]:
        """Return the parameters by name. As in an unsharded checkpoint, a tied frozen one has all its names."""
        trained_ids = set(map(id, self.trained.values()))
        named = self._model.named_parameters(remove_duplicate=False)
        return self.trained | {
            unwrapped(name): parameter for name, parameter in named if id(parameter) not in trained_ids
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._all_parameters.items():
            if f"model/{name}" in state:
                self._write([parameter], [self.cut(parameter, state[f"model/{name}"])])
        self._buffers.resize_to_saved(state["resized"], state)
        load_untrained(self._model, self._all_parameters, state)
        self._grads.load_state_dict(state)
