"""Matchmaking decides which peers train together. It is a state machine that does no I/O and reads no clock.

Every peer publishes one record, and is either seeking a group or in one. The first seeker in order of name proposes
a group by entering it; the others enter when they see themselves in it. Each search has a new number, its ticket, which
is valid for one group only, so no peer enters a stale proposal. A mistake here cannot corrupt the model: a wrong group
fails to connect or to commit, and its members seek again.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

SILENCE = 6.0  # seconds without a new record, after which a peer counts as dead
GRACE = 2.0  # how long seekers wait for live peers that are still busy in a broken group
_LONGEST_POLL = 1.5  # a longer gap between polls means that this peer stalled, so it does not count as silence

Group = tuple[tuple[str, int], ...]  # names and tickets, in order of rank


@dataclass(frozen=True)
class Record:
    """A record is the state that one peer publishes. Its field names are part of the wire format."""

    name: str
    client: bool = False  # the peer accepts no connections
    beat: int = 0  # incremented each time the record is published
    pulse: int = 0  # incremented while the training thread makes progress or waits for others
    ticket: int = 0  # incremented with every search for a group; 0 before the first
    group: Group = ()
    gone: bool = False  # the peer has left
    slowest: float = 0.0  # seconds that the peer may go without a pulse, if that is more than the others' timeout
    step: int = 0
    finished: bool = False  # the peer stays only to send the final state to late joiners
    is_new: bool = False  # the peer has not trained yet, so it ranks after those that have

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Record":
        """Build a record from its JSON form, in which tuples have become lists."""
        return replace(cls(**given), group=tuple((name, ticket) for name, ticket in given["group"]))

    @property
    def seeking(self) -> bool:
        return self.ticket > 0 and not self.group


Select = Callable[[list[Record]], list[Record]]


@dataclass
class _PeerStatus:
    """This holds another peer's latest record, and how long ago it changed."""

    record: Record
    silent: float = 0.0  # seconds since a new record arrived
    idle: float = 0.0  # seconds since the record's pulse changed

    def is_progressing(self, timeout: float) -> bool:
        """Return whether the peer has pulsed within `timeout`.

        A slow peer asks for more time in `slowest`, and gets it as long as its records keep arriving.
        """
        return self.idle < timeout or (self.idle < self.record.slowest and self.silent < SILENCE)


class Matchmaker:
    """A matchmaker holds one peer's record and its view of the others, and chooses the group that the peer enters."""

    def __init__(self, own: Record, min_peers: int, silence: float = SILENCE, grace: float = GRACE) -> None:
        self.own = own  # this peer's record
        self._min_peers = min_peers
        self._grace = grace
        self._silence = silence
        self._peers: dict[str, _PeerStatus] = {}
        self._polled_at: float | None = None
        self._search_started_at = 0.0
        self.sought_for = -1.0  # seconds of polling since the search began; negative before the first poll

    def publish(self) -> Record:
        """Increment this peer's beat, and return the record to publish."""
        self.own = replace(self.own, beat=self.own.beat + 1)
        return self.own

    def pulse(self, **changes: Any) -> None:
        """Record that the training thread is making progress, and apply `changes` to this peer's record."""
        self.own = replace(self.own, pulse=self.own.pulse + 1, **changes)

    def observe(self, records: Iterable[Record], asked_at: float) -> None:
        """Process the result of a poll that began at `asked_at`. Old and repeated records are ignored."""
        elapsed = min(asked_at - self._polled_at, _LONGEST_POLL) if self._polled_at is not None else 0.0
        self._polled_at = asked_at
        if asked_at >= self._search_started_at:
            self.sought_for = self.sought_for + elapsed if self.sought_for >= 0 else 0.0
        for peer in self._peers.values():
            peer.silent += elapsed
            peer.idle += elapsed
        for record in records:
            known = self._peers.get(record.name)
            if record.name != self.own.name and (known is None or record.beat > known.record.beat):
                idle = known.idle if known and known.record.pulse == record.pulse else 0.0
                self._peers[record.name] = _PeerStatus(record, 0.0, idle)

    @property
    def live(self) -> dict[str, Record]:
        """Return the records of the other peers that are alive and have sought a group at least once, by name."""
        alive = (peer.record for peer in self._peers.values() if peer.silent < self._silence)
        return {record.name: record for record in alive if record.ticket and not record.gone}

    def is_silent(self, name: str) -> bool:
        """Return whether a known peer has published nothing for so long that it counts as dead."""
        return name in self._peers and self._peers[name].silent >= self._silence

    def seek(self, now: float) -> None:
        """Leave the current group, and start a new search with a new ticket."""
        self.own = replace(self.own, ticket=self.own.ticket + 1, group=(), gone=False)
        self._search_started_at = now
        self.sought_for = -1.0

    def leave(self) -> None:
        """Mark this peer as gone, so that nobody waits for it until it seeks again."""
        self.own = replace(self.own, group=(), gone=True)

    def decide(self, expected: int = 0, patience: float = float("inf"), select: Select = list) -> Group:
        """Enter a group if possible and return it, or else return an empty tuple. Call this while seeking.

        This peer waits for at least `expected` peers before it proposes a group. It also waits while another group is
        active, unless all of that group's members have been idle for `patience` seconds, which means that it hangs.
        `select` gets all seekers in order, and returns those that are to form the group.
        """
        live = self.live
        groups = sorted({record.group for record in live.values() if record.group})
        member = (self.own.name, self.own.ticket)
        chosen = next((group for group in groups if member in group and self._can_form(group)), ())
        if not chosen and self.sought_for >= 0 and not any(self._is_active(group, patience) for group in groups):
            seekers = [self.own, *(record for record in live.values() if record.seeking)]
            seekers.sort(key=lambda record: (record.is_new, record.name))
            done_waiting = len(seekers) > len(live) or self.sought_for >= self._grace
            enough = len(seekers) >= max(self._min_peers, expected) or any(record.finished for record in seekers)
            enough &= not all(record.client for record in seekers)
            if seekers[0] is self.own and done_waiting and enough:
                chosen = tuple((record.name, record.ticket) for record in select(seekers))
        self.own = replace(self.own, group=chosen)
        return chosen

    def can_form(self) -> bool:
        """Return whether every member may still enter this peer's group. Call this while connecting."""
        return self._can_form(self.own.group)

    def holds(self, timeout: float) -> bool:
        """Return whether every member is still in the group and making progress. Call this while waiting for a step."""
        others = [(self._peers[name], ticket) for name, ticket in self.own.group if name != self.own.name]
        return all(
            peer.record.ticket == ticket and not peer.record.gone and peer.is_progressing(timeout)
            for peer, ticket in others
        )

    def should_regroup(self) -> bool:
        """Return whether a peer outside the group is seeking, or another group is active. Call this while training."""
        group = self.own.group
        outside = [record for record in self.live.values() if (record.name, record.ticket) not in group]
        return any(record.seeking or self._is_active(record.group, SILENCE) for record in outside)

    def _can_form(self, group: Group) -> bool:
        records = self.live | {self.own.name: self.own}
        return all(
            name in records and records[name].ticket == ticket and records[name].group in ((), group)
            for name, ticket in group
        )

    def _is_active(self, group: Group, patience: float) -> bool:
        """Return whether a group of other peers is complete or still forming, and has a member that makes progress."""
        return self._can_form(group) and any(
            self._peers[name].is_progressing(patience) for name, _ in group if name in self._peers
        )
