"""A backend is a strategy and a membership. The public ones are presets."""

from dataclasses import dataclass
from typing import Any

from vbtrain.membership.base import Membership
from vbtrain.membership.fixed import FixedMembership
from vbtrain.membership.swarm.membership import SwarmMembership
from vbtrain.membership.swarm.options import TrainingSwarmOptions
from vbtrain.requirements import Requirements
from vbtrain.strategies.base import Strategy
from vbtrain.strategies.gossip.options import MixingOptions
from vbtrain.strategies.gossip.strategy import GossipStrategy
from vbtrain.strategies.synchronous import Synchronous


@dataclass(eq=False)
class Backend:
    strategy: Strategy
    membership: Membership

    def check(self, requirements: Requirements, workers: int | None) -> None:
        self.membership.check(requirements)
        self.strategy.check(requirements, workers)


class AllReduce(Backend):
    """Sum the gradients of the workers that were launched together, in every step.

    `overlap` sends buckets during the backward pass and gathers weights during the next forward pass. By default
    it is on across hosts and on CUDA; within a CPU host, moving data would only take cores from computing.
    """

    def __init__(self, *, overlap: bool | None = None) -> None:
        super().__init__(Synchronous(), FixedMembership(overlap))


class Gossip(Backend):
    """Each worker updates its own replica and mixes it with its neighbours'. The options are the gossip config's."""

    def __init__(self, algorithm: str = MixingOptions.algorithm, **options: Any) -> None:
        super().__init__(GossipStrategy(algorithm=algorithm, **options), FixedMembership())


class Swarm(Backend):
    """Train with every peer of the same `swarm`. The options are those of the dht config, with times in seconds."""

    membership: SwarmMembership

    def __init__(self, swarm: str = TrainingSwarmOptions.swarm, **options: Any) -> None:
        super().__init__(Synchronous(), SwarmMembership(TrainingSwarmOptions(swarm, **options)))

    @property
    def address(self) -> str | None:
        """What another peer puts in `peers`. It is known once `engine.steps()` has been called."""
        return self.membership.address
