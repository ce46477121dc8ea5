"""Records the settings that a run's result depends on. A resume warns when they change, and a swarm compares them."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from vbtrain.devices.base import Device
from vbtrain.errors import differences
from vbtrain.optim.kinds import groups_of, with_wrapped
from vbtrain.params.watch import named_parameters
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.rules import schedule_name

log = logging.getLogger(__name__)

_OF_THE_RATE = {"optimizer lr", "rule", "batch", "reference", "schedule", "warmup", "milestones", "factor", "decay"}
_OF_THE_RATE |= {"floor", "clock", "stop", "data size"}


class RunSettings:
    """The settings as JSON values, and in exact mode also the machine and the libraries."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        rules: Sequence[str],
        schedule_config: ScheduleConfig,
        device: Device,
        **settings: Any,
    ) -> None:
        tensors = [(name, list(p.shape), p.requires_grad) for name, p in named_parameters(model).items()]
        size = sum(parameter.numel() for parameter in model.parameters())
        groups = [
            {key: value for key, value in group.items() if isinstance(value, bool | int | float | tuple)}
            for group in groups_of(member for each in optimizers for member in with_wrapped(each))
            if any(parameter.requires_grad for parameter in group["params"])
        ]
        self.settings: dict[str, Any] = {}
        self.environment = _environment(model, device) if settings["exact"] else {}
        self._earlier: dict[str, Any] = {}
        self.moves_rate = False  # a setting that has changed since the checkpoint may move the learning rate
        self.quiet = False
        self.add(
            model=f"{size} parameters in {len(tensors)} tensors ({_digest(tensors)})",
            **{"the number of frozen tensors": sum(not flag for _, _, flag in tensors)},
            optimizer=" + ".join(type(each).__name__ for each in optimizers),
            rule=" + ".join(rules),
            **{f"optimizer {key}": [group.get(key) for group in groups] for each in groups for key in each},
            batch=schedule_config.batches,
            schedule=os.path.basename(schedule_name(schedule_config.schedule)),  # its file may move
            **{
                key: getattr(schedule_config, key)
                for key in ("reference", "warmup", "factor", "decay", "floor", "scale_decay", "clock", "stop")
            },
            milestones=list(map(str, schedule_config.milestones)),
            **settings,
        )

    def add(self, **settings: Any) -> None:
        self.replace(**settings)
        self.compare_with(self._earlier)

    def replace(self, **settings: Any) -> None:
        self.settings = self.settings | json.loads(json.dumps(settings, default=str), parse_constant=str)

    def state(self) -> dict[str, Any]:
        return self._earlier | self.settings | self.environment

    def compare_with(self, earlier: dict[str, Any]) -> None:
        """Warn of settings that differ from `earlier`. Those of the data are compared later, once they are known."""
        now = self.settings | self.environment
        if (changed := differences(earlier, now, "in the checkpoint", "now")) and not self.quiet:
            self.moves_rate |= any(earlier[key] != now[key] for key in _OF_THE_RATE & earlier.keys() & now.keys())
            log.warning(f"The result will differ from that of an unbroken run: {changed}.")
        self._earlier = {key: value for key, value in earlier.items() if key not in now}


def _environment(model: nn.Module, device: Device) -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "hardware": device.hardware,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "memory format": _digest([parameter.stride() for parameter in model.parameters()]),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
