"""Applies a step's mean gradient: it measures the noise, and steps each replica at the rule's rate."""

import math
from typing import Any

import torch

from vbtrain.comm.stats import from_fixed
from vbtrain.devices.base import Device
from vbtrain.engine.attempt import Attempt
from vbtrain.options.engine import EngineOptions
from vbtrain.replica import Replica
from vbtrain.schedule.noise import estimate
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.rules import Scaling
from vbtrain.strategies.base import Reduction


@torch.no_grad()
def apply_update(
    attempt: Attempt, reduction: Reduction, progress: Progress, options: EngineOptions, device: Device, lr: float
) -> dict[str, Any]:
    """Update the weights of this worker's replicas, and return fields for the step's report.

    `lr` is the rate before the rule and the schedule apply.
    """
    batch_size = attempt.plan.size
    count = reduction.stats.total_count
    if attempt.settings.measures_noise and reduction.has_update:
        _observe_noise(progress, reduction, batch_size, attempt.settings.loss_scale)
    scaling = progress.scaling(batch_size, count)

    def scaling_for_rule(rule: str | None) -> Scaling:
        return scaling if rule in (None, progress.config.rule) else progress.scaling(batch_size, count, rule)

    fields: dict[str, Any] = {"lr": lr * scaling.effective_rate}
    if options.rule == "adascale":
        fields["gain"] = progress.gain(batch_size, count)
    if attempt.settings.measures_noise:
        fields["noise_scale"] = progress.noise_scale

    square_norm = reduction.square_norm
    for replica in attempt.replicas_with_gradient():
        if attempt.gradient_is_exposed:
            _read_edited_gradient(replica, needs_norm=bool(options.clip_norm))
            square_norm = replica.square_norm
        if replica.optimizers.may_use_randomness:  # which must be the same on all workers
            device.seed(derive_seed("optimizer", options.seed, progress.step))
        replica.update(scaling_for_rule, options.clip_norm)
    if options.clip_norm and reduction.has_update:
        fields["grad_norm"] = math.sqrt(square_norm)
    return fields


def _observe_noise(progress: Progress, reduction: Reduction, batch_size: int, loss_scale: float) -> None:
    """Estimate the gradient noise from how far the micro-batches' norms exceed that of their mean."""
    stats = reduction.stats
    means = stats.replicas or 1
    if stats.micro_batches > means:
        squares = from_fixed(stats.squares) / loss_scale**2
        noise = estimate(squares, reduction.square_norm, stats.total_count, stats.micro_batches, means)
        progress.observe_noise(*noise, batch_size, stats.total_count)


def _read_edited_gradient(replica: Replica, needs_norm: bool) -> None:
    """Take the gradient back from `.grad`, where `Engine.reduce` has put it for the user to edit."""
    replica.stats.used = replica.weights.sums.copy_from_grad()
    if needs_norm:
        replica.square_norm = replica.weights.sums.square_norm()
