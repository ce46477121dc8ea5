"""This module runs gossip on a list of tensors, with or without an engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vbtrain.comm.group import WorkerGroup, find_group
from vbtrain.comm.thread import CommThread, PendingOp
from vbtrain.devices import device_for
from vbtrain.errors import InputError, UsageError
from vbtrain.strategies.gossip.algorithm import Algorithm
from vbtrain.strategies.gossip.options import MixingOptions


class Mixer:
    """Mix `tensors` in place with those of neighbouring workers. The options are those of the gossip config.

    >>> mixer = Mixer(list(model.parameters()), "choco", compressor="sign")
    >>> mixer.mix()  # one round, which blocks
    >>> mixer.start()  # another, during which you may read the tensors
    >>> mixer.wait()
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        algorithm: str = MixingOptions.algorithm,
        *,
        seed: int = 0,
        group: ProcessGroup | WorkerGroup | None = None,
        **options: Any,
    ) -> None:
        self._tensors = list(tensors)
        if not self._tensors or not all(tensor.is_floating_point() for tensor in self._tensors):
            raise InputError("Gossip needs at least one tensor, and only floating-point ones.")
        chosen = Algorithm({"algorithm": algorithm, **options})
        if not isinstance(group, WorkerGroup):
            group = find_group(group)
        self._group = group
        self.topology = chosen.topology(group.size)
        dtype = torch.float64 if self._tensors[0].dtype == torch.float64 else torch.float32
        shapes = [tuple(tensor.shape) for tensor in self._tensors]
        self._operators = chosen.operators(shapes, dtype, group.rank, self.topology, seed) if group.size > 1 else []
        self._vectors = [torch.empty(operator.context.length, dtype=dtype) for _, operator in self._operators]
        self._copies = [
            (self._tensors[index], view)
            for (indices, operator), vector in zip(self._operators, self._vectors, strict=True)
            for index, view in zip(indices, operator.context.split(vector), strict=True)
        ]
        self.comm = group.communicator("gossip", range(group.size))
        self._comm_thread = CommThread(device_for(self._tensors[0].device))
        self._pending_op: PendingOp | None = None
        self.rounds = 0

    @property
    def bytes_sent(self) -> int:
        return self._group.traffic.bytes

    @property
    def in_flight(self) -> bool:
        """Return whether a round has been started and not yet waited for."""
        return self._pending_op is not None

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that the operators keep from round to round."""
        return {name: tensor for _, operator in self._operators for name, tensor in operator.state.items()}

    def mix(self) -> None:
        """Run one round, and write its result to the tensors."""
        self._require_idle()
        self._exchange()
        self._write_back()

    def start(self) -> None:
        """Begin a round in the background. The tensors may be read, but not written, until `wait`."""
        self._require_idle()
        self._pending_op = self._comm_thread.start(self._exchange)

    def wait(self) -> None:
        """Wait for the round that `start` began, if any, and write its result to the tensors."""
        pending_op = self._pending_op
        self._pending_op = None
        if pending_op:
            pending_op.wait()
            self._write_back()

    def close(self) -> None:
        """Leave the other workers."""
        self._comm_thread.close()
        self._group.close()

    def _discard(self) -> None:
        """Wait for the round that `start` began, if any, and drop its result."""
        if self._pending_op:
            self._pending_op.wait()
        self._pending_op = None

    def _retire(self) -> None:
        """Finish any round and close this mixer, but keep the worker group open for another one."""
        self.wait()
        self._comm_thread.close()
        self.comm.close()

    def _require_idle(self) -> None:
        if self._pending_op:
            raise UsageError("A round is still under way. Call wait() first.")

    @torch.no_grad()
    def _exchange(self) -> None:
        """Copy the tensors into the flat CPU vectors, and mix those with the neighbours'."""
        for tensor, copy in self._copies:
            copy.copy_(tensor)
        for (_, operator), vector in zip(self._operators, self._vectors, strict=True):
            operator.mix(vector, self.comm, self.rounds)

    @torch.no_grad()
    def _write_back(self) -> None:
        """Copy the mixed values to the tensors, and count the round."""
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        self.rounds += 1
