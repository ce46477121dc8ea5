"""Add each micro-batch's gradients to the gradient sums, and start reducing each bucket once it is complete."""

import itertools
import operator
from collections.abc import Iterable, Sequence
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
_BATCHES_IN_A_BUCKET = 4  # at least, if buckets are sent during the backward pass, so that none waits long
_GRADIENT = operator.attrgetter("grad")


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
        self._batches = self._make_batches()
        self._in_backward = False
        self._order_buckets()

    def _make_batches(self) -> list[list[int]]:
        """Group the parameters' indices into the batches in which their gradients are taken, last layer first."""
        itemsize = self._sums.buffer.means.itemsize
        most = (_CPU_BATCH_BYTES if self._parameters[0].is_cpu else _DEVICE_BATCH_BYTES) // itemsize
        if self._reducer.overlaps:
            most = min(most, self._layout.weights_size // len(self._layout.buckets) // _BATCHES_IN_A_BUCKET)
        batches: list[list[int]] = []
        elements = 0
        for index in reversed(range(len(self._parameters))):
            size = len(self._layout.slots[index].span)
            if not batches or elements + size > most:
                batches.append([])
                elements = 0
            batches[-1].append(index)
            elements += size
        return batches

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
            self._register_hooks()
        self._clear_gradients()
        self._late: list[str] = []  # the parameters that got a gradient after their bucket was sent
        self._stray: list[str] = []
        self._sent_buckets = 0
        # In the last backward pass: for each bucket, the parameters whose gradient has not arrived yet.
        self._missing: list[set[int]] | None = None

    def _register_hooks(self) -> None:
        """Hook the parameter whose gradient usually comes last in each batch, but for the batch that ends the pass."""
        for batch in self._batches[:-1]:
            parameters = [self._parameters[index] for index in batch if self._parameters[index].requires_grad]
            if parameters:
                self._hooks.append(parameters[-1].register_post_accumulate_grad_hook(partial(self._on_batch, batch)))

    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        """Run a backward pass and add its gradients to the sums.

        Return the gradient's squared norm if noise is measured, and otherwise 0. In the step's `last` pass, buckets may
        be sent as they are completed.
        """
        if last and self._overlapped_buckets:
            self._missing = [set(members) for members in self._bucket_members]
        self._drop_stray_gradients()
        self._overdue: set[int] = set()  # the parameters that had no gradient yet when their batch was taken
        self._in_backward = True
        try:
            if output.requires_grad:
                torch.autograd.backward(output, gradient)
        finally:
            self._in_backward = False
        squared_norm = self._square_norm() if self._sums.measures_noise else 0.0
        for batch in self._batches:
            self._take_gradients(batch)
        return squared_norm

    def _square_norm(self) -> Number:
        return square_norm(
            [_dense_and_real(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        )

    def _on_batch(self, batch: list[int], _: Tensor) -> None:
        if self._in_backward:
            self._overdue.update(batch)
            self._overdue.difference_update(self._take_gradients(self._overdue))

    def _take_gradients(self, indices: Iterable[int]) -> list[int]:
        """Move these parameters' gradients to the sums, and send complete buckets. Return those that had a gradient."""
        terms = {}
        for index in indices:
            parameter = self._parameters[index]
            gradient = parameter.grad
            if gradient is not None:
                parameter.grad = None
                terms[index] = _dense_and_real(gradient)
        taken = list(terms)
        self._sums.used |= sum(1 << index for index in taken)
        slots = self._layout.slots
        if sent := self._order[: self._sent_buckets]:
            self._late += [slots[index].name for index in taken if slots[index].bucket in sent]
            terms = {index: term for index, term in terms.items() if slots[index].bucket not in sent}
        if terms:
            with torch.no_grad():
                self._sums.add(terms)
        if self._missing is not None:
            for index in terms:
                self._missing[slots[index].bucket].discard(index)
            while self._sent_buckets < self._overlapped_buckets and not self._missing[self._order[self._sent_buckets]]:
                with uninterruptible():
                    self._send_next_bucket()
        return taken

    def _send_next_bucket(self) -> None:
        bucket = self._order[self._sent_buckets]
        self._sums.buffer.complete(self._bucket_members[bucket])
        self._reducer.start_reduce(self._layout.buckets[bucket])
        self._sent_buckets += 1

    def _has_gradients(self) -> bool:
        return any(map(operator.is_not, map(_GRADIENT, self._parameters), itertools.repeat(None)))

    def _drop_stray_gradients(self) -> None:
        """Clear the gradients that another backward pass has left in `.grad`, and note those that are not zero."""
        if not self._has_gradients():
            return
        for parameter, slot in zip(self._parameters, self._layout.slots, strict=False):
            if parameter.grad is not None:
                if _dense_and_real(parameter.grad).any():
                    self._stray.append(slot.name)
                parameter.grad = None

    def _clear_gradients(self) -> None:
        if self._has_gradients():
            for parameter in self._parameters:
                parameter.grad = None

    def rollback(self) -> None:
        self._clear_gradients()

    def end_backward(self, stats: StepStats) -> None:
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
