"""Writes the logs of the run folder."""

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
from vbtrain.trainer.callbacks.checkpoint import changes_are_saved
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.folder import RunFolder, describe_change, read_summary
from vbtrain.trainer.goodput import work_lost_by_restart
from vbtrain.trainer.logs import read_rows, warn_on_write_error
from vbtrain.trainer.settings import changes_evaluation
from vbtrain.version import VERSION

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

_TRAFFIC_SECONDS = 5.0
_SCRIPT_CONFIG_HEADER = (
    "# What this run's result depends on. A script trained it, so `vbtrain run` cannot take this file.\n"
)


class Logger(BuiltinCallback):
    """Writes the run's logs, config.yaml and history.json. Only the first worker has this callback."""

    def __init__(self, run: RunState, claim: Claim) -> None:
        self._run = run
        self._folder = claim.folder
        self._restarted = claim.restarted
        self._held_rows = claim.handover.carryover.get("rows", []) if claim.handover else []
        self._stragglers: set[str] = set()
        self._members: list[str] | None = None
        self._traffic_logged_at = 0.0

    def on_start(self, trainer: "Trainer") -> None:
        """Open the logs at the current step, write the config, and log how this launch began."""
        engine = trainer.engine
        folder = self._folder
        resumed = engine.state.loaded
        checkpoints = resumed.folder.resolve().parent if resumed else Path()
        origin = RunFolder(checkpoints.parent) if checkpoints.name == "checkpoints" else None
        # No work counts as lost when the user goes back to an older checkpoint, or resumes after a clean stop.
        crashed = folder.metrics.exists() and read_summary(folder).get("status", "failed") == "failed"
        from_newest = not resumed or max(list_steps(folder.checkpoints), default=0) <= engine.step or self._restarted
        seconds = engine.state.stopwatch.seconds
        lost = {}
        if self._restarted or (crashed and from_newest):
            lost = work_lost_by_restart(folder, engine.step, seconds, self._restarted)
        if self._held_rows:
            with warn_on_write_error(folder.metrics):
                folder.logs.append_missing(folder.metrics, self._held_rows)
        evaluated = self._run.last_eval.get("step") == engine.step
        folder.open(engine.step, evaluated, origin, engine.progress.config.in_tokens)
        if trainer.ending:
            log.info(f"The run is already at step {engine.step:,}, and has no step to take.")
        saved = StoredRun.of(resumed).settings() if resumed else None
        # If this launch takes no step and does not change the evaluation, its settings are not recorded.
        idle = trainer.ending and saved and self._run.config and not changes_evaluation(saved, self._run.config)
        self._write_config(trainer, saved if idle else self._run.config)
        if self._restarted:
            kind = "restart"
            lost["from_memory"] = self._run.is_regrouped
        elif resumed:
            kind = "resume"
        else:
            kind = "start"
        names = [member["name"] for member in engine.state.membership.members()]
        nodes = {"nodes": names} if names else {}
        folder.logs.log_event(kind, engine.step, workers=engine.workers, **lost, **nodes)
        self._log_batches(trainer)
        self._logged_change_ids = {row.get("id") for row in read_rows(folder.events)}
        self._last_history: object = None

    def _write_config(self, trainer: "Trainer", config: dict[str, Any] | None) -> None:
        """Write config.yaml. A run without a config records the engine's settings there instead."""
        if config:
            text = yamlfile.dump(config)
        else:
            text = _SCRIPT_CONFIG_HEADER + yamlfile.dump(trainer.engine.state.settings())
        self._folder.write(self._folder.config, text)

    def _log_batches(self, trainer: "Trainer") -> None:
        progress = trainer.engine.progress
        self._folder.logs.log_batches(progress.estimated_steps, progress.step, progress.batch_of)

    def between_steps(self, trainer: "Trainer") -> None:
        """Log new live changes, and update history.json, which an audit reads."""
        state = trainer.engine.state
        changes = state.steering.log
        schedules = state.progress.schedules
        strategy_history = state.strategy.history
        curriculum = state.progress.curriculum.record()
        latest = (changes[-1:], schedules[-1:], strategy_history, curriculum)
        if self._last_history == latest:
            return
        new_changes = [change for change in changes if "id" in change and change["id"] not in self._logged_change_ids]
        if new_changes and not changes_are_saved(trainer, self._run):
            return  # log a change only once a checkpoint holds it, so that a crash cannot undo it
        self._last_history = latest
        if new_changes:
            self._write_config(trainer, self._run.config)
        for change in new_changes:
            self._logged_change_ids.add(change["id"])
            self._folder.logs.log_event("change", change["step"], id=change["id"], set=change["after"])
            log.info(f"Changed after step {change['step']:,}: {describe_change(change['after'])}.")
        if self._run.config and schedules and (state.options.exact or self._folder.history.exists()):
            history: dict[str, Any] = {
                "config": self._run.config,
                "environment": state.run_settings.environment,
                "strategy": strategy_history,
            }
            history |= self._run.launch | {"vbtrain": VERSION}
            history |= {"changes": changes, "schedules": schedules, "curriculum": curriculum}
            self._folder.write(self._folder.history, json.dumps(history))

    def on_rewind(self, trainer: "Trainer") -> None:
        engine = trainer.engine
        self._folder.logs.close()
        evaluated = self._run.last_eval.get("step") == engine.step
        self._folder.open(engine.step, evaluated, None, engine.progress.config.in_tokens)
        self._folder.logs.log_event("rewind", engine.step)
        self._write_config(trainer, self._run.config)
        self._log_batches(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        self._log_batches(trainer)  # a swarm may have brought this peer to the end without a step

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        """Append a row to the metrics. A swarm's members are logged as an event instead, and only when they change."""
        if "members" in row:
            row = dict(row)
            members = list(row.pop("members"))
            if members != self._members:
                self._members = members
                self._folder.logs.log_event("members", row["step"], members=members)
        self._folder.logs.log_row(row)

    def _name_stragglers(self, trainer: "Trainer") -> None:
        for member in trainer.engine.state.membership.members():
            name = member["name"]
            if member["straggler"] and name not in self._stragglers:
                self._stragglers.add(name)
                speed = member["samples_per_second"]
                self._folder.logs.log_event("straggler", trainer.engine.step, name=name, samples_per_second=speed)
                log.warning(f"{name} is a straggler, at {speed:,g} samples a second. It gets a smaller share.")

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        if not steps:
            return
        progress = trainer.engine.progress
        self._log_batches(trainer)
        self._name_stragglers(trainer)
        # Traffic is logged as an event because it depends on the number of workers, and the metrics must not.
        if time.monotonic() - self._traffic_logged_at > _TRAFFIC_SECONDS or progress.finished:
            self._traffic_logged_at = time.monotonic()
            self._folder.logs.log_event("traffic", progress.step, bytes_sent=trainer.engine.state.group.traffic.bytes)
