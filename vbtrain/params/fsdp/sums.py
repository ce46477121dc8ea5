"""Takes each unit's gradient from FSDP, and adds this worker's shard of everyone's to its own sums.

FSDP would add in floats, and after the sum over the workers. Exact mode must round each micro-batch's gradient before.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.communicator import Codec, Communicator
from vbtrain.devices.base import Number
from vbtrain.errors import UsageError
from vbtrain.params.fsdp.lockstep import Lockstep
from vbtrain.params.fsdp.recycler import Recycler
from vbtrain.params.fsdp.units import explain_dtensor_errors, fsdp_parameters, shard_size
from vbtrain.params.gradients import GradBuffer
from vbtrain.params.norms import square_parts, sum_in_order


class ShardedSums:
    def __init__(
        self, trained: dict[str, Tensor], grads: GradBuffer, comm: Communicator, lockstep: Lockstep, codec: Codec
    ) -> None:
        self._parameters = list(trained.values())
        self._grads = grads
        self._comm = comm
        self._lockstep = lockstep
        self._indices = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._codec = codec
        self._exact = not grads.flat.is_floating_point()
        self._accumulate: bool | None = None  # whether the backward pass in hand does; None outside one
        self._last_reduced: list[Tensor] = []
        self.measures_noise = False
        self.used = 0

    def attach(self, name: str, unit: Any) -> None:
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
                if id(whole := fsdp_param.unsharded_param) not in hooked:
                    hooked.add(id(whole))
                    whole.register_post_accumulate_grad_hook(partial(self._on_gradient, index))

        unit.register_forward_pre_hook(watch_gradients)
        unit.set_custom_reduce_scatter(_ReduceScatter(partial(self._reduce, name, indices), self._lockstep.buffers))

    def backward(self, output: Tensor, gradient: Tensor | None, accumulate: bool) -> Number:
        """Returns the gradient's squared norm, where noise is measured."""
        self._accumulate = accumulate
        self._squares = dict[int, list[Any]]()
        self._reduced_units = set[str]()
        try:
            if output.requires_grad:
                with explain_dtensor_errors():
                    torch.autograd.backward(output, gradient)
        finally:
            self._accumulate = None
            self._drop_fsdp_gradients([])
        return sum_in_order([part for index in sorted(self._squares) for part in self._squares[index]])

    def _on_gradient(self, index: int, parameter: nn.Parameter) -> None:
        if self._accumulate and parameter.grad is not None:
            self.used |= 1 << index
            if self.measures_noise:
                self._squares[index] = square_parts(parameter.grad)

    def _drop_fsdp_gradients(self, next_indices: Sequence[int]) -> None:
        for parameter in self._last_reduced:
            parameter.grad = None
        self._last_reduced = [self._parameters[index] for index in next_indices]

    def _reduce(self, name: str, indices: Sequence[int], flat: Tensor) -> None:
        """`flat` has a row for each worker, in which each parameter has its rows, padded to an equal number."""
        if self._accumulate is None:
            raise UsageError("A sharded model's backward pass must be engine.backward(). Add that term to the loss.")
        if name in self._reduced_units and (self._exact or self.measures_noise):
            raise UsageError(
                f"{name} is called more than once in a pass, so its gradient comes in parts, which `exact` and the "
                "noise scale cannot take. Name larger units."
            )
        self._reduced_units.add(name)
        self._drop_fsdp_gradients(indices)
        rows = flat.view(self._comm.size, -1)
        widths = [shard_size(each, self._comm.size) for each in self._last_reduced]
        if not self._accumulate:
            rows.zero_()  # and not times 0, as it may hold NaN
        self._grads.scale_in_place(dict(zip(indices, rows.split(widths, 1), strict=True)))
        rows = rows.to(self._grads.flat.dtype)
        with self._lockstep.collective(f"summing the gradient of {name}"):
            self._comm.reduce_scatter(dict(enumerate(rows)), self._codec)
        slots = self._grads.layout.slots
        own = rows[self._comm.rank].split(widths)
        self._grads.accumulate({n: each[: len(slots[n].span)] for n, each in zip(indices, own, strict=True)})


class _ReduceScatter:
    def __init__(self, reduce: Callable[[Tensor], None], buffers: Recycler) -> None:
        self._reduce = reduce
        self.allocate = buffers.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        """The output stays as it is, since the gradients that FSDP makes of it are dropped."""
        self._reduce(input_tensor)
