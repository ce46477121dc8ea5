"""A cluster of launchers that may join and be lost while the run goes on."""

import json
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousError

from vbtrain.comm.addresses import address_towards
from vbtrain.errors import Interrupted, TrainingError
from vbtrain.launch import rendezvous
from vbtrain.launch.cluster import Cluster, Round
from vbtrain.launch.result import ExitResult
from vbtrain.processes import REGROUP_SIGNAL, in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")
_SILENCE_SECONDS = rendezvous.HEARTBEAT_SECONDS * rendezvous.MISSED_HEARTBEATS
_JOIN_SECONDS = 600.0


class Nodes(Cluster):
    """Every call on the store runs in a thread, since one to a host that was cut off may never return."""

    def __init__(self, fewest: int, most: int, host: str, port: int) -> None:
        self._limits, self._host, self._port = (fewest, most), host, port
        self._handler: Any = None
        self._serving = False
        self._poll: Future[str | None] | None = None
        self._news: str | None = None
        self._heard_at = time.monotonic()

    def join(self, workers: int, cancelled: Callable[[], Any]) -> Round:
        log.info(f"Waiting for {self._limits[0]} node(s) at {self._host}:{self._port}.")
        joining, deadline = in_thread(lambda: self._join(workers)), time.monotonic() + _JOIN_SECONDS + 30
        while time.monotonic() < deadline:
            if number := cancelled():
                raise Interrupted(number)
            try:
                formation = joining.result(0.1)
            except TimeoutError:
                continue
            except (RendezvousError, RuntimeError) as error:
                if isinstance(error, TrainingError):
                    raise
                break
            self._poll, self._news, self._heard_at = None, None, time.monotonic()
            return formation
        raise TrainingError(
            f"Could not meet {self._limits[0]} node(s) at {self._host}:{self._port}: too few came, the run has "
            "ended, or the node with that address is gone. Start the nodes again with --resume."
        )

    def _join(self, workers: int) -> Round:
        if self._handler is None:
            self._store, self._serving = rendezvous.open_store(self._host, self._port, _JOIN_SECONDS)
            self._address = address_towards(self._host)
            self._handler = rendezvous.make_handler(self._store, self._limits, self._address, _JOIN_SECONDS)
        met = self._handler.next_rendezvous()
        self._round, self._size = met.store, met.world_size
        met.store.set(f"node/{met.rank}", json.dumps([workers, secrets.token_hex(8)]))
        keys = [f"node/{rank}" for rank in range(met.world_size)]
        met.store.wait(keys, timedelta(seconds=60))
        counts, tokens = zip(*(json.loads(met.store.get(key)) for key in keys), strict=True)
        self.owns_folder = met.rank == 0

        def open_store() -> dist.Store:
            return dist.PrefixStore(tokens[0], dist.TCPStore(self._host, self._port, timeout=timedelta(seconds=60)))

        return Round(open_store, sum(counts[: met.rank]), sum(counts), self._address)

    def news(self) -> str | None:
        if self._poll and self._poll.done():
            if self._poll.exception():
                return "lost"
            self._news, self._heard_at, self._poll = self._poll.result(), time.monotonic(), None
        if self._poll is None and time.monotonic() - self._heard_at > 0.5:
            self._poll = in_thread(self._ask)
        return "lost" if time.monotonic() - self._heard_at > _SILENCE_SECONDS else self._news

    def _ask(self) -> str | None:
        waiting = self._handler.num_nodes_waiting()  # this also drops the nodes whose heartbeats have stopped
        if len(self._handler._state_holder.state.participants) < self._size or self._round.check(["error"]):
            return "lost"
        return "joining" if waiting and self._size < self._limits[1] else None

    def announce_leaving(self) -> None:
        _bounded(lambda: self._round.set("leaving", "host" if self._serving else "node"))

    def conclude(self, result: ExitResult, signalled: bool) -> ExitResult:
        if result.kind in ("refused", "failed"):
            _bounded(lambda: self._round.set("error", json.dumps([result.kind, result.message])))
            return result
        notes = _bounded(
            lambda: {key: self._round.get(key) for key in ("error", "leaving") if self._round.check([key])}
        )
        if result.kind == "done":
            spare = notes and notes.get("leaving") == b"node" and self._size > self._limits[0] and not signalled
            if result.signal == REGROUP_SIGNAL or (result.signal and spare):
                return ExitResult("regroup", "The nodes have changed; going on from the checkpoint.")
            return result
        if notes is None:
            self.owns_folder = False  # the other nodes may be going on without this one
            return ExitResult(
                "failed", f"Lost contact with {self._host}:{self._port}. Start this node again to rejoin."
            )
        if "error" in notes:
            kind, message = json.loads(notes["error"])
            return ExitResult(kind, f"On another node: {message}")
        if result.died_here:  # which counts as a restart
            return result
        return self._regroup_unless_stuck(result)

    def _regroup_unless_stuck(self, result: ExitResult) -> ExitResult:
        """Nodes may come and go without limit; rounds that fail with all nodes present count as restarts."""
        deadline = time.monotonic() + _SILENCE_SECONDS + 2
        while self.news() != "lost":
            if time.monotonic() > deadline:
                return result
            time.sleep(0.1)
        return ExitResult("regroup", "A node was lost or is restarting; going on from the last checkpoint.")

    def close(self) -> None:
        if self._handler is None or not hasattr(self, "_round"):
            return
        _bounded(lambda: self._round.add("closed", 1))
        deadline = time.monotonic() + 5
        while self._serving and time.monotonic() < deadline:  # the others still have a last question for the store
            if (_bounded(lambda: self._round.add("closed", 0)) or 0) >= self._size:
                break
            time.sleep(0.05)
        _bounded(self._handler._stop_heartbeats)


def _bounded(work: Callable[[], T]) -> T | None:
    with suppress(TimeoutError, RuntimeError):
        return in_thread(work).result(3)
    return None
