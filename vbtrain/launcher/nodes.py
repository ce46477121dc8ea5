"""The launchers of several nodes form a cluster, which nodes may join and leave during the run."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from vbtrain.buckets.local import url_of
from vbtrain.comm.addresses import address_towards, host_identity, outward_address
from vbtrain.errors import Interrupted, TrainingError
from vbtrain.launcher.board import Board, Entry, FolderBoard, StoreBoard, serve_store
from vbtrain.launcher.bucket_board import BucketBoard
from vbtrain.launcher.cluster import Cluster, Round, RunOver
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.roster import SILENCE_SECONDS, Roster
from vbtrain.launcher.start import RendezvousOptions
from vbtrain.membership.matchmaking import Group
from vbtrain.processes import REGROUP_SIGNAL, in_thread, wait_until

log = logging.getLogger(__name__)

_JOIN_SECONDS = 600.0
_EXTRA_NODES_SECONDS = 3.0  # how long the first round waits for more nodes than the minimum
_STORE_SECONDS = 60.0


class Nodes(Cluster):
    """This cluster's nodes form groups with the same matchmaking as a swarm's peers.

    With a shared folder, the first node of a group serves the workers' store. With HOST:PORT, the workers use the
    board's store.
    """

    def __init__(self, options: RendezvousOptions) -> None:
        self._options = options
        self._group: Group = ()
        self._roster: Roster | None = None
        self._server: dist.TCPStore | None = None
        self._serves_board = False
        self._waits_for_more = True  # true until the first round has formed
        self.owns_folder = False

    def join(self, workers: int, cancelled: Callable[[], Any]) -> Round:
        options = self._options
        started = time.monotonic()
        log.info(f"Waiting for {options.min_nodes} node(s) at {options}.")
        opening = None if self._roster else in_thread(self._open_board)
        while time.monotonic() - started < _JOIN_SECONDS:
            if number := cancelled():
                raise Interrupted(number)
            if opening and opening.done():
                self._roster = Roster(
                    opening.result(),
                    options.min_nodes,
                    options.max_nodes,
                    {"workers": workers, "host": host_identity()},
                )
                opening = None
            if roster := self._roster:
                if new_round := self._advance(roster):
                    return new_round
                if roster.cut_off:
                    raise TrainingError(self._lost_contact_message)
            time.sleep(0.02)
        raise TrainingError(
            f"Could not meet {options.min_nodes} node(s) at {options}: too few came, or the run has ended. "
            "Start the nodes again with --resume."
        )

    def _open_board(self) -> Board:
        if self._options.folder:
            url = url_of(self._options.folder)
            return BucketBoard(url) if url else FolderBoard(self._options.folder)
        board = StoreBoard(self._options.host, self._options.port, _JOIN_SECONDS)
        self._serves_board = board.serving
        return board

    def _advance(self, roster: Roster) -> Round | None:
        """Take one step of matchmaking. Return the round once all members have entered the same group."""
        roster.urgent = True
        with roster.matchmaker() as matchmaker:
            record = matchmaker.own
            if record.group == self._group and not record.seeking:  # the last round is over, or there has been none
                matchmaker.seek(time.monotonic())
                self._group = ()
                self._sought_at = time.monotonic()
                self.owns_folder = False
            if any(roster.entries[name].get("over") for name in roster.seen_alive):
                raise RunOver
            if matchmaker.own.seeking:
                early = time.monotonic() - self._sought_at < _EXTRA_NODES_SECONDS
                matchmaker.decide(self._options.max_nodes if early and self._waits_for_more else 0)
                return None
            if not matchmaker.can_form():
                matchmaker.seek(time.monotonic())
                return None
            group = record.group
            entries = roster.entries
        members = [entries.get(name, {}) for name, _ in group]
        if not all(members):  # this node has not yet read its own entry back from the board
            return None
        round_id = repr(group)
        if group[0][0] == roster.name and roster.metadata.get("store", {}).get("round") != round_id:
            roster.metadata = roster.metadata | {"store": self._serve(members) | {"round": round_id}}
        store = members[0].get("store", {})
        if store.get("round") != round_id or any(member["record"].group != group for member in members):
            return None
        roster.urgent = False
        self._group = group
        self._waits_for_more = False
        node_rank = [name for name, _ in group].index(roster.name)
        worker_counts = [member["workers"] for member in members]
        self.owns_folder = node_rank == 0

        def open_store() -> dist.Store:
            client = dist.TCPStore(store["host"], store["port"], timeout=timedelta(seconds=_STORE_SECONDS))
            return dist.PrefixStore(round_id, client)

        return Round(open_store, sum(worker_counts[:node_rank]), sum(worker_counts), address_towards(store["host"]))

    def _serve(self, members: list[Entry]) -> Entry:
        """Return the host and port of the workers' store, after starting it on this node if necessary."""
        if not self._options.folder:
            return {"host": self._options.host, "port": self._options.port}
        address = "127.0.0.1" if len({member["host"] for member in members}) == 1 else outward_address()
        if self._server is None or self._server.host != address:
            self._server = serve_store(address, 0, _STORE_SECONDS)
        return {"host": address, "port": self._server.port}

    @property
    def _lost_contact_message(self) -> str:
        return f"Lost contact with {self._options}. Start this node again to rejoin."

    def _messages(self, kind: str) -> list[Any]:
        """Return the messages of this kind that the members have published in the current round."""
        entries = [self._roster.entries.get(name, {}) for name, _ in self._group] if self._roster else []
        return [entry[kind][1] for entry in entries if entry.get(kind, [None])[0] == repr(self._group)]

    def _publish(self, kind: str, content: Any) -> None:
        """Publish a message for the current round in this node's entry."""
        if self._roster:
            self._roster.metadata = self._roster.metadata | {kind: [repr(self._group), content]}
            self._roster.synchronize()

    def membership_change(self) -> str | None:
        assert self._roster
        with self._roster.matchmaker() as matchmaker:
            intact = matchmaker.can_form()
            live = matchmaker.live
        if self._roster.cut_off or self._messages("error") or not (intact or self._messages("done")):
            return "lost"
        waiting = any(node.seeking and node.name in self._roster.seen_alive for node in live.values())
        return "joining" if intact and waiting and len(self._group) < self._options.max_nodes else None

    def reset_timeouts(self) -> None:
        if self._roster:
            self._roster.reset_timeouts()

    def announce_leaving(self) -> None:
        self._publish("leaving", "host" if self._serves_board else "node")

    def conclude(self, result: ExitResult, signalled: bool) -> ExitResult:
        assert self._roster
        if result.kind in ("refused", "failed"):
            self._publish("error", [result.kind, result.message])
            return result
        if result.summary:
            self._publish("done", True)  # so that nodes that are still finishing do not count this one as lost
        board_reachable = self._roster.synchronize()
        if result.kind == "done":
            leaving = self._messages("leaving")
            # The run can continue if the board's host stays and enough nodes remain.
            remaining = len(self._group) - len(leaving)
            can_continue = leaving and "host" not in leaving and remaining >= self._options.min_nodes
            if not signalled and (result.signal == REGROUP_SIGNAL or (result.signal and can_continue)):
                return ExitResult("regroup", "The nodes have changed; going on from the checkpoint.")
            if result.summary and not result.signal:
                self._roster.metadata = self._roster.metadata | {"over": True}
            return result
        if not board_reachable:
            self.owns_folder = False  # the other nodes may be going on without this one
            return ExitResult("failed", self._lost_contact_message)
        if not result.died_here:
            # Nodes may come and go without limit, but a round that fails with all nodes present counts as a restart.
            wait_until(lambda: self._messages("error") or self._has_lost_node(), SILENCE_SECONDS + 2, 0.05)
        for kind, message in self._messages("error"):
            return ExitResult(kind, f"On another node: {message}")
        if not result.died_here and self._has_lost_node():
            return ExitResult("regroup", "A node was lost or is restarting; going on from the last checkpoint.")
        return result

    def _has_lost_node(self) -> bool:
        assert self._roster
        with self._roster.matchmaker() as matchmaker:
            return not matchmaker.can_form() or self._roster.cut_off

    def close(self) -> None:
        """Leave the cluster, after a short wait for nodes that still need this node's store or its last entry."""
        if not (roster := self._roster):
            return
        with roster.matchmaker() as matchmaker:
            matchmaker.leave()
        roster.urgent = True
        deadline = time.monotonic() + 5
        while roster.synchronize(1) and time.monotonic() < deadline:
            with roster.matchmaker() as matchmaker:
                live = [node for node in matchmaker.live.values() if node.name in roster.listed]
            if not self._group or not any(node.group == self._group or "over" in roster.metadata for node in live):
                break
            time.sleep(0.05)
        roster.close()
