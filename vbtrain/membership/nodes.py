"""This module holds the membership of one group of elastic nodes."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed import ProcessGroup

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.membership.fixed import FixedMembership
from vbtrain.membership.speeds import Speed, describe_members, with_guesses
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment

_WARM_UP_STEPS = 2  # these may compile the model or start loaders, so they are not timed
# The shares change only if a step would then be this much faster, for several steps in a row. Each change discards the
# batches that loaders have read ahead, and outside exact mode it changes how sums are rounded.
_WORTHWHILE = 1.2
_WORTHWHILE_SECONDS = 0.002
_PATIENCE_STEPS = 3


class NodeMembership(FixedMembership):
    """The members are the workers of the present nodes. They divide a batch by speed, and commit after a barrier.

    When a node comes or goes, the workers build a new engine in a new group, from the state that they hold.
    """

    def __init__(self, overlap: bool | None, names: Sequence[str], is_synchronous: bool) -> None:
        """`names` has the name of each node, in the order of the ranks."""
        super().__init__(overlap)
        self._names = names
        self._is_synchronous = is_synchronous
        self._speed = Speed()
        self._speeds: list[float] = []  # each worker's latest, by rank
        self._shares: tuple[float, ...] = ()  # the speeds by which batches are shared now; empty for even shares
        self._steps = 0
        self._unbalanced_steps = 0

    def check(self, requirements: Requirements) -> None:
        super().check(requirements)
        # Workers that exchange within a pass all take the slowest one's time, and XLA compiles for each new share.
        is_coupled = requirements.model_shards != 1 or requirements.whole_batch_norm
        self._follows_speeds = not (is_coupled or requirements.own_streams or requirements.xla)

    def connect(self, given: ProcessGroup | WorkerGroup | None, device: Device) -> None:
        super().connect(given, device)
        self._device = device

    def assign(self) -> RankAssignment:
        return RankAssignment(self.group.rank, self.group.size, speeds=self._shares)

    def exchange(self, stats: StepStats, sum_tensors: Callable[[StepStats], None]) -> StepStats:
        """Sum over the members, and return only once all have the sums. So no node logs a step that others lack."""
        if not self._is_synchronous:
            return super().exchange(stats, sum_tensors)
        self._steps += not stats.redo
        if self._steps > _WARM_UP_STEPS and not stats.redo:
            self._speed.observe(stats)
        packed, speeds = zip(*self.group.gather([stats.pack(), self._speed.value]), strict=True)
        self._speeds = list(speeds)
        if self.group.size == 1:
            return stats
        total = StepStats.merge(packed)
        if not total.redo:
            sum_tensors(total)
            self._device.synchronize()
            self.group.barrier()
            self._rebalance(total.busy)
        return total

    def _rebalance(self, step_seconds: float) -> None:
        """Adopt the latest speeds, if the present shares have kept the faster nodes waiting for a while."""
        measured = with_guesses(self._speeds)
        if not (measured and self._follows_speeds):
            return
        speeds = [0.0] * len(measured)
        for ranks in self.group.hosts:
            for rank in ranks:
                speeds[rank] = statistics.fmean(measured[other] for other in ranks)
        even = [1.0] * len(speeds)
        slowdown = _slowdown(self._shares or even, speeds)
        is_unbalanced = slowdown > _WORTHWHILE and step_seconds * (1 - 1 / slowdown) > _WORTHWHILE_SECONDS
        self._unbalanced_steps = self._unbalanced_steps + 1 if is_unbalanced else 0
        if self._unbalanced_steps >= _PATIENCE_STEPS:
            self._unbalanced_steps = 0
            self._shares = tuple(speeds) if _slowdown(even, speeds) > _WORTHWHILE else ()

    def members(self) -> list[dict[str, Any]]:
        speeds = self._speeds or [0.0] * self.group.size
        nodes = zip(self._names, self.group.hosts, strict=True)
        members = describe_members({name: [speeds[rank] for rank in ranks] for name, ranks in nodes})
        return [member | {"straggler": member["straggler"] and bool(self._shares)} for member in members]


def _slowdown(shares: Sequence[float], speeds: Sequence[float]) -> float:
    """Return how many times longer a step takes with these shares than with shares in proportion to the speeds."""
    slowest = max(share / speed for share, speed in zip(shares, speeds, strict=True))
    return slowest * sum(speeds) / sum(shares)
