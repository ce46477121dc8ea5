"""Keep the workers of a sharded model in the same sequence of collectives.

Every pass is a series of collectives, so one worker that drops out would hang the rest. The workers therefore exchange
the name of each collective before they run it. A worker that has run out of memory reports that instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device, is_out_of_memory
from vbtrain.devices.malloc import release_freed_memory
from vbtrain.errors import Abandoned, PeerLost, TrainingError, UsageError
from vbtrain.interrupts import uninterruptible
from vbtrain.params.fsdp.recycler import Recycler

_GAVE_UP = "gave up"
# A unit's unsharded weights leave holes in the heap that the next unit's do not reuse. Unless freed memory is released
# regularly, the holes grow larger than the shards.
_RELEASE_EVERY = 16


class Lockstep:
    """Makes the workers agree on each collective, so that a mismatch or a failure raises instead of hanging."""

    def __init__(self, group: WorkerGroup, device: Device) -> None:
        self._group = group
        self._device = device
        self.buffers = Recycler()
        self.aborted = False  # True once all workers know that this attempt at the step is over
        self._collectives = 0

    @contextmanager
    def collective(self, name: str) -> Iterator[None]:
        """Run the block as the collective `name`, once all workers have reached it."""
        self._collectives += 1
        if self._collectives % _RELEASE_EVERY == 0 and self._device.torch_device.type == "cpu":
            release_freed_memory()
        with uninterruptible():
            self._agree(name)
            try:
                yield
            except RuntimeError as error:
                if is_out_of_memory(error):  # it is too late to tell the other workers
                    raise TrainingError(
                        f"Out of memory in {name}. Use more `model.shards`, or smaller units."
                    ) from None
                raise

    def _agree(self, name: str) -> None:
        """Exchange `name` with all workers. Raise Abandoned if one gave up, or UsageError if the names differ."""
        if not self.aborted:
            names = self._group.gather(name)
            self.aborted = _GAVE_UP in names
            mismatches = [other for other in names if other != name]
            if mismatches and not self.aborted:
                other = mismatches[0]
                where = f"to {other}" if isinstance(other, str) else "has not"
                raise UsageError(
                    f"One worker has come to {name}, and another {where}. "
                    "All workers must call the same units of a sharded model, in the same order, in callbacks too. "
                    "If only some samples use a unit, name a larger one."
                )
        if self.aborted:
            raise Abandoned("Another worker has given up this step, as after running out of memory.")

    def finish(self, gave_up: bool) -> bool:
        """Announce that this worker has no more collectives in this attempt. Return True if no worker gave up."""
        ignored = (Abandoned, PeerLost) if gave_up else (Abandoned,)
        with uninterruptible(), suppress(*ignored):
            self._agree(_GAVE_UP if gave_up else "the end of its passes")
        return not self.aborted


class GatherWeights:
    """Replaces FSDP's all-gather with one that uses our communicator, in lockstep."""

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
