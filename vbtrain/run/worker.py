"""Run one worker, from claiming the run folder to returning the summary."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from vbtrain import yamlfile
from vbtrain.backends import Backend
from vbtrain.checkpoint.memory import MemoryCheckpoint
from vbtrain.checkpoint.migrate import features_with_changed_numerics
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.stored import StoredRun
from vbtrain.comm.group import WorkerGroup
from vbtrain.config.schedule import make_schedule_config
from vbtrain.config.schema import Config
from vbtrain.devices import device_for
from vbtrain.devices.base import HOST, Device
from vbtrain.devices.cudnn import kernel_search
from vbtrain.engine.engine import Engine
from vbtrain.errors import InputError, OptionError, differences
from vbtrain.fields import default
from vbtrain.names import matching
from vbtrain.params.watch import named_parameters
from vbtrain.run.callbacks import ReportToLauncher, WeightHashes
from vbtrain.run.check_config import count_gpus, make_backend, thread_count
from vbtrain.run.experiment import require_same_experiment
from vbtrain.run.extras import build_callbacks, build_metrics
from vbtrain.run.job import Emit, Job, with_trace
from vbtrain.run.kept_task import KeptTask
from vbtrain.run.meeting import Meeting
from vbtrain.run.optimizers import arguments_of, build_optimizers, choice_of, optimizer_class
from vbtrain.run.show import log_first_sample
from vbtrain.run.task import Task
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.skips import Skips
from vbtrain.schedule.timeline import Start
from vbtrain.sizes import Tokens, parse_size, plain_size
from vbtrain.trainer.claim import Claim, claim_folder
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.lease import LeaseRequest
from vbtrain.trainer.settings import without_source_weights
from vbtrain.trainer.trainer import Trainer
from vbtrain.version import VERSION

log = logging.getLogger(__name__)


@dataclass
class WorkerContext:
    """A worker's group and local rank, and its connection to the launcher."""

    group: WorkerGroup
    local_rank: int
    local_size: int
    emit: Emit
    beat: Callable[[], None]  # sends the launcher a heartbeat
    restarted: bool = False  # it replaces workers that had begun this run
    claimed: bool = False  # it replaces workers that had at least claimed the folder
    prepare_backend: Callable[[Backend, RunFolder], None] | None = None
    watched: bool = False  # the launcher ends workers that make no progress, and knows a hang from a suspension
    meeting: Meeting | None = None  # if the launcher gives this worker one group after another, in place of `group`
    report_step: Callable[[int], None] = lambda step: None  # tells the launcher that this step has committed
    nodes: Sequence[str] = ()  # the names of the group's elastic nodes


def run_worker(job: Job, context: WorkerContext) -> tuple[dict[str, Any], int | None]:
    """Train the job in the context's group. Return the summary, and the signal that stopped the run if one did."""
    if any(version != VERSION for version in context.group.gather(VERSION)):
        raise InputError(f"Not all nodes have vbtrain {VERSION}, as this one does. Install the same on every node.")
    flags = context.group.gather([context.restarted, context.claimed])
    restarted = any(was_restarted for was_restarted, _ in flags)
    claimed = any(has_claimed for _, has_claimed in flags)
    request = LeaseRequest(reclaims=claimed or restarted)
    claim = claim_folder(job.output, context.group, restarted or job.checkpoint or job.resume, restarted, request)
    try:
        context.emit("claimed", None)
        return train(job, context, claim, KeptTask())
    finally:
        claim.folder.release()


def train(job: Job, context: WorkerContext, claim: Claim, kept: KeptTask) -> tuple[dict[str, Any], int | None]:
    """Build an engine and a Trainer for one group of workers, and train from the claim's checkpoint."""
    torch.set_num_threads(thread_count(job.config, context.local_size))
    try:
        config_file = os.path.abspath(job.config_file) if job.config_file else None
        claim = replace(claim, code=kept.code(job), config_file=config_file)
        if claim.checkpoint and not claim.restarted:
            require_same_experiment(job, StoredRun.of(claim.checkpoint), claim.code)
        job = with_trace(job, claim.checkpoint)
        task, engine, job = build_engine(job, context, claim, kept)
        if job.config.data.name == "chat" and context.group.rank == 0 and not claim.restarted:
            log_first_sample(job.config, task.train)
        engine.state.steering.launch_wins = job.from_checkpoint and not claim.restarted
        with ExitStack() as cleanup:
            cleanup.callback(engine.state.close, release=False)  # nobody needs the optimizer afterwards
            trainer = _build_trainer(job, context, claim, task, engine)
            return trainer.fit(), trainer.signal
    except OptionError as error:
        raise job.locations.error(error.key, error.problem) from None


