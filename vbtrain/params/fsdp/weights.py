"""Shard the model: each worker holds some rows of every parameter, with their gradient sums and optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device, Number
from vbtrain.errors import UsageError
from vbtrain.names import listed, unwrapped
from vbtrain.params.base import ParamShard, SpecialParameters, Weights
from vbtrain.params.batch_norm import BatchStatistics, zero_gradient
from vbtrain.params.buffer_trial import BufferTrial
from vbtrain.params.buffers import Buffers
from vbtrain.params.dtensor import for_saving, is_sharded, local_shard, shard_like, shard_span
from vbtrain.params.fsdp.backward import ShardedBackward
from vbtrain.params.fsdp.gather import GatherWeights
from vbtrain.params.fsdp.lockstep import ShardLockstep
from vbtrain.params.fsdp.narrow import NarrowWeights
from vbtrain.params.fsdp.norm import ExactNorm, word_sum
from vbtrain.params.fsdp.reducer import ShardReducer
from vbtrain.params.fsdp.units import (
    OutputWatch,
    explain_dtensor_errors,
    fsdp_parameters,
    gathered_parameter,
    refuse_edits,
    reset_after_failed_pass,
    reshard,
)
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer
from vbtrain.params.layout import Layout
from vbtrain.params.observer import Observer
from vbtrain.params.sums import GradientSum
from vbtrain.params.untrained import load_untrained, save_untrained
from vbtrain.params.watch import named_parameters
from vbtrain.requirements import Requirements


class FsdpWeights(Weights, Observer):
    """FSDP2 holds the weights. This also observes the step, to keep FSDP's state valid when a pass is abandoned."""

    shards_model = True
    reducer: ShardReducer
    buffers: Buffers

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Any],
        buffers: Buffers,
        group: WorkerGroup,
        device: Device,
        requirements: Requirements,
        autocast: torch.dtype | None,
    ) -> None:
        self._model = model
        self._units = units
        self._group = group
        self._exact = requirements.exact
        self._lockstep = ShardLockstep(group, device)
        self._all_parameters = named_parameters(model)
        self._outputs = OutputWatch()
        self._narrow = NarrowWeights(autocast)
        self.reducer = ShardReducer(group, device, requirements, self._lockstep)
        self.buffers = buffers
        self.buffer_trial = BufferTrial(model, buffers, device)
        self.observers = [self._lockstep, self, self._narrow, self.buffer_trial, buffers]
        if requirements.whole_batch_norm:  # an exact batch is one pass, so it has nothing to sum
            self.batch_statistics = BatchStatistics(model, None if self._exact else self._lockstep)
            self.observers.append(self.batch_statistics)
        self.trained = {}

    def bind(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        if self.trained:
            raise UsageError(
                "A sharded model trains the same parameters from start to end. Unfreeze them before creating the "
                "engine."
            )
        self.trained = trained
        meta_tensors = {name: torch.empty(parameter.shape, device="meta") for name, parameter in trained.items()}
        full_layout = Layout(meta_tensors, special.keep_fp32, {}, 1)  # the layout of the unsharded model
        self.sums = self._make_sums(full_layout)
        self.buffers.bind(self.sums, self.reducer)
        self.local_shards = []
        for index, (slot, parameter) in enumerate(zip(full_layout.slots, trained.values(), strict=True)):
            values = local_shard(parameter)
            if len(values):
                start = shard_span(parameter).start
                low_precision = slot.name not in special.keep_fp32
                gradient = self.sums.means[index]
                self.local_shards.append(ParamShard(index, slot, start, values, values, gradient, low_precision))
        self._lockstep.lend(self.reducer.sums)
        self._hook_units(special)
        self._identities = self._read_identities()

    def _make_sums(self, full_layout: Layout) -> GradientSum:
        """Allocate the sums for this worker's shards."""
        reducer = self.reducer
        shards = {name: local_shard(parameter) for name, parameter in self.trained.items()}
        dtype = next(iter(shards.values())).dtype
        layout = Layout(shards, set(), self.buffers.slot_sizes(), 1)
        like_sums = torch.empty(layout.size, dtype=torch.int64 if self._exact else dtype, device="meta")
        reducer.allocate(layout.buckets, like_sums[: layout.weights_size], like_sums, share_weights=False)
        buffer = (ExactGradBuffer if self._exact else GradBuffer)(layout, reducer.sums, dtype)
        spans_by_shard = [
            [slot.span[shard_span(self.trained[slot.name], shard)] for slot in full_layout.slots]
            for shard in range(reducer.shards)
        ]
        exact_norm = ExactNorm(spans_by_shard, reducer.shard_comm).local_square_norm if self._exact else None
        owned = [slice(0, layout.weights_size)]
        return GradientSum(list(self.trained.values()), buffer, reducer, owned, shard_square_norm=exact_norm)

    def _hook_units(self, special: SpecialParameters) -> None:
        """Replace each unit's collectives with ours, and guard it against what FSDP would get wrong."""
        comm = self.reducer.shard_comm
        self._backward = ShardedBackward(self.trained, self.sums, comm, self._lockstep, self.reducer.codec)
        names = {module: unwrapped(name) for name, module in self._model.named_modules()}
        may_round = {id(each): name for name, each in self._all_parameters.items() if name not in special.keep_fp32}
        for unit in self._units:
            name = f"'{names[unit]}'" if names[unit] else "the model"
            unit.set_custom_all_gather(GatherWeights(name, unit, comm, self._lockstep, self._narrow))
            self._narrow.attach(unit, may_round)
            self._backward.attach(name, unit)
            self._outputs.attach(unit, name)
            refuse_edits(unit, name)
        for unit, following in pairwise(self._units[:-1]):  # the backward pass prefetches by itself
            unit.set_modules_to_forward_prefetch([following])
        self._lockstep.watch_forward_passes(self._model)

    def _read_identities(self) -> dict[str, object]:
        """Return each parameter's id, `requires_grad` and address, which `check` requires to stay the same."""
        return {
            name: (id(parameter), parameter.requires_grad, local_shard(parameter).data_ptr())
            for name, parameter in named_parameters(self._model).items()
        }

    def check(self) -> None:
        self._reshard()
        if changed := dict(self._read_identities().items() ^ self._identities.items()):
            raise UsageError(
                f"The parameter {listed(changed)} was replaced, frozen or unfrozen, which a sharded model cannot "
                "follow. Do that before training, or change its values in place."
            )

    def _reshard(self) -> None:
        """Free the unsharded weights. The root unit keeps them after a forward pass, and they would go stale."""
        for unit in self._units:
            reshard(unit)

    def begin_step(self, stats: StepStats) -> None:
        self.check()

    def forward(self) -> AbstractContextManager[Any]:
        self._narrow.in_pass = True
        return super().forward()

    def backward(self, output: Tensor, gradient: Tensor | None, *, last: bool, discard: bool) -> Number:
        self._outputs.check()
        if discard and self.batch_statistics and self.batch_statistics.lockstep:
            return self._backward.backward(output, zero_gradient(output), self.batch_statistics.has_samples)
        return self._backward.backward(output, gradient, accumulate=not discard)

    def rollback(self) -> None:
        reset_after_failed_pass(self._units[-1])
        self._reshard()
        for unit in self._units:
            for fsdp_param in fsdp_parameters(unit):
                if (gathered := gathered_parameter(fsdp_param)) is not None:
                    gathered.grad = None

    def report(self, stats: StepStats) -> None:
        self._reshard()

    def shard_checksum(self) -> int:
        sums = [word_sum(shard.master, shard.start or 0) for shard in self.local_shards]
        return int(self.reducer.device.read_later(torch.stack(sums).sum())()) if sums else 0

    @contextmanager
    def preserving(self, thorough: bool) -> Iterator[None]:
        try:
            with explain_dtensor_errors():
                yield
        except BaseException:
            reset_after_failed_pass(self._units[-1])
            raise
        finally:
            self._reshard()

    def full_tensor(self, tensor: Tensor) -> Tensor:
        comm = self.reducer.shard_comm
        if not is_sharded(tensor) or self._group.rank >= comm.size:
            return tensor
        local = local_shard(tensor)
        if comm.rank:
            comm.exchange({0: local} if len(local) else {}, {})
            return tensor
        full = local.new_empty(tensor.numel())
        parts = {shard: full[shard_span(tensor, shard)] for shard in range(comm.size)}
        parts.pop(0).copy_(local)
        comm.exchange({}, {shard: part for shard, part in parts.items() if len(part)})
        return full.view(tensor.shape)

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        before = [local_shard(tensor).clone() for tensor in tensors]
        try:
            self._write(tensors, values)
            yield
        finally:
            self._write(tensors, before)

    @torch.no_grad()
    def _write(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        self._reshard()
        for tensor, value in zip(tensors, values, strict=True):
            local_shard(tensor).copy_(value)

    def state_dict(self) -> dict[str, Any]:
        self._reshard()
        state = save_untrained(self._model, self._all_parameters, with_tensors=self.reducer.shard == 0)
        for name, parameter in self._parameters_to_save().items():
            state[f"model/{name}"] = for_saving(parameter, local_shard(parameter))
        return state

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
                self._write([parameter], [shard_like(parameter, state[f"model/{name}"])])
        load_untrained(self._model, self._all_parameters, state)

    def close(self) -> None:
        self._backward.close()
        super().close()
