"""Moves each micro-batch's gradients into the sums, and starts reducing buckets as they fill."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.devices.base import Number
from vbtrain.errors import OWN_NEWS
from vbtrain.interrupts import uninterruptible
from vbtrain.params.gradients import GradBuffer
from vbtrain.params.norms import square_norm
from vbtrain.requirements import Requirements

log = logging.getLogger(__name__)

# Gradients are added in batches of about this size: on a CPU while they are in the cache, elsewhere in few launches.
_CPU_BATCH_BYTES = 1 << 20
_DEVICE_BATCH_BYTES = 64 << 20


class GradAccumulator:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        grads: GradBuffer,
        reducer: Reducer,
        requirements: Requirements,
        held_back: set[int],
    ) -> None:
        """The buckets of the parameters in `held_back` never leave before the backward pass has ended."""
        self._parameters = parameters
        self._grads = grads
        self._reducer = reducer
        self._held_back = held_back
        self._layout = grads.layout
        self._exact = requirements.exact
        self._bucket_members: list[list[int]] = [[] for _ in self._layout.buckets]
        for index, slot in enumerate(self._layout.slots):
            self._bucket_members[slot.bucket].append(index)
        self._hooks: list[Any] = []
        self._batch_bytes = _CPU_BATCH_BYTES if parameters[0].is_cpu else _DEVICE_BATCH_BYTES
        self._in_backward = self._warned = False
        self.measure_noise(requirements.noise)
        self._order_buckets()

    def measure_noise(self, measure: bool) -> None:
        self.close()
        self._measures_noise = measure
        # A micro-batch's norm and its rounding need its finished gradient, which a hook may see in several parts.
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad and not (self._exact or measure)
        ]

    def _order_buckets(self) -> None:
        """Gradients come last layer first. Buckets that must wait go to the end, where they hold up no other."""
        slots = self._layout.slots
        waiting = {slots[index].bucket for index in (*self._held_back, *range(len(self._parameters), len(slots)))}
        self._order = sorted(range(len(self._bucket_members)), key=lambda bucket: (bucket in waiting, -bucket))
        self.waiting_buckets = [self._layout.buckets[bucket] for bucket in waiting]
        self._overlapped_buckets = len(self._order) - len(waiting) if self._reducer.overlaps else 0

    def begin(self) -> None:
        self.clear_gradients()
        self._used = self._late = 0  # masks of parameters
        self._sent_buckets = 0
        self._pending: dict[int, Tensor] = {}  # taken from `.grad`, and not yet added
        self._pending_bytes = 0
        self._missing: list[set[int]] | None = None

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        if last and self._overlapped_buckets:
            self._missing = [set(members) for members in self._bucket_members]
        self._drop_stray_gradients()
        self._in_backward = True
        try:
            if output.requires_grad:
                torch.autograd.backward(output, gradient)
        finally:
            self._in_backward = False
        with_gradient = [index for index, parameter in enumerate(self._parameters) if parameter.grad is not None]
        squared_norm = self._square_norm() if self._measures_noise else 0.0
        for index in with_gradient:
            self._take_gradient(index)
        self._add_pending()
        return squared_norm

    def _square_norm(self) -> Number:
        return square_norm([_dense(parameter.grad) for parameter in self._parameters if parameter.grad is not None])

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if self._in_backward:
            self._take_gradient(index)

    def _take_gradient(self, index: int) -> None:
        parameter = self._parameters[index]
        bucket = self._layout.slots[index].bucket
        gradient = parameter.grad
        parameter.grad = None
        if gradient is None:
            return
        self._used |= 1 << index
        if self._sent_buckets and bucket in self._order[: self._sent_buckets]:
            self._late |= 1 << index
            return
        gradient = _dense(gradient)
        if index in self._pending or gradient.nbytes >= self._batch_bytes:
            self._add_pending()
        self._pending[index] = gradient
        self._pending_bytes = self._pending_bytes + gradient.nbytes
        if self._pending_bytes >= self._batch_bytes:
            self._add_pending()
        if self._missing is not None:
            self._missing[bucket].discard(index)
            while self._sent_buckets < self._overlapped_buckets and not self._missing[self._order[self._sent_buckets]]:
                with uninterruptible():
                    self._send_next_bucket()

    def _add_pending(self) -> None:
        pending = self._pending
        self._pending = {}
        self._pending_bytes = 0
        if pending:
            with torch.no_grad():
                self._grads.add(pending)

    def _send_next_bucket(self) -> None:
        bucket = self._order[self._sent_buckets]
        self._add_pending()
        self._grads.complete(self._bucket_members[bucket])
        self._reducer.start_reduce(self._layout.buckets[bucket])
        self._sent_buckets += 1

    def _drop_stray_gradients(self) -> None:
        if stray_gradients := [parameter.grad for parameter in self._parameters if parameter.grad is not None]:
            if not self._warned and any(_dense(gradient).any() for gradient in stray_gradients):
                self._warned = True
                log.warning(
                    "A backward pass other than engine.backward() has left gradients in `.grad`, and they are dropped. "
                    "Add that term to the loss. If it was not meant to train the model, call zero_grad() after it.",
                    extra=OWN_NEWS,
                )
            self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def finish(self) -> tuple[int, int]:
        """Send what is left. Returns the parameters that got a gradient, and those whose gradient came too late."""
        if self._used:  # or else the step is refused for having no gradient
            self._drop_stray_gradients()
        while self._sent_buckets < len(self._order):
            self._send_next_bucket()
        return self._used, self._late

    def hold_back(self, late: int) -> None:
        """Reentrant checkpointing can give a parameter a second gradient. From now on its bucket waits."""
        self._held_back |= {index for index in range(late.bit_length()) if late >> index & 1}
        self._order_buckets()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