def prepare(job: Job, task: Task, resumed: bool = False) -> tuple[ScheduleConfig, list[Any], list[str]]:
    """Build and check what else an engine needs. Return the schedule, the optimizers and their rules."""
    config = job.config
    locations = job.locations
    schedule_config = make_schedule_config(config, locations, job.trace, task.data_info)
    if schedule_config.in_tokens or isinstance(config.batch.micro, Tokens):
        with locations.errors_at("batch"):
            task.data_info.tokens.take(0, 1)  # raises if the data cannot be counted in tokens
    if not resumed:  # a resumed run's lengths also depend on its completed steps
        with locations.errors_at("batch"):
            lengths = schedule_config.lengths(task.data_info, Start(skips=Skips.of(config.data.skip)))
        with locations.errors_at("lr.schedule"):
            lengths.schedule.decay(0)  # try it once, as it may be the user's own
    with locations.errors_at("optimizer"):
        optimizers, rules = build_optimizers(config.optimizer, task.model, config.lr.rule)
    return schedule_config, optimizers, rules


def select_device(config: Config, local_rank: int, local_size: int = 1) -> Device:
    """Return this worker's device, after making it the current one."""
    if config.device == "xla":
        from vbtrain.devices.xla import start_runtime

        return device_for(start_runtime(local_rank, local_size))
    gpus = count_gpus(config)
    device = device_for(torch.device("cuda", local_rank % gpus) if gpus else HOST)
    device.activate(deterministic=config.exact)
    if gpus and not config.exact:
        kernel_search.start()
    return device


def build_engine(
    job: Job, context: WorkerContext, claim: Claim | None = None, kept: KeptTask | None = None
) -> tuple[Task, Engine, Job]:
    """Build the task and the engine. Also return the job, with the defaults that were resolved filled in."""
    checkpoint = claim.checkpoint if claim else None
    config = job.config
    kept = kept or KeptTask()
    device = select_device(config, context.local_rank, context.local_size)
    place = (context.group.rank, context.group.size)
    task = kept.take(job, device, place, from_memory=isinstance(checkpoint, MemoryCheckpoint))
    schedule_config, optimizers, rules = prepare(job, task, resumed=bool(checkpoint))
    if claim:
        config = _with_replicas(config, claim, context.group.size)
    saved_micro = Reader(checkpoint).state["micro_choice"] if checkpoint else None
    if saved_micro and _is_recorded_choice(job, saved_micro):
        config = config.model_copy(deep=True)
        config.batch.micro = default("auto")
    backend = make_backend(config, context.nodes)
    if context.prepare_backend and claim:
        context.prepare_backend(backend, claim.folder)
    options: dict[str, Any] = vars(config.engine_options()) | {"rule": rules}
    if config.model.shards != 1:
        options |= {"device": task.device.torch_device, "frozen_dtype": config.model.frozen_dtype}
    engine = Engine(task.model, optimizers, schedule_config.batches, backend=backend, group=context.group, **options)
    engine.state.base = kept.base = kept.base or engine.state.base
    engine.state.optimizers.main_groups = [
        number for number, group in enumerate(engine.state.optimizers.groups) if _follows_lr(config, task.model, group)
    ]
    # Defaults that come from the trace, torch or the machine are recorded, so that a resume keeps them.
    filled = config.model_copy(deep=True)
    filled.workers = context.local_size
    if not engine.options.micro_is_auto:
        filled.batch.micro = engine.options.micro
    elif saved_micro:
        filled.batch.micro = parse_size(saved_micro["size"])
    filled.data.shuffle &= task.data_info.size is not None
    saved = checkpoint.run.get("config") if checkpoint else None
    # If the saved config leaves the reference batch open, the run's saved state has it.
    reference_left_open = saved and saved["lr"]["reference_batch"] is None
    if not (config.batch.per_worker or config.batch.given or reference_left_open):
        filled.lr.reference_batch = schedule_config.reference
    first_is_main = type(optimizers[0]) is optimizer_class(config.optimizer.name)
    if first_is_main and not any(group.name for group in config.optimizer.groups):
        filled.optimizer.lr = config.optimizer.lr or getattr(optimizers[0], "defaults", {}).get("lr")
    if config.exact:
        filled.threads = torch.get_num_threads()
        # Otherwise a single worker, in an audit or a resume, might choose channels-last and compute other bits.
        if config.model.shards != 1:
            filled.model.channels_last = False
    return task, engine, replace(job, config=filled)


def _is_recorded_choice(job: Job, choice: dict[str, Any]) -> bool:
    """Return whether the job's `batch.micro` is only the record of what `auto` chose, and no wish of the user's."""
    is_overridden = any(re.search(r"\bmicro\s*[=:]", text) for text in job.locations.overrides.values())
    is_same = plain_size(job.config.batch.micro) == choice["size"]
    return job.from_checkpoint and is_same and not is_overridden and choice["reason"] != "earlier version"


