"""Checks the user's model, optimizer and settings, and builds the engine's parts from them."""

import os
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn, optim
from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import raw_bytes
from vbtrain.comm.group import Team
from vbtrain.comm.reducer import Backend
from vbtrain.engine.fingerprint import Identity
from vbtrain.engine.options import Settings, narrow_dtype
from vbtrain.engine.state import State
from vbtrain.engine.updater import Updater
from vbtrain.errors import InputError, UsageError
from vbtrain.optim.sharded import ShardedOptimizer, check_optimizer, is_elementwise
from vbtrain.params.accumulator import Collector
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import ExactSums, Sums
from vbtrain.params.layout import Layout, matching
from vbtrain.schedule.config import Recipe
from vbtrain.schedule.progress import Course


def assemble(
    model: nn.Module,
    optimizer: optim.Optimizer,
    recipe: Recipe,
    settings: Settings,
    backend: Backend,
    group: ProcessGroup | Team | None,
) -> tuple[State, Collector]:
    named = trained_parameters(model, optimizer)
    parameters = list(named.values())
    device, dtype, state_dtype = parameters[0].device, parameters[0].dtype, narrow_dtype(settings.state_dtype)
    needs = settings.needs(recipe, device, is_elementwise(type(optimizer)))
    check_optimizer(type(optimizer), recipe.rule, settings.shards, bool(state_dtype or needs.parameter_wire))
    wide = matching(named, settings.keep_fp32, "keep_fp32")
    held_back = matching(named, settings.no_overlap, "no_overlap")
    backend.check(needs, None)
    fix_arithmetic(device, settings.exact, settings.threads)

    most_shards = backend.connect(group if isinstance(group, Team) else backend.find_team(group), needs)
    copy_first_model(model, backend.team)
    buffers = Buffers(model, dtype, singly=settings.exact)
    layout = Layout(named, wide, buffers.sizes, most_shards)
    sums = flatten(parameters, layout, backend)
    sharded = ShardedOptimizer(optimizer, parameters, layout, backend, sums.means, state_dtype)
    backend.team.gather(None)  # everyone has taken master weights from what may be shared memory
    with torch.no_grad():
        for bucket in layout.buckets if needs.parameter_wire else ():
            if bucket.narrow:
                backend.weights[bucket.whole] = backend.weights[bucket.whole].to(needs.parameter_wire)

    course = Course(recipe)
    updater = Updater(course, backend, sums, buffers, sharded, settings.clip_norm)
    identity = Identity(model, optimizer, recipe, device, **settings.facts())
    state = State(model, parameters, buffers, sums, sharded, updater, course, backend, identity)
    backend.attach(state)
    waiting = {index for index, name in enumerate(named) if name in held_back}
    return state, Collector(parameters, buffers, sums, backend, waiting)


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
def copy_first_model(model: nn.Module, team: Team) -> None:
    """Start all workers from the first one's weights. Equal seeds make this a comparison of checksums."""
    if team.size == 1:
        return
    tensors = [*model.parameters(), *model.buffers()]
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(raw_bytes(tensor).numpy().data, checksum)
    shapes = zlib.crc32(repr([tensor.shape for tensor in tensors]).encode())
    checksums, structures = zip(*team.gather([checksum, shapes]), strict=True)
    if len(set(structures)) > 1:
        raise InputError("The workers have built different models. Give them the same config and code.")
    if len(set(checksums)) > 1:
        link = team.link("start", range(team.size))
        for tensor in filter(Tensor.numel, tensors):
            data = raw_bytes(tensor).clone()
            link.broadcast(data)
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
        link.close()


@torch.no_grad()
def flatten(parameters: Sequence[Tensor], layout: Layout, backend: Backend) -> Sums:
    """Make each parameter a view of the backend's flat weights, and return the sums that go with them."""
    dtype, exact = parameters[0].dtype, backend.needs.exact
    weights, flat = backend.allocate(
        layout.buckets,
        torch.empty(layout.weights_size, dtype=dtype, device="meta"),
        torch.empty(layout.size, dtype=torch.int64 if exact else dtype, device="meta"),
    )
    for parameter, slot in zip(parameters, layout.slots, strict=False):
        parameter.data = slot.view(weights).copy_(parameter)
        parameter.grad = None
    return (ExactSums if exact else Sums)(layout, flat, dtype)
