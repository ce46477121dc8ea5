"""A worker's side of its talk with the launcher: it asks for a group, and hears when that group must end."""

import os
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch.distributed as dist

from vbtrain.comm.gloo import errors_as_peer_lost
from vbtrain.comm.group import WorkerGroup, unless_lost
from vbtrain.run.job import Emit

_STORE_SECONDS = 60.0
# A worker that is past a step's commit barrier gets this long to finish the step, before its connections are cut.
_FINISH_SECONDS = 0.3
_FINISH_ON_HOST_SECONDS = 2.0


@dataclass(frozen=True)
class Round:
    """A round is one group of workers, from its forming until a worker is lost or a node joins."""

    name: str  # it names the group's lease
    store: str | tuple[str, int]  # the path of a file, or a host and a port
    size: int
    first_rank: int = 0  # that of this node's first worker
    address: str = "127.0.0.1"  # where the other workers reach this node's
    nodes: tuple[str, ...] = ()  # their names, in the order of the ranks; empty on a single host
    trains: bool = True  # otherwise the workers only save the state that they hold
    # The launcher fills these in for each worker.
    rank: int = 0
    output: Path = Path()  # where the run folder is now, as it may have been moved
    predecessors: tuple[str, ...] = ()  # the latest rounds that this node was in
    restarted: bool = False  # this node's workers have begun the run in one of them
    claimed: bool = False  # they have at least claimed the folder


@dataclass(frozen=True)
class RoundRequest:
    """What a worker tells its launcher when it asks for a group."""

    is_unsaved: bool = False  # it holds a state that no checkpoint has
    must_save: bool = False  # it cannot go on in its process, and wants to save before it is replaced
    signal: int | None = None  # it has left the run on this signal


@dataclass
class _RoundState:
    """This worker's place in one round, which the listening thread shares with the main one."""

    round: Round
    lost: threading.Event = field(default_factory=threading.Event)
    left: threading.Event = field(default_factory=threading.Event)
    group: WorkerGroup | None = None
    regroup_is_wanted: bool = False


class Meeting:
    """Gives a worker one group after another. A thread hears the launcher, so that it can end a wait."""

    def __init__(self, pipe: Connection, emit: Emit, checks_newcomers: bool) -> None:
        self.checks_newcomers = checks_newcomers  # whether the launcher needs the worker's credentials
        self._emit = emit
        self._offered: queue.SimpleQueue[_RoundState] = queue.SimpleQueue()
        self._current: _RoundState | None = None
        threading.Thread(target=self._listen, args=[pipe], name="vbtrain-meeting", daemon=True).start()

    def _listen(self, pipe: Connection) -> None:
        latest = None
        with suppress(EOFError, OSError):
            while message := pipe.recv():
                if isinstance(message, Round):
                    latest = _RoundState(message)
                    self._offered.put(latest)
                elif latest and message == "regroup":
                    latest.regroup_is_wanted = True
                elif latest and message == "lost":
                    _end_waits(latest)

    def next_round(self, request: RoundRequest) -> Round:
        """Ask for a group, and wait for it. The launcher limits that wait, by ending this worker."""
        self._emit("seeking", request)
        self._current = self._offered.get()
        return self._current.round

    def connect(self, timeout: float) -> WorkerGroup:
        """Connect to the other workers of the round. Raise PeerLost if one of them is lost first."""
        current = self._current
        assert current
        place = current.round

        def make_group() -> WorkerGroup:
            with errors_as_peer_lost():
                store = open_store(place)
            host = str(place.first_rank)
            return WorkerGroup(store, place.rank, place.size, host, place.address, timeout, current.lost)

        current.group = unless_lost(make_group, current.lost)
        current.group.check()
        return current.group

    def regroup_is_wanted(self) -> bool:
        return bool(self._current and self._current.regroup_is_wanted)

    def leave(self) -> None:
        """Cut the connections of the round at once, so that no other worker waits for this one."""
        if current := self._current:
            current.left.set()
            if current.group:
                current.group.abort()
            self._current = None


def open_store(place: Round) -> dist.Store:
    """Return the store through which the workers of a round find each other."""
    if isinstance(place.store, str):
        # The launcher closes the file for its next round, while a store opens its path for each use.
        return dist.FileStore(f"/proc/self/fd/{os.open(place.store, os.O_RDWR)}", -1)
    return dist.PrefixStore(place.name, dist.TCPStore(*place.store, timeout=timedelta(seconds=_STORE_SECONDS)))


def _end_waits(membership: _RoundState) -> None:
    """Make every wait for a lost worker fail. A frozen one closes no socket, so that would not happen by itself."""
    membership.lost.set()
    group = membership.group
    if group and (group.uses_nccl or not membership.left.wait(_FINISH_SECONDS)):
        # The workers of this host hear it from their leader, at the same point of the step, unless that one hangs.
        group.abort(within_host=False)
        if not membership.left.wait(_FINISH_ON_HOST_SECONDS):
            group.abort()
