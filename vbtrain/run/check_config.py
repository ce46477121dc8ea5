"""Checks a job's config in the launcher, which runs none of the user's code. The preflight checks the rest."""

import importlib.util
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vbtrain.backends import AllReduce, Backend, Gossip, Swarm
from vbtrain.config.schedule import make_schedule_config
from vbtrain.config.schema import BUILT_IN_CALLBACKS, Config
from vbtrain.config.sync import AllReduceSync, GossipSync
from vbtrain.devices.placement import count_tpu_chips, find_gpus
from vbtrain.engine.checks import check_rules, find_requirements
from vbtrain.errors import RELATIVE_PATHS, InputError, OptionError, suggest
from vbtrain.membership.nodes import NodeMembership
from vbtrain.optim.kinds import check_for_replicas, check_for_sharded_model, check_optimizer
from vbtrain.options.batch import SHAPES
from vbtrain.run import optimizers
from vbtrain.run.extras import build_callbacks
from vbtrain.run.job import Job
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.trace import Trace
from vbtrain.sizes import Tokens
from vbtrain.tasks import data, models
from vbtrain.trainer.rollback.callback import check_rollback
from vbtrain.trainer.trackers.base import chosen_trackers

log = logging.getLogger(__name__)


def count_gpus(config: Config) -> int:
    return 0 if config.device in ("cpu", "xla") else find_gpus()[0]


def local_workers(config: Config) -> int:
    """Return the number of workers on this host: as configured, or else one per accelerator, or else 1."""
    from_kubeflow = os.environ.get("PET_NPROC_PER_NODE", "")  # its `numProcPerNode`, which may also be `auto`
    if not config.workers and from_kubeflow.isdecimal() and int(from_kubeflow):
        return int(from_kubeflow)
    if config.device == "xla" and not config.workers and importlib.util.find_spec("torch_xla"):
        return count_tpu_chips() or 1
    return config.workers or count_gpus(config) or 1


