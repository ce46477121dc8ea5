"""Train with any batch size at any step, on any number of workers. docs/reference/python.md lists these names."""

import importlib
from typing import TYPE_CHECKING, Any

from vbtrain.errors import InputError, TrainingError, UsageError

if TYPE_CHECKING:
    from vbtrain.backends import AllReduce, Gossip, Swarm
    from vbtrain.buckets.cache import fetch
    from vbtrain.engine.engine import Engine
    from vbtrain.engine.step import Report, Step
    from vbtrain.engine.whole_batch import whole_batch
    from vbtrain.launcher.function import launch
    from vbtrain.membership.swarm.averager import SwarmAverager
    from vbtrain.schedule.adaptive import Adaptive, Given, PerWorker, Timed
    from vbtrain.strategies.gossip.mixer import Mixer
    from vbtrain.trainer.callback import Callback
    from vbtrain.trainer.callbacks.early_stop import EarlyStop
    from vbtrain.trainer.callbacks.ema import EMA
    from vbtrain.trainer.callbacks.profile import Profile
    from vbtrain.trainer.rollback.callback import Rollback
    from vbtrain.trainer.trainer import Trainer

__all__ = [
    "EMA",
    "Adaptive",
    "AllReduce",
    "Callback",
    "EarlyStop",
    "Engine",
    "Given",
    "Gossip",
    "InputError",
    "Mixer",
    "PerWorker",
    "Profile",
    "Report",
    "Rollback",
    "Step",
    "Swarm",
    "SwarmAverager",
    "Timed",
    "Trainer",
    "TrainingError",
    "UsageError",
    "fetch",
    "launch",
    "whole_batch",
]

# Imported at first use, so that commands which need no torch start at once.
_MODULES = {
    "Adaptive": "schedule.adaptive",
    "AllReduce": "backends",
    "Callback": "trainer.callback",
    "EMA": "trainer.callbacks.ema",
    "EarlyStop": "trainer.callbacks.early_stop",
    "Engine": "engine.engine",
    "Given": "schedule.adaptive",
    "Gossip": "backends",
    "Mixer": "strategies.gossip.mixer",
    "PerWorker": "schedule.adaptive",
    "Profile": "trainer.callbacks.profile",
    "Report": "engine.step",
    "Rollback": "trainer.rollback.callback",
    "Step": "engine.step",
    "Swarm": "backends",
    "SwarmAverager": "membership.swarm.averager",
    "Timed": "schedule.adaptive",
    "Trainer": "trainer.trainer",
    "fetch": "buckets.cache",
    "launch": "launcher.function",
    "whole_batch": "engine.whole_batch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vbtrain' has no attribute '{name}'")
    return getattr(importlib.import_module(f"vbtrain.{_MODULES[name]}"), name)
