"""Turns the gradient sums of one try at a step into a mean gradient for each replica that this worker trains.

A replica is a copy of the model with weights of its own. Usually a worker has a part in exactly one, whose sums the
strategy reduces among workers. During DiLoCo's local steps a worker may hold several, whose sums stay with it.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from vbtrain.comm.stats import Retry, StepStats, from_fixed, to_fixed
from vbtrain.devices.base import Device, Number
from vbtrain.optim.optimizers import Optimizers
from vbtrain.params.base import Weights
from vbtrain.schedule.order import Positions
from vbtrain.strategies.base import Strategy

MicroBatch = tuple[tuple[int, ...], Positions]  # the key of its random seed, and the positions of its samples


@dataclass
class LossRecord:
    """The numbers of one backward call. They may still be on the device."""

    count: Number
    square_norm: Number
    sums: Mapping[str, Number]
    counts: Mapping[str, Number]


@dataclass
class ReplicaStep:
    """One replica's part in one try at a step."""

    params: Weights
    optimizers: Optimizers
    stats: StepStats  # this worker's, and after the reduction those of all workers that have added to the sums
    records: list[LossRecord] = field(default_factory=list)
    has_gradient: bool = False  # the mean gradient exists and is finite
    is_exposed: bool = False  # that gradient is in `.grad`, where the user may edit it
    square_norm: float = 0.0

    def begin(self, micro_batches: int) -> None:
        self.optimizers.train()
        self.weights.begin_step(micro_batches)

    @torch.no_grad()
    def end_backward(self, device: Device) -> None:
        """Finish the sums, and fetch all records' numbers in one transfer, so that a GPU is waited for only once."""
        self.weights.end_backward(self.stats)
        on_device: list[Number] = []
        for record in self.records:
            on_device += (record.count, record.square_norm, *record.sums.values(), *record.counts.values())
        numbers = iter(device.read(on_device))
        for record in self.records:
            count = next(numbers)
            square_norm = next(numbers)
            sums = {name: next(numbers) for name in record.sums}
            counts = {name: next(numbers) for name in record.counts}
            self.stats.add_micro_batch(count, square_norm, sums, counts)
        self.weights.after_reading(self.stats)

    @torch.no_grad()
    def average(self, weight: float, loss_scale: float, needs_norm: bool, expose: bool) -> None:
        """Divide the sums once, by the count and the loss scale. `weight` is 1, except under gossip."""
        factor = 1 / ((self.stats.total_count or 1) * loss_scale) * weight
        self.has_gradient = self.weights.average(self.stats, factor, everywhere=expose)
        if self.has_gradient and needs_norm:
            self.square_norm = self.weights.square_norm()
            self.has_gradient = math.isfinite(self.square_norm)
        self.stats.not_finite = not self.has_gradient
        if expose and self.has_gradient:
            self.weights.expose_gradients(self.stats.used)
            self.is_exposed = True


class Replicas(ABC):
    """This worker's replicas during one try at a step. The methods stand in the order of their calls."""

    has_common_gradient: bool

    def __init__(self, strategy: Strategy, device: Device, needs_norm: bool) -> None:
        self._strategy = strategy
        self._device = device
        self._needs_norm = needs_norm
        self.stats = StepStats()  # what this worker tells the others, and after the reduction what all have told

    @abstractmethod
    def begin(self) -> None:
        """Get ready for the first forward pass. A second call does nothing."""

    @abstractmethod
    def assign(self, micro_batches: list[MicroBatch]) -> Iterator[tuple[ReplicaStep, MicroBatch]]:
        """Yield each micro-batch with its replica, whose weights are then in the user's model."""

    @abstractmethod
    def abandon(self) -> None:
        """Give up the passes that are under way."""

    @abstractmethod
    def end_backward(self) -> None:
        """Finish this worker's sums, after the last micro-batch."""

    @abstractmethod
    def reduce(self) -> None:
        """Exchange the statistics with the other workers, and the sums with those of the same replica."""

    @abstractmethod
    def average(self, batch_size: int, loss_scale: float, expose: bool) -> None:
        """Make the mean gradients that are still missing, once the step is sure to commit."""

    @property
    @abstractmethod
    def has_update(self) -> bool:
        """Whether a replica will update its weights. Workers that reduce together agree on it."""

    @property
    @abstractmethod
    def square_norm(self) -> float:
        """The squared norm of the mean gradient. For several replicas, it is the mean of theirs."""

    @abstractmethod
    def for_update(self) -> Iterator[ReplicaStep]:
        """Yield each replica that has a gradient, while its weights are in the user's model."""


