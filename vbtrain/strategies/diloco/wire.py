"""How replicas' changes travel, and are averaged to the same bits wherever each replica is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.tensors import gather_tensors
from vbtrain.schedule.plan import part

ROW = 64  # values that share a scale


def row_bytes(bits: int, dtype: torch.dtype) -> int:
    return ROW * dtype.itemsize if bits == 32 else 4 + ROW * bits // 8


def encode(values: Tensor, bits: int) -> Tensor:
    """A row of bytes for every ROW values, so that a message can be cut between any two."""
    rows = values.view(-1, ROW)
    if bits == 32:
        return rows.view(torch.uint8)
    largest = 2 ** (bits - 1) - 1
    scales = (rows.abs().amax(1, keepdim=True) / largest).float()
    levels = (rows / scales).nan_to_num_(0, 0, 0).round_().clamp_(-largest, largest)
    if bits == 4:
        low, high = (levels + 8).to(torch.uint8).chunk(2, 1)
        return torch.cat([scales.view(torch.uint8), low | high << 4], 1)
    return torch.cat([scales.view(torch.uint8), levels.to(getattr(torch, f"int{bits}")).view(torch.uint8)], 1)


def decode(rows: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    if bits == 32:
        return rows.view(dtype).flatten()
    scales, packed = (each.clone(memory_format=torch.contiguous_format) for each in (rows[:, :4], rows[:, 4:]))
    if bits == 4:
        levels = torch.cat([packed & 15, packed >> 4], 1).to(dtype) - 8
    else:
        levels = packed.view(getattr(torch, f"int{bits}")).to(dtype)
    return (levels * scales.view(torch.float32)).flatten()


def sends_to_all(workers: int, replicas: int, size: float) -> bool:
    """Whether that is cheaper than summing in slices. `size` is a message's, as a part of the full one."""
    each = replicas / workers * size
    return each * workers < each + 1


@dataclass
class Contribution:
    """Of one replica to one fragment's round."""

    count: float  # what its losses counted
    samples: int
    change: Tensor  # encoded, on the host
    buffers: dict[str, Tensor]  # those that differ from the shared ones


@dataclass
class Mean:
    change: Tensor | None  # None if nothing was counted
    buffers: dict[str, Tensor]
    samples: int


def average(
    comm: Communicator | None,
    own: Mapping[int, Contribution],
    size: int,
    bits: int,
    dtype: torch.dtype,
    shared_buffers: Mapping[str, Tensor],
) -> Mean:
    """`own` is by replica. Each element is summed in the order of the replicas, by one worker or alike by all."""
    facts: Any = [[number, each.count, each.samples, bool(each.buffers)] for number, each in own.items()]
    lists, rank = (comm.gather(facts), comm.rank) if comm else ([facts], 0)
    samples = sum(each[2] for facts in lists for each in facts)
    # A swarm's replicas all have the number 0, and so stand in the order of their ranks.
    terms = sorted(
        (number, worker, count) for worker, facts in enumerate(lists) for number, count, *_ in facts if count
    )
    if not terms:
        return Mean(None, {}, samples)
    rows, width, total = range(size // ROW), row_bytes(bits, dtype), sum(count for *_, count in terms)
    spans = dict.fromkeys(range(len(lists)), rows)
    if sliced := comm and not (
        len(comm.reducers) == comm.size and sends_to_all(comm.size, len(terms), width / ROW / dtype.itemsize)
    ):
        spans = {owner: part(rows, len(comm.reducers), index) for index, owner in enumerate(comm.reducers)}
    pieces = _swap_pieces(comm, own, terms, spans, width)
    mean = torch.zeros(len(rows), ROW, dtype=dtype)
    slices = {owner: mean[span.start : span.stop].view(-1) for owner, span in spans.items()}
    if len(spans.get(rank, ())):
        for _, worker, count in terms:
            slices[rank].add_(decode(pieces[worker].pop(0), bits, dtype) * count)
        slices[rank].div_(total)
    if comm and sliced:
        comm.all_gather(slices)
    moved = any(each[3] for facts in lists for each in facts)
    return Mean(mean.view(-1), _mean_buffers(comm, own, terms, shared_buffers) if moved else {}, samples)


def _swap_pieces(
    comm: Communicator | None,
    own: Mapping[int, Contribution],
    terms: list[tuple[int, int, float]],
    spans: Mapping[int, range],
    width: int,
) -> dict[int, list[Tensor]]:
    """By worker, the rows of its replicas that this worker is to sum."""
    rank, workers = comm.rank if comm else 0, [worker for _, worker, _ in terms]
    changes = [own[number].change for number, worker, _ in terms if worker == rank]
    sends = {
        owner: torch.stack([each[span.start : span.stop] for each in changes])
        for owner, span in spans.items()
        if changes and span
    }
    rows = len(spans.get(rank, ()))
    inbox = {n: torch.empty(workers.count(n), rows, width, dtype=torch.uint8) for n in set(workers) - {rank} if rows}
    kept = {rank: sends.pop(rank)} if rank in sends else {}
    if comm:
        comm.exchange(sends, inbox)
    return {worker: list(stacked) for worker, stacked in (inbox | kept).items()}


def _mean_buffers(
    comm: Communicator | None,
    own: Mapping[int, Contribution],
    terms: list[tuple[int, int, float]],
    shared: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    rank = comm.rank if comm else 0
    mine = {f"{number}/{rank}/{name}": each for number in own for name, each in own[number].buffers.items()}
    found = {key: each for held in (gather_tensors(comm, mine) if comm else [mine]) for key, each in held.items()}
    means = {}
    for name in sorted({key.split("/", 2)[2] for key in found}):
        values = [found.get(f"{number}/{worker}/{name}", shared[name]).double() * n for number, worker, n in terms]
        mean = sum(values[1:], values[0]) / sum(count for *_, count in terms)
        means[name] = (mean if shared[name].is_floating_point() else mean.round()).to(shared[name].dtype)
    return means
