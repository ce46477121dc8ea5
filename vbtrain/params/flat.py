"""Parameters as views of one flat buffer, with a second one for the gradient sums."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.checkpoint import jsonable
from vbtrain.comm.communicator import raw_bytes
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats, from_fixed
from vbtrain.devices.base import Number
from vbtrain.errors import UsageError
from vbtrain.params.accumulator import GradAccumulator
from vbtrain.params.arrival import AwaitWeights
from vbtrain.params.base import ParamShard
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer
from vbtrain.params.layout import Layout
from vbtrain.requirements import Requirements


class FlatParameters:
    """params/base.py says what each method is for."""

    def __init__(
        self,
        model: nn.Module,
        trained: dict[str, Tensor],
        reducer: Reducer,
        group: WorkerGroup,
        requirements: Requirements,
        keep_fp32: set[str],
        no_overlap: set[str],
    ) -> None:
        self.trained, self._model, self._reducer = trained, model, reducer
        self._rounding = requirements.parameter_dtype
        parameters = list(trained.values())
        dtype, exact = parameters[0].dtype, requirements.exact
        self._buffers = Buffers(model, dtype, singly=exact)
        self._layout = layout = Layout(trained, keep_fp32, self._buffers.sizes, reducer.max_shards)
        reducer.allocate(
            layout.buckets,
            torch.empty(layout.weights_size, dtype=dtype, device="meta"),
            torch.empty(layout.size, dtype=torch.int64 if exact else dtype, device="meta"),
        )
        self.shard, self.shards = reducer.shard, reducer.shards
        self._owned = layout.owned_by(self.shard, self.shards)
        self._slots = list(zip(parameters, layout.slots, strict=False))  # the layout goes on with the buffers' slots
        self._grads = (ExactGradBuffer if exact else GradBuffer)(layout, reducer.sums, dtype)
        self._move_into_buffer(group)
        self._buckets = {id(parameter): layout.buckets[slot.bucket] for parameter, slot in self._slots}
        held_back = {index for index, name in enumerate(trained) if name in no_overlap}
        self._accumulator = GradAccumulator(parameters, self._grads, reducer, requirements, held_back)

    @torch.no_grad()
    def _move_into_buffer(self, group: WorkerGroup) -> None:
        weights = self._reducer.weights
        for parameter, slot in self._slots:
            parameter.data, parameter.grad = slot.view(weights).copy_(parameter), None
        self._addresses = [parameter.data_ptr() for parameter, _ in self._slots]
        self.local_shards = list(self._cut_shards())
        group.barrier()  # everyone has taken master weights from what may be shared memory
        for bucket in self._layout.buckets if self._rounding else ():
            if bucket.low_precision:
                weights[bucket.whole] = weights[bucket.whole].to(self._rounding)

    def _cut_shards(self) -> Iterator[ParamShard]:
        flat, means = self._reducer.weights, self._grads.means
        for index, (parameter, slot) in enumerate(self._slots):
            if not slot.span:
                continue
            bucket = self._layout.buckets[slot.bucket]
            owned = bucket.owned(self.shard, self.shards)
            start, stop = max(owned.start, slot.span.start), min(owned.stop, slot.span.stop)
            if self.shards == 1:
                offset, weights, gradient = None, parameter, slot.view(means)
            elif start < stop:
                offset, weights, gradient = start - slot.span.start, flat[start:stop], means[start:stop]
            else:
                continue
            master = weights.detach().clone() if self._rounding and bucket.low_precision else weights
            yield ParamShard(index, slot, offset, weights, master, gradient, bucket.low_precision)

    def begin_step(self, micro_batches: int) -> None:
        self._return_moved_parameters()
        self._grads.begin(micro_batches)
        self._buffers.remember()
        self._accumulator.begin()

    @torch.no_grad()
    def _return_moved_parameters(self) -> None:
        """An RNN's `flatten_parameters()` copies its weights into a buffer of cuDNN's, where no update would reach."""
        for (parameter, slot), address in zip(self._slots, self._addresses, strict=True):
            if parameter.data_ptr() != address:
                self.wait()
                view = slot.view(self._reducer.weights)
                if (parameter.dtype, parameter.device) != (view.dtype, view.device):
                    raise UsageError("The model was moved or cast after the engine was made. Do that before.")
                parameter.data = view.copy_(parameter)

    def forward_pass(self) -> AbstractContextManager[Any]:
        if not self._reducer.pending():
            return nullcontext()
        for bucket in self._accumulator.waiting_buckets:
            self._reducer.wait(bucket)
        return AwaitWeights(self._reducer, self._buckets)

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        self.wait()
        return self._accumulator.backward(output, gradient, last)

    @torch.no_grad()
    def end_micro_batch(self, samples: int) -> None:
        for index, change in enumerate(self._buffers.take_changes(samples), len(self._slots)):
            self._grads.add(index, change)

    def abandon(self) -> None:
        self._accumulator.clear_gradients()
        self._buffers.restore()

    def end_backward(self, stats: StepStats) -> None:
        self._return_moved_parameters()
        stats.used, stats.late = self._accumulator.finish()
        stats.peaks = self._grads.peaks()

    def reduce(self) -> None:
        self._reducer.reduce()

    def accept(self, stats: StepStats) -> bool:
        if stats.late:
            self._accumulator.hold_back(stats.late)
        if stats.redo or stats.late:
            return False
        return not self._grads.finite(stats.peaks) or self._grads.fit(stats.peaks)

    def average(self, stats: StepStats, factor: float, everywhere: bool) -> bool:
        if not self._grads.finite(stats.peaks):
            return False
        if everywhere:
            self._reducer.all_gather_sums()
        self._grads.divide([slice(0, self._layout.weights_size)] if everywhere else self._owned, factor)
        return True

    def square_norm(self) -> float:
        return from_fixed(self._reducer.sum_over_shards(self._grads.square_norm(self._owned)))

    def expose_gradients(self, used: int) -> None:
        for index, (parameter, slot) in enumerate(self._slots):
            parameter.grad = slot.view(self._grads.means).to(parameter.device) if used >> index & 1 else None

    def take_back_gradients(self) -> int:
        used = 0
        for index, (parameter, slot) in enumerate(self._slots):
            if parameter.grad is None:
                slot.view(self._grads.means).zero_()
            else:
                slot.view(self._grads.means).copy_(parameter.grad)
                used, parameter.grad = used | 1 << index, None
        return used

    def scale_gradients(self, factor: float) -> None:
        for span in self._owned if factor != 1 else ():
            self._grads.means[span].mul_(factor)

    def publish(self, used: int, samples: int) -> None:
        for shard in self.local_shards:
            if shard.master is not shard.weights and used >> shard.index & 1:
                shard.weights.copy_(shard.master.to(self._rounding))
        if self._buffers.sizes and samples:
            self._grads.divide([slice(self._layout.weights_size, self._layout.size)], 1 / samples)
            self._buffers.apply([slot.flat(self._grads.means) for slot in self._layout.slots[len(self._slots) :]])

    def all_gather(self) -> None:
        self._reducer.all_gather_weights()

    def wait(self) -> None:
        self._reducer.wait()

    def weight_tensors(self) -> Sequence[Tensor]:
        self._return_moved_parameters()
        return [self._reducer.weights]

    def float_buffers(self) -> Sequence[Tensor]:
        return self._buffers.floats()

    def checksum(self) -> str:
        checksum = zlib.crc32(repr(self._grads.exponents).encode())
        for tensor in (*self.trained.values(), *self.float_buffers()):
            checksum = zlib.crc32(raw_bytes(tensor).numpy().data, checksum)
        return f"{checksum:08x}"

    def _untrained(self) -> dict[str, Any]:
        """Buffers, frozen parameters and whatever else modules put in their `state_dict`."""
        trained = set(map(id, self.trained.values()))
        return {key: value for key, value in self._model.state_dict(keep_vars=True).items() if id(value) not in trained}

    def state_dict(self) -> dict[str, Any]:
        self.wait()
        untrained = self._untrained()
        tensors = {key: value for key, value in untrained.items() if isinstance(value, Tensor)}
        return {
            **{f"model/{key}": value for key, value in tensors.items() if self.shard == 0},
            **{f"model/{shard.slot.name}": shard.for_saving(shard.master) for shard in self.local_shards},
            "extra_state": jsonable.encode({key: value for key, value in untrained.items() if key not in tensors}),
            "exponents": list(self._grads.exponents),
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._return_moved_parameters()
        masters = {shard.index: shard for shard in self.local_shards if shard.master is not shard.weights}
        for index, (parameter, slot) in enumerate(self._slots):
            if slot.span:
                whole = state[f"model/{slot.name}"]
                rounding = self._rounding if self._layout.buckets[slot.bucket].low_precision else None
                parameter.copy_(whole.to(rounding or whole.dtype))
                if index in masters:
                    masters[index].master.copy_(masters[index].cut(whole))
        untrained = {key: state[f"model/{key}"] for key in self._untrained() if f"model/{key}" in state}
        self._model.load_state_dict(untrained | jsonable.decode(state["extra_state"]), strict=False)
        if len(state["exponents"]) == len(self._grads.exponents):
            self._grads.exponents = state["exponents"]

    def close(self) -> None:
        self._accumulator.close()
        self._reducer.close()
