"""One worker's run, from claiming the folder to the summary."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vbtrain.checkpoint.manifest import Manifest, newest_whole, read_manifest, read_whole
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Backend
from vbtrain.config import yamlfile
from vbtrain.config.schedule import make_schedule_config, read_configured_trace
from vbtrain.config.schema import Config
from vbtrain.engine.engine import Engine
from vbtrain.errors import InputError, differences
from vbtrain.files import write_text
from vbtrain.run.job import Emit, Job, saved_trace
from vbtrain.run.optimizers import build_optimizer
from vbtrain.run.preflight import count_gpus, engine_settings, make_backend, thread_count
from vbtrain.run.probe import probe_model
from vbtrain.run.task import Task, build_task
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.trainer.callbacks.logger import Records
from vbtrain.trainer.callbacks.signals import Stopper
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.trainer import Loop

log = logging.getLogger(__name__)


@dataclass
class WorkerContext:
    """A worker's place in its launch."""

    group: WorkerGroup
    local_rank: int
    local_size: int
    emit: Emit
    beat: Callable[[], None]
    restarted: bool = False  # it replaces workers that had begun this run
    prepare_backend: Callable[[Backend], None] | None = None
    stopper: Stopper | None = None


def run_worker(job: Job, context: WorkerContext) -> tuple[dict[str, Any], int | None]:
    """Returns the summary, and the signal that stopped the run if one did."""
    group, folder = context.group, RunFolder(job.output)
    torch.set_num_threads(thread_count(job.config, context.local_size))
    if any(group.gather(context.restarted)):
        job, context.restarted = replace(job, resume=True, checkpoint=None), True
    try:
        resumed = _claim(job, folder, context)
        if job.config.batch.trace and job.trace is None:
            job = replace(job, trace=saved_trace(resumed, job.config) if resumed else read_configured_trace(job.config))
        task, engine, job = _build(job, context)
    except BaseException:
        folder.leave_if_unused()
        raise
    try:
        return _train(job, context, folder, resumed, task, engine)
    except InputError:
        folder.leave_if_unused()
        raise
    finally:
        if context.stopper:
            context.stopper.close()
        engine.close()


def _claim(job: Job, folder: RunFolder, context: WorkerContext) -> Manifest | None:
    """The first worker locks the folder and picks the checkpoint; the others make sure that they see the same."""
    choice = None
    if context.group.rank == 0:
        token = folder.claim(patience=60 if context.restarted else 2)  # a node that was cut off lets go by itself
        if job.checkpoint:
            folder.require_free(job.resume or job.checkpoint.resolve().parent == folder.checkpoints.resolve())
            manifest: Manifest | None = read_whole(job.checkpoint)
        else:
            folder.require_free(job.resume)
            manifest = newest_whole(folder.checkpoints)
            if manifest is None and folder.model.exists():
                raise InputError(
                    f"{folder.path} has a model but no checkpoint. To train on from it, use model.weights."
                )
            if manifest is None and folder.holds_run and not context.restarted:
                log.warning(f"{folder.path} has no checkpoint yet, so the run starts again from step 0.")
        choice = [token, manifest and manifest.folder.name]
    token, name = context.group.gather(choice)[0]
    if not all(context.group.gather(folder.shows(token))):
        raise InputError(f"The nodes do not share {folder.path}. Put `output` on a file system that all of them mount.")
    return read_manifest(job.checkpoint or folder.checkpoints / name) if name else None


def prepare(
    job: Job, device: torch.device, download: bool = True
) -> tuple[Task, ScheduleConfig, torch.optim.Optimizer]:
    config, locations = job.config, job.locations
    task = build_task(config, locations, device, download)
    schedule_config = make_schedule_config(config, locations, job.trace, task.data_info)
    with locations.blame("batch"):
        schedule_config.lengths(task.data_info)
    if config.checkpoint.best and task.val is None and download:
        raise locations.error("checkpoint.best", "the data has no validation split to judge by. Remove this key.")
    in_tokens = "tokens" in (config.eval.every.unit, config.checkpoint.every.unit)
    if in_tokens and config.sync.backend == "gossip" and not task.data_info.tokens_per_sample:
        raise locations.error(
            "sync", "gossip workers do not know each other's token counts. Give intervals in samples."
        )
    probe_model(task, config, schedule_config)
    with locations.blame("optimizer"):
        return task, schedule_config, build_optimizer(config.optimizer, dict(task.model.named_parameters()))