class SingleReplica(Replicas):
    """The user's own weights, as under all-reduce, in a swarm and under gossip."""

    has_common_gradient = True

    def __init__(
        self,
        strategy: Strategy,
        device: Device,
        needs_norm: bool,
        params: Weights,
        optimizers: Optimizers,
        micro_batches: int,
    ) -> None:
        """`micro_batches` is their number over all workers."""
        super().__init__(strategy, device, needs_norm)
        self._replica = ReplicaStep(params, optimizers, self.stats)
        self._micro_batches = micro_batches
        self._has_begun = False

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._replica.begin(self._micro_batches)

    def assign(self, micro_batches: list[MicroBatch]) -> Iterator[tuple[ReplicaStep, MicroBatch]]:
        self.begin()
        return zip(itertools.repeat(self._replica), micro_batches)

    def abandon(self) -> None:
        if self._has_begun:
            self._replica.weights.abandon()

    def end_backward(self) -> None:
        self.begin()  # a worker without a micro-batch may never have iterated over the step
        self._replica.end_backward(self._device)

    def reduce(self) -> None:
        self.stats = self._replica.stats = self._strategy.reduce(self.stats)
        if not self._replica.weights.accept(self.stats) and not self.stats.redo:
            self.stats.retry(Retry.SUMS)

    def average(self, batch_size: int, loss_scale: float, expose: bool) -> None:
        weight = self._strategy.gradient_weight(self.stats, batch_size)
        if weight is not None:
            self._replica.average(weight, loss_scale, self._needs_norm, expose)

    @property
    def has_update(self) -> bool:
        return self._replica.has_gradient

    @property
    def square_norm(self) -> float:
        return self._replica.square_norm

    def for_update(self) -> Iterator[ReplicaStep]:
        if self._replica.has_gradient:
            yield self._replica


class LocalReplicas(Replicas):
    """Replicas that each step on their own gradient, as in DiLoCo. They take turns in the user's one model."""

    has_common_gradient = False

    def __init__(self, strategy: Strategy, device: Device, needs_norm: bool, count: int) -> None:
        """`count` is the number of replicas over all workers."""
        super().__init__(strategy, device, needs_norm)
        self._count = count
        self._replicas: dict[int, ReplicaStep] = {}  # those that have begun, by number

    def begin(self) -> None:
        """Each replica begins when its turn comes."""

    def assign(self, micro_batches: list[MicroBatch]) -> Iterator[tuple[ReplicaStep, MicroBatch]]:
        for number, group in itertools.groupby(micro_batches, lambda micro_batch: micro_batch[0][0] % self._count):
            of_replica = list(group)
            learner = self._strategy.turn_to(number)
            replica = self._replicas[number] = ReplicaStep(learner.weights, learner.optimizers, StepStats())
            replica.begin(len(of_replica))
            for micro_batch in of_replica:
                yield replica, micro_batch
            self._finish(replica)
            self._strategy.turn_to(None)

    def _finish(self, replica: ReplicaStep) -> None:
        """Make a replica's mean gradient now, since the next replica needs the model."""
        stats = replica.stats
        replica.end_backward(self._device)
        stats.misfit = not replica.weights.fits(stats)
        if stats.total_count and not stats.misfit:
            replica.average(1.0, 1.0, self._needs_norm, expose=False)
        if replica.has_gradient:
            stats.replicas = 1
            stats.replica_squares = to_fixed(stats.total_count * replica.square_norm)

    def abandon(self) -> None:
        if self._replicas:
            number = next(reversed(self._replicas))
            self._strategy.turn_to(number)
            self._replicas[number].params.abandon()
            self._strategy.turn_to(None)

    def end_backward(self) -> None:
        """Each replica has finished at the end of its turn."""

    def reduce(self) -> None:
        # Which parameters got a gradient, and how large it was, matters to each replica alone.
        of_replicas = [replace(replica.stats, used=0, peaks=[]).pack() for replica in self._replicas.values()]
        merged = StepStats.merge([self.stats.pack(), *of_replicas])
        self.stats = self._strategy.reduce(replace(merged, overhead=self.stats.overhead))
        if not self.stats.redo:
            for replica in self._replicas.values():
                replica.weights.accept(replica.stats)
            if self.stats.misfit:
                self.stats.retry(Retry.SUMS)

    def average(self, batch_size: int, loss_scale: float, expose: bool) -> None:
        """Each replica has averaged at the end of its turn."""

    @property
    def has_update(self) -> bool:
        return bool(self.stats.replicas)

    @property
    def square_norm(self) -> float:
        return from_fixed(self.stats.replica_squares) / self.stats.total_count

    def for_update(self) -> Iterator[ReplicaStep]:
        for number, replica in self._replicas.items():
            self._strategy.turn_to(number)
            self._strategy.replica_stepped(number, replica.stats, replica.has_gradient)
            if replica.has_gradient:
                yield replica
        self._strategy.turn_to(None)
