"""Send a run's metrics to Weights & Biases."""

import multiprocessing
import os
import secrets
import sys
from collections.abc import Sequence

from vbtrain.redaction import scrub
from vbtrain.trainer.trackers.base import AXES, Row, TrackedRun, WandbOptions, numbers


class Wandb:
    """This tracker logs to a W&B run of its own, apart from any that the user's script has started."""

    buffers = True

    def __init__(self, options: WandbOptions) -> None:
        self._options = options

    def start(self, run: TrackedRun) -> str:
        import wandb

        folder = os.path.realpath(run.folder)  # wandb's service process cannot use our /proc/self/fd path
        secret_in_command = any(scrub(word) != word for word in sys.argv)  # wandb's metadata has the command line
        new_id = secrets.token_hex(4) if wandb.run else None  # WANDB_RUN_ID may name the script's own run
        self._run = wandb.init(
            **self._options.model_dump(exclude={"name"}),
            name=self._options.name or os.path.basename(folder),
            id=run.id or new_id,
            reinit="create_new",  # a run that the script has started is left alone
            resume="allow",
            dir=folder,
            config=dict(run.config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=secret_in_command),
        )
        # wandb's built-in step cannot decrease, but ours does after a crash, so it is logged as a metric.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(numbers(row) | {axis: row[axis] for axis in AXES if axis in row})

    def close(self, failed: bool) -> None:
        import wandb

        self._run.finish(int(failed))
        # wandb ends its service process in an `atexit` hook, which a forked worker never runs.
        if multiprocessing.parent_process() and not wandb.setup().most_recent_active_run:
            wandb.teardown()
