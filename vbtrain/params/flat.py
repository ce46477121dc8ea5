"""Store the parameters as views of one flat buffer, and their gradient sums in a second one."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.checkpoint.slices import gather_whole
from vbtrain.comm.communicator import byte_pieces
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, StepStats, from_fixed
from vbtrain.devices.base import Number
from vbtrain.errors import WarnOnce
from vbtrain.params.accumulator import GradAccumulator
from vbtrain.params.arrival import AwaitWeights
from vbtrain.params.base import SpecialParameters, Weights
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer, kernel_sums
from vbtrain.params.guard import WeightGuard
from vbtrain.params.layout import Layout
from vbtrain.params.norms import square_norm
from vbtrain.params.shards import assign_whole, cut_shards
from vbtrain.params.untrained import load_untrained, save_untrained
from vbtrain.requirements import Requirements


class FlatWeights(Weights):
    """Implements `Weights` with flat buffers. params/base.py documents the methods."""

    def __init__(
        self, model: nn.Module, buffers: Buffers, reducer: Reducer, group: WorkerGroup, requirements: Requirements
    ) -> None:
        self._model = model
        self._buffers = buffers
        self._reducer = reducer
        self._group = group
        self._requirements = requirements
        self._parameter_dtype = requirements.parameter_dtype
        self._guard = WeightGuard(model, reducer, group, requirements)
        self.trained: dict[str, Tensor] = {}
        self._share_weights = True
        self._warn = WarnOnce()

    @torch.no_grad()
    def lay_out(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        saved_exponents = self._release_layout() if self.trained else None
        self.trained = trained
        reducer = self._reducer
        self._share_weights = self._share_weights and not unshare
        parameters = list(trained.values())
        exact = self._requirements.exact
        dtype = parameters[0].dtype
        self._layout = layout = Layout(trained, special.keep_fp32, self._buffers.slot_sizes(), reducer.max_shards)
        reducer.allocate(
            layout.buckets,
            torch.empty(layout.weights_size, dtype=dtype, device="meta"),
            torch.empty(layout.size, dtype=torch.int64 if exact else dtype, device="meta"),
            self._share_weights,
        )
        self.shard = reducer.shard
        self.shards = reducer.shards
        self._owned = layout.owned_by(self.shard, self.shards)
        self._slots = list(zip(parameters, layout.slots, strict=False))  # the remaining slots are the buffers'
        self._owners = assign_whole(layout.slots, special.unsliced, self.shards)
        self._grads = self._grad_buffer_class(dtype)(layout, reducer.sums, dtype)
        if saved_exponents:
            self._grads.load_state_dict(saved_exponents)
        self._buffer_means = [slot.flat(self._grads.means) for slot in layout.slots[len(parameters) :]]
        self._move_into_buffer()
        self._buckets = {id(parameter): layout.buckets[slot.bucket] for parameter, slot in self._slots}
        held_back = {index for index, name in enumerate(trained) if name in special.no_overlap}
        self._accumulator = GradAccumulator(parameters, self._grads, reducer, self._requirements, held_back)

    def _grad_buffer_class(self, dtype: torch.dtype) -> type[GradBuffer]:
        if self._requirements.triton:
            if kernel := kernel_sums(self._reducer.sums, dtype):
                return kernel
            self._warn("`triton` needs Triton, and float32 sums on CUDA. This run adds them with torch's operations.")
        return ExactGradBuffer if self._requirements.exact else GradBuffer

    def _release_layout(self) -> dict[str, Any]:
        """Move each parameter to storage of its own, with its master weights. Return the scales of exact sums."""
        self.wait()
        masters = {}
        if self._parameter_dtype:
            masters = {shard.slot.name: shard.for_saving(shard.master) for shard in self.local_shards}
        self.release()
        if self._parameter_dtype:
            for name, parameter in self.trained.items():
                for master in self.gather({name: masters[name]} if name in masters else {}).values():
                    master = master.to(parameter.device)
                    parameter.copy_(torch.where(parameter == master.to(self._parameter_dtype), master, parameter))
        return self._grads.state_dict()

    def _move_into_buffer(self) -> None:
        """Make the parameters views of the flat weights, cut this worker's shards, and round to `parameter_dtype`."""
        weights = self._reducer.weights
        place = (self.shard, self.shards)
        for parameter, slot in self._slots:
            parameter.data = slot.view(weights).copy_(parameter)
            parameter.grad = None
        parameters = list(self.trained.values())
        with_masters = bool(self._parameter_dtype)
        self.local_shards = list(
            cut_shards(parameters, self._layout, weights, self._grads.means, place, self._owners, with_masters)
        )
        if self.shards > 1:
            self._group.barrier()  # all workers must copy their master weights before shared memory is rounded
        if self._parameter_dtype:
            for bucket in self._layout.buckets:
                if bucket.low_precision:
                    weights[bucket.whole] = weights[bucket.whole].to(self._parameter_dtype)
        self._guard.attach(self.trained, [slot for _, slot in self._slots], self.local_shards)
        if self.shards > 1:
            self._group.barrier()  # otherwise a slow worker could overwrite what a fast one writes next

    def measure_noise(self, measure: bool) -> None:
        self._requirements = replace(self._requirements, noise=measure)
        self._accumulator.measure_noise(measure)

    def check(self) -> None:
        self._guard.watch.check_members()
        self._guard.watch.moved()

    def begin_step(self, micro_batches: int) -> None:
        self._guard.begin_step()
        self._sums_digest: Any = 0
        self._read_local_square_norm: Callable[[], float] | None = None
        self._grads.begin(micro_batches)
        self._buffers.snapshot()
        self._accumulator.begin()

    @property
    def outdated(self) -> bool:
        return bool(self._guard.unshare or self._guard.watch.renamed)

    def forward_pass(self) -> AbstractContextManager[Any]:
        self._guard.begin_micro_batch()
        if not self._reducer.pending():
            return nullcontext()
        for bucket in self._accumulator.waiting_buckets:
            self._reducer.wait(bucket)
        return AwaitWeights(self._reducer, self._buckets)

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        self.wait()
        return self._accumulator.backward(output, gradient, last)

    @torch.no_grad()
    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        self._guard.end_micro_batch()
        changes = self._buffers.take_changes(key, samples)
        self._grads.add({len(self._slots) + slot: change for slot, change in changes})

    def abandon(self) -> None:
        self._accumulator.clear_gradients()
        self._guard.abandon()
        self._buffers.restore()

    def end_backward(self, stats: StepStats) -> None:
        stats.used, stats.late = self._accumulator.finish()
        stats.peaks = self._grads.peaks()
        self._guard.end_backward(stats)
        self._buffers.end_backward(stats)
        self._read_local_square_norm = None
        if self._reducer.is_local and not (self._requirements.exact or self._grads.flat.is_cpu):
            # These sums are final, so their norm is read together with the losses, and the host waits only once.
            sums = [self._grads.flat[span] for span in self._owned]
            norm = square_norm(sums)
            self._read_local_square_norm = lambda: float(norm)

    def copied(self) -> list[str]:
        return self._guard.watch.copied()

    def reduce(self, stats: StepStats) -> None:
        self._guard.gather_edits(stats)
        if stats.names_with(Finding.GATHERED):
            self._buffers.unpack(self._reducer.gather_tensors(self._buffers.pack()))
        self._reducer.reduce()

    def accept(self, stats: StepStats) -> bool:
        self._guard.check_findings(stats)
        if stats.late:
            self._accumulator.hold_back(stats.late)
        return not (stats.redo or stats.late) and self._grads.update_exponents(stats.peaks)

    def average(self, stats: StepStats, factor: float, everywhere: bool) -> bool:
        if not self._grads.finite(stats.peaks):
            return False
        if self._requirements.exact:
            spans = [*self._owned, slice(self._layout.weights_size, None)] if self.shard == 0 else self._owned
            self._sums_digest = sum(self._grads.flat[span].sum() for span in spans)
        everywhere = everywhere or bool(self._owners)
        if everywhere:
            self._reducer.all_gather_sums()
        self._grads.divide([slice(0, self._layout.weights_size)] if everywhere else self._owned, factor)
        self._factor = factor
        return True

    def square_norm(self) -> float:
        if read_square_norm := self._read_local_square_norm:
            self._read_local_square_norm = None
            return read_square_norm() * self._factor**2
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
                used |= 1 << index
                parameter.grad = None
        return used

    def begin_update(self, factor: float) -> None:
        self._guard.begin_update()
        if factor != 1:
            spans = [slice(0, self._layout.weights_size)] if self._owners else self._owned
            for span in spans:
                self._grads.means[span].mul_(factor)

    def end_update(self, used: int, stats: StepStats) -> None:
        for shard in self.local_shards:
            if shard.master is not shard.weights and used >> shard.index & 1:
                shard.weights.copy_(shard.master.to(self._parameter_dtype))
        self._guard.end_update()
        if stats.samples:
            self._grads.divide([slice(self._layout.weights_size, self._layout.size)], 1 / stats.samples)
            self._buffers.apply(self._buffer_means, stats)

    def digest(self) -> int:
        # Both 64-bit checksums are summed in one integer, far enough apart that the lower cannot carry into the upper.
        local = int(self._sums_digest) % 2**64 + (self._guard.digest() % 2**64 << 128)
        total = int(self._reducer.sum_over_shards(local))
        return total % 2**64 + ((total >> 128) % 2**64 << 64)

    def all_gather(self) -> None:
        spans = [(self._owners[slot.name], slot.span) for _, slot in self._slots if slot.name in self._owners]
        self._reducer.all_gather_weights(spans)

    def wait(self) -> None:
        self._reducer.wait()

    def hand_over(self) -> None:
        self.wait()
        self._guard.hand_over()

    @contextmanager
    def without_trace(self, thorough: bool) -> Iterator[None]:
        self.wait()
        self._guard.untouched = False
        with self._guard.watch.without_trace(thorough), self._buffers.without_trace():
            yield

    def fits(self, stats: StepStats) -> bool:
        return self._grads.fits(stats.peaks)

    def occupy_model(self) -> None:
        self._guard.restore()
        self._guard.untouched = False

    def weight_tensors(self) -> Sequence[Tensor]:
        self._guard.follow_moves()
        return [self._reducer.weights]

    def weight_views(self) -> Sequence[Tensor]:
        return [slot.view(self._reducer.weights) for _, slot in self._slots]

    def float_buffers(self) -> Sequence[Tensor]:
        return self._buffers.floats()

    def resized_buffers(self) -> list[str]:
        return self._buffers.resized()

    def gather(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        return gather_whole(state, self._reducer.gather_tensors) if self.shards > 1 else dict(state)

    def checksum(self) -> str:
        checksum = zlib.crc32(repr(self._grads.exponents).encode())
        for tensor in (*self.trained.values(), *self.float_buffers()):
            for piece in byte_pieces(tensor):
                checksum = zlib.crc32(piece, checksum)
        return f"{checksum:08x}"

    def state_dict(self) -> dict[str, Any]:
        self.wait()
        state = save_untrained(self._model, self.trained, with_tensors=self.shard == 0)
        for shard in self.local_shards:
            # Read the parameter, not the flat buffer, because other code may have assigned to `.data` since the step.
            weights = shard.cut(self.trained[shard.slot.name].detach())
            if shard.master is not shard.weights:
                weights = shard.updated_master(weights, self._parameter_dtype)
            state[f"model/{shard.slot.name}"] = shard.for_saving(weights)
        return state | self._grads.state_dict() | {"resized": self.resized_buffers()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._guard.restore()
        masters = {shard.index: shard for shard in self.local_shards if shard.master is not shard.weights}
        for index, (parameter, slot) in enumerate(self._slots):
            if slot.span:
                whole = state[f"model/{slot.name}"]
                rounding = self._parameter_dtype if self._layout.buckets[slot.bucket].low_precision else None
                parameter.copy_(whole.to(rounding or whole.dtype))
                if index in masters:
                    masters[index].master.copy_(masters[index].cut(whole))
        self._buffers.resize_to_saved(state["resized"], state)
        load_untrained(self._model, self.trained, state)
        self._guard.reset()
        self._grads.load_state_dict(state)

    def release(self) -> None:
        self._accumulator.close()
        for parameter in self.trained.values():
            parameter.data = parameter.data.clone()

    def close(self) -> None:
        self._accumulator.close()
        self._reducer.close()
