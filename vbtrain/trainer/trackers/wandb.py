"""Weights & Biases."""

import os
from collections.abc import Sequence

from vbtrain.trainer.trackers.base import AXES, Row, TrackedRun, WandbOptions, numbers


class Wandb:
    buffers = True

    def __init__(self, options: WandbOptions) -> None:
        self._options = options

    def start(self, run: TrackedRun) -> str:
        import wandb

        folder = os.path.realpath(run.folder)  # its own process cannot follow ours
        self._run = wandb.init(
            **self._options.model_dump(exclude={"name"}),
            name=self._options.name or os.path.basename(folder),
            id=run.id,
            resume="allow",
            dir=folder,
            config=dict(run.config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own step may never go back, and ours does after a crash.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(numbers(row) | {axis: row[axis] for axis in AXES if axis in row})

    def close(self, failed: bool) -> None:
        import wandb

        self._run.finish(int(failed))
        wandb.teardown()
