"""The logs of the run folder. Only the first worker has this callback."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.config import yamlfile
from vbtrain.engine.step import Report
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.folder import RunFolder

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

_TRAFFIC_SECONDS = 5.0
_RECORD = "# What this run's result depends on. A script trained it, so `vbtrain run` cannot take this file.\n"


class Logger(BuiltinCallback):
    def __init__(self, run: RunState, claim: Claim, config: dict[str, Any] | None) -> None:
        self._run, self._folder, self._restarted, self._config = run, claim.folder, claim.restarted, config
        self._members: list[str] | None = None
        self._metered_at = 0.0

    def on_start(self, trainer: "Trainer") -> None:
        engine, folder, resumed = trainer.engine, self._folder, trainer.engine.state.loaded
        home = resumed.folder.resolve().parent if resumed else Path()
        origin = RunFolder(home.parent) if home.name == "checkpoints" else None
        folder.open(engine.step, self._run.last_eval.get("step") == engine.step, origin)
        if trainer.ending:
            log.info(f"The run is already at step {engine.step:,}, and has no step to take.")
        if not (trainer.ending and folder.config.exists()):
            record = "" if self._config else _RECORD
            folder.write_config(record + yamlfile.dump(self._config or engine.state.settings()))
        kind = "restart" if self._restarted else "resume" if resumed else "start"
        folder.log_event(kind, engine.step, workers=engine.workers)

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if "members" in row:
            row = dict(row)
            if (members := list(row.pop("members"))) != self._members:
                self._members = members
                self._folder.log_event("members", row["step"], members=members)
        self._folder.log(row)

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        if not steps:
            return
        progress = trainer.engine.progress
        self._folder.log_batches(progress.step, progress.batch_of)
        # Traffic differs with the workers, so it stays out of the metrics, which do not.
        if time.monotonic() - self._metered_at > _TRAFFIC_SECONDS or progress.finished:
            self._metered_at = time.monotonic()
            self._folder.log_event("traffic", progress.step, bytes_sent=trainer.engine.state.group.traffic.bytes)
