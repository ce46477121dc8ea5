"""Going on from a checkpoint, and noting how the settings differ from those that wrote it."""

import logging
from typing import TYPE_CHECKING, Any

from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.comm.group import WorkerGroup
from vbtrain.engine.options import CUT_KEYS
from vbtrain.schedule.past import Past
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.trace import Trace
from vbtrain.strategies.base import HISTORY
from vbtrain.trainer.callback import RunState
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.folder import TRACE_TENSOR, RunFolder, describe_change
from vbtrain.trainer.logs import read_rows
from vbtrain.trainer.settings import changed_keys, changes_evaluation, flattened, with_values

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


def restore(trainer: "Trainer", claim: Claim | None) -> RunState:
    state, options = trainer.engine.state, trainer.options
    state.steering.set_intervals({"eval.every": options.eval.every, "checkpoint.every": options.checkpoint.every})
    if state.loaded and state.loaded.step != state.step:  # it has trained since
        state.loaded = None
    if claim and (checkpoint := claim.checkpoint):
        if state.step not in (0, checkpoint.step):
            log.warning(f"The engine was at step {state.step:,}, and goes on from {checkpoint.folder} instead.")
        state.load(checkpoint, hyperparameters=state.scheduler is not None)
    run = state.loaded.run if state.loaded else {}
    same_run = bool(claim and claim.checkpoint) and trainer.options.resume is True
    restored = RunState(
        run.get("last_eval", {}), run.get("eval_due", False), same_run and run.get("stream_ended", False)
    )
    restored.config, restored.save_due = present_config(trainer), state.steering.overruled
    if state.loaded and state.progress.past.steps != state.step:
        recall_format_1(state.progress, state.loaded, state.group)
    if state.steering.live and options.config and restored.config != options.config:
        live = describe_change({key: change["config"] for key, change in state.steering.live.items()})
        log.info(f"Live changes still hold: {live}. To undo one, give the key to `vbtrain resume`.")
    if (before := run.get("config")) and restored.config:
        old = flattened(before)
        if keys := changed_keys(before, restored.config):
            change = {"step": state.step, "before": {key: old[key] for key in keys}}
            if state.loaded and not state.strategy.history() and (ended := Reader(state.loaded).state.get(HISTORY)):
                change["strategy"] = ended  # an audit of the earlier steps needs it
            state.steering.log.append(change)
        if changes_evaluation(before, restored.config):
            restored.last_eval, restored.save_due = {}, True
    return restored


def present_config(trainer: "Trainer") -> dict[str, Any] | None:
    config, steering = trainer.options.config, trainer.engine.state.steering
    live = {key: change["config"] for key, change in steering.live.items()}
    if config and "batch" in live:  # how a batch is cut is the launch's to say
        live["batch"] = live["batch"] | {key: config["batch"][key] for key in CUT_KEYS if key in config["batch"]}
    return config and with_values(config, live)


def recall_format_1(progress: Progress, checkpoint: Manifest, group: WorkerGroup) -> None:
    """It has no record of its batches, but the logs beside it have, or else its copy of the trace."""
    runs, rate = [], None
    if group.rank == 0:
        origin = RunFolder(checkpoint.folder.resolve().parent.parent)
        rows = [row for row in read_rows(origin.metrics) if row["kind"] == "train" and row["step"] <= progress.step]
        rate = rows[-1]["lr"] if rows else None
        if not progress.recall([row["batch_size"] for row in rows]) and TRACE_TENSOR in (reader := Reader(checkpoint)):
            end = checkpoint.run["config"]["batch"]["trace_end"] or "stop"
            trace = Trace(
                reader[TRACE_TENSOR].numpy(), end if "size" not in checkpoint.run["config"]["batch"] else "hold"
            )
            progress.recall(trace.first(progress.step))
        runs = progress.past.runs().tolist()
    runs, progress.last_rate = group.gather([runs, rate])[0]
    progress.past = Past(runs, progress.step)
