"""This module defines `Backend` and its public presets: `AllReduce`, `Gossip` and `Swarm`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vbtrain.fields import read_section
from vbtrain.membership.base import Membership
from vbtrain.membership.fixed import FixedMembership
from vbtrain.membership.swarm.membership import SwarmMembership
from vbtrain.membership.swarm.options import TrainingSwarmOptions
from vbtrain.requirements import Requirements
from vbtrain.strategies.base import Strategy
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.diloco.strategy import Diloco
from vbtrain.strategies.gossip.options import MixingOptions
from vbtrain.strategies.gossip.strategy import GossipStrategy
from vbtrain.strategies.synchronous import Synchronous


@dataclass(eq=False)
class Backend:
    """A backend pairs a strategy (how replicas synchronize) with a membership (which workers take part)."""

    strategy: Strategy
    membership: Membership

    def check(self, requirements: Requirements, workers: int | None) -> None:
        """Raise InputError if the device, the membership or the strategy cannot meet the run's requirements."""
        requirements.check_device()
        self.membership.check(requirements)
        self.strategy.check(requirements, workers)


def _make_strategy(diloco: Mapping[str, Any] | None, virtual: bool) -> Strategy:
    return Synchronous() if diloco is None else Diloco(read_section(DilocoOptions, "diloco", diloco), virtual)


class AllReduce(Backend):
    """The default backend, which sums the gradients of the workers that were launched together.

    `overlap` sends gradients during the backward pass, and gathers weights during the next forward pass. By default it
    is on across hosts and on CUDA. Within a CPU host, it would only take cores from computing. `diloco` is a dictionary
    with the keys of `sync.diloco`.
    """

    def __init__(self, *, overlap: bool | None = None, diloco: Mapping[str, Any] | None = None) -> None:
        super().__init__(_make_strategy(diloco, virtual=True), FixedMembership(overlap))


class Gossip(Backend):
    """The backend in which each worker updates its own replica, and mixes it with its neighbours' replicas.

    The options are the keys of `sync` under the backend `gossip`.
    """

    def __init__(self, algorithm: str = MixingOptions.algorithm, **options: Any) -> None:
        super().__init__(GossipStrategy(algorithm=algorithm, **options), FixedMembership())


class Swarm(Backend):
    """The backend that trains with every peer of the same `swarm`.

    The options are the keys of `sync` under the backend `dht`, with times in seconds.
    """

    membership: SwarmMembership

    def __init__(
        self, swarm: str = TrainingSwarmOptions.swarm, *, diloco: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(_make_strategy(diloco, virtual=False), SwarmMembership(TrainingSwarmOptions(swarm, **options)))

    @property
    def address(self) -> str | None:
        """Return the address that another peer puts in `peers`. It is known once `engine.steps()` has been called."""
        return self.membership.address
