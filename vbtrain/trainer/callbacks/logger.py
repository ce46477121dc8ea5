"""The logs of the run folder. Only the first worker has this callback."""

import json
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vbtrain import yamlfile
from vbtrain.checkpoint.manifest import list_steps
from vbtrain.checkpoint.stored import StoredRun
from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.step import Report
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.folder import RunFolder, describe_change, read_summary
from vbtrain.trainer.goodput import loss_by_restart
from vbtrain.trainer.logs import read_rows
from vbtrain.trainer.settings import changes_evaluation
from vbtrain.version import VERSION

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

_TRAFFIC_SECONDS = 5.0
_RECORD = "# What this run's result depends on. A script trained it, so `vbtrain run` cannot take this file.\n"


class Logger(BuiltinCallback):
    def __init__(self, run: RunState, claim: Claim) -> None:
        self._run, self._folder, self._restarted = run, claim.folder, claim.restarted
        self._members: list[str] | None = None
        self._metered_at = 0.0

    def on_start(self, trainer: "Trainer") -> None:
        engine, folder, resumed = trainer.engine, self._folder, trainer.engine.state.loaded
        home = resumed.folder.resolve().parent if resumed else Path()
        origin = RunFolder(home.parent) if home.name == "checkpoints" else None
        # Going back to a named checkpoint, or on from a clean stop, loses nothing.
        crashed = folder.metrics.exists() and read_summary(folder).get("status", "failed") == "failed"
        newest = not resumed or max(list_steps(folder.checkpoints), default=0) <= engine.step or self._restarted
        seconds = engine.state.stopwatch.seconds
        lost = (
            loss_by_restart(folder, engine.step, seconds, self._restarted)
            if self._restarted or (crashed and newest)
            else {}
        )
        folder.open(
            engine.step, self._run.last_eval.get("step") == engine.step, origin, engine.progress.config.in_tokens
        )
        if trainer.ending:
            log.info(f"The run is already at step {engine.step:,}, and has no step to take.")
        saved = StoredRun.of(resumed).settings() if resumed else None
        idle = trainer.ending and saved and self._run.config and not changes_evaluation(saved, self._run.config)
        self._write_config(trainer, saved if idle else self._run.config)  # settings that took no step leave no mark
        kind = "restart" if self._restarted else "resume" if resumed else "start"
        folder.log_event(kind, engine.step, workers=engine.workers, **lost)
        self._log_batches(trainer)
        self._told = {row.get("id") for row in read_rows(folder.events)}
        self._recorded: object = None

    def _write_config(self, trainer: "Trainer", config: dict[str, Any] | None) -> None:
        text = yamlfile.dump(config) if config else _RECORD + yamlfile.dump(trainer.engine.state.settings())
        self._folder.write(self._folder.config, text)

    def _log_batches(self, trainer: "Trainer") -> None:
        progress = trainer.engine.progress
        self._folder.log_batches(progress.guessed, progress.step, progress.batch_of)

    def between_steps(self, trainer: "Trainer") -> None:
        state = trainer.engine.state
        changes, schedules = state.steering.log, state.progress.schedules
        if self._recorded == (now := (changes[-1:], schedules[-1:], state.strategy.history())):
            return
        self._recorded = now
        if fresh := [change for change in changes if "id" in change and change["id"] not in self._told]:
            state.writer.wait()  # a change is a fact once a checkpoint holds it
            self._write_config(trainer, self._run.config)
        for change in fresh:
            self._told.add(change["id"])
            self._folder.log_event("change", change["step"], id=change["id"], set=change["after"])
            log.info(f"Changed after step {change['step']:,}: {describe_change(change['after'])}.")
        if self._run.config and schedules and (state.options.exact or self._folder.history.exists()):
            facts: dict[str, Any] = {
                "config": self._run.config,
                "environment": state.fingerprint.environment,
                "strategy": now[2],
            }
            facts |= self._run.launch | {"vbtrain": VERSION}
            self._folder.write(self._folder.history, json.dumps(facts | {"changes": changes, "schedules": schedules}))

    def on_rewind(self, trainer: "Trainer") -> None:
        engine = trainer.engine
        self._folder.close_logs()
        evaluated = self._run.last_eval.get("step") == engine.step
        self._folder.open(engine.step, evaluated, None, engine.progress.config.in_tokens)
        self._folder.log_event("rewind", engine.step)
        self._write_config(trainer, self._run.config)
        self._log_batches(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        self._log_batches(trainer)  # a swarm may have brought this peer to the end without a step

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
        self._log_batches(trainer)
        # Traffic differs with the workers, so it stays out of the metrics, which do not.
        if time.monotonic() - self._metered_at > _TRAFFIC_SECONDS or progress.finished:
            self._metered_at = time.monotonic()
            self._folder.log_event("traffic", progress.step, bytes_sent=trainer.engine.state.group.traffic.bytes)
