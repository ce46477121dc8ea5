"""How well a run uses its GPU: the FLOPs of a sample, for the MFU, and a hint if the GPU mostly waits."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from vbtrain.dtypes import dtype_name
from vbtrain.engine.step import Step
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.rehearsal import Rehearsal

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

WATCHED = range(20, 30)  # steps, once the run is warm
_IDLE = 0.05  # a GPU that is done this soon after the last launch has been keeping up with Python


class Utilisation(BuiltinCallback):
    def __init__(self, run: RunState, train: Any, rehearsal: Rehearsal) -> None:
        self._run, self._train, self._rehearsal = run, train, rehearsal
        self._steps, self._backlogs = 0, list[float]()

    def on_start(self, trainer: "Trainer") -> None:
        engine = trainer.engine
        peak = engine.state.device.peak_flops(dtype_name(engine.options.precision))
        alike = getattr(self._train, "packed", False) or not hasattr(self._train, "lengths")  # so that two tell of all
        if peak and self._train is not None and alike and not engine.state.params.lockstep:
            counter = FlopCounterMode(display=False)
            with suppress(Exception):  # a real error comes again in the first step
                with torch.compiler.set_stance("force_eager"), counter:
                    self._rehearsal.train_on(self._train)
                share = len(set(engine.state.group.accelerators)) / engine.workers or 1  # of a GPU
                self._run.peak_speed = peak * share * min(2, engine.options.micro) / counter.get_total_flops()

    @contextmanager
    def around_step(self, trainer: "Trainer", step: Step) -> Iterator[None]:
        state, self._steps = trainer.engine.state, self._steps + 1
        before = state.stopwatch.phases["compute"]
        yield
        if self._steps in WATCHED and len(step) and state.device.has_graphs and not trainer.options.graphs:
            started = time.perf_counter()
            state.device.synchronize()
            launching = (state.stopwatch.phases["compute"] - before) / len(step)
            self._backlogs.append((time.perf_counter() - started) / max(launching, 1e-9))
            if len(self._backlogs) == len(WATCHED) and statistics.median(self._backlogs) < _IDLE:
                log.info("The GPU mostly waits for Python to launch its work. Try `graphs: true`, or a larger `micro`.")
