"""Hold the parameters as views of one flat buffer, and their gradient sums in a second one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.devices.base import Number
from vbtrain.errors import WarnOnce
from vbtrain.params.accumulator import GradAccumulator
from vbtrain.params.arrival import AwaitWeights
from vbtrain.params.base import SpecialParameters, Weights
from vbtrain.params.batch_norm import SAME_LAYERS, BatchStatistics, zero_gradient
from vbtrain.params.buffer_trial import BufferTrial
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer, kernel_sums
from vbtrain.params.guard import WeightGuard
from vbtrain.params.layout import Layout
from vbtrain.params.lockstep import OnePassLockstep
from vbtrain.params.other_optimizers import OtherOptimizers
from vbtrain.params.shards import assign_unsliced, cut_shards, gather_shards
from vbtrain.params.sums import GradientSum
from vbtrain.params.untrained import load_untrained, save_untrained
from vbtrain.requirements import Requirements


class FlatWeights(Weights):
    """Every worker holds all weights, in one buffer. With several shards, each updates a slice of every bucket."""

    buffers: Buffers

    def __init__(
        self, model: nn.Module, buffers: Buffers, reducer: Reducer, group: WorkerGroup, requirements: Requirements
    ) -> None:
        self._model = model
        self.buffers = buffers
        self.buffer_trial = BufferTrial(model, buffers, reducer.device)
        self.reducer = reducer
        self._group = group
        self._requirements = requirements
        self._parameter_dtype = requirements.parameter_dtype
        self._guard = WeightGuard(model, reducer, group, requirements)
        self._other_optimizers = OtherOptimizers(self._guard.watch)
        self.trained = {}
        self._share_weights = True
        self._warn = WarnOnce()
        self._lockstep = None
        if requirements.whole_batch_norm:
            if not (reducer.is_local or requirements.exact):  # an exact batch is one pass, so it has nothing to sum
                # The group's own connections may be carrying buckets during the backward pass.
                comm = group.communicator("batch norm", range(group.size))
                self._lockstep = OnePassLockstep(comm.gather, SAME_LAYERS)
            self.batch_statistics = BatchStatistics(model, self._lockstep)

    @torch.no_grad()
    def bind(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        saved_scales = self._release_layout() if self.trained else None
        self.trained = trained
        reducer = self.reducer
        self._share_weights = self._share_weights and not unshare
        parameters = list(trained.values())
        dtype = parameters[0].dtype.to_real()
        self._layout = layout = Layout(trained, special.keep_fp32, self.buffers.slot_sizes(), reducer.max_shards)
        reducer.allocate(
            layout.buckets,
            torch.empty(layout.weights_size, dtype=dtype, device="meta"),
            torch.empty(layout.size, dtype=torch.int64 if self._requirements.exact else dtype, device="meta"),
            self._share_weights,
        )
        self._slots = list(zip(parameters, layout.slots, strict=False))  # the remaining slots are the buffers'
        self._buckets = {id(parameter): layout.buckets[slot.bucket] for parameter, slot in self._slots}
        self._owners = assign_unsliced(layout.slots, special.unsliced, reducer.shards)

        buffer = self._grad_buffer_class(dtype)(layout, reducer.sums, dtype)
        if saved_scales:
            buffer.load_state_dict(saved_scales)
        owned = layout.owned_by(reducer.shard, reducer.shards)
        self.sums = GradientSum(parameters, buffer, reducer, owned, needs_all_shards=bool(self._owners))
        self._move_into_buffer()
        held_back = {index for index, name in enumerate(trained) if name in special.no_overlap}
        self._accumulator = GradAccumulator(parameters, self.sums, reducer, self._requirements.exact, held_back)
        self.buffers.bind(self.sums, reducer)
        observers = [
            self._lockstep,
            self.batch_statistics,
            self._accumulator,
            self._guard,
            self.buffer_trial,
            self.buffers,
        ]
        self.observers = [observer for observer in observers if observer]

    def _grad_buffer_class(self, dtype: torch.dtype) -> type[GradBuffer]:
        if self._requirements.triton:
            if kernel := kernel_sums(self.reducer.sums, dtype):
                return kernel
            self._warn("`triton` needs Triton, and float32 sums on CUDA. This run adds them with torch's operations.")
        return ExactGradBuffer if self._requirements.exact else GradBuffer

    def _release_layout(self) -> dict[str, Any]:
        """Move each parameter to storage of its own, with its master weights. Return the scales of exact sums."""
        self.reducer.wait()
        masters = {}
        if self._parameter_dtype:
            masters = {
                shard.slot.name: shard.for_saving(shard.master) for shard in self.local_shards if shard.low_precision
            }
        self.release()
        if self._parameter_dtype:
            for name, parameter in self.trained.items():
                for master in gather_shards(self.reducer, {name: masters[name]} if name in masters else {}).values():
                    master = master.to(parameter.device)
                    parameter.copy_(torch.where(parameter == master.to(self._parameter_dtype), master, parameter))
        return self.sums.buffer.state_dict()

    def _move_into_buffer(self) -> None:
        """Make the parameters views of the flat weights, cut this worker's shards, and round to `parameter_dtype`."""
        weights = self.reducer.weights
        place = (self.reducer.shard, self.reducer.shards)
        private = self.reducer.private_weights  # through which an edit reaches no other worker
        for parameter, slot in self._slots:
            slot.view(weights).copy_(parameter)
            parameter.data = slot.view(private.tensor if private else weights)
            parameter.grad = None
        parameters = list(self.trained.values())
        with_masters = bool(self._parameter_dtype)
        self.local_shards = list(
            cut_shards(parameters, self._layout, weights, self.sums.buffer.means, place, self._owners, with_masters)
        )
        if self.reducer.shards > 1:
            self._group.barrier()  # all workers must copy their master weights before shared memory is rounded
        if self._parameter_dtype:
            for bucket in self._layout.buckets:
                if bucket.low_precision:
                    weights[bucket.whole] = weights[bucket.whole].to(self._parameter_dtype)
        self._guard.attach(self.trained, [slot for _, slot in self._slots], self.local_shards)
        if self.reducer.shards > 1:
            self._group.barrier()  # otherwise a slow worker could overwrite what a fast one writes next

    def check(self) -> None:
        self._guard.watch.check_members()
        self._guard.watch.moved()

    def forward(self) -> AbstractContextManager[Any]:
        self.cloned = self._guard.begin_micro_batch()
        if not self.reducer.pending():
            return nullcontext()
        for bucket in self._accumulator.waiting_buckets:
            self.reducer.wait(bucket)
        return AwaitWeights(self.reducer, self._buckets)

    def backward(self, output: Tensor, gradient: Tensor | None, *, last: bool, discard: bool) -> Number:
        if discard:
            if not self._lockstep:
                return 0.0
            gradient = zero_gradient(output)
        self.reducer.wait()
        self._guard.in_last_pass = last
        with self._other_optimizers.backward():
            return self._accumulator.backward(output, gradient, last)

    def after_update(self, used: int) -> None:
        for shard in self.local_shards:
            if shard.master is not shard.weights and used >> shard.index & 1:
                shard.weights.copy_(shard.master.to(self._parameter_dtype))
        self._guard.after_update()

    def shard_checksum(self) -> int:
        return self._guard.digest()

    def all_gather(self) -> None:
        spans = [(self._owners[slot.name], slot.span) for _, slot in self._slots if slot.name in self._owners]
        self.reducer.all_gather_weights(spans)

    def end_step(self) -> None:
        self.reducer.wait()
        self._guard.untouched = False

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        originals = [tensor.data for tensor in tensors]  # never written to, as workers may share this memory
        try:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.data = torch.empty_like(tensor).copy_(value)
            yield
        finally:
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.data = original

    def flat(self) -> Tensor:
        """Return the buffer that holds all trained weights, for a strategy that averages them."""
        self._guard.follow_moves()
        return self.reducer.weights

    def views(self) -> list[Tensor]:
        """Return each trained parameter's part of that buffer, as a real tensor."""
        return [slot.real.view(self.reducer.weights) for _, slot in self._slots]

    def point_model_here(self) -> None:
        """Make the model's parameters views of this buffer again, after another replica has used the model."""
        self._guard.restore()
        self._guard.untouched = False

    def state_dict(self) -> dict[str, Any]:
        self.reducer.wait()
        state = save_untrained(self._model, self.trained, with_tensors=self.reducer.shard == 0)
        for shard in self.local_shards:
            # Read the parameter, not the flat buffer, because other code may have assigned to `.data` since the step.
            weights = shard.cut(self.trained[shard.slot.name].detach())
            if shard.master is not shard.weights:
                weights = shard.updated_master(weights, self._parameter_dtype)
            state[f"model/{shard.slot.name}"] = shard.for_saving(weights)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._guard.restore()
        masters = {shard.index: shard for shard in self.local_shards if shard.master is not shard.weights}
        for index, (_, slot) in enumerate(self._slots):
            if slot.span:
                whole = state[f"model/{slot.name}"]
                rounding = self._parameter_dtype if self._layout.buckets[slot.bucket].low_precision else None
                slot.view(self.reducer.weights).copy_(whole.to(rounding or whole.dtype))
                if index in masters:
                    masters[index].master.copy_(masters[index].cut(whole))
        load_untrained(self._model, self.trained, state)
        self._guard.reset()

    def release(self) -> None:
        self._accumulator.close()
        for parameter in self.trained.values():
            parameter.data = parameter.data.clone()

    def close(self) -> None:
        self._accumulator.close()
        self._other_optimizers.close()
        super().close()
