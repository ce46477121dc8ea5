"""Take each unit's gradient from FSDP, reduce-scatter it, and add this worker's shard to its gradient sums.

FSDP would accumulate in floating point, after the sum over the workers. Exact mode must round each micro-batch's
gradient to integers before that sum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vbtrain.comm.communicator import Codec, Communicator
from vbtrain.devices.base import Number
from vbtrain.errors import UsageError
from vbtrain.params.dtensor import shard_size
from vbtrain.params.fsdp.lockstep import Collective, ShardLockstep
from vbtrain.params.fsdp.recycler import Recycler
from vbtrain.params.fsdp.units import explain_dtensor_errors, fsdp_parameters
from vbtrain.params.norms import square_parts, sum_in_order
from vbtrain.params.sums import GradientSum


class ShardedBackward:
    """Runs the backward passes of a sharded model, and adds this worker's shard of their gradients to the sums."""

    def __init__(
        self, trained: dict[str, Tensor], sums: GradientSum, comm: Communicator, lockstep: ShardLockstep, codec: Codec
    ) -> None:
        self._parameters = list(trained.values())
        self._sums = sums
        self._grads = sums.buffer
        self._comm = comm
        self._lockstep = lockstep
        self._indices = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._codec = codec
        self._exact = not sums.buffer.flat.is_floating_point()
        self._accumulate: bool | None = None  # whether the running backward pass adds to the sums; None outside one
        self._last_reduced: list[Tensor] = []
        self._hooks: list[RemovableHandle] = []

    def attach(self, name: str, unit: Any) -> None:
        """Replace the unit's reduce-scatter, and hook the gradients of its unsharded parameters."""
        trainable = [fsdp_param for fsdp_param in fsdp_parameters(unit) if fsdp_param.sharded_param.requires_grad]
        if unoptimized := [fsdp_param for fsdp_param in trainable if id(fsdp_param.sharded_param) not in self._indices]:
            raise UsageError(
                f"{len(unoptimized)} parameter(s) of {name} are in no optimizer. Freeze them, or add them."
            )
        indices = [self._indices[id(fsdp_param.sharded_param)] for fsdp_param in trainable]
        hooked = set[int]()

        @torch.compiler.disable
        def watch_gradients(*_: object) -> None:
            for index, fsdp_param in zip(indices, trainable, strict=True):
                unsharded = fsdp_param.unsharded_param
                if id(unsharded) not in hooked:
                    hooked.add(id(unsharded))
                    self._hooks.append(unsharded.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))

        unit.register_forward_pre_hook(watch_gradients)
        unit.set_custom_reduce_scatter(_ReduceScatter(partial(self._reduce, name, indices), self._lockstep.buffers))

    def backward(self, output: Tensor, gradient: Tensor | None, accumulate: bool) -> Number:
        """Run a backward pass, and return the gradient's squared norm if noise is measured.

        Without `accumulate`, this worker contributes zeros to the collectives.
        """
        self._accumulate = accumulate
        self._squares = dict[int, list[Any]]()
        self._reduced_units = set[str]()
        self._lockstep.begin_pass("backward")
        try:
            if output.requires_grad:
                with explain_dtensor_errors():
                    torch.autograd.backward(output, gradient)
            self._lockstep.end_pass()
        finally:
            self._accumulate = None
            self._drop_fsdp_gradients([])
            self._lockstep.leave_pass()
        return sum_in_order([part for index in sorted(self._squares) for part in self._squares[index]])

    def close(self) -> None:
        """Remove the gradient hooks. The garbage collector cannot see through them, so they would keep the model."""
        while self._hooks:
            self._hooks.pop().remove()

    def _on_gradient(self, index: int, parameter: nn.Parameter) -> None:
        if self._accumulate and parameter.grad is not None:
            self._sums.used |= 1 << index
            if self._sums.measures_noise:
                self._squares[index] = square_parts(parameter.grad)

    def _drop_fsdp_gradients(self, next_indices: Sequence[int]) -> None:
        """Clear the `.grad` that FSDP set for the last unit reduced, and note the parameters to clear next."""
        for parameter in self._last_reduced:
            parameter.grad = None
        self._last_reduced = [self._parameters[index] for index in next_indices]

    def _reduce(self, name: str, indices: Sequence[int], flat: Tensor) -> None:
        """Reduce-scatter a unit's gradient, and add this worker's shard to the sums.

        `flat` has one row for each worker. A row holds that worker's shard of each parameter, padded to the same size
        for all workers.
        """
        if self._accumulate is None:
            raise UsageError("A sharded model's backward pass must be engine.backward(). Add that term to the loss.")
        if name in self._reduced_units and (self._exact or self._sums.measures_noise):
            raise UsageError(
                f"{name} is called more than once in a pass, so its gradient comes in parts, which `exact` and the "
                "noise scale cannot take. In `model.units`, name a larger module that contains all its calls."
            )
        self._reduced_units.add(name)
        self._drop_fsdp_gradients(indices)
        rows = flat.view(self._comm.size, -1)
        widths = [shard_size(parameter, self._comm.size) for parameter in self._last_reduced]
        if not self._accumulate:
            rows.zero_()  # multiplying by 0 would keep a NaN
        self._grads.scale_in_place(dict(zip(indices, rows.split(widths, 1), strict=True)))
        rows = rows.to(self._grads.flat.dtype)
        dtype = self._codec.dtype or rows.dtype
        size = rows.numel() * dtype.itemsize
        collective = Collective(f"summing the gradient of {name}", size, partial(self._add_zeros, dtype))
        with self._lockstep.collective(collective):
            self._comm.reduce_scatter(dict(enumerate(rows)), self._codec)
        slots = self._grads.layout.slots
        shards = zip(indices, rows[self._comm.rank].split(widths), strict=True)
        self._grads.accumulate({index: padded[: len(slots[index].span)] for index, padded in shards})

    def _add_zeros(self, dtype: torch.dtype, buffer: Tensor) -> None:
        """Take part in a reduce-scatter without a gradient."""
        self._comm.reduce_scatter(dict(enumerate(buffer.zero_().view(dtype).view(self._comm.size, -1))))


class _ReduceScatter:
    """Adapts a function to FSDP's interface for a custom reduce-scatter."""

    def __init__(self, reduce: Callable[[Tensor], None], buffers: Recycler) -> None:
        self._reduce = reduce
        self.allocate = buffers.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        """Reduce the input. The output is not written, since the gradients that FSDP makes from it are dropped."""
        self._reduce(input_tensor)
