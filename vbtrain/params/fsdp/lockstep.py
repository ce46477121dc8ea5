"""Every pass of a sharded model is a series of collectives, so one worker that drops out would hang the rest.

They therefore name each collective to each other first. One that has run out of memory says so instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device
from vbtrain.devices.malloc import release_freed_memory
from vbtrain.errors import Abandoned, PeerLost, TrainingError, UsageError
from vbtrain.interrupts import uninterruptible
from vbtrain.params.fsdp.recycler import Recycler

_GAVE_UP = "gave up"
# Each unit's whole weights leave holes in the heap that the next unit's miss. Unchecked, they outgrow the shards.
_RELEASE_EVERY = 16


class Lockstep:
    def __init__(self, group: WorkerGroup, device: Device) -> None:
        self._group = group
        self._device = device
        self.buffers = Recycler()
        self.aborted = False  # all workers know that this try at the step is over
        self._collectives = 0

    @contextmanager
    def collective(self, name: str) -> Iterator[None]:
        self._collectives += 1
        if self._collectives % _RELEASE_EVERY == 0 and self._device.where.type == "cpu":
            release_freed_memory()
        with uninterruptible():
            self._agree(name)
            try:
                yield
            except RuntimeError as error:
                if self._device.is_out_of_memory(error):  # the others are past their chance to hear of it
                    raise TrainingError(
                        f"Out of memory in {name}. Use more `model.shards`, or smaller units."
                    ) from None
                raise

    def _agree(self, name: str) -> None:
        if not self.aborted:
            names = self._group.gather(name)
            self.aborted = _GAVE_UP in names
            for other in (each for each in names if each != name and not self.aborted):
                where = f"to {other}" if isinstance(other, str) else "has not"
                raise UsageError(
                    f"One worker has come to {name}, and another {where}. "
                    "All workers must call the same units of a sharded model, in the same order, in callbacks too. "
                    "If only some samples use a unit, name a larger one."
                )
        if self.aborted:
            raise Abandoned("Another worker has given up this step, as after running out of memory.")

    def finish(self, gave_up: bool) -> bool:
        """This worker has no more collectives in this try. Returns whether all came to the end."""
        with uninterruptible(), suppress(Abandoned, *[PeerLost] * gave_up):
            self._agree(_GAVE_UP if gave_up else "the end of its passes")
        return not self.aborted


class GatherWeights:
    """Takes the place of FSDP's all-gather."""

    def __init__(self, name: str, comm: Communicator, lockstep: Lockstep) -> None:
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
