"""A dry run: the preflight of a job, and a description of what the run would do."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from vbtrain.devices.base import Device
from vbtrain.devices.free_memory import free_memory
from vbtrain.devices.placement import sharing_note
from vbtrain.engine.batch_norm import describe_batch_norm
from vbtrain.engine.checks import check_parts, find_requirements
from vbtrain.errors import OptionError
from vbtrain.optim.kinds import groups_of
from vbtrain.options.engine import EngineOptions
from vbtrain.run.check_config import count_gpus, make_backend, thread_count
from vbtrain.run.extras import build_callbacks
from vbtrain.run.job import Job
from vbtrain.run.memory import describe_memory
from vbtrain.run.model import build_base
from vbtrain.run.plan_summary import describe_batches, plan_summary
from vbtrain.run.prepare_model import prepare_task, task_trials
from vbtrain.run.task import Task
from vbtrain.run.weightless import try_loss_without_weights
from vbtrain.run.worker import prepare, trainer_options
from vbtrain.schedule.config import Lengths, ScheduleConfig
from vbtrain.schedule.skips import Skips
from vbtrain.schedule.timeline import Start
from vbtrain.schedule.trace import Trace
from vbtrain.sizes import Tokens
from vbtrain.tasks.catalog import CATALOG
from vbtrain.trainer.options import TrainerOptions
from vbtrain.trainer.preflight.auto_micro import choose_micro
from vbtrain.trainer.preflight.checks import preflight
from vbtrain.trainer.preflight.planned import PlannedRun

log = logging.getLogger(__name__)

_MOST_PARAMETERS_LOADED = 20_000_000  # a dry run builds a larger `causal-lm` without its weights


def plan(job: Job, on_host: int, workers: int, device: Device) -> tuple[dict[str, str], Trace | None, list[str]]:
    """Refuse what the run would refuse. Return the plan's labelled lines, its batches if known, and warnings."""
    config = job.config
    options = config.engine_options()
    weightless = _is_weightless(job)
    unsharded = config.model_copy(deep=True)
    unsharded.model.shards = 1
    planned = job if weightless else replace(job, config=unsharded)
    task = prepare_task(planned.config, job.locations, device, download=False, weightless=weightless)
    schedule, optimizers, rules = prepare(planned, task)
    trained = list(check_parts(task.model, optimizers, rules, options).values())
    try:
        run = _planned_run(job, task, schedule, optimizers, workers)
        options = run.trials.options
        if options.micro_is_auto and not weightless:
            sharers = math.ceil(on_host / (count_gpus(config) or 1))
            options.adopt_micro(choose_micro(run, free_memory(device.torch_device, sharers)))
        warnings = preflight(run, call_loss=not weightless).warnings
    except OptionError as error:
        raise job.locations.error(error.key, error.problem) from None
    if weightless:
        try_loss_without_weights(task, config)
    else:
        run.trials.forward_and_backward(min(2, options.micro), partial(_try_update, task.model, optimizers))
    if config.checkpoint.best:
        log.log(*config.checkpoint.describe_best())

    if options.micro_is_auto:  # describe the largest pass that the run will make
        config = config.model_copy(deep=True)
        config.batch.micro = options.micro
        if not (schedule.in_tokens or schedule.is_given or isinstance(options.micro, Tokens)):
            config.batch.micro = min(options.micro, math.ceil(schedule.largest_batch(run.lengths) / workers) or 1)
    groups = [group for group in groups_of(optimizers) if any(each.requires_grad for each in group["params"])]
    facts, trace = plan_summary(config, schedule, task.data_info, workers, float(groups[0].get("lr") or 0))
    batch_norm = describe_batch_norm(task.model, options, schedule, run.lengths, run.backend.strategy, workers)
    gpus = count_gpus(config)
    device_name = "cuda" if gpus else config.device.replace("auto", "cpu")
    size = f"{task.data_info.size:,} samples" if task.data_info.size else "a stream"
    reference = config.lr.reference_batch or run.lengths.current_batch or schedule.reference
    from_batch = "the first batch" if schedule.is_given and not config.lr.reference_batch else f"batch {reference}"
    no_epochs = config.eval.every.unit == "epochs" and not task.data_info.size
    lines = {
        "output": str(job.output),
        "model": f"{config.model.name}, {_describe_size(task.model, trained)}",
        "data": f"{config.data.name}, {size}; {len(task.val or ()):,} to validate",
        "workers": f"{workers} on {device_name}, {thread_count(config, on_host)} thread(s) each",
        **({"sharing": sharing_note(on_host, gpus)} if 0 < gpus < on_host else {}),
        "arithmetic": config.precision + (", exact" if config.exact else ""),
        "batch": f"from batch.{config.batch.source}, in {_describe_micro(options)}",
        **({"BatchNorm": f"statistics {batch_norm}"} if batch_norm else {}),
        **_describe_steps(describe_batches(facts), schedule, run.lengths),
        "stop": str(config.stop or f"at the end of the {'stream' if schedule.is_given else 'trace'}"),
        "optimizer": f"{' + '.join(type(each).__name__ for each in optimizers)}, {len(groups)} group(s)",
        "rule": f"{' + '.join(rules)} from {from_batch}; {config.lr.schedule} schedule; warm-up {config.lr.warmup}",
        "backend": config.sync.backend,
        **run.backend.strategy.describe(run.requirements, workers, trained),
        **run.backend.membership.description,
        **describe_memory(task, config, optimizers, workers, device_name),
        "evaluation": "at the end only, as a stream has no epochs" if no_epochs else f"every {config.eval.every}",
        "checkpoints": config.checkpoint.describe(),
    }
    return lines, trace if run.lengths.steps else None, facts["warnings"] + warnings


