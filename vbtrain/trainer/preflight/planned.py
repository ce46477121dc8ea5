"""Describes a run that is about to start. The Trainer and a dry run each make such a description, to be checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vbtrain.backends import Backend
from vbtrain.requirements import Requirements
from vbtrain.schedule.config import DatasetInfo, Lengths, ScheduleConfig
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.options import TrainerOptions
from vbtrain.trainer.preflight.trials import Trials


@dataclass
class PlannedRun:
    """What the preflight needs to know about a run."""

    trials: Trials
    val: Any
    options: TrainerOptions
    callbacks: Sequence[Callback]
    data_info: DatasetInfo
    schedule: ScheduleConfig
    lengths: Lengths
    requirements: Requirements
    backend: Backend
    workers: int
    cut: Callable[[int, int], list[int]]  # from a batch size and a number of workers to the micro-batches' sizes
    steps_done: int = 0
    elastic_nodes: bool = False  # further nodes may join
    recorded_rules: Mapping[str, str] = field(default_factory=dict)  # for buffers, found by an earlier launch
