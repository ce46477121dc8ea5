"""Give a `whole_batch` loss the gradient of one big batch, with one micro-batch's activations (Gao et al. 2021).

1. Every micro-batch runs forward. Its rows are kept, and its graph is dropped, except for a worker's last one.
2. The workers gather all rows. Each computes the loss, and its gradient at the worker's own rows.
3. The other micro-batches run again with the same samples and seeds, and that gradient is propagated through them.

Parameters that the loss function itself uses get their gradient along with the batch's last micro-batch. So they get it
once, and exact mode rounds the same terms on any workers.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.tensors import gather_tensors
from vbtrain.engine.loss_buffers import LossBuffers
from vbtrain.engine.losses import MEAN_FOR_SUM, is_mean_over_samples, read_count, read_metrics, unpack
from vbtrain.engine.passes import Pass
from vbtrain.engine.stopwatch import Stopwatch
from vbtrain.engine.whole_batch import Key, Rows, WholeBatch, join_rows, pack_rows, unpack_rows
from vbtrain.errors import InputError, UsageError
from vbtrain.interrupts import uninterruptible
from vbtrain.membership.base import Membership
from vbtrain.replica import LossRecord, Replica

# A worker without rows sends an empty tensor with one of these labels.
_GAVE_UP = "gave up"
_ORDINARY = "ordinary loss"
_MIXED = "Some micro-batches of this step returned whole_batch(...), and others a sum. Return the same kind from all."
_REPEAT_TOLERANCE = 0.01  # relative to the norm; outside exact mode, kernels may add in any order


class GradientCache:
    """Runs the backward passes of a `whole_batch` loss, for one replica in one attempt at a step."""

    def __init__(
        self,
        replica: Replica,
        membership: Membership,
        stopwatch: Stopwatch,
        loss_context: Callable[[], AbstractContextManager[Any]],
        reserved_metrics: Collection[str],
    ) -> None:
        """`loss_context` seeds the generators alike on all workers, and turns autocast on."""
        self._replica = replica
        self._statistics = replica.weights.batch_statistics
        self._membership = membership
        self._stopwatch = stopwatch
        self._loss_context = loss_context
        self._reserved_metrics = reserved_metrics
        self._rows: dict[Key, Rows] = {}  # of this worker's micro-batches; the loss's gradient goes in `.grad`
        self._passes: list[Pass] = []  # those whose graphs were dropped
        self._count_per_sample = 0.0
        self._has_gathered = False
        self._loss_buffers = LossBuffers(replica.weights)
        replica.observers.append(self._loss_buffers)

    def backward(self, current: Pass, loss: WholeBatch) -> None:
        """Take the place of the backward pass, for a micro-batch's first or second pass."""
        if current.is_repeat:
            self._require_same_rows(current, loss.tensors)
            self._propagate(current, loss.tensors, last=current.is_last)
            return
        leaves = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in loss.tensors)
        if not current.is_filler:
            self._rows[current.key] = Rows(torch.tensor(current.positions), leaves)
        if current.is_last:
            self._compute_loss(current, loss)
        else:
            self._passes.append(current)
        loss.tensors = leaves  # frees the graph, although the user's loop may hold on to `loss`

    def second_passes(self) -> Iterator[Pass]:
        """Yield the passes that must run again, once all first passes are done."""
        if self._passes and not self._has_gathered:
            raise UsageError(_MIXED)
        passes = self._passes if self._count_per_sample else []
        for number, first in enumerate(passes, 1):
            is_last = number == len(passes)
            yield Pass(first.replica, first.key, first.positions, is_last, is_repeat=True, batch=first.batch)

    def finish(self, gave_up: bool, has_micro_batches: bool) -> None:
        """Join the gathering of rows if this worker had none to send, since the others may be waiting in it."""
        others_know = gave_up and self._replica.weights.has_collectives_in_pass  # through `Lockstep.rollback`
        if self._has_gathered or others_know:
            return
        labels = [_GAVE_UP] if gave_up else [_ORDINARY] * has_micro_batches
        self._gather({label: torch.empty(0) for label in labels})

    def _gather(self, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """Return the tensors of each of the replica's workers, or none at all if a member was lost."""
        self._has_gathered = True
        reducer = self._replica.weights.reducer
        reducer.wait()
        if reducer.is_local:
            return [tensors]
        messages: list[dict[str, Tensor]] = []

        def exchange(comm: Communicator | None) -> None:
            messages.extend(gather_tensors(comm, tensors) if comm else [tensors])

        self._stopwatch.lap("compute")
        with uninterruptible():
            if self._replica.weights.shards_model:
                messages = reducer.gather_tensors(tensors)
            else:
                # Workers without samples are waiting in BatchNorm's exchanges, so release them first.
                all_are_here = not self._statistics or self._statistics.meet("gathering rows")
                if not (all_are_here and self._membership.transact(exchange)):
                    messages = []
        self._stopwatch.lap("sync")
        return messages

    def _gather_rows(self) -> dict[Key, Rows] | None:
        """Return the rows of the whole batch in its order, or None if another worker will have the step retried."""
        messages = self._gather(pack_rows(self._rows))
        if not messages or any(_GAVE_UP in message for message in messages):
            return None
        if any(_ORDINARY in message for message in messages):
            raise UsageError(_MIXED)
        return unpack_rows(messages) | self._rows

    def _compute_loss(self, current: Pass, loss: WholeBatch) -> None:
        """Compute the loss of the whole batch, and run the backward pass of this worker's last micro-batch."""
        replica = self._replica
        if replica.records:
            raise UsageError(_MIXED)
        rows = self._gather_rows()
        if rows is None:
            return
        has_last_micro_batch = current.key == max(rows)
        with self._loss_buffers.recording(keep=has_last_micro_batch):
            self._backward_from_loss(current, loss, rows, has_last_micro_batch)

    def _backward_from_loss(
        self, current: Pass, loss: WholeBatch, rows: dict[Key, Rows], has_last_micro_batch: bool
    ) -> None:
        """Call the loss's function on `rows`. Only the worker with the batch's last micro-batch records the loss."""
        replica = self._replica
        if has_last_micro_batch:
            rows[current.key] = replace(rows[current.key], tensors=loss.tensors)  # these have their graph
        joined = join_rows(list(rows.values()), replica.device.torch_device)
        with self._loss_context(), self._statistics.paused() if self._statistics else nullcontext():
            total, count, metrics = unpack(loss.function(*joined))
        count = float(read_count(count, leave_on_device=False))
        sums, counts = read_metrics(metrics, self._reserved_metrics)
        samples = sum(len(part.positions) for part in rows.values())
        if is_mean_over_samples(total, count, samples):
            raise InputError(MEAN_FOR_SUM)
        self._count_per_sample = count / samples
        scale = replica.settings.loss_scale
        scaled = total if scale == 1 else total.float() * scale

        if has_last_micro_batch:
            square_norm = replica.weights.backward(scaled, None, last=not self._passes, discard=not count)
            sums["loss"] = total.detach()
            replica.records.append(LossRecord(count, square_norm, sums, counts, self._share_of(current)))
            return
        leaves = [tensor for part in self._rows.values() for tensor in part.tensors if tensor.requires_grad]
        if count and leaves and scaled.requires_grad:
            gradients = torch.autograd.grad(scaled, leaves, allow_unused=True)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.grad = gradient
        self._propagate(current, loss.tensors, last=not self._passes)

    def _propagate(self, current: Pass, tensors: Sequence[Tensor], last: bool) -> None:
        """Back-propagate the cached gradient from a micro-batch's tensors into the model."""
        replica = self._replica
        if current.is_filler or not self._count_per_sample:
            total = sum(tensor.sum().real for tensor in tensors)
            replica.weights.backward(torch.as_tensor(total), None, last=False, discard=True)
            return
        # The gradient of this sum at each tensor is exactly the cached one.
        pairs = zip(tensors, self._rows[current.key].tensors, strict=True)
        products = [tensor * leaf.grad.contiguous().conj() for tensor, leaf in pairs if leaf.grad is not None]
        total = sum(product.real.sum() for product in products)
        square_norm = replica.weights.backward(torch.as_tensor(total), None, last=last, discard=False)
        replica.records.append(LossRecord(0.0, square_norm, {}, {}, self._share_of(current)))

    def _share_of(self, current: Pass) -> float:
        """Return the part of the loss's count for which a micro-batch's gradient stands."""
        return self._count_per_sample * len(current.positions)

    @torch.no_grad()
    def _require_same_rows(self, current: Pass, tensors: Sequence[Tensor]) -> None:
        """Raise UsageError if a second pass gave other rows than the first. Values are compared once in a step."""
        if current.is_filler:
            return
        cached = self._rows[current.key].tensors
        is_same = [tensor.shape for tensor in tensors] == [tensor.shape for tensor in cached]
        if is_same and current.is_last:
            pairs = [(old, new) for old, new in zip(cached, tensors, strict=True) if old.requires_grad]
            is_same = not any((new - old).norm() > _REPEAT_TOLERANCE * old.norm() for old, new in pairs)
        if not is_same:
            raise UsageError(
                "whole_batch runs a micro-batch twice, and the second pass gave other tensors than the first, so the "
                "gradient would be wrong. Draw random numbers from the global generators, keep any state in buffers, "
                "and do not change the batch's objects in place."
            )
