"""Replay an exact run on one worker, and compare each step's fingerprint, loss and rate with those in its log."""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from vbtrain.checkpoint.manifest import Damaged, Manifest, latest_checkpoint, list_steps, read_verified
from vbtrain.checkpoint.migrate import features_with_changed_numerics, with_saved_lora_targets
from vbtrain.checkpoint.stored import StoredRun
from vbtrain.comm.group import WorkerGroup
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import make_config
from vbtrain.engine.step import Report
from vbtrain.errors import Diverged, InputError, Interrupted, differences
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.run.check_config import check_job, thread_count
from vbtrain.run.code import code_digests
from vbtrain.run.extras import build_callbacks
from vbtrain.run.job import Job
from vbtrain.run.trust import require_trust, require_trusted_schedules
from vbtrain.run.worker import WorkerContext, build_engine, step_options
from vbtrain.schedule.trace import Trace
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import last_row, read_rows, strict_json
from vbtrain.trainer.settings import Plain, changed_files, with_values
from vbtrain.trainer.trainer import Trainer

# A replay overrides these settings. It takes the batches from the log and the schedules and skips from history.json.
# The other settings here do not affect the result.
_REPLAY_SETTINGS: Plain = {
    "stop": None,
    "lr.schedule": "constant",
    "lr.warmup": 0,
    "lr.milestones": [],
    "workers": 1,
    "optimizer.shards": 1,
    "checkpoint": {},
    "eval": {},
    "log": {},
    "lr.decay": None,
    "lr.floor": 0,
    "metrics": None,
    "data.skip": [],
    "model.shards": 1,
}


@dataclass
class Verdict:
    """The result of an audit."""

    first: int  # the first and last steps that were compared
    last: int
    start: Path | None  # the checkpoint that the replay began from
    difference: dict[str, Any] | None = None  # the first step that differs, with the log's row and the replay's
    unlogged: int = 0  # steps in that range that have no row, as when a swarm took them without this peer
    machine_differences: str = ""  # how this machine differs from the run's
    changed_features: str = ""  # the features that computed other bits in the version which took these steps
    edited: list[str] = field(default_factory=list)  # the user's code files that have changed since these steps


def audit(
    folder: RunFolder,
    overrides: Sequence[str],
    first: int | None,
    last: int | None,
    on_step: Callable[[int], None],
    trust_code: bool = False,
) -> Verdict:
    """Replay a run through step `last`, from the nearest checkpoint before `first`, and compare it with its log.

    `first` and `last` default to the ends of the log. The replay stops at the first step that differs.
    """
    stored = StoredRun(_read_history(folder), folder.path.resolve())
    written = stored.as_written(dict(stored.record))
    logged = _read_log(folder)
    history = stored.relocated(written)
    first = first or min(logged)
    last = last or max(logged)
    if not min(logged) <= first <= last <= max(logged):
        raise InputError(
            f"{folder.path} has the fingerprints of steps {min(logged)} to {max(logged)}. Choose among them."
        )
    trace = _read_batches(folder, last)
    checkpoint = _nearest_checkpoint(folder, first - 1)
    begin = checkpoint.step if checkpoint else 0
    verdict = Verdict(max(begin + 1, min(logged)), last, checkpoint.folder if checkpoint else None)
    verdict.unlogged = sum(step not in logged for step in range(verdict.first, last + 1))
    jobs = [
        (_replay_job(stored, folder, config, overrides, trace, trust_code), history | {"strategy": strategy}, end)
        for config, strategy, end in _segments(written, begin, last)
    ]
    if not trust_code:
        user_schedules = [entry["kind"] for entry in written["schedules"] if ":" in entry["kind"]]
        require_trusted_schedules({kind: stored.relocated(kind) for kind in user_schedules}, str(folder.history))
    verdict.edited = _edited_files(history, begin, [job for job, _, _ in jobs])
    later_changes = (change for change in history["changes"] if change["step"] > begin)
    if stored.is_of_first_version or any(change.get("version_before") for change in later_changes):
        verdict.changed_features = features_with_changed_numerics(history["config"])
    comparison = _Comparison(logged, verdict, on_step, history["schedules"][0]["step"])
    with tempfile.TemporaryDirectory(prefix="vbtrain-audit-") as scratch:
        for job, segment_history, end in jobs:
            save_to = Path(scratch, "state") if end < last else None
            checkpoint = _replay(job, checkpoint, end, segment_history, comparison, save_to)
            if verdict.difference:
                break
    return verdict


