"""Builds the engine's parts from the user's model, optimizers and settings."""

import itertools
import logging
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from vbtrain.backends import Backend
from vbtrain.buckets.url import is_url
from vbtrain.comm.allreduce.reducer import AllReducer
from vbtrain.comm.communicator import byte_pieces, raw_bytes
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.devices import device_for
from vbtrain.devices.base import HOST, Device
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.checks import check_parts, find_requirements
from vbtrain.engine.run_settings import RunSettings
from vbtrain.engine.state import TrainingState
from vbtrain.engine.steering import Steering
from vbtrain.engine.trained import TrainedSet
from vbtrain.errors import InputError
from vbtrain.files import local_path
from vbtrain.optim.kinds import groups_of
from vbtrain.optim.loss_scale import LossScale
from vbtrain.optim.optimizers import Optimizers
from vbtrain.options.engine import EngineOptions
from vbtrain.params.base import Weights
from vbtrain.params.buffers import Buffers
from vbtrain.params.flat import FlatWeights
from vbtrain.replica import Replica
from vbtrain.requirements import Requirements
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.sources import BatchSizeSource
from vbtrain.schedule.trace import Trace
from vbtrain.schedule.tracefile import read_trace
from vbtrain.sizes import are_tokens, parse_size
from vbtrain.strategies.base import StrategyContext

log = logging.getLogger(__name__)


def build_state(
    model: nn.Module,
    optimizers: Sequence[Any],
    rules: Sequence[str],
    batches: BatchSizeSource,
    options: EngineOptions,
    backend: Backend,
    group: ProcessGroup | WorkerGroup | None,
) -> TrainingState:
    progress = Progress(options.schedule_config(batches))
    # Only their names and devices are kept, since sharding replaces the parameters.
    trained = {name: each.device for name, each in check_parts(model, optimizers, rules, options).items()}
    of_model = next(iter(trained.values()), HOST)
    device = device_for(of_model if options.device in (None, of_model.type) else torch.device(options.device or HOST))
    requirements = find_requirements(options, batches, optimizers, device.torch_device.type)
    backend.check(requirements, None)

    if threads := (None if options.threads == "auto" else options.threads) or int(options.exact):
        torch.set_num_threads(threads)
    device.activate(deterministic=options.exact)

    strategy = backend.strategy
    membership = backend.membership
    membership.connect(group, device)
    progress.set_workers(membership.group.size)
    copy_first_model(model, membership.group)
    weights = _hold_weights(model, optimizers, options, requirements, backend, device)
    state_dtype = low_precision_dtype(options.state_dtype)
    replica = Replica(
        weights, Optimizers(model, optimizers, rules, requirements, state_dtype, membership.group), device
    )
    context = StrategyContext(model, replica, membership, progress, options, requirements)
    run_settings = RunSettings(model, optimizers, rules, progress.config, device, **options.result_settings())
    run_settings.add(**strategy.settings)
    state = TrainingState(
        model,
        options,
        device,
        replica,
        strategy,
        membership,
        progress,
        run_settings,
        TrainedSet(model, replica, options, on_bind=partial(strategy.bind, context)),
        Steering(progress, replica.optimizers, run_settings, options, requirements, backend),
        _loss_scale(requirements),
    )
    state.trained.bind(trained)
    weights.end_step()
    return state


def _hold_weights(
    model: nn.Module,
    optimizers: Sequence[Any],
    options: EngineOptions,
    requirements: Requirements,
    backend: Backend,
    device: Device,
) -> Weights:
    """Return the part that holds the weights and gradient sums. It is the one place that chooses among the kinds."""
    group = backend.membership.group
    if requirements.xla:
        from vbtrain.params.xla import XlaWeights

        on_host = AllReducer(group, Device(), replace(requirements, shards=1), overlap=False)
        return XlaWeights(model, device, on_host, requirements.exact)  # type: ignore[arg-type]
    shards = requirements.count_model_shards(group.size)
    if options.model_shards != 1:
        from vbtrain.params.fsdp import wrap  # slow to import
        from vbtrain.params.fsdp.weights import FsdpWeights

        frozen = options.frozen_dtype and (low_precision_dtype(options.frozen_dtype) or torch.float32)
        units = wrap.find_units(model, options.model_units)
        first = group.rank // shards * shards
        if shards > 1:
            wrap.require_fsdp()
            mesh = wrap.make_mesh(group, range(first, first + shards), device.torch_device)
            wrap.shard_model(model, optimizers, groups_of(optimizers), units, mesh, frozen)
        else:  # a single worker
            wrap.widen(model.to(device.torch_device), frozen)
    dtype = next((each.dtype.to_real() for each in model.parameters() if each.requires_grad), torch.float32)
    buffers = Buffers(model, device, dtype, options.buffers, separate_slots=options.exact)
    if shards > 1:
        return FsdpWeights(model, units, buffers, group, device, requirements, low_precision_dtype(options.precision))
    if not backend.strategy.reduces_gradients:
        reducer = Reducer(device)
    elif backend.strategy.shards_optimizer:
        reducer = backend.membership.make_reducer(device, requirements)
    else:
        reducer = backend.membership.make_reducer(device, replace(requirements, shards=1))
    return FlatWeights(model, buffers, reducer, group, requirements)


def read_batches(trace: Any, end: str) -> BatchSizeSource:
    """Return the source of batch sizes for which the Engine's argument `trace` stands."""
    if isinstance(trace, BatchSizeSource):
        return trace
    if isinstance(trace := parse_size(trace), int):
        return Trace.constant(trace)
    if isinstance(trace, str | os.PathLike):
        read, warnings = read_trace(str(trace) if is_url(trace) else local_path(trace), end)
        for warning in warnings:
            log.warning(warning)
        return read
    sizes = list(map(parse_size, trace)) if isinstance(trace, list | tuple) else None
    return Trace(sizes or trace, end, in_tokens=are_tokens(sizes or ()))


def _loss_scale(requirements: Requirements) -> LossScale | None:
    if requirements.fp16:
        return LossScale()
    # Sums can outgrow an fp16 message too. A low start skips no step to find out.
    return LossScale(16.0) if requirements.gradient_dtype == torch.float16 else None


@torch.no_grad()
def copy_first_model(model: nn.Module, group: WorkerGroup) -> None:
    """Start all workers from the first one's weights. Equal seeds make this a comparison of checksums."""
    if group.size == 1:
        return
    tensors = [each for each in (*model.parameters(), *model.buffers()) if each.layout == torch.strided]
    checksum = 0
    for piece in itertools.chain(*map(byte_pieces, tensors)):
        checksum = zlib.crc32(piece, checksum)
    shapes = zlib.crc32(repr([tensor.shape for tensor in tensors]).encode())
    checksums, structures = zip(*group.gather([checksum, shapes]), strict=True)
    if len(set(structures)) > 1:
        raise InputError("The workers have built different models. Give them the same config and code.")
    if len(set(checksums)) > 1:
        comm = group.communicator("start", range(group.size))
        for tensor in filter(Tensor.numel, tensors):
            data = raw_bytes(tensor)
            comm.broadcast(data)
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
        comm.close()
