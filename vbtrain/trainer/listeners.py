"""Finds the callbacks whose saved state could come to differ from that of the step which a checkpoint holds."""

import json
import zlib
from collections.abc import Sequence

from torch import Tensor

from vbtrain.checkpoint import jsonable
from vbtrain.comm.communicator import byte_pieces
from vbtrain.comm.group import WorkerGroup
from vbtrain.trainer.callback import Callback, overrides
from vbtrain.trainer.callbacks.early_stop import EarlyStop
from vbtrain.trainer.callbacks.ema import EMA
from vbtrain.trainer.rollback.callback import Rollback

_SAME_ON_ALL_WORKERS = (EMA, EarlyStop, Rollback)


def stateful_with(callbacks: Sequence[Callback], *hooks: str) -> list[Callback]:
    """Return the callbacks whose state may change in one of these hooks. EMA's changes only in `on_step_end`."""
    stateful = [callback for callback in callbacks if overrides(callback, "state_dict") and type(callback) is not EMA]
    return [callback for callback in stateful if any(overrides(callback, hook) for hook in hooks)]


class SharedStates:
    """Tells whether this worker's callbacks can stand in for the first worker's, whose states are the run's.

    A callback may keep its state on the first worker alone. Once that worker is lost, it is too late to compare.
    """

    def __init__(self, callbacks: Sequence[Callback], group: WorkerGroup, step: int) -> None:
        """All workers call this."""
        self._callbacks = [
            callback
            for callback in callbacks
            if overrides(callback, "state_dict") and type(callback) not in _SAME_ON_ALL_WORKERS and group.size > 1
        ]
        self._group = group
        self._first_step = step
        self._initial = self._checksums()
        self._has_differed = False

    def compare_if_due(self, step: int, has_evaluated: bool) -> None:
        """Compare the states after the 1st, 2nd, 4th step and so on, and after evaluations. All workers call this."""
        if self._callbacks and (has_evaluated or (step - self._first_step).bit_count() == 1):
            checksums = self._checksums()
            self._has_differed |= checksums != self._group.gather(checksums)[0]

    def match_first_worker(self, step: int) -> bool:
        """Return False if a state has differed, or has never changed here and so may have changed only there."""
        if self._group.rank == 0 or step == self._first_step:
            return True
        has_changed = all(now != initial for now, initial in zip(self._checksums(), self._initial, strict=True))
        return has_changed and not self._has_differed

    def _checksums(self) -> list[int]:
        return [_checksum(callback) for callback in self._callbacks]


def _checksum(callback: Callback) -> int:
    values, tensors = jsonable.split(callback.state_dict(), "")
    checksum = zlib.crc32(json.dumps(values).encode())
    for tensor in tensors.values():
        for piece in byte_pieces(tensor) if isinstance(tensor, Tensor) else ():  # slices differ among workers
            checksum = zlib.crc32(piece, checksum)
    return checksum
