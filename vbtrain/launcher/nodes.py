"""A cluster of launchers that may join and be lost while the run goes on."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from vbtrain.comm.addresses import address_towards, host_identity, outward_address
from vbtrain.errors import Interrupted, TrainingError
from vbtrain.launcher.board import Board, Entry, FolderBoard, StoreBoard, serve_store
from vbtrain.launcher.cluster import Cluster, Round, RunOver
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.roster import SILENCE_SECONDS, Roster
from vbtrain.launcher.start import RendezvousOptions
from vbtrain.membership.swarm.matchmaking import Group
from vbtrain.processes import REGROUP_SIGNAL, in_thread

log = logging.getLogger(__name__)

_JOIN_SECONDS = 600.0
_EXTRA_NODES_SECONDS = 3.0  # for more nodes, once there are enough
_STORE_SECONDS = 60.0


class Nodes(Cluster):
    """They form groups as a swarm's peers do. The first node of a group serves its workers' store."""

    def __init__(self, options: RendezvousOptions) -> None:
        self._options = options
        self._group: Group = ()
        self._roster: Roster | None = None
        self._server: dist.TCPStore | None = None
        self._serves_board = False
        self._waits_for_more = True  # before its first round
        self.owns_folder = False

    def join(self, workers: int, cancelled: Callable[[], Any]) -> Round:
        options, started = self._options, time.monotonic()
        log.info(f"Waiting for {options.fewest} node(s) at {options}.")
        opening = None if self._roster else in_thread(self._open_board)
        while time.monotonic() - started < _JOIN_SECONDS:
            if number := cancelled():
                raise Interrupted(number)
            if opening and opening.done():
                self._roster = Roster(
                    opening.result(), options.fewest, options.most, {"workers": workers, "host": host_identity()}
                )
                opening = None
            if roster := self._roster:
                if formation := self._advance(roster):
                    return formation
                if roster.cut_off:
                    raise TrainingError(self._lost_contact_message)
            time.sleep(0.02)
        raise TrainingError(
            f"Could not meet {options.fewest} node(s) at {options}: too few came, or the run has ended. "
            "Start the nodes again with --resume."
        )

    def _open_board(self) -> Board:
        if self._options.folder:
            return FolderBoard(self._options.folder)
        board = StoreBoard(self._options.host, self._options.port, _JOIN_SECONDS)
        self._serves_board = board.serving
        return board

    def _advance(self, roster: Roster) -> Round | None:
        """One look at the others: seek a group, enter one, or find that it is whole."""
        roster.urgent = True
        with roster.matchmaker() as matchmaker:
            own = matchmaker.own
            if own.group == self._group and not own.seeking:  # the last round is over, or there has been none
                matchmaker.seek(time.monotonic())
                self._group, self._sought_at, self.owns_folder = (), time.monotonic(), False
            if any(roster.entries[name].get("over") for name in roster.seen_alive):
                raise RunOver
            if matchmaker.own.seeking:
                early = time.monotonic() - self._sought_at < _EXTRA_NODES_SECONDS
                matchmaker.decide(self._options.most if early and self._waits_for_more else 0)
                return None
            if not matchmaker.can_form():
                matchmaker.seek(time.monotonic())
                return None
            group, entries = own.group, roster.entries
        members = [entries.get(name, {}) for name, _ in group]
        if not all(members):  # its own entry has not come back yet
            return None
        token = repr(group)
        if group[0][0] == roster.name and roster.metadata.get("store", {}).get("round") != token:
            roster.metadata = roster.metadata | {"store": self._serve(members) | {"round": token}}
        store = members[0].get("store", {})
        if store.get("round") != token or any(member["record"].group != group for member in members):
            return None
        roster.urgent, self._group, self._waits_for_more = False, group, False
        place, counts = [name for name, _ in group].index(roster.name), [member["workers"] for member in members]
        self.owns_folder = place == 0

        def open_store() -> dist.Store:
            client = dist.TCPStore(store["host"], store["port"], timeout=timedelta(seconds=_STORE_SECONDS))
            return dist.PrefixStore(token, client)

        return Round(open_store, sum(counts[:place]), sum(counts), address_towards(store["host"]))

    def _serve(self, members: list[Entry]) -> Entry:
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
        """What members of this round have said in it."""
        entries = [self._roster.entries.get(name, {}) for name, _ in self._group] if self._roster else []
        return [entry[kind][1] for entry in entries if entry.get(kind, [None])[0] == repr(self._group)]

    def _publish(self, kind: str, content: Any) -> None:
        if self._roster:
            self._roster.metadata = self._roster.metadata | {kind: [repr(self._group), content]}
            self._roster.synchronize()

    def membership_change(self) -> str | None:
        assert self._roster
        with self._roster.matchmaker() as matchmaker:
            whole, live = matchmaker.can_form(), matchmaker.live
        if self._roster.cut_off or self._messages("error") or not (whole or self._messages("done")):
            return "lost"
        waiting = any(each.seeking and each.name in self._roster.seen_alive for each in live.values())
        return "joining" if whole and waiting and len(self._group) < self._options.most else None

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
            self._publish("done", True)  # so that the others do not take its leaving for a loss while they finish
        heard = self._roster.synchronize()
        if result.kind == "done":
            leaving = self._messages("leaving")
            spare = leaving and "host" not in leaving and len(self._group) - len(leaving) >= self._options.fewest
            if not signalled and (result.signal == REGROUP_SIGNAL or (result.signal and spare)):
                return ExitResult("regroup", "The nodes have changed; going on from the checkpoint.")
            if result.summary and not result.signal:
                self._roster.metadata = self._roster.metadata | {"over": True}
            return result
        if not heard:
            self.owns_folder = False  # the other nodes may be going on without this one
            return ExitResult("failed", self._lost_contact_message)
        for kind, message in self._messages("error"):
            return ExitResult(kind, f"On another node: {message}")
        return result if result.died_here else self._regroup_unless_stuck(result)

    def _regroup_unless_stuck(self, result: ExitResult) -> ExitResult:
        """Nodes may come and go without limit; rounds that fail with all nodes present count as restarts."""
        assert self._roster
        deadline = time.monotonic() + SILENCE_SECONDS + 2
        while time.monotonic() < deadline:
            for kind, message in self._messages("error"):
                return ExitResult(kind, f"On another node: {message}")
            with self._roster.matchmaker() as matchmaker:
                if not matchmaker.can_form() or self._roster.cut_off:
                    return ExitResult("regroup", "A node was lost or is restarting; going on from the last checkpoint.")
            time.sleep(0.05)
        return result

    def close(self) -> None:
        """The others may still need this node's store, or have yet to read its last words."""
        if not (roster := self._roster):
            return
        with roster.matchmaker() as matchmaker:
            matchmaker.leave()
        roster.urgent, deadline = True, time.monotonic() + 5
        while roster.synchronize(1) and time.monotonic() < deadline:
            with roster.matchmaker() as matchmaker:
                live = [each for each in matchmaker.live.values() if each.name in roster.listed]
            if not any(each.group == self._group or "over" in roster.metadata for each in live if self._group):
                break
            time.sleep(0.05)
        roster.close()
