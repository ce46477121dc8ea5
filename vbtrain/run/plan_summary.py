"""Summarises a trace, and the steps that a config would take on it. Nothing here imports torch."""

import itertools
from typing import Any

import numpy as np

from vbtrain.config.schema import Config
from vbtrain.duration import Duration
from vbtrain.schedule import shapes
from vbtrain.schedule.config import DatasetInfo, Lengths, ScheduleConfig
from vbtrain.schedule.rules import apply_rule
from vbtrain.schedule.skips import Skips
from vbtrain.schedule.timeline import Start
from vbtrain.schedule.trace import MAX_ROWS, Trace

_SHOWN_EPOCHS = 100


def trace_facts(trace: Trace, data_info: DatasetInfo) -> dict[str, Any]:
    """Return a trace's length, its range of sizes, and how many epochs it covers."""
    trace = data_info.as_taken(trace)
    sizes = trace.sizes
    facts: dict[str, Any] = {
        "steps": trace.rows,
        "tokens" if trace.in_tokens else "samples": trace.total,
        "min": int(sizes.min()),
        "max": int(sizes.max()),
    }
    facts |= {"changes": int(np.count_nonzero(np.diff(sizes))), "epochs": None}
    if trace.in_tokens:
        return facts
    if data_info.size and data_info.drop:
        lengths = np.diff([0, *Trace(sizes, source=trace.source, lines=trace.lines).epoch_ends(data_info.size)])
        facts |= {"epochs": len(lengths), "epoch_steps": lengths[:_SHOWN_EPOCHS].tolist()}
    elif data_info.size:
        facts["epochs"] = round(trace.total / data_info.size, 4)
    return facts


def plan_summary(
    config: Config, schedule_config: ScheduleConfig, data_info: DatasetInfo, workers: int, lr: float
) -> tuple[dict[str, Any], Trace | None]:
    """Return facts about the run's steps, and those steps as a trace. Under AdaScale it may take fewer."""
    lengths = schedule_config.lengths(data_info, Start(workers=workers, skips=Skips.of(config.data.skip)))
    options = config.engine_options()
    noise = options.measures_noise(schedule_config.batches)
    same_unit = options.micro_has_unit_of(schedule_config.batches)

    def count_micro_batches(batch: int) -> int:
        return len(options.cut(batch, workers, noise))

    facts: dict[str, Any] = {
        "warnings": schedule_config.warnings(lengths, count_micro_batches if noise and same_unit else None)
    }
    trace = schedule_config.trace
    if trace is None or (lengths.steps or 0) > MAX_ROWS:
        return facts, None
    if lengths.steps and lengths.steps != trace.rows:
        trace = shapes.fit(trace, Duration(lengths.steps, "steps"), data_info)
    trace = data_info.as_taken(trace)
    if trace.in_tokens or not same_unit:  # the cut depends on each step's own samples
        return facts | trace_facts(trace, data_info), trace
    sizes, counts = np.unique(trace.sizes, return_counts=True)
    idle = np.array([max(0, workers - count_micro_batches(size)) for size in sizes.tolist()])
    facts |= trace_facts(trace, data_info) | {"workers": workers, "idle_steps": int(counts[idle > 0].sum())}
    facts["most_idle_workers"] = int(idle.max())
    facts["min_lr"], facts["max_lr"] = (lr * factor for factor in _rate_range(schedule_config, lengths, trace))
    return facts, trace


def _rate_range(schedule_config: ScheduleConfig, lengths: Lengths, trace: Trace) -> tuple[float, float]:
    """Return the least and the greatest factor on the learning rate.

    The schedule rises and then falls, so a batch size has its extremes where it first and last occurs in each phase.
    """
    sizes = trace.sizes
    warmup_end = min(trace.steps_within(int(lengths.schedule.warmup)), trace.rows)
    steps = set(range(0, trace.rows, max(1, trace.rows // 1000)))  # the user's own schedule may have any shape
    for phase in (np.arange(warmup_end), np.arange(warmup_end, trace.rows)):
        for ordered in (phase, phase[::-1]):
            steps.update(ordered[np.unique(sizes[ordered], return_index=True)[1]].tolist())
    factors = []
    for step in steps:
        batch = int(sizes[step])
        scale = batch / schedule_config.reference
        scheduled = 1.0 if lengths.in_tokens else lengths.schedule.at(trace.samples_before(step), batch)
        factors += [apply_rule(schedule_config.rule, scale, gain, scheduled).effective_rate for gain in (1.0, scale)]
    return min(factors), max(factors)


def describe_batches(facts: dict[str, Any]) -> dict[str, str]:
    """Format the facts from `trace_facts` or `plan_summary` as labelled lines."""
    if "steps" not in facts:
        return {}
    lines: dict[str, str] = {key: f"{facts[key]:,}" for key in ("steps", "samples", "tokens") if key in facts}
    lines |= {"range": f"{facts['min']} to {facts['max']}", "changes": f"{facts['changes']:,}"}
    if facts["epochs"] is not None:
        first = ", ".join(map(str, itertools.islice(facts.get("epoch_steps", ()), 5)))
        lines["epochs"] = f"{facts['epochs']:g}" + (f", the first of {first} steps" if first else "")
    if "workers" in facts:
        idle = f"up to {facts['most_idle_workers']} of {facts['workers']}, in {facts['idle_steps']:,} steps"
        lines["idle workers"] = idle if facts["idle_steps"] else "none"
        lines["rates"] = f"{facts['min_lr']:.4g} to {facts['max_lr']:.4g}"
    return lines
