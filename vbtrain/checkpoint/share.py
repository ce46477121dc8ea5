"""Decide which worker writes which tensor of a checkpoint."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.comm.group import WorkerGroup

_EQUAL_IN_COPIES = ("model/", "moment/", "optimizer/")  # any worker with a copy of a shard can write these


def own_share(
    state: Mapping[str, Any], copies: Sequence[int], group: WorkerGroup, across_hosts: bool
) -> dict[str, Any]:
    """Return what this worker writes of its state. All workers call this.

    `copies` are the ranks that hold the same shard. They share the work, but without `across_hosts` only those on the
    host of the first, which may be the only one that sees the folder.
    """
    writers = {name: group.rank for name in state if name.startswith("replica/") and isinstance(state[name], Tensor)}
    all_sizes = _sizes(state)
    sizes = {name: size for name, size in all_sizes.items() if name.startswith(_EQUAL_IN_COPIES)}
    is_first = group.rank == copies[0]
    own_bytes = sum(size for name, size in all_sizes.items() if name in writers or (is_first and name not in sizes))
    checksums, loads = zip(*group.gather([zlib.crc32(json.dumps(sizes).encode()), own_bytes]), strict=True)
    nearby = next(ranks for ranks in group.hosts if copies[0] in ranks)
    sharers = [rank for rank in copies if checksums[rank] == checksums[copies[0]] and (across_hosts or rank in nearby)]
    writers |= _deal_out(sizes, {rank: loads[rank] for rank in sharers})
    return {name: value for name, value in state.items() if writers.get(name, copies[0]) == group.rank}


def _sizes(state: Mapping[str, Any]) -> dict[str, int]:
    """Return the bytes of each tensor, in the order of their names."""
    tensors = {
        name: state[name].data if isinstance(state[name], TensorSlice) else state[name] for name in sorted(state)
    }
    return {name: tensor.nbytes for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _deal_out(sizes: Mapping[str, int], loads: dict[int, int]) -> dict[str, int]:
    """Return a rank for each tensor, so that all write about as much. `loads` are the bytes that each has already."""
    writers = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        writers[name] = min(loads, key=loads.__getitem__)
        loads[writers[name]] += sizes[name]
    return writers
