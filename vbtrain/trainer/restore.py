"""Resumes a run from a checkpoint, and records how the settings differ from those that wrote it."""

import logging
from typing import TYPE_CHECKING, Any

from vbtrain.checkpoint.memory import MemoryCheckpoint
from vbtrain.checkpoint.migrate import recover_batch_history
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.stored import StoredRun, anchor_of
from vbtrain.engine.state import TrainingState
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.redaction import hide_secrets
from vbtrain.strategies.base import HISTORY
from vbtrain.trainer.callback import RunState
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.folder import RunFolder, describe_change
from vbtrain.trainer.logs import read_rows
from vbtrain.trainer.loss_watch import LossWatch
from vbtrain.trainer.preflight.findings import Findings
from vbtrain.trainer.settings import changed_files, changed_keys, changes_evaluation, flattened, with_values

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


def restore(trainer: "Trainer", claim: Claim | None) -> RunState:
    """Load the claim's checkpoint, if it has one, and return the run state to continue with. All workers call this."""
    state = trainer.engine.state
    options = trainer.options
    state.steering.set_intervals({"eval.every": options.eval.every, "checkpoint.every": options.checkpoint.every})
    state.steering.set_data(trainer.train, options.skip)
    if state.loaded and state.loaded.step != state.step:  # the engine has trained since it loaded that checkpoint
        state.loaded = None
    if claim and claim.checkpoint:
        checkpoint = claim.checkpoint
        if state.step not in (0, checkpoint.step):
            log.warning(f"The engine was at step {state.step:,}, and goes on from {checkpoint.folder} instead.")
        state.weights.buffers.add_rules(checkpoint.run.get("buffer_rules", {}))  # for the replicas that a load makes
        state.load(checkpoint, hyperparameters=state.scheduler is not None or isinstance(checkpoint, MemoryCheckpoint))
    saved = state.loaded.run if state.loaded else {}
    same_run = bool(claim and claim.checkpoint) and trainer.options.resume is True
    restored = RunState(
        last_eval=saved.get("last_eval", {}),
        findings=Findings(buffer_rules=saved.get("buffer_rules", {})),
        eval_due=saved.get("eval_due", False),
        stream_ended=same_run and saved.get("stream_ended", False),
    )
    restored.config = current_config(trainer)
    restored.save_due = state.steering.overruled
    if state.loaded and state.progress.history.steps != state.step:
        origin = RunFolder(state.loaded.folder.resolve().parent.parent)
        rows = read_rows(origin.metrics) if state.group.rank == 0 else ()
        recover_batch_history(state.progress, state.loaded, rows, state.group.gather)
    if state.steering.live and options.config and restored.config != options.config and not (claim and claim.restarted):
        live = describe_change({key: change["config"] for key, change in state.steering.live.items()})
        log.info(f"Live changes still hold: {live}. To undo one, give the key to `vbtrain resume`.")
    restored.loss_watch = LossWatch(**saved.get("loss_watch", {"good_step": state.step}))
    stored = StoredRun.of(state.loaded) if state.loaded else None
    if claim and restored.config:
        restored.launch = _launch_record(claim, stored)
    if claim and claim.handover and claim.handover.carryover:  # the nodes have been checked to have the same settings
        _take_over(restored, claim, claim.handover.carryover, state.step)
    elif stored and stored.config() and restored.config:
        _record_changes(state, stored, restored, claim.code if claim else {})
    return restored


def _take_over(run: RunState, claim: Claim, carryover: dict[str, Any], step: int) -> None:
    """Go on where an earlier group of workers stopped. A checkpoint that it could not finish is made up for now."""
    run.load_carryover(carryover)
    run.save_due |= run.save_wanted_at > claim.newest_step
    if run.permanent_wanted_at > claim.newest_step:
        run.permanent_wanted_at = step


def rewind(run: RunState, step: int) -> None:
    """Discard what the run state records about the steps after `step`."""
    if run.last_eval.get("step", 0) > step:
        run.last_eval = {}
    run.eval_due = run.stream_ended = run.diverging = False
    run.loss_watch = run.loss_watch.restarted(step)


def _launch_record(claim: Claim, stored: StoredRun | None) -> dict[str, Any]:
    """Return what checkpoints record about this launch: the folder, the config file and the hashes of the code."""
    earlier_file = stored.relocated(stored.record.get("config_file")) if stored else None
    return {
        "folder": str(anchor_of(claim.folder.path)),
        "config_file": claim.config_file or earlier_file,
        "code": [list(item) for item in claim.code.items()],
    }


def _record_changes(state: TrainingState, stored: StoredRun, run: RunState, code: dict[str, str]) -> None:
    """Add to the log of changes how this launch's settings and code differ from the checkpoint's."""
    assert run.config and state.loaded
    changes = stored.relocated(stored.as_written(state.steering.log))
    state.steering.log = [change | {"before": hide_secrets(change["before"])} for change in changes]
    state.progress.schedules = stored.relocated(state.progress.schedules)
    before = stored.settings()
    keys = changed_keys(before, run.config)
    edited = changed_files(stored.code(), code)
    if keys or edited or stored.is_of_first_version:
        old = flattened(before)
        change: dict[str, Any] = {"step": state.step, "before": {key: old[key] for key in keys}}
        if not state.strategy.history:
            earlier_history = Reader(state.loaded).state.get(HISTORY)
            if earlier_history:
                change["strategy"] = earlier_history  # an audit of the earlier steps needs it
        if stored.is_of_first_version:
            change["version_before"] = "0.1.0"
        if edited:
            change["code"] = [[path, stored.code()[path]] for path in edited]
            log.warning(
                f"The code has changed since the checkpoint, so the result may differ from that of an unbroken run: "
                f"{', '.join(edited)}."
            )
        state.steering.log.append(change)
    run.save_due |= any(key.startswith("data.") for key in keys if key != "data.loaders")  # `show` reads checkpoints
    if edited or changes_evaluation(before, run.config):
        run.last_eval = {}
        run.save_due = True
        if not run.loss_watch.is_high:  # an edit must not clear a blow-up that is under way
            run.loss_watch = run.loss_watch.restarted(run.loss_watch.good_step)


def current_config(trainer: "Trainer") -> dict[str, Any] | None:
    """Return the Trainer's config with the live changes applied, or None if it has no config."""
    config = trainer.options.config
    steering = trainer.engine.state.steering
    live = {key: change["config"] for key, change in steering.live.items()}
    if config and "batch" in live:  # the launch, not a live change, decides how a batch is split
        live["batch"] = live["batch"] | {
            key: config["batch"][key] for key in MICRO_BATCH_KEYS if key in config["batch"]
        }
    return config and with_values(config, live)
