"""Decide which samples BatchNorm takes its statistics from, and refuse what would cut a worker's share of them."""

import math

import torch.distributed as dist
from torch import nn

from vbtrain.data.plan import StepPlan
from vbtrain.errors import InputError, refuse
from vbtrain.options.engine import EngineOptions
from vbtrain.params.batch_norm import batch_norm_layers
from vbtrain.params.blocks import recomputes
from vbtrain.schedule.config import Lengths, ScheduleConfig
from vbtrain.sizes import Tokens
from vbtrain.strategies.base import Strategy
from vbtrain.strategies.diloco.strategy import Diloco

_FEW_SAMPLES = 16  # at or below this, BatchNorm loses accuracy (Wu and He 2018)
_NEEDS = "`batch_norm: batch`, which SyncBatchNorm also turns on, needs each worker's share of the batch in one pass"
_WAY_OUT = "use ordinary BatchNorm layers with `batch_norm: micro`"
OUT_OF_MEMORY = f"Out of memory. {_NEEDS}. Use more workers, `model.recompute` or `precision: bf16`, or {_WAY_OUT}."


def adopt_sync_layers(model: nn.Module, options: EngineOptions) -> None:
    """Set `batch_norm: batch` if the model has a SyncBatchNorm."""
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        options.batch_norm = "batch"


def check_layers(model: nn.Module, options: EngineOptions) -> None:
    """Refuse `batch_norm: batch` for a model whose layers it cannot reach."""
    if options.batch_norm != "batch":
        return
    scripted = any("BatchNorm" in getattr(module, "original_name", "") for module in model.modules())
    groups = [layer.process_group for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]
    patched = any("forward" in vars(layer) and not recomputes(layer) for layer in batch_norm_layers(model).values())
    cases = {
        "cannot reach a BatchNorm layer whose `forward` was assigned. Override it in a subclass": patched,
        "cannot reach a BatchNorm layer within TorchScript. Give the engine the model as it was before": scripted,
        "has no use, as the model has no BatchNorm layer. Remove it": not batch_norm_layers(model),
        "is over all workers, so a SyncBatchNorm cannot have a smaller `process_group`. Remove that": any(
            group is not None and group.size() < dist.get_world_size() for group in groups
        ),
    }
    refuse("`batch_norm: batch` {}.", cases)


def check_one_pass(
    options: EngineOptions, schedule: ScheduleConfig, lengths: Lengths, strategy: Strategy, workers: int
) -> None:
    """Under `batch_norm: batch`, refuse the settings that would cut a worker's share of some batch."""
    if options.batch_norm != "batch":
        return
    has_local_steps = isinstance(strategy, Diloco)
    takers = 1 if options.exact else workers  # how many passes a batch may have
    if isinstance(strategy, Diloco):
        takers = min(takers, strategy.virtual_replicas or workers)
    splits_for_noise = options.measures_noise(schedule.batches) and (takers == 1 or has_local_steps)
    cases = {
        "a `micro` in tokens groups its samples by length. Remove `micro`": isinstance(options.micro, Tokens),
        "`shapes: few` splits it into several micro-batches. Remove `shapes`": options.shapes == "few",
        "measuring the gradient noise takes two. Use several workers, without `exact` and DiLoCo": splits_for_noise,
    }
    largest = schedule.largest_batch(lengths)
    if largest and not schedule.in_tokens and len(options.cut(largest, takers, noise=False)) > takers:
        enough = f"Set `micro` to at least {math.ceil(largest / takers):,}"
        if options.exact:
            cases[f"`exact` has the same bits on any workers only if one of them takes the whole batch. {enough}"] = (
                True
            )
        else:
            cases[f"`micro` ({options.micro:,}) splits a share of the batch of {largest:,}. {enough}"] = True
    refuse(f"{_NEEDS}, and {{}}, or {_WAY_OUT}.", cases)


def require_one_pass(options: EngineOptions, plan: StepPlan, workers: int) -> None:
    """Stop at a step that cuts a share although `check_one_pass` could not tell, as with a batch in tokens."""
    if plan.micro_batches > (plan.replicas or (1 if options.exact else workers)):
        raise InputError(
            f"{_NEEDS}, and `micro` ({options.micro:,}) splits a share of this step's {len(plan.span):,} samples. "
            f"Raise it, or {_WAY_OUT}."
        )


def describe_batch_norm(
    model: nn.Module,
    options: EngineOptions,
    schedule: ScheduleConfig,
    lengths: Lengths,
    strategy: Strategy,
    workers: int,
) -> str | None:
    """Return which samples the model's BatchNorm layers take their statistics from, or None if none takes any."""
    if not any(layer.training for layer in batch_norm_layers(model).values()):
        return None
    if options.batch_norm == "batch":
        if isinstance(strategy, Diloco):
            return "from the whole batch, and in local steps from each replica's part of it"
        return "from the whole batch" if strategy.reduces_gradients else "from each replica's part of the batch"
    advice = "; `model.batch_norm: batch` takes them from the whole batch"
    largest = schedule.largest_batch(lengths)
    if not largest or not options.micro_has_unit_of(schedule.batches) or isinstance(options.micro, Tokens):
        return f"from each micro-batch{advice}"
    sizes = options.cut(largest, workers, options.measures_noise(schedule.batches))
    if len(sizes) == 1 and not isinstance(strategy, Diloco):
        return "from each micro-batch, which here is the whole batch"
    few = ", which is few" if max(sizes) <= _FEW_SAMPLES else ""
    return f"from each micro-batch (up to {max(sizes):,} samples{few}){advice}"
