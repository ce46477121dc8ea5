"""Declares what a strategy may use of the engine."""

from typing import Protocol

from torch import nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device
from vbtrain.optim.optimizers import Optimizers
from vbtrain.options.engine import EngineOptions
from vbtrain.params.base import Weights
from vbtrain.requirements import Requirements
from vbtrain.schedule.progress import Progress


class EngineParts(Protocol):
    """The parts from which a strategy such as DiLoCo builds replicas of its own."""

    model: nn.Module
    options: EngineOptions
    requirements: Requirements
    device: Device
    params: Weights
    optimizers: Optimizers
    progress: Progress

    @property
    def group(self) -> WorkerGroup: ...

    @property
    def step(self) -> int: ...

    def require_round_ended(self, included: int, change: str) -> None:
        """Refuse a change that would lose the steps after `included`."""
