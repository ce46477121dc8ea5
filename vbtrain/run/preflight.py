"""Everything about a job that can be checked before a worker starts, and without running the user's code."""

import importlib.util
import logging
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from vbtrain.comm.allreduce.reducer import AllReduce
from vbtrain.comm.reducer import Backend
from vbtrain.config.batch import SHAPES
from vbtrain.config.schedule import make_schedule_config
from vbtrain.config.schema import Config
from vbtrain.config.sync import AllReduceSync, GossipSync
from vbtrain.engine.options import EngineOptions
from vbtrain.errors import InputError, suggest
from vbtrain.optim.sharded import check_optimizer, is_elementwise
from vbtrain.run import optimizers
from vbtrain.run.job import Job
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.trace import Trace
from vbtrain.tasks import data, models

log = logging.getLogger(__name__)


def count_gpus(config: Config) -> int:
    """This asks NVML and leaves CUDA uninitialised, so workers can still be forked."""
    return 0 if config.device == "cpu" else torch.cuda.device_count()


def local_workers(config: Config) -> int:
    return config.workers or count_gpus(config) or 1


def thread_count(config: Config, workers_on_host: int) -> int:
    if config.threads != "auto":
        return config.threads
    return 1 if config.exact else max(1, len(os.sched_getaffinity(0)) // workers_on_host)


def engine_settings(config: Config) -> EngineOptions:
    values: dict[str, Any] = vars(config) | vars(config.optimizer) | vars(config.log)
    values |= {"micro": config.batch.micro, "threads": None if config.threads == "auto" else config.threads}
    return EngineOptions(**{field.name: values[field.name] for field in fields(EngineOptions)})


def make_backend(config: Config) -> Backend:
    sync = config.sync
    if isinstance(sync, AllReduceSync):
        return AllReduce(overlap=None if sync.overlap == "auto" else sync.overlap)
    options = sync.model_dump(exclude={"backend", "timeout", "patience"}, exclude_none=True)
    if isinstance(sync, GossipSync):
        from vbtrain.strategies.gossip.strategy import Gossip

        return Gossip(**options)
    from vbtrain.membership.swarm.membership import Swarm

    return Swarm(**options, timeout=sync.timeout.amount, patience=sync.patience.amount)


def check_job(job: Job, on_host: int, workers: int | None) -> Job:
    """`workers` is their number over all hosts, where that is known. Returns the job, fitted to it if resumed."""
    config, locations = job.config, job.locations
    gpus = count_gpus(config)
    if config.device == "cuda" and not gpus:
        raise locations.error("device", "this machine has no usable GPU. Use `cpu` or `auto`.")
    if 0 < gpus < on_host and config.sync.backend == "all-reduce":
        raise locations.error(
            "workers", f"NCCL needs a GPU for each, and there are {gpus}. Use fewer, or `device: cpu`."
        )
    _check_names(job)
    shards = config.optimizer.shards
    if workers and isinstance(shards, int) and workers % shards:
        if not (job.resume or job.checkpoint) or ("optimizer", "shards") in locations.overrides:
            raise locations.error("optimizer.shards", f"{shards} shards do not divide {workers} workers. Use `all`.")
        log.warning(f"{shards} shards do not divide {workers} workers, so the optimizer is sharded over all.")
        config = config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"shards": "all"})})
        job = replace(job, config=config)
    elementwise = _check_optimizer(job)
    # A shape is only made once the data is known; for these checks any trace with its end will do.
    pending = config.batch.source in ("trace", *SHAPES) and job.trace is None
    trace = Trace([1], config.batch.trace_end or "stop") if pending else job.trace
    schedule_config = make_schedule_config(config, locations, trace, DatasetInfo())
    with locations.blame("exact"):
        requirements = engine_settings(config).requirements(
            schedule_config, torch.device("cuda" if gpus else "cpu"), elementwise
        )
    with locations.blame("sync"):
        make_backend(config).check(requirements, workers)
    return job


def _check_names(job: Job) -> None:
    config, locations = job.config, job.locations
    named = {"model.name": config.model.name, "data.name": config.data.name, "loss": config.loss}
    for key, name in (named | {"data.collate": config.data.collate or ":"}).items():
        file, colon, _ = name.rpartition(":")
        with locations.blame(key):
            if file.endswith(".py") and not Path(file).is_file():
                raise InputError(f"there is no file {file}. Paths in a config are relative to its folder.")
            if colon:
                continue
            if key == "model.name":
                models.check_name(name)
            elif key == "data.name":
                data.check_name(name)
            elif key != "loss" or name != "cross-entropy":
                built_in = suggest(name, ["cross-entropy"]) if key == "loss" else ""
                raise InputError(f"'{name}' is not known. {built_in} Your own is file.py:function.")
    if config.log.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise locations.error(
            "log.tensorboard", "TensorBoard is not installed. Install the extra vbtrain[tensorboard]."
        )


def _check_optimizer(job: Job) -> bool:
    """Returns whether it can be sharded. A user's own class is left to the workers."""
    section = job.config.optimizer
    if ":" in section.name:
        return True
    with job.locations.blame("optimizer.name"):
        kind = optimizers.optimizer_class(section.name)
        low_precision = section.state_dtype != "fp32" or section.parameter_dtype != "fp32"
        check_optimizer(kind, job.config.lr.rule, section.shards, low_precision)
    for name, part in (("optimizer", section), *(("optimizer.groups", group) for group in section.groups)):
        for key, value in optimizers.arguments_of(part).items():
            with job.locations.blame(f"{name}.{key}"):
                optimizers.check_argument(kind, key, value)
        with job.locations.blame(name):
            optimizers.try_out(kind, optimizers.arguments_of(section) | optimizers.arguments_of(part))
    return is_elementwise(kind)