def thread_count(config: Config, workers_on_host: int) -> int:
    """Return the number of torch threads for each worker. `auto` shares out the cores, but means 1 in exact mode."""
    if config.threads != "auto":
        return config.threads
    return 1 if config.exact else max(1, len(os.sched_getaffinity(0)) // workers_on_host)


def make_backend(config: Config, nodes: Sequence[str] = ()) -> Backend:
    """Return the config's backend. `nodes` has the names of the group's elastic nodes, if it has any."""
    sync = config.sync
    options = sync.model_dump(exclude={"backend", "timeout", "patience"}, exclude_none=True)
    overlap = None
    if isinstance(sync, AllReduceSync):
        overlap = None if sync.overlap == "auto" else sync.overlap
        backend: Backend = AllReduce(overlap=overlap, diloco=sync.model_dump()["diloco"])
    elif isinstance(sync, GossipSync):
        backend = Gossip(**options)
    else:
        return Swarm(**options, timeout=sync.timeout.amount, patience=sync.patience.amount)
    if nodes:
        backend.membership = NodeMembership(overlap, nodes, backend.strategy.workers_hold_copies)
    return backend


def check_job(job: Job, workers: int | None) -> Job:
    """Check a job, and return it. If it resumes with shards that do not divide the workers, they become `all`.

    `workers` is the number of workers over all hosts, or None if that is not known.
    """
    config = job.config
    locations = job.locations
    _check_device(job)
    _check_names(job)
    _check_memory_format(job)
    if config.model.frozen_dtype not in ("fp32", config.precision):
        raise locations.error("model.frozen_dtype", f"this needs `precision: {config.model.frozen_dtype}` too.")
    for name in ("model", "optimizer"):
        section = getattr(config, name)
        if workers and isinstance(section.shards, int) and workers % section.shards:
            problem = f"{section.shards} shards do not divide {workers} workers"
            if not (job.resume or job.checkpoint) or (name, "shards") in locations.overrides:
                raise locations.error(f"{name}.shards", f"{problem}. Use `all`.")
            log.warning(f"{problem}, so the {name} is sharded over all.")
            config = config.model_copy(update={name: section.model_copy(update={"shards": "all"})})
            job = replace(job, config=config)
    if config.model.shards != 1:
        from vbtrain.params.fsdp.wrap import require_fsdp

        with locations.errors_at("model.shards"):
            require_fsdp()
            config.engine_options()
    _check_optimizer(job)
    # A shape is expanded only once the data is known. For these checks, any trace with the same `trace_end` will do.
    pending = config.batch.source in ("trace", *SHAPES) and job.trace is None
    in_tokens = config.batch.in_tokens or (
        config.batch.source == "trace" and isinstance(config.lr.reference_batch, Tokens)
    )
    trace = Trace([1], config.batch.trace_end or "stop", in_tokens=in_tokens) if pending else job.trace
    schedule_config = make_schedule_config(config, locations, trace, DatasetInfo())
    with locations.errors_at("exact"):
        requirements = find_requirements(config.engine_options(), schedule_config.batches, (), config.device)
    with locations.errors_at("device"):
        requirements.check_device()
    with locations.errors_at("sync"):
        backend = make_backend(config)
        backend.check(requirements, workers)
    callbacks = build_callbacks(config, locations, only=["rollback"])
    with locations.errors_at("callbacks"):
        check_rollback(callbacks, backend.strategy, backend.membership)
    return job


def _check_device(job: Job) -> None:
    if job.config.device == "xla" and not importlib.util.find_spec("torch_xla"):
        raise job.locations.error(
            "device",
            "torch_xla is not installed. Install the extra `xla`: run `pip install '.[xla]'` in a clone of vbtrain.",
        )
    if job.config.device in ("cpu", "xla") or count_gpus(job.config):
        return
    problem = find_gpus()[1]
    if job.config.device == "cuda":
        why = f" ({problem})" if problem else ""
        raise job.locations.error("device", f"this machine has no usable GPU{why}. Use `cpu` or `auto`.")
    if problem:
        log.warning(f"This machine has a GPU that torch cannot use ({problem}), so the run is on the CPU.")


def _check_memory_format(job: Job) -> None:
    config = job.config
    if config.model.channels_last is True and (config.model.shards != 1 or config.device == "xla"):
        why = "XLA's compiler chooses the layouts" if config.device == "xla" else "FSDP needs contiguous parameters"
        raise job.locations.error("model.channels_last", f"{why}. Set this to `auto`.")


def _check_names(job: Job) -> None:
    """Check that the config's models, data, functions, callbacks and trackers exist, without importing user code."""
    config = job.config
    locations = job.locations
    named = {"model.name": config.model.name, "data.name": config.data.name, "loss": config.loss}
    named |= {key: name for key, name in (("data.collate", config.data.collate), ("metrics", config.metrics)) if name}
    for key, name in named.items():
        file, colon, _ = name.rpartition(":")
        with locations.errors_at(key):
            if file.endswith(".py") and not Path(file).is_file():
                raise InputError(f"there is no file {file}. {RELATIVE_PATHS}")
            if colon:
                continue
            if key == "model.name":
                models.check_name(name)
            elif key == "data.name":
                data.check_name(name)
            elif key != "loss" or name != "cross-entropy":
                built_in = suggest(name, ["cross-entropy"]) if key == "loss" else ""
                raise InputError(f"'{name}' is not known. {built_in} Your own is file.py:function.")
    if config.metrics and not importlib.util.find_spec("torchmetrics"):
        raise locations.error(
            "metrics",
            "torchmetrics is not installed. Install the extra `metrics`: run `pip install '.[metrics]'` in a clone "
            "of vbtrain.",
        )
    build_callbacks(config, locations, only=BUILT_IN_CALLBACKS)
    try:
        chosen_trackers(config.log)
    except OptionError as error:
        raise locations.error(error.key, error.problem) from None


def _check_optimizer(job: Job) -> None:
    """Check the settings of torch's optimizers. The user's own are checked once they are built."""
    section = job.config.optimizer
    errors_at = job.locations.errors_at
    low_precision = section.state_dtype != "fp32" or section.parameter_dtype != "fp32"
    choices = [optimizers.choice_of(section, group, job.config.lr.rule) for group in (None, *section.groups)]
    with errors_at("optimizer.groups"):
        check_rules([choice.rule for choice in choices], len(choices))
    parts = (("optimizer", section), *(("optimizer.groups", group) for group in section.groups))
    for (name, part), choice in zip(parts, choices, strict=True):
        if ":" in choice.name:
            continue
        with errors_at(f"{name}.name"):
            kind = optimizers.optimizer_class(choice.name)
            check_optimizer(kind, choice.rule, section.shards, low_precision)
            if job.config.model.shards != 1:
                check_for_sharded_model(kind)
            if getattr(job.config.sync, "diloco", None):
                check_for_replicas(kind)
        for key, value in optimizers.arguments_of(part).items():
            with errors_at(f"{name}.{key}"):
                optimizers.check_argument(optimizers.class_for_argument(kind, key), key, value)
        with errors_at(name):
            inherited = optimizers.arguments_of(section) if choice.inherits else {}
            optimizers.check_constructor(kind, inherited | optimizers.arguments_of(part))
