"""Record chosen steps with the torch profiler."""

import logging
from typing import TYPE_CHECKING

import torch

from vbtrain.engine.step import Report, Step
from vbtrain.errors import InputError
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.logs import warn_on_write_error

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_STEPS = 100


class Profile(Callback):
    """This callback profiles `steps` steps from step `first`, and writes a Chrome trace for each worker."""

    def __init__(self, first: int = 10, steps: int = 3) -> None:
        if first < 1 or not 1 <= steps <= _MOST_STEPS:
            raise InputError(f"A profile's `first` step is at least 1, and it covers 1 to {_MOST_STEPS} `steps`.")
        self._steps = range(first, first + steps)
        self._profiler: torch.profiler.profile | None = None

    def on_start(self, trainer: "Trainer") -> None:
        last = trainer.engine.progress.total_steps
        if trainer.output and last and last < self._steps.start:
            log.warning(f"The run ends at step {last:,}, before the profile would begin.")

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        if step.number in self._steps and not self._profiler:
            if not trainer.output:
                raise InputError("A profile needs a run folder. Give the Trainer an `output`.")
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._first = step.number
            self._profiler.start()

    def on_step_end(self, trainer: "Trainer", report: Report) -> None:
        if report["step"] == self._steps[-1]:
            self.on_end(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        profiler = self._profiler
        if not (trainer.output and profiler):
            return
        self.close()
        path = trainer.output / "profile" / f"steps-{self._first}-{trainer.engine.step}-rank-{trainer.engine.rank}.json"
        with warn_on_write_error(path):
            path.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))
            log.info(f"Wrote {path}, which Perfetto opens.")

    def close(self) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler:
            profiler.stop()
