"""Applies a step's mean gradient: it measures the noise, clips, and steps the optimizers at the rule's rate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vbtrain.comm.stats import from_fixed
from vbtrain.engine.state import TrainingState
from vbtrain.replica import Replicas, ReplicaStep
from vbtrain.schedule.noise import estimate
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.progress import Progress


@torch.no_grad()
def apply_update(state: TrainingState, replicas: Replicas, batch_size: int, loss_scale: float) -> dict[str, Any]:
    """Update the weights of this worker's replicas, and return fields for the step's report."""
    progress = state.progress
    count = replicas.stats.total_count
    if state.requirements.noise and replicas.has_update:
        _observe_noise(progress, replicas, batch_size, loss_scale)

    fields: dict[str, Any] = {"lr": state.optimizers.lr * progress.scaling(batch_size, count).effective_rate}
    if state.options.rule == "adascale":
        fields["gain"] = progress.gain(batch_size, count)
    if state.requirements.noise:
        fields["noise_scale"] = progress.noise_scale

    for replica in replicas.for_update():
        if state.optimizers.may_use_randomness:  # random numbers, which must be the same on all workers
            state.device.seed(derive_seed("optimizer", state.options.seed, state.step))
        _step_optimizers(replica, partial(progress.scaling, batch_size, count), state.options.clip_norm)

    if state.options.clip_norm and replicas.has_update:
        fields["grad_norm"] = math.sqrt(replicas.square_norm)
    if state.loss_scale:
        fields["loss_scale"] = state.loss_scale.value
        if count:
            state.loss_scale.update(replicas.has_update)
    return fields


def _observe_noise(progress: Progress, replicas: Replicas, batch_size: int, loss_scale: float) -> None:
    """Estimate the gradient noise from how far the micro-batches' norms exceed that of their mean."""
    stats = replicas.stats
    means = stats.replicas or 1
    if stats.micro_batches > means:
        squares = from_fixed(stats.squares) / loss_scale**2
        noise = estimate(squares, replicas.square_norm, stats.total_count, stats.micro_batches, means)
        progress.observe_noise(*noise, batch_size, stats.total_count)


def _step_optimizers(replica: ReplicaStep, scaling_for_rule: Callable[..., Any], clip_norm: float | None) -> None:
    params = replica.weights
    used = params.take_back_gradients() if replica.is_exposed else replica.stats.used  # a bit for each gradient
    factor = scaling_for_rule(None).gradient
    if clip_norm:
        if replica.is_exposed:  # the user may have edited the gradient
            replica.square_norm = params.square_norm()
        factor *= min(1.0, clip_norm / (math.sqrt(replica.square_norm) + 1e-6))
    params.begin_update(factor)
    # Each optimizer finds its slices of the flat buffer in `.grad`, and its rule's rate in its groups.
    replica.optimizers.step(used, scaling_for_rule)
    params.end_update(used, replica.stats)
