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
from vbtrain.params.fsdp.units import explaining_shards, own_parameters, shard_size
from vbtrain.params.gradients import GradBuffer
from vbtrain.params.norms import add_up, square_parts


class ShardedSums:
    def __init__(
        self, trained: dict[str, Tensor], grads: GradBuffer, comm: Communicator, lockstep: Lockstep, codec: Codec
    ) -> None:
        self._parameters = list(trained.values())
        self._grads = grads
        self._comm = comm
        self._lockstep = lockstep
        self._numbers = {id(each): number for number, each in enumerate(self._parameters)}
        self._codec = codec
        self._exact = not grads.flat.is_floating_point()
        self._counts: bool | None = None  # whether the backward pass in hand does; None outside one
        self._last: list[Tensor] = []
        self.measures_noise = False
        self.used = 0

    def attach(self, name: str, unit: Any) -> None:
        own = [each for each in own_parameters(unit) if each.sharded_param.requires_grad]
        if strangers := [each for each in own if id(each.sharded_param) not in self._numbers]:
            raise UsageError(f"{len(strangers)} parameter(s) of {name} are in no optimizer. Freeze them, or add them.")
        numbers = [self._numbers[id(each.sharded_param)] for each in own]
        watched = set[int]()

        @torch.compiler.disable
        def watch_gradients(*_: object) -> None:
            for number, each in zip(numbers, own, strict=True):
                if id(whole := each.unsharded_param) not in watched:
                    watched.add(id(whole))
                    whole.register_post_accumulate_grad_hook(partial(self._on_gradient, number))

        unit.register_forward_pre_hook(watch_gradients)
        unit.set_custom_reduce_scatter(_ReduceScatter(partial(self._reduce, name, numbers), self._lockstep.buffers))

    def backward(self, output: Tensor, gradient: Tensor | None, counts: bool) -> Number:
        """Returns the gradient's squared norm, where noise is measured."""
        self._counts = counts
        self._squares = dict[int, list[Any]]()
        self._reduced = set[str]()
        try:
            if output.requires_grad:
                with explaining_shards():
                    torch.autograd.backward(output, gradient)
        finally:
            self._counts = None
            self._drop_fsdps_own([])
        return add_up([part for number in sorted(self._squares) for part in self._squares[number]])

    def _on_gradient(self, number: int, parameter: nn.Parameter) -> None:
        if self._counts and parameter.grad is not None:
            self.used |= 1 << number
            if self.measures_noise:
                self._squares[number] = square_parts(parameter.grad)

    def _drop_fsdps_own(self, now: Sequence[int]) -> None:
        for parameter in self._last:
            parameter.grad = None
        self._last = [self._parameters[number] for number in now]

    def _reduce(self, name: str, numbers: Sequence[int], flat: Tensor) -> None:
        """`flat` has a row for each worker, in which each parameter has its rows, padded to an equal number."""
        if self._counts is None:
            raise UsageError("A sharded model's backward pass must be engine.backward(). Add that term to the loss.")
        if name in self._reduced and (self._exact or self.measures_noise):
            raise UsageError(
                f"{name} is called more than once in a pass, so its gradient comes in parts, which `exact` and the "
                "noise scale cannot take. Name larger units."
            )
        self._reduced.add(name)
        self._drop_fsdps_own(numbers)
        rows = flat.view(self._comm.size, -1)
        widths = [shard_size(each, self._comm.size) for each in self._last]
        if not self._counts:
            rows.zero_()  # and not times 0, as it may hold NaN
        self._grads.scale_in_place(dict(zip(numbers, rows.split(widths, 1), strict=True)))
        rows = rows.to(self._grads.flat.dtype)
        with self._lockstep.collective(f"summing the gradient of {name}"):
            self._comm.reduce_scatter(dict(enumerate(rows)), self._codec)
        slots = self._grads.layout.slots
        own = rows[self._comm.rank].split(widths)
        self._grads.accumulate({n: each[: len(slots[n].span)] for n, each in zip(numbers, own, strict=True)})


class _ReduceScatter:
    def __init__(self, reduce: Callable[[Tensor], None], buffers: Recycler) -> None:
        self._reduce = reduce
        self.allocate = buffers.allocate

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        """The output stays as it is, since the gradients that FSDP makes of it are dropped."""
        self._reduce(input_tensor)
