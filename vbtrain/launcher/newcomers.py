"""Keep a node that differs out of an elastic run, and keep a newcomer's errors from ending the others."""

import logging
from dataclasses import asdict
from typing import Any

from vbtrain.launcher.board import Entry
from vbtrain.launcher.cluster import RunOver
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.roster import Roster
from vbtrain.launcher.start import RendezvousOptions
from vbtrain.membership.admission import Credentials
from vbtrain.membership.matchmaking import Group
from vbtrain.version import VERSION

log = logging.getLogger(__name__)

NEWCOMER_STEPS = 10  # a node counts as a newcomer until it has taken this many steps
_DISPUTE_SECONDS = 10.0  # before a run has begun, how long nodes that differ wait for others to form a majority


class Gate:
    """A gate compares this node's credentials with those of the others. Only nodes that match form groups."""

    def __init__(self, roster: Roster, options: RendezvousOptions) -> None:
        self._roster = roster
        self._options = options
        self._credentials: Credentials | None = None
        self._reported: set[str] = set()  # the nodes whose errors have been shown
        self.is_turned_away = False

    def present_credentials(self, credentials: Credentials) -> None:
        """Publish what this node would train with, once its first worker has built that."""
        if self._credentials is None:  # a worker that replaces another has the same
            self._credentials = credentials
            options = self._options
            self.accept_settings({"vbtrain's version": VERSION, "--nodes": f"{options.min_nodes}:{options.max_nodes}"})

    def accept_settings(self, settings: dict[str, Any]) -> None:
        """Also admit nodes with these values, which the run has filled in or changed."""
        assert self._credentials
        self._credentials.add(settings)
        self._roster.publish(credentials=asdict(self._credentials))

    def _differences(self, entry: Entry) -> str:
        if self._credentials is None or "credentials" not in entry:
            return ""
        return self._credentials.differences(Credentials(**entry["credentials"]))

    def matches(self, entry: Entry) -> bool:
        """Return False if a node is known to differ from this one."""
        return not self._differences(entry)

    def check(self, waited: float, last_group: Group, is_short: bool) -> None:
        """Raise RunOver if this waiting node is the odd one, or if it waits in vain for one that has failed.

        `is_short` says that fewer nodes are left than the run needs.
        """
        self._refuse_if_odd(waited)
        for name, entry in self._roster.entries.items():
            if "error" in entry and is_short and self._fails_for_all(entry, name in dict(last_group)):
                kind, message = entry["error"]
                raise RunOver(ExitResult(kind, f"On the node {entry['label']}: {message}"))
        self.report_errors()

    def _fails_for_all(self, entry: Entry, was_member: bool) -> bool:
        """Return whether a node's error is most likely the job's, so that a replacement would fail too."""
        steps_here = self._roster.own.get("steps_taken", 0)
        if not steps_here:  # the run has not begun. It cannot without that node, if no further one may come
            return was_member or self._options.min_nodes == self._options.max_nodes
        return was_member and entry.get("steps_taken", 0) >= min(NEWCOMER_STEPS, steps_here)

    def report_errors(self) -> None:
        """Log each error with which another node has ended, once."""
        for name, entry in self._roster.entries.items():
            if "error" in entry and name not in self._reported:
                self._reported.add(name)
                first_line = entry["error"][1].partition("\n")[0]
                log.warning(f"The node {entry['label']} has failed: {first_line}")

    def stronger_rivals(self) -> list[Entry]:
        """Return the nodes that differ from this one, if it must give way to them.

        Nodes that have trained prevail. Before any has, the majority does, and then the eldest.
        """
        roster = self._roster
        checked = [entry for entry in roster.present().values() if "credentials" in entry]
        allies = list(filter(self.matches, checked))
        rivals = [entry for entry in checked if not self.matches(entry)]
        if not rivals or not roster.matchmaker.own.is_new or any(map(_has_trained, allies)):
            return []
        if trained := list(filter(_has_trained, rivals)):
            return trained
        return rivals if _standing(rivals) < _standing([roster.own, *allies]) else []

    def _refuse_if_odd(self, waited: float) -> None:
        rivals = self.stronger_rivals()
        if rivals and (_has_trained(rivals[0]) or waited > _DISPUTE_SECONDS):
            self.is_turned_away = True
            reason = self._differences(rivals[0])
            advice = "Start every node with the same command, config, code and data."
            raise RunOver(ExitResult("refused", f"The run has turned this node away: {reason}. {advice}"))


def _has_trained(entry: Entry) -> bool:
    return not entry["record"].is_new


def _standing(entries: list[Entry]) -> tuple[int, str]:
    """Return a key by which the larger set of nodes sorts first, and of equal ones that with the eldest."""
    return -len(entries), min(entry["name"] for entry in entries)
