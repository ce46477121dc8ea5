"""Decide which part of each parameter a worker updates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from vbtrain.checkpoint.slices import gather_whole
from vbtrain.comm.reducer import Reducer
from vbtrain.params.base import ParamShard
from vbtrain.params.layout import ALIGN, Layout, Slot


def assign_unsliced(slots: Sequence[Slot], names: set[str], shards: int) -> dict[str, int]:
    """Return the shard that owns each parameter in `names`, which cannot be sliced.

    The parameters are assigned largest first, each to the shard with the fewest elements so far.
    """
    if shards <= 1:
        return {}
    loads = [0] * shards
    owners = {}
    for slot in sorted((slot for slot in slots if slot.name in names), key=lambda slot: -len(slot.span)):
        owner = loads.index(min(loads))
        owners[slot.name] = owner
        loads[owner] += len(slot.span)
    return owners


def cut_shards(
    parameters: Sequence[Tensor],
    layout: Layout,
    flat: Tensor,
    means: Tensor,
    place: tuple[int, int],
    owners: dict[str, int],
    with_masters: bool,
) -> Iterator[ParamShard]:
    """Yield this worker's shard of each parameter of which it owns a part.

    `place` is this worker's shard index and the number of shards. If `with_masters` is set, weights that will be
    rounded get a full-precision master copy.
    """
    shard_index, shard_count = place
    for index, (parameter, slot) in enumerate(zip(parameters, layout.slots, strict=False)):
        bucket = layout.buckets[slot.bucket] if slot.span else None
        if bucket is None or owners.get(slot.name, shard_index) != shard_index:
            continue
        owned = bucket.owned(shard_index, shard_count)
        start = max(owned.start, slot.span.start)
        stop = min(owned.stop, slot.span.stop)
        if shard_count == 1 or slot.name in owners:
            offset = None
            weights = parameter
            gradient = slot.view(means)
        elif start < stop:
            offset = len(slot.elements(flat[slot.span.start : start]))
            weights = slot.elements(flat[start:stop])
            gradient = slot.elements(means[start:stop])
        else:
            continue
        master = weights.detach().clone() if with_masters and bucket.low_precision else weights
        yield ParamShard(index, slot, offset, weights, master, gradient, bucket.low_precision)


def gather_shards(reducer: Reducer, entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the full tensor for every entry of which any worker has a shard. All workers must call this."""
    return gather_whole(entries, reducer.gather_tensors) if reducer.shards > 1 else dict(entries)


def spans_of(shards: Sequence[ParamShard]) -> list[slice]:
    """Return the shards' spans in the flat weights, including their padding, with adjacent spans joined."""
    spans: list[slice] = []
    for shard in sorted(shards, key=lambda shard: shard.slot.span.start):
        width = 2 if shard.slot.is_complex else 1
        start = shard.slot.span.start + width * (shard.start or 0)
        stop = start + -(-width * shard.weights.numel() // ALIGN) * ALIGN
        if spans and spans[-1].stop == start:
            spans[-1] = slice(spans[-1].start, stop)
        else:
            spans.append(slice(start, stop))
    return spans
