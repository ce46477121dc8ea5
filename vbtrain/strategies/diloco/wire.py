"""This module encodes and averages the replicas' changes. The bits do not depend on which worker holds a replica."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.tensors import gather_tensors
from vbtrain.schedule.plan import part

ROW = 64  # the number of values that share one scale


def row_bytes(bits: int, dtype: torch.dtype) -> int:
    """Return the size of one encoded row. With 32 bits, values are sent unchanged in their own dtype."""
    return ROW * dtype.itemsize if bits == 32 else 4 + ROW * bits // 8


def encode(values: Tensor, bits: int) -> Tensor:
    """Encode every ROW values as one row of bytes, so that a message can be split between any two rows."""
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
    """Return the flat values that `encode` turned into these rows."""
    if bits == 32:
        return rows.view(dtype).flatten()
    scales = rows[:, :4].clone(memory_format=torch.contiguous_format)
    packed = rows[:, 4:].clone(memory_format=torch.contiguous_format)
    if bits == 4:
        levels = torch.cat([packed & 15, packed >> 4], 1).to(dtype) - 8
    else:
        levels = packed.view(getattr(torch, f"int{bits}")).to(dtype)
    return (levels * scales.view(torch.float32)).flatten()


def sends_to_all(workers: int, replicas: int, size: float) -> bool:
    """Return whether sending whole changes to every worker takes fewer bytes than summing them in slices.

    `size` is the size of an encoded change as a fraction of the uncompressed one.
    """
    per_worker = replicas / workers * size
    return per_worker * workers < per_worker + 1


@dataclass
class Contribution:
    """A contribution is what one replica sends in one fragment's round."""

    count: float  # the sum of its losses' counts, which is its weight in the mean
    samples: int
    change: Tensor  # encoded, on the CPU
    buffers: dict[str, Tensor]  # those that differ from the shared ones


@dataclass
class Mean:
    """This is the result of a round: the weighted means of the changes and buffers, and the total of the samples."""

    change: Tensor | None  # None if every replica's count was 0
    buffers: dict[str, Tensor]
    samples: int


def average(
    comm: Communicator | None,
    contributions: Mapping[int, Contribution],
    size: int,
    bits: int,
    dtype: torch.dtype,
    shared_buffers: Mapping[str, Tensor],
) -> Mean:
    """Return the mean of all replicas' contributions, weighted by their counts. All workers call this.

    `contributions` holds this worker's, by replica number. Each element is summed in the order of the replicas, either
    by the one worker that owns its slice or identically by every worker.
    """
    headers: Any = [[number, item.count, item.samples, bool(item.buffers)] for number, item in contributions.items()]
    headers_by_worker = comm.gather(headers) if comm else [headers]
    rank = comm.rank if comm else 0
    samples = 0
    buffers_changed = False
    terms = []
    for worker, worker_headers in enumerate(headers_by_worker):
        for number, count, replica_samples, has_buffers in worker_headers:
            samples += replica_samples
            buffers_changed |= has_buffers
            if count:
                terms.append((number, worker, count))
    terms.sort()  # a swarm's replicas all have the number 0, and so are ordered by rank
    if not terms:
        return Mean(None, {}, samples)
    rows = range(size // ROW)
    width = row_bytes(bits, dtype)
    total = sum(count for *_, count in terms)
    spans = dict.fromkeys(range(len(headers_by_worker)), rows)  # the rows that each worker sums
    sliced = False
    if comm:
        fully_connected = len(comm.reducers) == comm.size
        sliced = not (fully_connected and sends_to_all(comm.size, len(terms), width / ROW / dtype.itemsize))
        if sliced:
            spans = {owner: part(rows, len(comm.reducers), index) for index, owner in enumerate(comm.reducers)}
    pieces = _exchange_rows(comm, contributions, terms, spans, width)
    mean = torch.zeros(len(rows), ROW, dtype=dtype)
    slices = {owner: mean[span.start : span.stop].view(-1) for owner, span in spans.items()}
    if len(spans.get(rank, ())):
        for _, worker, count in terms:
            slices[rank].add_(decode(pieces[worker].pop(0), bits, dtype) * count)
        slices[rank].div_(total)
    if comm and sliced:
        comm.all_gather(slices)
    buffers = _mean_buffers(comm, contributions, terms, shared_buffers) if buffers_changed else {}
    return Mean(mean.view(-1), buffers, samples)


def _exchange_rows(
    comm: Communicator | None,
    contributions: Mapping[int, Contribution],
    terms: list[tuple[int, int, float]],
    spans: Mapping[int, range],
    width: int,
) -> dict[int, list[Tensor]]:
    """Send each worker the rows that it sums. Return this worker's rows of every change, by the worker that sent it."""
    rank = comm.rank if comm else 0
    workers = [worker for _, worker, _ in terms]
    changes = [contributions[number].change for number, worker, _ in terms if worker == rank]
    sends = {
        owner: torch.stack([change[span.start : span.stop] for change in changes])
        for owner, span in spans.items()
        if changes and span
    }
    rows = len(spans.get(rank, ()))
    inbox = {
        sender: torch.empty(workers.count(sender), rows, width, dtype=torch.uint8)
        for sender in set(workers) - {rank}
        if rows
    }
    kept = {rank: sends.pop(rank)} if rank in sends else {}
    if comm:
        comm.exchange(sends, inbox)
    return {worker: list(stacked) for worker, stacked in (inbox | kept).items()}


def _mean_buffers(
    comm: Communicator | None,
    contributions: Mapping[int, Contribution],
    terms: list[tuple[int, int, float]],
    shared: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Return the weighted mean of each buffer that a replica has changed. The others count with the shared value."""
    rank = comm.rank if comm else 0
    local = {
        f"{number}/{rank}/{name}": buffer
        for number in contributions
        for name, buffer in contributions[number].buffers.items()
    }
    gathered = gather_tensors(comm, local) if comm else [local]
    found = {key: buffer for buffers in gathered for key, buffer in buffers.items()}
    means = {}
    for name in sorted({key.split("/", 2)[2] for key in found}):
        wide = torch.promote_types(shared[name].dtype, torch.float64)
        values = [
            found.get(f"{number}/{worker}/{name}", shared[name]).to(wide) * count for number, worker, count in terms
        ]
        mean = sum(values[1:], values[0]) / sum(count for *_, count in terms)
        means[name] = (mean if shared[name].is_floating_point() or mean.is_complex() else mean.round()).to(
            shared[name].dtype
        )
    return means