def _planned_run(job: Job, task: Task, schedule: ScheduleConfig, optimizers: list[Any], workers: int) -> PlannedRun:
    config = job.config
    trials = task_trials(task, config)
    options = trials.options
    requirements = find_requirements(options, schedule.batches, optimizers, config.device)
    not_downloaded = task.val is None and config.data.name in CATALOG
    return PlannedRun(
        trials=trials,
        val=task.train if not_downloaded else task.val,
        options=TrainerOptions(**trainer_options(job, task)),
        callbacks=build_callbacks(config, job.locations),
        data_info=task.data_info,
        schedule=schedule,
        lengths=schedule.lengths(task.data_info, Start(workers=workers, skips=Skips.of(config.data.skip))),
        requirements=requirements,
        backend=make_backend(config),
        workers=workers,
        cut=partial(options.cut, noise=requirements.noise),
    )


def _is_weightless(job: Job) -> bool:
    """Return whether to plan with a model on the meta device, as the real one may not fit this process."""
    if job.config.model.name != "causal-lm":
        return job.config.model.shards != 1
    model = build_base(job.config, job.locations, weightless=True)
    return sum(each.numel() for each in model.parameters()) > _MOST_PARAMETERS_LOADED


def _try_update(model: nn.Module, optimizers: list[Any]) -> None:
    """Step the optimizers. This may change the weights, which a dry run does not use afterwards."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense()
    for optimizer in optimizers:
        if hasattr(optimizer, "train"):  # a schedule-free optimizer
            optimizer.train()
        optimizer.step()


def _describe_micro(options: EngineOptions) -> str:
    if options.micro_is_auto and not options.micro_choice:
        return "micro-batches whose size the run will choose, as a dry run loads no weights of this model"
    return str(options.micro_choice or f"micro-batches of at most {options.micro}")


def _describe_size(model: nn.Module, trained: list[Any]) -> str:
    count = sum(each.numel() for each in trained)
    total = sum(each.numel() for each in model.parameters())
    return f"{count:,} trained parameters" + (f" of {total:,}" if count < total else "")


def _describe_steps(lines: dict[str, str], config: ScheduleConfig, lengths: Lengths) -> dict[str, str]:
    """Return the `lines` about the trace that also hold for the run, whose length may not be known beforehand."""
    present = {"present batch": f"{lengths.current_batch:,}, with these workers"} if lengths.current_batch else {}
    if lengths.steps:
        return {"steps": f"{lengths.steps:,}"} | lines | present
    if config.in_tokens and lengths.timeline and not config.uses_adascale_clock and lengths.stop < math.inf:
        fewest = lengths.timeline.steps_to_reach(math.ceil(lengths.stop))
        return {"steps": f"at least {fewest:,}, as a step takes whole samples", "range": lines["range"]} | present
    if lengths.in_tokens:
        why = "the loss counts the tokens"
    else:
        why = "AdaScale's gain sets the pace" if config.uses_adascale_clock else "the run chooses its batches"
    at_most = f"; the trace has {config.trace.steps:,}" if config.trace and config.trace.steps else ""
    kept = {label: lines[label] for label in ("range", "rates") if label in lines}
    return {"steps": f"unknown, as {why}{at_most}"} | present | kept
