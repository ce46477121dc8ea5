"""Which part of each parameter a worker updates."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from vbtrain.params.base import ParamShard
from vbtrain.params.layout import ALIGN, Layout, Slot


def assign_whole(slots: Sequence[Slot], names: set[str], shards: int) -> dict[str, int]:
    """The owner of each parameter that cannot be cut: the largest first, to the shard that has least."""
    loads = [0] * shards
    owners = {}
    for slot in sorted((slot for slot in slots if slot.name in names and shards > 1), key=lambda s: -len(s.span)):
        owners[slot.name] = owner = loads.index(min(loads))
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
    """`place` is this worker's shard and their number. With `masters`, rounded weights get a copy that is not."""
    for index, (parameter, slot) in enumerate(zip(parameters, layout.slots, strict=False)):
        bucket = layout.buckets[slot.bucket] if slot.span else None
        if bucket is None or owners.get(slot.name, place[0]) != place[0]:
            continue
        owned = bucket.owned(*place)
        start, stop = max(owned.start, slot.span.start), min(owned.stop, slot.span.stop)
        if place[1] == 1 or slot.name in owners:
            offset = None
            weights = parameter
            gradient = slot.view(means)
        elif start < stop:
            offset = start - slot.span.start
            weights = flat[start:stop]
            gradient = means[start:stop]
        else:
            continue
        master = weights.detach().clone() if with_masters and bucket.low_precision else weights
        yield ParamShard(index, slot, offset, weights, master, gradient, bucket.low_precision)


def spans_of(shards: Sequence[ParamShard]) -> list[slice]:
    """Where they lie in the flat weights, with their padding, and joined where they touch."""
    spans: list[slice] = []
    for start, size in sorted((shard.slot.span.start + (shard.start or 0), shard.weights.numel()) for shard in shards):
        stop = start + -(-size // ALIGN) * ALIGN
        spans.append(slice(spans.pop().start if spans and spans[-1].stop == start else start, stop))
    return spans
