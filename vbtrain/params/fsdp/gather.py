"""Gather a unit's weights with our communicator, in one buffer that has a row for each worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.interrupts import uninterruptible
from vbtrain.params.fsdp.lockstep import Collective, ShardLockstep
from vbtrain.params.fsdp.narrow import NarrowWeights
from vbtrain.params.fsdp.units import fsdp_parameters, padded_shard

_ALIGNMENT = 4  # of each shard in a row of mixed types, in bytes


class GatherWeights:
    """Replaces FSDP's all-gather for one unit.

    FSDP's own buffer is filled in place, unless some weights travel in 16 bits. Those are widened when they arrive.
    """

    def __init__(
        self, name: str, unit: Any, comm: Communicator, lockstep: ShardLockstep, narrow: NarrowWeights
    ) -> None:
        self.allocate = lockstep.buffers.allocate
        self._name = f"gathering the weights of {name}"
        self._fsdp_params = fsdp_parameters(unit)
        self._comm = comm
        self._lockstep = lockstep
        self._narrow = narrow

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> dist.Work | None:
        """Gather the rows of the output. FSDP has filled this worker's, of which the input is a view."""
        rows = output_tensor.view(self._comm.size, -1)
        dtypes = self._narrow.dtypes(self._fsdp_params)
        if dtypes:
            size = self._comm.size * sum(self._widths(dtypes))
            buffer = self.allocate((size,), dtype=torch.uint8, device=rows.device)
            self._fill_own_row(buffer, dtypes)
        else:
            buffer = output_tensor.view(torch.uint8)
        with self._lockstep.collective(Collective(self._name, len(buffer), partial(self._substitute, dtypes))):
            waits = [self._start(buffer)]
            if dtypes:
                waits.append(partial(self._widen, buffer, dtypes, rows))
            work = _Work(waits)
            # On a GPU, FSDP calls this on a stream of its own unless `async_op` is set, and only that stream waits.
            if async_op or rows.is_cpu:
                self._lockstep.under_way.append(work.wait)
                return work
            work.wait()
            return None

    def _start(self, buffer: Tensor) -> Callable[[], None]:
        return self._comm.start_all_gather(dict(enumerate(buffer.view(self._comm.size, -1))))

    def _substitute(self, dtypes: Sequence[torch.dtype], buffer: Tensor) -> None:
        """Send the real weights, so that the other workers' passes meet no values that could make them fail."""
        self._fill_own_row(buffer, dtypes)
        self._start(buffer)()

    def _fill_own_row(self, buffer: Tensor, dtypes: Sequence[torch.dtype]) -> None:
        """Copy this worker's shards into its row: in these types, or without any as FSDP lays them out."""
        row = buffer.view(self._comm.size, -1)[self._comm.rank]
        shards = list(map(padded_shard, self._fsdp_params))
        if not dtypes:
            torch.cat([shard.view(torch.uint8) for shard in shards], out=row)
            return
        pieces = self._pieces(row, dtypes)
        for dtype in set(dtypes):  # a list of one type is copied in one launch
            chosen = [index for index, each in enumerate(dtypes) if each == dtype]
            torch._foreach_copy_([pieces[index] for index in chosen], [shards[index] for index in chosen])

    def _widen(self, buffer: Tensor, dtypes: Sequence[torch.dtype], rows: Tensor) -> None:
        pieces = self._pieces(buffer.view(self._comm.size, -1), dtypes)
        torch._foreach_copy_(rows.split([piece.shape[1] for piece in pieces], 1), pieces)

    def _widths(self, dtypes: Sequence[torch.dtype]) -> list[int]:
        """Return the bytes that each parameter takes in a row of these types."""
        pairs = zip(self._fsdp_params, dtypes, strict=True)
        return [-(-len(padded_shard(each)) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for each, dtype in pairs]

    def _pieces(self, rows: Tensor, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Return a view of each parameter's columns in one or all rows of bytes."""
        columns = zip(rows.split(self._widths(dtypes), -1), self._fsdp_params, dtypes, strict=True)
        return [piece.view(dtype)[..., : len(padded_shard(each))] for piece, each, dtype in columns]


class _Work(dist.Work):
    """A collective that is under way, in the form that FSDP waits for."""

    def __init__(self, steps: list[Callable[[], None]]) -> None:
        super().__init__()
        self._steps = steps

    @torch.no_grad()
    def wait(self, timeout: Any = None) -> bool:
        """Complete the collective, and let go of its buffers. Another call does nothing."""
        steps = self._steps
        self._steps = []
        with uninterruptible():
            for step in steps:
                step()
        return True
