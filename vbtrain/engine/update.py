"""From a share's sums to its update: divide once, measure the noise, clip, and step at the rule's rate."""

import math
from functools import partial
from typing import Any

import torch

from vbtrain.comm.stats import from_fixed, to_fixed
from vbtrain.engine.state import TrainingState
from vbtrain.engine.step import Attempt, Share
from vbtrain.schedule.noise import estimate
from vbtrain.schedule.order import derive_seed


def average(state: TrainingState, share: Share, weight: float | None, loss_scale: float, expose: bool) -> None:
    """`weight` is 1, but for gossip. With None there will be no update."""
    if weight is None:
        return
    params, stats, options = share.params, share.stats, state.options
    share.usable = params.average(stats, 1 / ((stats.total_count or 1) * loss_scale) * weight, everywhere=expose)
    # Exact sums have been checked for NaN already, so they need a norm only for its own sake.
    if share.usable and (not options.exact or state.requirements.noise or options.clip_norm):
        share.square_norm = params.square_norm()
        share.usable = math.isfinite(share.square_norm)
    stats.not_finite = not share.usable
    if expose and share.usable:
        params.expose_gradients(stats.used)
        share.exposed = True


def average_alone(state: TrainingState, share: Share) -> None:
    """Of a replica, whose sums need no other worker's. What comes of it travels with its statistics."""
    stats = share.stats
    stats.misfit = not share.params.fits(stats)
    average(state, share, 1.0 if stats.total_count and not stats.misfit else None, 1.0, expose=False)
    if share.usable:
        stats.replicas, stats.replica_squares = 1, to_fixed(stats.total_count * share.square_norm)


@torch.no_grad()
def apply_update(state: TrainingState, attempt: Attempt, loss_scale: float) -> dict[str, Any]:
    """6. Returns fields for the report."""
    progress, stats, batch = state.progress, attempt.stats, attempt.batch_size
    count, replicas = stats.total_count, stats.replicas or 1
    if attempt.usable:
        square = from_fixed(stats.replica_squares) / count if stats.replicas else attempt.shares[0].square_norm
        if state.requirements.noise and stats.micro_batches > replicas:
            squares = from_fixed(stats.squares) / loss_scale**2
            progress.observe_noise(*estimate(squares, square, count, stats.micro_batches, replicas), batch, count)
    fields: dict[str, Any] = {"lr": state.optimizers.lr * progress.scaling(batch, count).effective_rate}
    if state.options.rule == "adascale":
        fields["gain"] = progress.gain(batch, count)
    if state.requirements.noise:
        fields["noise_scale"] = progress.noise_scale
    for share in attempt.shares:
        if share.replica is not None:
            state.strategy.turn_to(share.replica)
            state.strategy.replica_stepped(share.replica, share.stats, share.usable)
        if share.usable:
            _step(state, share, batch, count)
    if attempt.plan.replicas:
        state.strategy.turn_to(None)
    if attempt.usable and state.options.clip_norm:
        fields["grad_norm"] = math.sqrt(square if stats.replicas else attempt.shares[0].square_norm)
    if state.loss_scale:
        fields["loss_scale"] = state.loss_scale.value
        if count:
            state.loss_scale.update(attempt.usable)
    return fields


def _step(state: TrainingState, share: Share, batch: int, count: float) -> None:
    params, clip_norm, scaling_of = share.params, state.options.clip_norm, partial(state.progress.scaling, batch, count)
    used = params.take_back_gradients() if share.exposed else share.stats.used  # a bit for each that has a gradient
    factor = scaling_of(None).gradient
    if clip_norm:
        share.square_norm = params.square_norm() if share.exposed else share.square_norm
        factor *= min(1.0, clip_norm / (math.sqrt(share.square_norm) + 1e-6))
    params.begin_update(factor)
    if state.optimizers.may_draw:  # random numbers, which must be the same on all workers
        state.device.seed(derive_seed("optimizer", state.options.seed, state.step))
    # Each optimizer finds its slices of the flat buffer in `.grad`, and its rule's rate in its groups.
    share.learner.optimizers.step(used, scaling_of)
    params.end_update(used, share.stats)
