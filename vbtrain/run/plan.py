"""The whole plan of a run, for `--dry-run`."""

import logging
import math
from dataclasses import replace
from typing import Any

from vbtrain.devices.base import Device
from vbtrain.devices.placement import sharing_note
from vbtrain.engine.checks import check_parts, tell_of_batch_norm
from vbtrain.engine.step import row_fields
from vbtrain.errors import OptionError
from vbtrain.optim.kinds import groups_of, is_elementwise
from vbtrain.run.check_config import count_gpus, make_backend, thread_count
from vbtrain.run.extras import build_callbacks, build_metrics
from vbtrain.run.job import Job
from vbtrain.run.memory import describe_memory
from vbtrain.run.model import build_base
from vbtrain.run.plan_summary import describe_batches, plan_summary
from vbtrain.run.task import Task
from vbtrain.run.weightless import try_loss_without_weights
from vbtrain.run.worker import prepare
from vbtrain.schedule.config import Lengths, ScheduleConfig
from vbtrain.schedule.timeline import Start
from vbtrain.schedule.trace import Trace
from vbtrain.trainer.metrics import Metrics
from vbtrain.trainer.preflight.checks import Rehearsal, check_savable
from vbtrain.trainer.summary import model_tensors

log = logging.getLogger(__name__)

_LARGEST_REHEARSED = 20_000_000  # parameters of a `causal-lm` that a dry run loads and trains for a step


def plan(job: Job, on_host: int, workers: int, device: Device) -> tuple[dict[str, str], Trace | None, list[str]]:
    """Labelled lines, the batches of the run where they are known, and warnings. It refuses what the run would."""
    config, options, gpus, backend = (
        job.config,
        job.config.engine_options(),
        count_gpus(job.config),
        make_backend(job.config),
    )
    weightless = _is_weightless(job)
    unsharded = config.model_copy(deep=True)
    unsharded.model.shards = 1
    task, schedule_config, optimizers, rules = prepare(
        job if weightless else replace(job, config=unsharded), device, download=False, weightless=weightless
    )
    trained = list(check_parts(task.model, optimizers, rules, options).values())
    lengths = schedule_config.lengths(task.data_info, Start(workers=workers))
    requirements = options.requirements(schedule_config.batches, all(is_elementwise(type(each)) for each in optimizers))
    backend.check(replace(requirements, token_counts=lengths.needs_token_counts), workers)
    groups = [group for group in groups_of(optimizers) if any(each.requires_grad for each in group["params"])]
    facts, trace = plan_summary(config, schedule_config, task.data_info, workers, float(groups[0].get("lr") or 0))
    if weightless:
        build_callbacks(config, job.locations)
        build_metrics(config, job.locations)
        try_loss_without_weights(task, config)
    else:
        facts["warnings"] += _rehearse(job, task, optimizers, row_fields(options, requirements))
    largest = schedule_config.largest_batch(lengths) or 2 * options.micro
    cut = len(options.cut(largest, workers, requirements.noise))
    tell_of_batch_norm(task.model, largest, cut if options.micro_has_unit_of(schedule_config.batches) else 1)
    reference = config.lr.reference_batch or lengths.current_batch or schedule_config.reference
    count, everything = (sum(each.numel() for each in among) for among in (trained, task.model.parameters()))
    size = f"{task.data_info.size:,} samples" if task.data_info.size else "a stream"
    device_name = "cuda" if gpus else config.device.replace("auto", "cpu")
    never = config.eval.every.unit == "epochs" and not task.data_info.size
    lines = {
        "output": str(job.output),
        "model": f"{config.model.name}, {count:,} trained parameters"
        + (f" of {everything:,}" if count < everything else ""),
        "data": f"{config.data.name}, {size}; {len(task.val or ()):,} to validate",
        "workers": f"{workers} on {device_name}, {thread_count(config, on_host)} thread(s) each",
        **({"sharing": sharing_note(on_host, gpus)} if 0 < gpus < on_host else {}),
        "arithmetic": config.precision + (", exact" if config.exact else ""),
        "batch": f"{config.batch.source}, in micro-batches of at most {config.batch.micro}",
        **_known(describe_batches(facts), schedule_config, lengths),
        "stop": str(config.stop or "at the end of the trace"),
        "optimizer": f"{' + '.join(type(each).__name__ for each in optimizers)}, {len(groups)} group(s)",
        "rule": f"{' + '.join(rules)} from batch {reference}; {config.lr.schedule} schedule; "
        f"warm-up {config.lr.warmup}",
        "backend": config.sync.backend,
        **backend.strategy.describe(requirements, workers, trained),
        **backend.membership.describe(),
        **describe_memory(task, config, optimizers, workers, device_name),
        "evaluation": "at the end only, as a stream has no epochs" if never else f"every {config.eval.every}",
        "checkpoints": config.checkpoint.describe(),
    }
    return lines, trace if lengths.steps else None, facts["warnings"]


def _is_weightless(job: Job) -> bool:
    """Return whether to plan with a model on the meta device, as the real one may not fit this process."""
    if job.config.model.name != "causal-lm":
        return job.config.model.shards != 1
    model = build_base(job.config, job.locations, weightless=True)
    return sum(each.numel() for each in model.parameters()) > _LARGEST_REHEARSED


def _known(lines: dict[str, str], config: ScheduleConfig, lengths: Lengths) -> dict[str, str]:
    """Where the run's length depends on what happens in it, the trace's own length is not the run's."""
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


def _rehearse(job: Job, task: Task, optimizers: list[Any], reserved: set[str]) -> list[str]:
    checkpoint = job.config.checkpoint
    check_savable(model_tensors(task.model))
    metrics, callbacks = (
        Metrics(build_metrics(job.config, job.locations) or {}),
        build_callbacks(job.config, job.locations),
    )
    rehearsal = Rehearsal(
        task.model, task.loss, task.collate, job.config.engine_options(), task.device, metrics=metrics
    )
    try:
        warnings = rehearsal.check(task.examples, task.val, reserved, checkpoint.best, callbacks)
    except OptionError as error:
        raise job.locations.error(error.key, error.problem) from None

    def update() -> None:
        for parameter in task.model.parameters():
            parameter.grad = parameter.grad.to_dense() if parameter.grad is not None else None
        for optimizer in optimizers:
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()

    rehearsal.train_on(task.examples, update)  # last, as it spoils the model
    if checkpoint.best:
        log.log(*checkpoint.describe_best())
    return warnings
