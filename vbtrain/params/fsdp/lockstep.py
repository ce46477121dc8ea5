"""Run the collectives of a sharded model in lockstep, so that a worker that drops out does not hang the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device, is_out_of_memory
from vbtrain.devices.malloc import release_freed_memory
from vbtrain.errors import Abandoned, TrainingError
from vbtrain.interrupts import uninterruptible
from vbtrain.params.fsdp.recycler import Recycler
from vbtrain.params.lockstep import Lockstep

_SAME_UNITS = (
    "All workers must call the same units of a sharded model, in the same order, in callbacks too. "
    "If only some samples use a unit, name a larger one."
)
# A unit's unsharded weights leave holes in the heap that the next unit's do not reuse. Unless freed memory is released
# regularly, the holes grow larger than the shards.
_RELEASE_EVERY = 16


class ShardLockstep(Lockstep):
    """A pass cannot go on without the other workers' shards, so it raises Abandoned once one of them has given up."""

    def __init__(self, group: WorkerGroup, device: Device) -> None:
        super().__init__(group.gather, _SAME_UNITS)
        self._device = device
        self.buffers = Recycler()
        self._collectives = 0

    @contextmanager
    def collective(self, name: str) -> Iterator[None]:
        """Run the block as the collective `name`, once all workers have reached it."""
        self._collectives += 1
        if self._collectives % _RELEASE_EVERY == 0 and self._device.torch_device.type == "cpu":
            release_freed_memory()
        with uninterruptible():
            if not self.meet(name):
                raise Abandoned("Another worker has given up this step, as after running out of memory.")
            try:
                yield
            except RuntimeError as error:
                if is_out_of_memory(error):  # it is too late to tell the other workers
                    raise TrainingError(
                        f"Out of memory in {name}. Use more `model.shards`, or smaller units."
                    ) from None
                raise


class GatherWeights:
    """Replaces FSDP's all-gather with one that uses our communicator, in lockstep."""

    def __init__(self, name: str, comm: Communicator, lockstep: ShardLockstep) -> None:
        self.allocate = lockstep.buffers.allocate
        self._name = f"gathering the weights of {name}"
        self._comm = comm
        self._lockstep = lockstep

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        shards = output_tensor.view(self._comm.size, -1)
        if shards[self._comm.rank].data_ptr() != input_tensor.data_ptr():
            shards[self._comm.rank].copy_(input_tensor)
        with self._lockstep.collective(self._name):
            self._comm.all_gather(dict(enumerate(shards)))
