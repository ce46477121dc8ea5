"""Checks the user's model, optimizer and settings, and builds the engine's parts from them."""

import logging
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.distributed import ProcessGroup

from vbtrain.backends import Backend
from vbtrain.comm.communicator import raw_bytes
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices import device_for
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.fingerprint import Fingerprint
from vbtrain.engine.options import EngineOptions
from vbtrain.engine.state import TrainingState
from vbtrain.errors import InputError, UsageError
from vbtrain.optim.loss_scale import LossScale
from vbtrain.optim.sharded import ShardedOptimizer, check_optimizer, is_elementwise
from vbtrain.params.flat import FlatParameters
from vbtrain.params.layout import matching
from vbtrain.requirements import Requirements
from vbtrain.schedule.adaptive import Adaptive, Timed
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.trace import Trace
from vbtrain.schedule.tracefile import read_trace

log = logging.getLogger(__name__)


def build_state(
    model: nn.Module,
    optimizer: optim.Optimizer,
    batches: Trace | Adaptive | Timed,
    options: EngineOptions,
    backend: Backend,
    group: ProcessGroup | WorkerGroup | None,
) -> TrainingState:
    progress, trained = Progress(options.schedule_config(batches)), trained_parameters(model, optimizer)
    requirements = options.requirements(batches, is_elementwise(type(optimizer)))
    state_dtype = low_precision_dtype(options.state_dtype)
    check_optimizer(type(optimizer), options.rule, options.shards, bool(state_dtype or requirements.parameter_dtype))
    keep_fp32 = matching(trained, options.keep_fp32, "keep_fp32")
    no_overlap = matching(trained, options.no_overlap, "no_overlap")
    backend.check(requirements, None)

    device = device_for(next(iter(trained.values())).device)
    if threads := (None if options.threads == "auto" else options.threads) or int(options.exact):
        torch.set_num_threads(threads)
    if options.exact:
        device.make_deterministic()

    strategy, membership = backend.strategy, backend.membership
    membership.connect(group, device)
    reducer = strategy.make_reducer(membership, device, requirements)
    copy_first_model(model, membership.group)
    params = FlatParameters(model, trained, reducer, membership.group, requirements, keep_fp32, no_overlap)
    strategy.attach(params, membership, options.seed)
    return TrainingState(
        model,
        requirements,
        device,
        params,
        strategy,
        membership,
        ShardedOptimizer(optimizer, params, requirements, state_dtype),
        _loss_scale(requirements),
        progress,
        Fingerprint(model, optimizer, progress.config, device, **options.fingerprint()),
    )


def read_batches(trace: Any, end: str) -> Trace | Adaptive | Timed:
    if isinstance(trace, Trace | Adaptive | Timed):
        return trace
    if isinstance(trace, int):
        return Trace.constant(trace)
    if isinstance(trace, str | os.PathLike):
        read, warnings = read_trace(Path(trace), end)
        for warning in warnings:
            log.warning(warning)
        return read
    return Trace(trace, end)


def _loss_scale(requirements: Requirements) -> LossScale | None:
    if requirements.fp16:
        return LossScale()
    # Sums can outgrow an fp16 message too. A low start skips no step to find out.
    return LossScale(16.0) if requirements.gradient_dtype == torch.float16 else None


def trained_parameters(model: nn.Module, optimizer: optim.Optimizer) -> dict[str, Tensor]:
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise UsageError("The engine synchronises gradients itself. Pass the model without its DDP wrapper.")
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise UsageError(
            "SyncBatchNorm hangs when workers have unequal shares. Use BatchNorm: its statistics are averaged."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("The model has lazy parameters. Run one forward pass before creating the optimizer.")
    optimized = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if optimized - set(map(id, model.parameters())):
        raise UsageError("The optimizer has parameters that the model lacks. Put them all in one nn.Module.")
    found: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if id(p) in optimized and p.requires_grad}
    if not found:
        raise InputError("There is nothing to train: every parameter is frozen.")
    kinds = {(parameter.dtype, parameter.device) for parameter in found.values()}
    if len(kinds) > 1 or next(iter(kinds))[0] not in (torch.float32, torch.float64):
        raise InputError(
            "Trained parameters must be float32 (or all float64) and on one device. "
            "Call model.float(), and choose a lower precision with `precision`."
        )
    return found


@torch.no_grad()
def copy_first_model(model: nn.Module, group: WorkerGroup) -> None:
    """Start all workers from the first one's weights. Equal seeds make this a comparison of checksums."""
    if group.size == 1:
        return
    tensors = [*model.parameters(), *model.buffers()]
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(raw_bytes(tensor).numpy().data, checksum)
    shapes = zlib.crc32(repr([tensor.shape for tensor in tensors]).encode())
    checksums, structures = zip(*group.gather([checksum, shapes]), strict=True)
    if len(set(structures)) > 1:
        raise InputError("The workers have built different models. Give them the same config and code.")
    if len(set(checksums)) > 1:
        comm = group.communicator("start", range(group.size))
        for tensor in filter(Tensor.numel, tensors):
            data = raw_bytes(tensor).clone()
            comm.broadcast(data)
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
        comm.close()
