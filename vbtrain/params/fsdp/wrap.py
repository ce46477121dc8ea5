"""Shard a model with `fully_shard`, one unit at a time, and point its optimizers at the shards."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from vbtrain.comm.addresses import interface_of
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import InputError
from vbtrain.names import listed
from vbtrain.params.blocks import find_blocks

_REQUIRED_METHODS = (
    "set_custom_all_gather",
    "set_custom_reduce_scatter",
    "set_reduce_scatter_unused_params",
    "reset_iter_state",
)


def require_fsdp() -> None:
    """Raise InputError if this torch release lacks an FSDP method that is needed."""
    if missing := [name for name in _REQUIRED_METHODS if not hasattr(FSDPModule, name)]:
        raise InputError(
            f"Sharding a model needs FSDPModule.{missing[0]}, which torch {torch.__version__} lacks. Upgrade torch; "
            "2.14 has it."
        )


def find_units(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Return the units: the modules whose weights are gathered together.

    The model itself comes last, and holds every parameter that no other unit has.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks = find_blocks(model, patterns).values()

    def is_self_contained(block: nn.Module) -> bool:
        """Return whether the block has parameters, none of which is tied to one outside it.

        A tied weight must be gathered whenever either of its users runs.
        """
        uses_in_block = Counter(id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(uses_in_block) and all(uses[key] == count for key, count in uses_in_block.items())

    return [*filter(is_self_contained, blocks), model]


def shard_model(
    model: nn.Module,
    optimizers: Sequence[Any],
    param_groups: Sequence[dict[str, Any]],
    units: Sequence[nn.Module],
    mesh: DeviceMesh,
    frozen_dtype: torch.dtype | None,
) -> None:
    """Apply `fully_shard` to each unit, and replace the optimizers' parameters with the sharded ones.

    16-bit weights are widened here, one unit at a time, so that a memory-mapped file is never copied in full.
    """
    unshardable = [
        name for name, parameter in model.named_parameters() if not (parameter.dim() and parameter.is_contiguous())
    ]
    if unshardable:
        raise InputError(
            f"FSDP shards a parameter along its first dimension, and {listed(unshardable)} has none or is not "
            "contiguous. Give a scalar the shape (1,), and do not use channels_last."
        )
    if any(optimizer.state for optimizer in optimizers):
        raise InputError(
            "The optimizer has stepped already. Make a new one for a sharded model, and use engine.load()."
        )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [(group, [names[id(parameter)] for parameter in group["params"]]) for group in param_groups]
    for group, _ in groups:
        group["params"].clear()  # so that each unit's unsharded weights are freed once it is sharded
    for unit in units:
        widen(unit, frozen_dtype)
        sharded = fully_shard(unit, mesh=mesh)
        sharded.set_gradient_divide_factor(1.0)  # the engine divides once, at the end
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
    for group, members in groups:
        group["params"] += map(model.get_parameter, members)


def widen(unit: nn.Module, frozen_dtype: torch.dtype | None) -> None:
    """Cast the unit's trainable parameters to float32, and its frozen ones to `frozen_dtype` if that is given.

    With a `frozen_dtype`, frozen 1-D parameters become float32 too. Float64 and already sharded parameters are skipped.
    """
    for parameter in unit.parameters():
        if type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.dtype != torch.float64:
            wide = parameter.requires_grad or (frozen_dtype and parameter.dim() == 1)
            parameter.data = parameter.data.to(torch.float32 if wide else frozen_dtype or parameter.dtype)


def make_mesh(group: WorkerGroup, ranks: Sequence[int], where: torch.device) -> DeviceMesh:
    """Return the mesh from which FSDP takes its rank and size. The tensors go through our own communicators."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(group.address) or "lo")
    if not dist.is_initialized():
        store = dist.PrefixStore("fsdp", group.store)
        dist.init_process_group("gloo", store=store, rank=group.rank, world_size=group.size)
    world_ranks = group.gather(dist.get_rank())
    process_group: Any = dist.new_group(
        [world_ranks[rank] for rank in ranks], backend="gloo", use_local_synchronization=True
    )
    return DeviceMesh.from_group(process_group, where.type)
