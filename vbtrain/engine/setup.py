"""Checks the user's model, optimizer and settings, and builds the engine's parts from them."""

import os
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn, optim
from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import raw_bytes
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Backend
from vbtrain.engine.fingerprint import Fingerprint
from vbtrain.engine.options import EngineOptions, low_precision_dtype
from vbtrain.engine.state import State
from vbtrain.engine.updater import Updater
from vbtrain.errors import InputError, UsageError
from vbtrain.optim.sharded import ShardedOptimizer, check_optimizer, is_elementwise
from vbtrain.params.accumulator import GradAccumulator
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import ExactGradBuffer, GradBuffer
from vbtrain.params.layout import Layout, matching
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.progress import Progress


def assemble(
    model: nn.Module,
    optimizer: optim.Optimizer,
    schedule_config: ScheduleConfig,
    settings: EngineOptions,
    backend: Backend,
    process_group: ProcessGroup | WorkerGroup | None,
) -> tuple[State, GradAccumulator]:
    named = trained_parameters(model, optimizer)
    parameters = list(named.values())
    device, dtype, state_dtype = parameters[0].device, parameters[0].dtype, low_precision_dtype(settings.state_dtype)
    requirements = settings.requirements(schedule_config, device, is_elementwise(type(optimizer)))
    check_optimizer(
        type(optimizer), schedule_config.rule, settings.shards, bool(state_dtype or requirements.parameter_dtype)
    )
    fp32 = matching(named, settings.keep_fp32, "keep_fp32")
    held_back = matching(named, settings.no_overlap, "no_overlap")
    backend.check(requirements, None)
    fix_arithmetic(device, settings.exact, settings.threads)

    most_shards = backend.connect(
        process_group if isinstance(process_group, WorkerGroup) else backend.find_group(process_group), requirements
    )
    copy_first_model(model, backend.group)
    buffers = Buffers(model, dtype, singly=settings.exact)
    layout = Layout(named, fp32, buffers.sizes, most_shards)
    sums = flatten(parameters, layout, backend)
    sharded = ShardedOptimizer(optimizer, parameters, layout, backend, sums.means, state_dtype)
    backend.group.gather(None)  # everyone has taken master weights from what may be shared memory
    with torch.no_grad():
        for bucket in layout.buckets if requirements.parameter_dtype else ():
            if bucket.low_precision:
                backend.weights[bucket.whole] = backend.weights[bucket.whole].to(requirements.parameter_dtype)

    progress = Progress(schedule_config)
    updater = Updater(progress, backend, sums, buffers, sharded, settings.clip_norm)
    identity = Fingerprint(model, optimizer, schedule_config, device, **settings.facts())
    state = State(model, parameters, buffers, sums, sharded, updater, progress, backend, identity)
    backend.attach(state)
    waiting = {index for index, name in enumerate(named) if name in held_back}
    return state, GradAccumulator(parameters, buffers, sums, backend, waiting)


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


def fix_arithmetic(device: torch.device, exact: bool, threads: int | None) -> None:
    if threads or exact:
        torch.set_num_threads(threads or 1)
    if exact and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False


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


@torch.no_grad()
def flatten(parameters: Sequence[Tensor], layout: Layout, backend: Backend) -> GradBuffer:
    """Make each parameter a view of the backend's flat weights, and return the sums that go with them."""
    dtype, exact = parameters[0].dtype, backend.requirements.exact
    weights, flat = backend.allocate(
        layout.buckets,
        torch.empty(layout.weights_size, dtype=dtype, device="meta"),
        torch.empty(layout.size, dtype=torch.int64 if exact else dtype, device="meta"),
    )
    for parameter, slot in zip(parameters, layout.slots, strict=False):
        parameter.data = slot.view(weights).copy_(parameter)
        parameter.grad = None
    return (ExactGradBuffer if exact else GradBuffer)(layout, flat, dtype)
