"""This module averages a list of tensors over a swarm, without an engine."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Traffic
from vbtrain.comm.thread import CommThread, PendingOp
from vbtrain.devices import device_for
from vbtrain.errors import InputError, PeerLost, TrainingError, UsageError
from vbtrain.membership.swarm.options import SwarmOptions
from vbtrain.membership.swarm.reducer import make_codec
from vbtrain.membership.swarm.session import PeerHooks, SwarmSession
from vbtrain.membership.swarm.transaction import sum_and_vote

_MAX_TRIES = 50


class SwarmAverager:
    """Replace `tensors` by their weighted mean over the peers that take part in a round.

    >>> averager = SwarmAverager(tensors, "my-swarm", peers=[address], min_peers=2)
    >>> averager.average(weight=32)  # one round, which blocks
    >>> averager.start(weight=32)  # another, during which you may read the tensors
    >>> averager.wait()
    """

    def __init__(self, tensors: Sequence[Tensor], swarm: str = SwarmOptions.swarm, **options: Any) -> None:
        self._tensors = list(tensors)
        if not self._tensors or not all(tensor.is_floating_point() for tensor in self._tensors):
            raise InputError("Averaging needs at least one tensor, and only floating-point ones.")
        settings = SwarmOptions(swarm, **options)
        self._sizes = [tensor.numel() for tensor in self._tensors]
        dtype = torch.promote_types(self._tensors[0].dtype, torch.float32)
        identity = {"tensors": f"{len(self._sizes)} with {sum(self._sizes)} values of {dtype}"}
        self._session = SwarmSession(settings, identity, Traffic(), PeerHooks(), lambda: None)
        self._codec = make_codec(settings.compression)
        self._flat = torch.empty(sum(self._sizes), dtype=dtype)
        self._comm_thread = CommThread(device_for(self._tensors[0].device))
        self._pending_op: PendingOp | None = None
        self._regroup = True
        self._total_weight = 0.0

    @property
    def address(self) -> str | None:
        """Return the address that another peer puts in `peers`."""
        return self._session.address

    def average(self, weight: float = 1.0) -> float:
        """Run one round, and return the sum of the peers' weights. If that is 0, the tensors stay as they are."""
        self._check_can_start(weight)
        self._run_round(weight)
        return self._write_back()

    def start(self, weight: float = 1.0) -> None:
        """Begin a round in the background. The tensors may be read, but not written, until `wait`."""
        self._check_can_start(weight)
        self._pending_op = self._comm_thread.start(lambda: self._run_round(weight))

    def wait(self) -> float:
        """Wait for the round that `start` began, write its result to the tensors, and return the sum of the weights."""
        pending_op = self._pending_op
        self._pending_op = None
        if pending_op is None:
            raise UsageError("No round is under way. Call start() first.")
        pending_op.wait()
        return self._write_back()

    def close(self) -> None:
        """Leave the swarm."""
        self._comm_thread.close()
        self._session.close()

    def _check_can_start(self, weight: float) -> None:
        if self._pending_op:
            raise UsageError("A round is still under way. Call wait() first.")
        if not weight >= 0:
            raise InputError(f"A weight is 0 or more, not {weight}.")

    @torch.no_grad()
    def _run_round(self, weight: float) -> None:
        """Compute the weighted mean in the flat buffer. If a peer is lost, try again with a new group."""
        session = self._session
        for _ in range(_MAX_TRIES):
            if self._regroup:
                session.enter_group()
            self._regroup = True  # unless the whole round succeeds
            with suppress(PeerLost):
                answers = session.gather_when_ready([weight, session.should_regroup()])
                weights, regroup_requests = zip(*answers, strict=True)
                self._total_weight = sum(weights)
                for tensor, part in zip(self._tensors, self._flat.split(self._sizes), strict=True):
                    part.view(tensor.shape).copy_(tensor)
                self._flat.mul_(weight / self._total_weight if self._total_weight else 0)
                if session.comm:
                    sum_and_vote(session.comm, [(self._flat, self._codec)])
                self._regroup = any(regroup_requests)
                return
        raise TrainingError(f"No round was completed in {_MAX_TRIES} tries.")

    @torch.no_grad()
    def _write_back(self) -> float:
        """Copy the mean to the tensors, unless the sum of the weights is 0. Return that sum."""
        if self._total_weight:
            for tensor, part in zip(self._tensors, self._flat.split(self._sizes), strict=True):
                tensor.copy_(part.view(tensor.shape))
        return self._total_weight
