"""Train with any batch size at any step, on any number of workers. docs/library.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from vbtrain.errors import InputError, TrainingError, UsageError

if TYPE_CHECKING:
    from vbtrain.engine.engine import Engine
    from vbtrain.engine.step import Report, Step
    from vbtrain.schedule.adaptive import Adaptive, Timed
    from vbtrain.sync.allreduce.backend import AllReduce
    from vbtrain.sync.dht.averager import SwarmAverager
    from vbtrain.sync.dht.backend import Swarm
    from vbtrain.sync.gossip.backend import Gossip
    from vbtrain.sync.gossip.mixer import Mixer

__all__ = [
    "Adaptive",
    "AllReduce",
    "Engine",
    "Gossip",
    "InputError",
    "Mixer",
    "Report",
    "Step",
    "Swarm",
    "SwarmAverager",
    "Timed",
    "TrainingError",
    "UsageError",
]

# Imported at first use, so that commands which need no torch start at once.
_MODULES = {
    "Adaptive": "schedule.adaptive",
    "AllReduce": "sync.allreduce.backend",
    "Engine": "engine.engine",
    "Gossip": "sync.gossip.backend",
    "Mixer": "sync.gossip.mixer",
    "Report": "engine.step",
    "Step": "engine.step",
    "Swarm": "sync.dht.backend",
    "SwarmAverager": "sync.dht.averager",
    "Timed": "schedule.adaptive",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vbtrain' has no attribute '{name}'")
    return getattr(importlib.import_module(f"vbtrain.{_MODULES[name]}"), name)
