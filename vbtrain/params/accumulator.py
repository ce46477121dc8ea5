"""Moves each micro-batch's gradients and buffer changes into the sums, and sends buckets as they fill."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from vbtrain.comm.reducer import Backend
from vbtrain.comm.stats import StepStats, to_fixed
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import GradBuffer
from vbtrain.params.norms import square_norm

Number = float | Tensor  # tensors are read once, at the end of the step, so that a GPU never waits for the host


class GradAccumulator:
    def __init__(
        self, parameters: Sequence[Tensor], buffers: Buffers, sums: GradBuffer, backend: Backend, held_back: set[int]
    ) -> None:
        """The buckets of the parameters in `held_back` never leave before the backward pass has ended."""
        self._parameters, self._buffers, self._sums, self._backend = parameters, buffers, sums, backend
        self._held_back = held_back
        self._members: list[list[int]] = [[] for _ in sums.layout.buckets]
        for index, slot in enumerate(sums.layout.slots):
            self._members[slot.bucket].append(index)
        # A micro-batch's norm and its rounding need its finished gradient, which a hook may see in several parts.
        eager = not (backend.requirements.exact or backend.requirements.noise)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, parameter in enumerate(parameters if eager else ())
        ]
        self._in_backward = False
        self._order_buckets()

    def _order_buckets(self) -> None:
        """Gradients come last layer first. Buckets that must wait go to the end, where they hold up no other."""
        slots = self._sums.layout.slots
        waiting = {slots[index].bucket for index in (*self._held_back, *range(len(self._parameters), len(slots)))}
        self._order = sorted(range(len(self._members)), key=lambda bucket: (bucket in waiting, -bucket))
        self.waiting_buckets = [self._sums.layout.buckets[bucket] for bucket in waiting]
        self._early = len(self._order) - len(waiting) if self._backend.overlaps else 0

    def begin(self, micro_batches: int) -> None:
        self._sums.begin(micro_batches)
        self._buffers.remember()
        self._stats = StepStats()
        self._records: list[tuple[Number, Number, Mapping[str, Number]]] = []
        self._sent = 0
        self._missing: list[set[int]] | None = None

    def backward(
        self, output: Tensor, gradient: Tensor | None, count: Number, metrics: Mapping[str, Number], last: bool
    ) -> None:
        if last and self._early:
            self._missing = [set(members) for members in self._members]
        self._clear_gradients()
        self._in_backward = True
        try:
            if output.requires_grad:
                torch.autograd.backward(output, gradient)
        finally:
            self._in_backward = False
        waiting = [(index, p.grad) for index, p in enumerate(self._parameters) if p.grad is not None]
        squares = square_norm([_dense(grad) for _, grad in waiting]) if self._backend.requirements.noise else 0.0
        self._records.append((count, squares, metrics))
        for index, _ in waiting:
            self._take(index)

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if self._in_backward:
            self._take(index)

    def _take(self, index: int) -> None:
        parameter, bucket = self._parameters[index], self._sums.layout.slots[index].bucket
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        self._stats.used |= 1 << index
        if self._sent and bucket in self._order[: self._sent]:
            self._stats.late |= 1 << index
            return
        self._sums.add(index, _dense(gradient).detach())
        if self._missing is not None:
            self._missing[bucket].discard(index)
            while self._sent < self._early and not self._missing[self._order[self._sent]]:
                self._send_next()

    def _send_next(self) -> None:
        bucket = self._order[self._sent]
        self._sums.complete(self._members[bucket])
        self._backend.send(self._sums.layout.buckets[bucket])
        self._sent += 1

    @torch.no_grad()
    def end_micro_batch(self, samples: int) -> None:
        self._stats.samples += samples
        for index, change in enumerate(self._buffers.take_changes(samples), len(self._parameters)):
            self._sums.add(index, change)

    def abandon(self) -> None:
        self._clear_gradients()
        self._buffers.restore()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def finish(self) -> StepStats:
        """Send what is left, and return this worker's tally."""
        while self._sent < len(self._order):
            self._send_next()
        stats = self._stats
        stats.peaks = self._sums.peaks()
        for count, squares, metrics in self._records:
            if counted := int(count):
                stats.count += counted
                stats.micro_batches += 1
                stats.squares += to_fixed(float(squares) / counted)
                for name, value in metrics.items():
                    stats.add(name, float(value))
        return stats

    def hold_back(self, late: int) -> None:
        """Reentrant checkpointing can give a parameter a second gradient. From now on its bucket waits."""
        self._held_back |= {index for index in range(late.bit_length()) if late >> index & 1}
        self._order_buckets()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