def _edited_files(history: Plain, begin: int, jobs: Sequence[Job]) -> list[str]:
    """Return the user's code files that are no longer as they were in some step after `begin`."""
    now = {path: digest for job in jobs for path, digest in code_digests(job.config).items()}
    versions = [history, *(change for change in history["changes"] if change["step"] > begin)]
    return sorted({path for version in versions for path in changed_files(dict(version.get("code", [])), now)})


def _read_history(folder: RunFolder) -> Plain:
    if not folder.holds_run:
        raise InputError(f"{folder.path} holds no run. Name a run's `output` folder.")
    try:
        history = json.loads(folder.history.read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{folder.path} has no readable {folder.history.name}. Only a run from a config with `exact: true` can be "
            "audited."
        ) from None
    return history


def _read_log(folder: RunFolder) -> dict[int, Plain]:
    """Return the logged fingerprint, loss and rate of each step that has a fingerprint."""
    compared = ("fingerprint", "loss", "lr")
    rows = (row for row in read_rows(folder.metrics) if row["kind"] == "train" and "fingerprint" in row)
    logged = {row["step"]: {key: row.get(key) for key in compared} for row in rows}
    if not logged:
        raise InputError(f"{folder.metrics} has no fingerprints. Only steps under `exact: true` can be audited.")
    return logged


def _read_batches(folder: RunFolder, last: int) -> Trace:
    """Return the batch sizes of steps 1 to `last` as a trace, from the metrics and the run's trace file."""
    logged = (row for row in read_rows(folder.metrics) if row["kind"] == "train")
    sizes = {row["step"]: row.get("batch_tokens", row["batch_size"]) for row in logged}
    in_tokens = "batch_tokens" in last_row(folder.metrics, "train")
    with suppress(OSError), folder.trace.open() as file:  # it also has the steps from before a peer joined
        rows = (line.rstrip().split(",") for line in file if line.endswith("\n"))
        for step, size in (map(int, row) for row in rows if len(row) == 2 and all(map(str.isdigit, row))):
            if sizes.setdefault(step, size) != size:
                raise InputError(f"{folder.trace} and the metrics disagree on the batch of step {step}. Restore one.")
    missing = next((step for step in range(1, last + 1) if step not in sizes), None)
    if missing:
        raise InputError(
            f"Neither {folder.trace} nor the metrics have the batch of step {missing}. Restore one of them."
        )
    return Trace([sizes[step] for step in range(1, last + 1)], source=str(folder.trace), in_tokens=in_tokens)


def _nearest_checkpoint(folder: RunFolder, step: int) -> Manifest | None:
    """Return the newest undamaged checkpoint at or before `step`, or None."""
    for number, path in reversed(list_steps(folder.checkpoints).items()):
        if number <= step:
            with suppress(Damaged):
                return read_verified(path)
    return None


def _segments(history: Plain, begin: int, last: int) -> Iterator[tuple[Plain, Plain, int]]:
    """Yield each config that was in force after step `begin`, with its strategy's history and its last step.

    The configs are adapted for a replay, and consecutive segments that then have the same settings are merged.
    """
    config = history["config"]
    strategy = history.get("strategy", {})
    segments = []
    # Start from the final config, and undo the changes one by one.
    for change in reversed([{"step": 0, "before": {}}, *history["changes"]]):
        start = max(change["step"], begin)
        if start < last:
            source = {"given": True} if config["batch"].get("given") else {"trace": "trace.csv"}
            batch: Plain = source | {key: value for key, value in config["batch"].items() if key in MICRO_BATCH_KEYS}
            batch["loss_per_micro"] = True  # the steps were taken, whatever a preflight would say now
            sync = {"backend": "all-reduce", "diloco": config["sync"].get("diloco")}
            segments.append((with_values(config, _REPLAY_SETTINGS | {"batch": batch, "sync": sync}), strategy, last))
            last = start
        config = with_values(config, change["before"])
        strategy = change.get("strategy", strategy)
    for _, same_settings in itertools.groupby(reversed(segments), lambda segment: segment[:2]):
        yield list(same_settings)[-1]


