"""The launchers of several nodes form a cluster, which nodes may join and leave during the run."""

import hashlib
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from vbtrain.buckets.local import url_of
from vbtrain.launcher.board import Entry, FolderBoard, serve_store
from vbtrain.launcher.bucket_board import BucketBoard
from vbtrain.launcher.cluster import Cluster, RunOver
from vbtrain.launcher.newcomers import NEWCOMER_STEPS, Gate
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.roster import Roster
from vbtrain.launcher.start import RendezvousOptions
from vbtrain.membership.matchmaking import Group, Record
from vbtrain.processes import wait_until
from vbtrain.run.job import Job
from vbtrain.run.meeting import Round
from vbtrain.trainer.folder import RunFolder, read_summary

log = logging.getLogger(__name__)

_JOIN_SECONDS = 600.0
_LINK_SECONDS = 30.0  # for a newcomer to reach all nodes
# How long the first round waits for more nodes than the minimum: for any at all, and for one that is seen building.
_EXTRA_NODES_SECONDS = 3.0
_BUILDING_NODES_SECONDS = 30.0
_SPARE_SECONDS = 5.0
_STORE_SECONDS = 60.0


class Nodes(Cluster):
    """This cluster's nodes form groups with the same matchmaking as a swarm's peers.

    The first node of a group serves its workers' store, and writes the run folder.
    """

    checks_newcomers = True

    def __init__(self, options: RendezvousOptions, job: Job, workers: int) -> None:
        self._options = options
        self._folder = RunFolder(job.output)
        shards = [count for count in (job.config.model.shards, job.config.optimizer.shards) if isinstance(count, int)]
        self._shards = max(shards, default=1)  # a group's workers must be a multiple of this
        self._roster = Roster(workers)
        self._roster.publish(last_round=[0, 0])  # its number, and this node's ticket in it
        self._matchmaker = self._roster.matchmaker
        self._gate = Gate(self._roster, options)
        self._group: Group = ()  # that of the last round that has formed
        self._has_formed = False
        self._server: dist.TCPStore | None = None
        self._launched_at = time.time()
        self._waiting_since: float | None = None
        self._spare_at = -math.inf  # when this node last saw the others train without it
        self._logged: set[object] = set()
        if options.folder:
            url = url_of(options.folder)
            self._roster.meet_on(BucketBoard(url) if url else FolderBoard(options.folder))
        else:
            self._roster.meet_at(options.host, options.port)

    def report(self, kind: str, content: Any) -> None:
        if kind == "credentials":
            self._gate.present_credentials(content)
        else:
            self._gate.accept_settings(content)

    def count_steps(self, steps: int) -> None:
        steps = min(steps, NEWCOMER_STEPS)
        if steps > self._roster.own.get("steps_taken", 0):
            self._roster.publish(steps_taken=steps)
            with self._roster.lock:
                self._matchmaker.own = replace(self._matchmaker.own, is_new=False)

    def _observe(self) -> None:
        """Show the matchmaker the nodes that train the same job as this one, unless they have been left behind."""
        entries = filter(self._gate.matches, self._roster.entries.values())
        records = [entry["record"] for entry in entries if not self._is_left_behind(entry)]
        self._matchmaker.observe(records, time.monotonic())

    def _is_left_behind(self, entry: Entry) -> bool:
        """Return whether a node is still busy in a round before this one's last, so that its state is of no use."""
        number, ticket = entry["last_round"]
        return bool(ticket == entry["record"].ticket and 0 < number < self._roster.own["last_round"][0])

    def next_round(self, workers: int, is_unsaved: bool, must_save: bool) -> Round | None:
        roster = self._roster
        if self._run_is_over():
            raise RunOver(ExitResult("done", "The other nodes have ended the run without this one."))
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            roster.publish(is_unsaved=is_unsaved, must_save=must_save)
        with roster.lock:
            record = self._matchmaker.own
            self._observe()
            if self._has_formed or record.gone or not record.ticket:
                self._seek()
            elif record.seeking:
                self._matchmaker.decide(select=self._select)
            elif not self._matchmaker.can_form():
                self._seek()
            if (self._matchmaker.own.ticket, self._matchmaker.own.group) != (record.ticket, record.group):
                roster.publish()
            formed = self._formed_round()
        if formed:
            self._waiting_since = None
        elif not is_unsaved:
            self._check_waiting(time.monotonic() - self._waiting_since)
        return formed

    def _seek(self) -> None:
        """Begin to seek a group. A newcomer first waits until it is linked to all, or it would split the run."""
        roster = self._roster
        if self._matchmaker.own.ticket or (roster.has_looked_around and not roster.unlinked()):
            self._log_lost_nodes()
            self._matchmaker.seek(time.monotonic())
            self._has_formed = False

    def _log_lost_nodes(self) -> None:
        present = self._roster.present()
        for name, _ in self._group:
            entry = self._roster.entries.get(name)
            if entry and name not in present and (name, self._group) not in self._logged:
                self._logged.add((name, self._group))
                log.warning(f"The node {entry['label']} {'has left' if entry.get('ended') else 'is lost'}.")

    def _entry(self, name: str) -> Entry:
        return self._roster.own if name == self._roster.name else self._roster.entries[name]

    def _select(self, seekers: list[Record]) -> list[Record]:
        """Return the seekers that are to form the next group, or none if it is better to wait."""
        if self._gate.stronger_rivals():
            return []
        entries = [self._entry(record.name) for record in seekers]
        count = self._count_that_can_train(entries)
        # If a node with unsaved steps would be left out, or any must save, all first form a round that only saves.
        is_unsaved = [entry["is_unsaved"] for entry in entries]
        if any(is_unsaved[count:]) or any(entry["must_save"] for entry in entries):
            return seekers
        return [] if count < self._options.max_nodes and self._expects_more(seekers) else seekers[:count]

    def _count_that_can_train(self, entries: list[Entry]) -> int:
        """Return how many of these nodes can train together, counted from the first. It is 0 if they are too few."""
        counts = range(min(len(entries), self._options.max_nodes), self._options.min_nodes - 1, -1)
        fitting = [count for count in counts if not sum(each["workers"] for each in entries[:count]) % self._shards]
        if fitting or not counts:
            return max(fitting, default=0)
        # The engine refuses shards that do not divide its workers, which is right if no further node can come.
        return counts[0] if counts[0] == self._options.max_nodes else 0

    def _expects_more(self, seekers: list[Record]) -> bool:
        """Return whether a run that has not begun should wait a little for nodes that were started with these."""
        if not all(record.is_new for record in seekers):
            return False
        is_building = any(not entry["record"].ticket for entry in self._roster.present().values())
        since_launch = time.time() - self._launched_at
        return since_launch < _EXTRA_NODES_SECONDS or (
            is_building and self._matchmaker.sought_for < _BUILDING_NODES_SECONDS
        )

    def _formed_round(self) -> Round | None:
        """Return the round once all members have entered the same group, and the first has a store for it."""
        roster = self._roster
        group = self._matchmaker.own.group
        if not group or self._has_formed:
            return None
        names = [name for name, _ in group]
        members = [self._entry(name) for name in names]
        round_name = hashlib.sha256(repr(group).encode()).hexdigest()[:12]
        address = roster.own["addresses"][0 if len({member["host"] for member in members}) == 1 else -1][0]
        if names[0] == roster.name and roster.own.get("round", {}).get("name") != round_name:
            trains = self._count_that_can_train(members) == len(members) and not any(
                member["must_save"] for member in members
            )
            number = 1 + max(member["last_round"][0] for member in members)
            roster.publish(
                round={"name": round_name, "number": number, "store": self._serve(address), "trains": trains}
            )
        offer = self._entry(names[0]).get("round", {})
        has_entered = [name == roster.name or roster.entries[name]["record"].group == group for name in names]
        if offer.get("name") != round_name or not all(has_entered):
            return None
        self._group = group
        self._has_formed = True
        roster.publish(last_round=[offer["number"], self._matchmaker.own.ticket])
        self._logged.clear()
        workers = [member["workers"] for member in members]
        first_rank = sum(workers[: names.index(roster.name)])
        labels = tuple(member["label"] for member in members)
        return Round(round_name, tuple(offer["store"]), sum(workers), first_rank, address, labels, offer["trains"])

    def _serve(self, address: str) -> tuple[str, int]:
        """Return the host and port of the workers' store, after starting it on this node if necessary."""
        if self._server is None or self._server.host != address:
            self._server = serve_store(address, 0, _STORE_SECONDS)
        return address, self._server.port

    def _check_waiting(self, waited: float) -> None:
        """Say why this node waits, and raise RunOver if that has no point any more."""
        roster = self._roster
        options = self._options
        count = 1 + sum(map(self._gate.matches, roster.present().values()))
        self._gate.check(waited, self._group, is_short=count < options.min_nodes)
        if waited > 1 and count < options.min_nodes and count not in self._logged:
            self._logged.add(count)
            log.info(f"Waiting for {options.min_nodes} node(s) at {options}; {count} here.")
            if read_summary(self._folder).get("status") == "finished":
                log.info("The run has finished. Unless you are extending it, no other node will come.")
        if waited > _LINK_SECONDS and not self._matchmaker.own.ticket and roster.unlinked():
            problem = "This node and some others cannot reach each other. All need open TCP ports on one network."
            raise RunOver(ExitResult("failed", problem))
        is_spare = any(entry["record"].group for entry in roster.present().values())
        if is_spare:  # the run trains with all the nodes that it can use, so this one waits as long as the run lasts
            self._spare_at = time.monotonic()
            if waited > _SPARE_SECONDS and "spare" not in self._logged:
                self._logged.add("spare")
                log.info("The run has not made room for this node yet. It waits as a spare.")
        elif min(waited, time.monotonic() - self._spare_at) > _JOIN_SECONDS:
            problem = f"Could not meet {options.min_nodes} node(s) at {options}: too few came, or the run has ended."
            raise RunOver(ExitResult("failed", f"{problem} Start the nodes again with --resume."))

    def _run_is_over(self) -> bool:
        """Return whether the others have ended the run, while this node was building, frozen or cut off."""
        if any(entry.get("ended") == "with the run" for entry in self._roster.entries.values()):
            return True
        # A newcomer may have been launched to go on with a run that was just being stopped.
        endings = ["finished"] if self._matchmaker.own.is_new else ["finished", "stopped"]
        with suppress(OSError):
            if self._folder.summary.stat().st_mtime > self._launched_at and not self.others_go_on:
                return read_summary(self._folder).get("status") in endings
        return False

    def change(self) -> str | None:
        self._gate.report_errors()
        with self._roster.lock:
            self._observe()
            if not self._matchmaker.can_form():
                return "lost"
            waiting = sorted(name for name, record in self._matchmaker.live.items() if record.seeking)
        names = [name for name, _ in self._group]
        # Only the first node asks, so that the group regroups only for a node that it will then be offered.
        can_grow = waiting and self._count_that_can_train([self._entry(name) for name in names + waiting]) > len(names)
        return "regroup" if can_grow and names[0] == self._roster.name else None

    def withdraw(self) -> None:
        with self._roster.lock:
            is_last_holder = self._group and not any(name in self._roster.present() for name, _ in self._group)
            if not is_last_holder:
                self._matchmaker.leave()
        self._roster.publish()

    @property
    def others_go_on(self) -> bool:  # type: ignore[override]
        return any(map(self._gate.matches, self._roster.present().values()))

    def close(self, result: ExitResult | None) -> None:
        """Leave, after a short wait for members that may still need this node's store."""
        roster = self._roster
        with roster.lock:
            self._matchmaker.leave()
        is_over = bool(result and result.summary and not result.signal)
        has_failed = result and result.kind in ("refused", "failed") and not self._gate.is_turned_away
        error = {"error": [result.kind, result.message]} if result and has_failed else {}
        roster.publish(ended="with the run" if is_over else "alone", **error)
        group = self._group
        wait_until(
            lambda: not (group and any(each["record"].group == group for each in roster.present().values())), 5, 0.02
        )
        roster.close()
