"""Carries the training state from one group of workers to the next, in their memory.

A worker whose group breaks keeps a copy of its part of the last committed step. The next group looks for the most
advanced state of which it has every shard, and resumes from that as it would from a checkpoint.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vbtrain.checkpoint.manifest import step_folder
from vbtrain.checkpoint.memory import MemoryCheckpoint, Tensors, place_of
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.checkpoint.write import Writer
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.transfer import receive_state, send_state
from vbtrain.trainer.folder import RunFolder

_PLACES = "places"  # in a message, the key that says where the slices lie


@dataclass(frozen=True)
class HeldState:
    """What one worker holds of a committed step, in the host's memory."""

    generation: int  # that of the lease under which the step was taken; a later one overrules it, whatever its step
    layout: str  # workers cut their shards alike only if this is equal
    shard_count: int
    shards: dict[int, Tensors]  # its own, or all of them once it has been handed the others
    header: dict[str, Any]  # as in a checkpoint's manifest
    values: dict[str, Any]  # the JSON values of the training state
    carryover: dict[str, Any]  # what a checkpoint lacks: the latest log rows, and which periodic jobs are due when
    is_saved: bool = False

    def offer(self) -> dict[str, Any]:
        """Return what the others must know to choose a state. Each shard comes with a checksum of its names."""
        names = {str(shard): zlib.crc32(json.dumps(sorted(tensors)).encode()) for shard, tensors in self.shards.items()}
        return {"version": [self.generation, self.header["step"], self.layout, self.shard_count], "shards": names}

    def as_checkpoint(self, checkpoints: Path) -> MemoryCheckpoint:
        return MemoryCheckpoint.of(step_folder(checkpoints, self.header["step"]), self.header, self.values, self.shards)


@dataclass
class Handover:
    """What links a worker's Trainers, one for each group. It lasts as long as the worker's process."""

    regroup_is_wanted: Callable[[], bool]  # whether a node waits to join
    has_other_nodes: bool = False
    held: HeldState | None = None
    carryover: dict[str, Any] = field(default_factory=dict)  # those of the state from which this group goes on
    has_begun: bool = False  # whether this group's Trainer has its state, and has started its callbacks
    has_stepped: bool = False  # whether it has taken a step since
    closing_feeds: dict[str, Any] = field(default_factory=dict)  # those of the last group's trackers, by title
    leaving_signal: int | None = None  # set if this worker has left a run that others continue

    @property
    def is_unsaved(self) -> bool:
        """Return whether this worker holds a state that no checkpoint has."""
        return self.held is not None and not self.held.is_saved


@dataclass(frozen=True)
class Source:
    """The most advanced state of which a group has every shard."""

    version: list[Any]
    holders: list[list[int]]  # for each shard, the ranks that hold it

    @property
    def step(self) -> int:
        return int(self.version[1])


def choose_source(offers: Sequence[dict[str, Any] | None]) -> Source | None:
    """Return the state to go on from, given each worker's offer. Return None if no whole copy has survived."""
    versions = [offer["version"] for offer in offers if offer]
    for version in sorted(versions, reverse=True):
        held: list[dict[str, int]] = [
            offer["shards"] if offer and offer["version"] == version else {} for offer in offers
        ]
        holders = []
        for shard in map(str, range(version[3])):
            ranks = [rank for rank, shards in enumerate(held) if shard in shards]
            # A callback may keep other tensors on other workers. As in a checkpoint, the first one's count.
            holders.append([rank for rank in ranks if held[rank][shard] == held[ranks[0]][shard]])
        if all(holders):
            return Source(version, holders)
    return None


def agree_on_values(group: WorkerGroup, source: Source, held: HeldState | None) -> HeldState:
    """Return the source's state with only those shards that this worker has already. All workers call this."""
    first = source.holders[0][0]
    is_first = held is not None and group.rank == first
    header, values, carryover = group.gather([held.header, held.values, held.carryover] if held and is_first else None)[
        first
    ]
    own = {shard: held.shards[shard] for shard, ranks in enumerate(source.holders) if held and group.rank in ranks}
    generation, _, layout, shard_count = source.version
    return HeldState(generation, layout, shard_count, own, header, values, carryover)


def share_shards(group: WorkerGroup, source: Source, held: HeldState) -> HeldState:
    """Send each worker the shards that it lacks, and return the whole state. All workers call this."""
    if all(len(ranks) == group.size for ranks in source.holders):
        return held
    comm = group.communicator("handover", range(group.size))
    shards = dict(held.shards)
    for shard, ranks in enumerate(source.holders):
        senders = {rank: _nearest(group, rank, ranks) for rank in range(group.size) if rank not in ranks}
        if group.rank in senders:
            shards[shard] = _from_message(receive_state(comm, senders[group.rank]))
        elif receivers := [rank for rank, sender in senders.items() if sender == group.rank]:
            send_state(comm, _to_message(shards[shard]), receivers)
    return replace(held, shards=shards)


def _nearest(group: WorkerGroup, receiver: int, holders: list[int]) -> int:
    """Return a holder on the receiver's host, or else one that differs among receivers, so that they share the work."""
    host = next(ranks for ranks in group.hosts if receiver in ranks)
    return next((rank for rank in holders if rank in host), holders[receiver % len(holders)])


def _to_message(tensors: Tensors) -> dict[str, Any]:
    data = {name: value.data if isinstance(value, TensorSlice) else value for name, value in tensors.items()}
    return data | {_PLACES: {name: place_of(value) for name, value in tensors.items()}}


def _from_message(message: dict[str, Any]) -> Tensors:
    tensors: Tensors = {}
    for name, place in message[_PLACES].items():
        data: Tensor = message[name]
        tensors[name] = (
            TensorSlice(data, tuple(place["shape"]), tuple(place["order"]), place["start"]) if place else data
        )
    return tensors


def save_held(group: WorkerGroup, source: Source, held: HeldState, folder: RunFolder) -> None:
    """Write the source's state as a checkpoint, and complete the logs up to its step. All workers call this."""
    whole_holders = set(source.holders[0]).intersection(*source.holders)
    state: dict[str, Any] = dict(held.values) if group.rank == 0 else {}
    if whole_holders and group.rank == min(whole_holders):
        state |= Reader(held.as_checkpoint(folder.checkpoints))
    elif not whole_holders:  # then each worker holds at most one shard
        for shard, tensors in held.shards.items():
            state |= tensors if source.holders[shard][0] == group.rank else {}
    if group.rank == 0:
        folder.logs.append_missing(folder.metrics, held.carryover["rows"])
    writer = Writer(group)
    writer.guard = folder.lease.require if folder.lease else None
    try:
        writer.start(step_folder(folder.checkpoints, source.step), state, held.header)
        writer.wait()
    finally:
        writer.abandon()
    group.barrier()
