"""Measure how well a run uses its GPU: count a sample's FLOPs for the MFU, and give a hint if the GPU mostly waits."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch.utils.flop_counter import FlopCounterMode

from vbtrain.dtypes import dtype_name
from vbtrain.engine.step import Step
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.preflight.trials import Trials

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

WATCHED = range(20, 30)  # the steps that are timed, after the run has warmed up
# The GPU is waiting for Python if its work ends this soon after the last launch, as a share of a micro-batch's time.
_IDLE = 0.05


class Utilisation(BuiltinCallback):
    """This callback sets the run's peak speed, from which the MFU follows, and detects a launch-bound GPU."""

    def __init__(self, run: RunState, trials: Trials) -> None:
        self._run = run
        self._trials = trials
        self._steps = 0
        self._backlogs: list[float] = []

    def on_start(self, trainer: "Trainer") -> None:
        engine = trainer.engine
        peak_flops = None if dtype_name(engine.options.precision) == "fp32" else engine.state.device.peak_flops
        # The FLOPs are counted on at most two samples, so all samples must have the same length.
        same_length = getattr(trainer.train, "packed", False) or not hasattr(trainer.train, "lengths")
        if peak_flops and self._trials.examples is trainer.train and same_length and not self._trials.sharded:
            counter = FlopCounterMode(display=False)
            with suppress(Exception):  # a real error is raised again by the first step
                with torch.compiler.set_stance("force_eager"), counter:
                    self._trials.forward_and_backward(min(2, engine.options.micro))
                gpus_per_worker = len(set(engine.state.group.accelerators)) / engine.workers or 1
                self._run.peak_speed = (
                    peak_flops * gpus_per_worker * min(2, engine.options.micro) / counter.get_total_flops()
                )

    @contextmanager
    def around_step(self, trainer: "Trainer", step: Step) -> Iterator[None]:
        state = trainer.engine.state
        self._steps += 1
        compute_before = state.stopwatch.phases["compute"]
        yield
        if self._steps in WATCHED and len(step) and state.device.graphs and not trainer.options.graphs:
            started = time.perf_counter()
            state.device.synchronize()
            launch_seconds = (state.stopwatch.phases["compute"] - compute_before) / len(step)
            self._backlogs.append((time.perf_counter() - started) / max(launch_seconds, 1e-9))
            if len(self._backlogs) == len(WATCHED) and statistics.median(self._backlogs) < _IDLE:
                log.info("The GPU mostly waits for Python to launch its work. Try `graphs: true`, or a larger `micro`.")
