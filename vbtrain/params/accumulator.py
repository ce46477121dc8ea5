"""Add each micro-batch's gradients to the gradient sums, and start reducing each bucket once it is complete."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.devices.base import Number
from vbtrain.errors import UsageError
from vbtrain.interrupts import uninterruptible
from vbtrain.names import listed
from vbtrain.params.layout import as_real
from vbtrain.params.norms import square_norm
from vbtrain.params.observer import Observer
from vbtrain.params.sums import GradientSum

# Gradients are added in batches of about this size. A CPU batch is small enough to be still in the cache. On other
# devices a large batch needs fewer kernel launches.
_CPU_BATCH_BYTES = 1 << 20
_DEVICE_BATCH_BYTES = 64 << 20


class GradAccumulator(Observer):
    """Runs backward passes, moves the gradients from `.grad` into the sums, and starts the reduction.

    The buckets of the parameters whose indices are in `held_back` are never sent before the backward pass has ended.
    """

    def __init__(
        self, parameters: Sequence[Tensor], sums: GradientSum, reducer: Reducer, exact: bool, held_back: set[int]
    ) -> None:
        self._parameters = parameters
        self._sums = sums
        self._reducer = reducer
        self._exact = exact
        self._held_back = held_back
        self._layout = sums.buffer.layout
        self._bucket_members: list[list[int]] = [[] for _ in self._layout.buckets]
        for index, slot in enumerate(self._layout.slots):
            self._bucket_members[slot.bucket].append(index)
        self._hooks: list[Any] = []
        self._batch_bytes = _CPU_BATCH_BYTES if parameters[0].is_cpu else _DEVICE_BATCH_BYTES
        self._in_backward = False
        self._order_buckets()

    def _order_buckets(self) -> None:
        """Choose the order in which the buckets are sent.

        Gradients arrive last layer first. Buckets that must wait for the end of the backward pass (those of held-back
        parameters and of the model's buffers) go last, where they delay no other bucket.
        """
        slots = self._layout.slots
        waiting = {slots[index].bucket for index in (*self._held_back, *range(len(self._parameters), len(slots)))}
        self._order = sorted(range(len(self._bucket_members)), key=lambda bucket: (bucket in waiting, -bucket))
        self.waiting_buckets = [self._layout.buckets[bucket] for bucket in waiting]
        self._overlapped_buckets = len(self._order) - len(waiting) if self._reducer.overlaps else 0

    def begin_step(self, stats: StepStats) -> None:
        # The norm and exact mode's rounding need a micro-batch's complete gradient, but a hook may see it in several
        # parts. In those cases no hooks are used, and the gradients are taken after the backward pass.
        if self._exact or self._sums.measures_noise:
            self.close()
        elif not self._hooks:
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
                for index, parameter in enumerate(self._parameters)
                if parameter.requires_grad
            ]
        self._clear_gradients()
        self._late: list[str] = []  # the parameters that got a gradient after their bucket was sent
        self._stray: list[str] = []
        self._sent_buckets = 0
        self._pending: dict[int, Tensor] = {}  # gradients taken from `.grad`, and not yet added to the sums
        self._pending_bytes = 0
        # In the last backward pass: for each bucket, the parameters whose gradient has not arrived yet.
        self._missing: list[set[int]] | None = None

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        """Run a backward pass and add its gradients to the sums.

        Return the gradient's squared norm if noise is measured, and otherwise 0. In the step's `last` pass, buckets may
        be sent as they are completed.
        """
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
        squared_norm = self._square_norm() if self._sums.measures_noise else 0.0
        for index in with_gradient:
            self._take_gradient(index)
        self._add_pending()
        return squared_norm

    def _square_norm(self) -> Number:
        return square_norm(
            [_dense_and_real(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        )

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if self._in_backward:
            self._take_gradient(index)

    def _take_gradient(self, index: int) -> None:
        """Move one parameter's `.grad` to the pending batch, and send the buckets that are now complete."""
        parameter = self._parameters[index]
        bucket = self._layout.slots[index].bucket
        gradient = parameter.grad
        parameter.grad = None
        if gradient is None:
            return
        self._sums.used |= 1 << index
        if self._sent_buckets and bucket in self._order[: self._sent_buckets]:
            self._late.append(self._layout.slots[index].name)
            return
        gradient = _dense_and_real(gradient)
        if index in self._pending or gradient.nbytes >= self._batch_bytes:
            self._add_pending()
        self._pending[index] = gradient
        self._pending_bytes += gradient.nbytes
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
                self._sums.add(pending)

    def _send_next_bucket(self) -> None:
        bucket = self._order[self._sent_buckets]
        self._add_pending()
        self._sums.buffer.complete(self._bucket_members[bucket])
        self._reducer.start_reduce(self._layout.buckets[bucket])
        self._sent_buckets += 1

    def _drop_stray_gradients(self) -> None:
        """Clear the gradients that another backward pass has left in `.grad`, and note those that are not zero."""
        for parameter, slot in zip(self._parameters, self._layout.slots, strict=False):
            if parameter.grad is not None:
                if _dense_and_real(parameter.grad).any():
                    self._stray.append(slot.name)
                parameter.grad = None

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def rollback(self) -> None:
        self._clear_gradients()

    def report(self, stats: StepStats) -> None:
        """Send the remaining buckets, and have the step retried if a gradient came after its bucket was sent."""
        if self._sums.used:  # otherwise the step is refused for having no gradient
            self._drop_stray_gradients()
        while self._sent_buckets < len(self._order):
            self._send_next_bucket()
        stats.add_finding(Finding.STRAY, self._stray)
        if self._late:
            stats.add_finding(Finding.LATE, self._late)
            stats.retry(Retry.LATE_GRADIENT)

    def review(self, stats: StepStats) -> None:
        """Refuse stray gradients, and from now on hold back the buckets of those that came late on any worker.

        Reentrant checkpointing can give a parameter a second gradient after its bucket was sent.
        """
        refuse_stray_gradients(stats.names_with(Finding.STRAY))
        if late := stats.names_with(Finding.LATE):
            self._held_back |= {index for index, slot in enumerate(self._layout.slots) if slot.name in late}
            self._order_buckets()

    def close(self) -> None:
        """Remove the gradient hooks."""
        while self._hooks:
            self._hooks.pop().remove()


def refuse_stray_gradients(names: Sequence[str]) -> None:
    """Raise UsageError if there are parameters with a gradient from a backward pass other than the engine's."""
    if names:
        raise UsageError(
            f"A backward pass other than engine.backward() has left a gradient in {listed(names)}. A plain loop would "
            "train on it, and the engine cannot, as it does not know what that loss is a sum of. Add the term to the "
            "loss, times the count. If it is not meant to train the model, call zero_grad() after it, or use "
            "torch.autograd.grad."
        )


def _dense_and_real(gradient: Tensor) -> Tensor:
    return as_real(gradient.to_dense() if gradient.is_sparse else gradient)