def _with_replicas(config: Config, claim: Claim, workers: int) -> Config:
    """Return the config with DiLoCo's number of replicas filled in.

    It defaults to the number of workers of the run's first launch, even if that launch ended before it had saved.
    """
    if config.sync.backend != "all-reduce" or not config.sync.diloco or config.sync.diloco.replicas:
        return config
    config = config.model_copy(deep=True)
    saved_replicas = None
    with suppress(OSError, InputError, KeyError, TypeError):
        if claim.checkpoint:
            saved = claim.checkpoint.run["config"]
        else:
            saved = yamlfile.parse(claim.folder.config.read_text(), "")[0]
        saved_replicas = saved["sync"]["diloco"]["replicas"]
    if not saved_replicas:
        log.info(f"DiLoCo has {workers} replica(s), as many as workers. The result depends on `sync.diloco.replicas`.")
    config.sync.diloco.replicas = saved_replicas or workers  # type: ignore[union-attr]
    return config


def _follows_lr(config: Config, model: torch.nn.Module, group: dict[str, Any]) -> bool:
    """Return whether a parameter group uses `optimizer.lr`, and has no rate of its own."""
    section = config.optimizer
    parameters = named_parameters(model)
    name = next((name for name, parameter in parameters.items() if parameter is group["params"][0]), "")
    matches = (candidate for candidate in section.groups if name in matching(parameters, candidate.match, "groups"))
    config_group = next(matches, None)
    if config_group is None:
        return True
    return choice_of(section, config_group, config.lr.rule).inherits and "lr" not in arguments_of(config_group)


def step_options(config: Config, task: Task) -> dict[str, Any]:
    """Return the Trainer's options that control how steps are taken."""
    built_in = ":" not in config.model.name and config.model.name != "causal-lm" and config.loss == "cross-entropy"
    graphs = config.graphs
    if graphs == "auto":
        graphs = built_in and bool(task.device.graphs) and config.model.shards == 1
    return {
        **{name: getattr(config.data, name) for name in ("shuffle", "epoch_end", "loaders", "skip")},
        "collate": task.collate,
        "weights": task.weights,
        "shared": not task.own_streams,
        "compile": config.compile,
        "graphs": graphs,
        "overlap_forward": not config.compile,
    }


def trainer_options(job: Job, task: Task) -> dict[str, Any]:
    """Return all options of the Trainer that runs a job."""
    config = job.config
    return {
        **step_options(config, task),
        **{name: getattr(config, name) for name in ("max_loss", "checkpoint", "eval")},
        **{name: getattr(config.log, name) for name in ("tensorboard", "wandb", "mlflow")},
        "metrics": build_metrics(config, job.locations),
        "stop_after": job.stop_after,
        "config": config.to_plain(),
    }


def _build_trainer(job: Job, context: WorkerContext, claim: Claim, task: Task, engine: Engine) -> Trainer:
    """Build the Trainer, and warn if a resumed run's result may differ from that of an uninterrupted one."""
    config = job.config
    plain = job.config.to_plain()
    is_regrouped = claim.handover and claim.handover.carryover
    stored = StoredRun.of(claim.checkpoint) if claim.checkpoint and not is_regrouped else None
    before = stored.settings() if stored else None
    if before:
        changed = differences(_settings_outside_engine(before), _settings_outside_engine(plain), "before", "now")
        if changed:
            log.warning(f"The result may differ from that of an unbroken run: {changed}.")
    if stored and stored.is_of_first_version:
        features = features_with_changed_numerics(plain)
        if features:
            log.warning(f"Version 0.1.0 began this run, and {features} may give other bits now. See CHANGELOG.md.")
    reporter = ReportToLauncher(config, context.emit, context.beat, context.report_step, context.watched)
    callbacks = [reporter, *build_callbacks(config, job.locations), *([WeightHashes()] if job.record_hashes else [])]
    trainer = Trainer(engine, task.loss, task.train, task.val, claim, callbacks=callbacks, **trainer_options(job, task))
    trainer.stream_examples = None if task.data_info.size else task.examples
    trainer.elastic_nodes = job.elastic
    return trainer


def _settings_outside_engine(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that affect the result but that the engine does not know, and so cannot compare."""
    config = without_source_weights(config)
    return {
        "loss": config["loss"],
        "compile": config["compile"],
        "optimizer.no_decay": config["optimizer"]["no_decay"],
        **{f"{section}.{key}": config[section][key] for section in ("model", "data") for key in ("name", "args")},
    }