def _replay_job(
    stored: StoredRun, folder: RunFolder, written: Plain, overrides: Sequence[str], trace: Trace, trust_code: bool
) -> Job:
    """Return the checked job that replays one segment, whose stored config is `written`."""
    locations = ConfigLocations(f"the config in {folder.history}")
    raw = stored.relocated(written)
    if raw["model"].get("lora"):
        newest = latest_checkpoint(folder.checkpoints, verify=False)
        if newest:
            raw = with_saved_lora_targets(raw, newest)
    config, locations = make_config(raw, overrides, locations, Path.cwd())
    if not trust_code:
        require_trust(config, written, locations)
    if not config.exact:
        raise InputError("Some of these steps were taken without `exact`. Choose --steps after a later checkpoint.")
    return check_job(Job(config, locations, folder.path, None if config.batch.given else trace), 1)


def _replay(
    job: Job, checkpoint: Manifest | None, end: int, history: Plain, comparison: "_Comparison", save_to: Path | None
) -> Manifest | None:
    """Replay one segment through step `end`, and return the checkpoint at `save_to` from which the next one resumes.

    The run also went from one config to the next by a resume. The result is None without `save_to`, or if a step
    differs.
    """
    torch.set_num_threads(thread_count(job.config, 1))
    task, engine, _ = build_engine(job, WorkerContext(WorkerGroup(), 0, 1, lambda *_: None, lambda: None))
    with ExitStack() as cleanup:
        cleanup.callback(engine.state.close, release=False)
        state = engine.state
        comparison.verdict.machine_differences = differences(
            history["environment"], state.run_settings.environment, "there", "here"
        )
        state.progress.audited_schedules = history["schedules"]
        state.progress.curriculum.audited = history.get("curriculum")
        state.steering.launch_wins = True
        state.strategy.audited_history = history["strategy"]
        if checkpoint:
            state.load(checkpoint, hyperparameters=False)
        # The user's callbacks take part, as they may change the model.
        user_callbacks = [callback.name for callback in job.config.callbacks if ":" in callback.name]
        callbacks = [*build_callbacks(job.config, job.locations, user_callbacks), comparison]
        options = step_options(job.config, task)
        trainer = Trainer(engine, task.loss, task.train, callbacks=callbacks, stop_after=end, max_loss=False, **options)
        with suppress(Diverged):  # the run diverged too, with the same fingerprints
            trainer.fit()
        if trainer.signal:
            raise Interrupted(trainer.signal)
        if save_to is None or comparison.verdict.difference:
            return None
        engine.save(save_to)
        return read_verified(save_to)


class _Comparison(Callback):
    """Compares each replayed step with the log, and stops the replay at the first difference."""

    def __init__(
        self, logged: dict[int, Plain], verdict: Verdict, on_step: Callable[[int], None], fingerprints_begin: int
    ) -> None:
        """Fingerprints start after the step `fingerprints_begin`. It is 0, unless an older release began the run."""
        self._logged = logged
        self.verdict = verdict
        self._on_step = on_step
        self._fingerprints_begin = fingerprints_begin

    def on_step_end(self, trainer: Trainer, report: Report) -> None:
        self._on_step(report["step"])
        row = self._logged.get(report["step"])
        replayed = json.loads(strict_json({key: report[key] for key in row})) if row else None
        if row and row != replayed:
            self.verdict.difference = {"step": report["step"], "logged": row, "replayed": replayed}
            trainer.request_stop()
        elif report["step"] == self._fingerprints_begin:
            trainer.engine.state.fingerprint = ""