def _build(job: Job, context: WorkerContext) -> tuple[Task, Engine, Job]:
    config, gpus = job.config, count_gpus(job.config)
    device = torch.device("cuda", context.local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    task, schedule_config, optimizer = prepare(job, device)
    if config.compile:
        _compile(task.model)
    backend = make_backend(config)
    if context.prepare_backend:
        context.prepare_backend(backend)
    engine = Engine(
        task.model,
        optimizer,
        schedule_config.batches,
        stop=str(config.stop) if config.stop else None,
        **config.lr.model_dump(),
        **vars(engine_settings(config)),
        backend=backend,
        group=context.group,
    )
    # Defaults that come from the trace, torch or the machine are written down, so that a resume keeps them.
    filled = config.model_copy(deep=True)
    filled.lr.reference_batch, filled.workers = schedule_config.reference, context.local_size
    filled.optimizer.lr = config.optimizer.lr or optimizer.defaults.get("lr")
    if config.exact:
        filled.threads = torch.get_num_threads()
    return task, engine, replace(job, config=filled)


def _compile(model: torch.nn.Module) -> None:
    """Compiling `forward` keeps the names in the state_dict, and unlike `model.compile()` works on a Sequential."""
    from torch.fx.experimental import _config as shapes

    shapes.use_duck_shape = False  # or a batch that happens to equal another dimension is tied to it
    model.forward = torch.compile(model.forward, dynamic=True)  # type: ignore[method-assign]


def _train(
    job: Job, context: WorkerContext, folder: RunFolder, resumed: Manifest | None, task: Task, engine: Engine
) -> tuple[dict[str, Any], int | None]:
    group = context.group
    if resumed:
        engine._state.load(resumed, hyperparameters=False)
        if changed := differences(_code(resumed.run["config"]), _code(job.config.to_plain()), "before", "now"):
            log.warning(f"The result may differ from that of an unbroken run: {changed}.")
    data = job.config.data
    steps = engine.steps(
        task.train, shuffle=data.shuffle, epoch_end=data.epoch_end, collate=task.collate, loaders=data.loaders
    )
    records = Records(job, engine, folder, resumed, context.emit)
    if resumed and not group.gather(folder.holds_run)[0]:  # before its logs, or a kill would leave it nothing to resume
        records.checkpoint(resumed.run["eval_due"])
        engine._writer.wait()
    if group.rank == 0:
        home = resumed.folder.resolve().parent if resumed else Path()
        origin = RunFolder(home.parent) if home.name == "checkpoints" else None
        evaluated = records.last_eval.get("step") == engine.step
        folder.open(engine.step, evaluated, origin)
        idle = engine._state.progress.finished or engine.step >= (job.stop_after or math.inf)
        if idle:
            log.info(f"The run is already at step {engine.step:,}, and has no step to take.")
        if not (idle and folder.config.exists()):
            write_text(folder.config, yamlfile.dump(job.config.to_plain()))
        kind = "restart" if context.restarted else "resume" if resumed else "start"
        folder.log_event(kind, engine.step, workers=group.size)
    context.stopper = Stopper(group)
    group.gather(None)
    context.emit("started", _headline(job.config, task, engine) | {"output": str(folder.path)})
    loop = Loop(
        job,
        task,
        engine,
        records,
        context.stopper,
        context.emit,
        context.beat,
        bool(resumed and resumed.run["eval_due"]),
    )
    return loop.run(steps), loop.signal


def _code(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that the engine knows nothing of."""
    return {
        "loss": config["loss"],
        "compile": config["compile"],
        "optimizer.no_decay": config["optimizer"]["no_decay"],
        **{f"{section}.{key}": config[section][key] for section in ("model", "data") for key in ("name", "args")},
    }


def _headline(config: Config, task: Task, engine: Engine) -> dict[str, Any]:
    return {
        "model": config.model.name,
        "data": config.data.name,
        "parameters": sum(parameter.numel() for parameter in task.model.parameters()),
        "workers": engine.workers,
        "device": task.device.type,
        "backend": config.sync.backend,
        "step": engine.step,
        "steps": engine._state.progress.lengths.steps,
    }
