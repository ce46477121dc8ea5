"""Who trains with whom, as a state machine with no input, output or clock of its own.

Every peer publishes one record, and is either seeking or in a group. The seeker with the lowest name proposes a
group by entering it; the others enter when they see themselves in it. A ticket is used for one group only, so a
stale proposal seats nobody. Nothing here needs to be right for the model to be: a group that is wrong fails to
connect or to commit, and its members seek again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

SILENCE = 6.0  # seconds without a new record, after which a peer counts as dead
GRACE = 2.0  # how long seekers wait for live peers that are still busy in a broken group
_LONGEST_POLL = 1.5  # a longer gap between polls is our own stall, and is not held against the others

Group = tuple[tuple[str, int], ...]  # names and tickets, in order of rank


@dataclass(frozen=True)
class Record:
    name: str
    client: bool = False
    beat: int = 0  # rises with every publication
    pulse: int = 0  # rises while the training thread makes progress, or waits for others
    ticket: int = 0  # rises with every search for a group; 0 before the first
    group: Group = ()
    gone: bool = False
    slowest: float = 0.0  # the seconds that it may go without a pulse, if that is more than the others would allow
    step: int = 0
    finished: bool = False  # it stays only to hand the result to whoever comes late

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Record":
        """Build a record from its JSON form, in which tuples have become lists."""
        return replace(cls(**given), group=tuple((name, ticket) for name, ticket in given["group"]))

    @property
    def seeking(self) -> bool:
        return self.ticket > 0 and not self.group


@dataclass
class _Sighting:
    record: Record
    silent: float = 0.0
    idle: float = 0.0

    def moves(self, timeout: float) -> bool:
        """A peer that is slow says so, and is waited for as long as it is heard from."""
        return self.idle < timeout or (self.idle < self.record.slowest and self.silent < SILENCE)


class Matchmaker:
    def __init__(self, own: Record, min_peers: int, max_peers: int | None = None, silence: float = SILENCE) -> None:
        self.own, self._min_peers, self._max_peers, self._silence = own, min_peers, max_peers, silence
        self._seen: dict[str, _Sighting] = {}
        self._polled_at: float | None = None
        self._sought_at = 0.0
        self.sought_for = -1.0  # seconds of polling since the search began; negative before the first poll

    def publish(self) -> Record:
        self.own = replace(self.own, beat=self.own.beat + 1)
        return self.own

    def pulse(self, **news: Any) -> None:
        self.own = replace(self.own, pulse=self.own.pulse + 1, **news)

    def observe(self, records: Iterable[Record], asked_at: float) -> None:
        """Take in the answer to a poll that began at `asked_at`. Old and repeated records change nothing."""
        elapsed = min(asked_at - self._polled_at, _LONGEST_POLL) if self._polled_at is not None else 0.0
        self._polled_at = asked_at
        if asked_at >= self._sought_at:
            self.sought_for = self.sought_for + elapsed if self.sought_for >= 0 else 0.0
        for sighting in self._seen.values():
            sighting.silent += elapsed
            sighting.idle += elapsed
        for record in records:
            known = self._seen.get(record.name)
            if record.name != self.own.name and (known is None or record.beat > known.record.beat):
                idle = known.idle if known and known.record.pulse == record.pulse else 0.0
                self._seen[record.name] = _Sighting(record, 0.0, idle)

    @property
    def live(self) -> dict[str, Record]:
        """The other peers that are alive and have asked for a seat."""
        alive = (each.record for each in self._seen.values() if each.silent < self._silence)
        return {record.name: record for record in alive if record.ticket and not record.gone}

    def is_silent(self, name: str) -> bool:
        return name in self._seen and self._seen[name].silent >= self._silence

    def seek(self, now: float) -> None:
        self.own = replace(self.own, ticket=self.own.ticket + 1, group=())
        self._sought_at, self.sought_for = now, -1.0

    def leave(self) -> None:
        self.own = replace(self.own, group=(), gone=True)

    def decide(self, expected: int = 0, patience: float = float("inf")) -> Group:
        """While seeking: the group that this peer now enters, if any. It waits for `expected` peers at least.

        A group whose members have all been idle for `patience` is hung, and is not waited for.
        """
        own, live = self.own, self.live
        groups = sorted({record.group for record in live.values() if record.group})
        chosen = next((group for group in groups if (own.name, own.ticket) in group and self._can_form(group)), ())
        if not chosen and self.sought_for >= 0 and not any(self._at_work(group, patience) for group in groups):
            seekers = sorted([own, *(record for record in live.values() if record.seeking)], key=lambda each: each.name)
            complete = len(seekers) > len(live) or self.sought_for >= GRACE
            enough = len(seekers) >= max(self._min_peers, expected) or any(each.finished for each in seekers)
            enough &= not all(each.client for each in seekers)
            if seekers[0] is own and complete and enough:
                chosen = tuple((record.name, record.ticket) for record in seekers[: self._max_peers])
        self.own = replace(own, group=chosen)
        return chosen

    def can_form(self) -> bool:
        """While connecting: whether every member may still come."""
        return self._can_form(self.own.group)

    def holds(self, timeout: float) -> bool:
        """While waiting for a step: whether every member is still in the group and has moved in time."""
        others = [(self._seen[name], ticket) for name, ticket in self.own.group if name != self.own.name]
        return all(
            each.record.ticket == ticket and not each.record.gone and each.moves(timeout) for each, ticket in others
        )

    def should_regroup(self) -> bool:
        """While training: whether someone is asking for a seat, or another group is at work."""
        group = self.own.group
        outside = [record for record in self.live.values() if (record.name, record.ticket) not in group]
        return any(record.seeking or self._at_work(record.group, SILENCE) for record in outside)

    def _can_form(self, group: Group) -> bool:
        records = self.live | {self.own.name: self.own}
        return all(
            name in records and records[name].ticket == ticket and records[name].group in ((), group)
            for name, ticket in group
        )

    def _at_work(self, group: Group, patience: float) -> bool:
        """Whether a group of others is whole, or forming."""
        return self._can_form(group) and any(
            self._seen[name].moves(patience) for name, _ in group if name in self._seen
        )
