"""Describe a job in the form in which elastic nodes compare theirs."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vbtrain.checkpoint.stored import portable
from vbtrain.config.schedule import make_schedule_config
from vbtrain.config.schema import Optimizer
from vbtrain.membership.admission import ANY, Credentials
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.run.check_config import thread_count
from vbtrain.run.job import Job
from vbtrain.run.prepare_model import task_trials
from vbtrain.run.task import Task
from vbtrain.sizes import plain_size
from vbtrain.trainer.credentials import make_credentials

# Each node may choose these for itself. Under `exact`, the hardware, the threads and `compile` must agree as well.
_OWN_KEYS = ("workers", "device", "threads", "compile", "graphs", "restarts", "data.loaders", "sync.timeout")
_TRACKERS = ("log.tensorboard", "log.wandb", "log.mlflow")
_SOURCE = "the source of batch sizes"
_TRACE = "a checksum of the trace"


def job_credentials(job: Job, task: Task, code: Mapping[str, str]) -> Credentials:
    """Return the job's settings, with what its code, data and loss turn out to be on this node."""
    config = job.config
    trials = task_trials(task, config)
    can_probe = config.model.shards == 1 and config.device != "xla"
    trials = replace(trials, sharded=not can_probe, examples=None if task.own_streams else trials.examples)
    credentials = make_credentials(trials, task.val, code)
    settings = shared_settings(config.to_plain()) | {"--stop-after": job.stop_after}
    if config.exact:
        settings |= {"threads": thread_count(config, 1), "compile": config.compile}
    if task.data_info.size is None:
        del settings["data.shuffle"]
    if job.trace is not None:
        settings[_TRACE] = zlib.crc32(job.trace.sizes.astype("int64").tobytes())
    credentials.add(settings)
    if not config.batch.per_worker and (job.trace is not None or not config.batch.trace):
        # A resumed node has the value that the first launch has filled in.
        reference = make_schedule_config(config, job.locations, job.trace, task.data_info).reference
        credentials.add({"lr.reference_batch": plain_size(reference)})
    return credentials


def settings_of_run(config: Mapping[str, Any], changed_live: Collection[str]) -> dict[str, Any]:
    """Return the shared settings of a live run. A newcomer may have any value for those that were changed live."""
    settings = shared_settings(config)
    is_open = [key for key in settings if key in changed_live]
    if "batch" in changed_live:
        sizes = [
            key for key in settings if key.startswith("batch.") and key.removeprefix("batch.") not in MICRO_BATCH_KEYS
        ]
        is_open += [*sizes, _SOURCE, _TRACE]
    return settings | dict.fromkeys(is_open, ANY)


def shared_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that all nodes must share, by their dotted keys. Paths are reduced to file names."""
    settings: dict[str, Any] = {}
    for name, value in portable(dict(config), None).items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": setting for key, setting in value.items()}
        else:
            settings[name] = value
    # An optimizer's argument has a key only where it is set, so they are compared together.
    arguments = [key for key in config.get("optimizer", {}) if key not in Optimizer.model_fields]
    settings["the optimizer's arguments"] = {key: settings.pop(f"optimizer.{key}") for key in arguments}
    sources = [key for key in settings if key.startswith("batch.")]
    settings[_SOURCE] = sources[0]  # the others are left out of a config, and so not compared
    return {key: value for key, value in settings.items() if key not in (*_OWN_KEYS, *_TRACKERS)}
