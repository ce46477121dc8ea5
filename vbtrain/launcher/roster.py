"""Keeps this node's entry on the board, and feeds the others' to the matchmaking, in a thread of its own."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from vbtrain.launcher.board import Board, Entry
from vbtrain.membership.swarm.matchmaking import Matchmaker, Record

SILENCE_SECONDS = 10.0
_POLL_SECONDS, _URGENT_POLL_SECONDS = 0.5, 0.1  # seconds between polls, while training and otherwise


class Roster:
    def __init__(self, board: Board, fewest: int, most: int, metadata: Entry) -> None:
        self.name, self._board = secrets.token_hex(4), board
        self._matchmaker = Matchmaker(Record(self.name), fewest, most, SILENCE_SECONDS)
        self.metadata = metadata  # published beside the record. Replace it, as the thread may be reading it.
        self.entries: dict[str, Entry] = {}  # the latest of each node, with its "record"
        self.listed: set[str] = set()  # the nodes in the last poll
        self.seen_alive: set[str] = set()  # not those that an earlier run has left on the board
        self.urgent, self._exchanges = True, 0
        self._last_contact_at = time.monotonic()
        self._lock, self._wake, self._closed = threading.RLock(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="vbtrain-roster", daemon=True)
        self._thread.start()

    @contextmanager
    def matchmaker(self) -> Iterator[Matchmaker]:
        with self._lock:
            yield self._matchmaker

    @property
    def cut_off(self) -> bool:
        return time.monotonic() - self._last_contact_at > SILENCE_SECONDS

    def reset_timeouts(self) -> None:
        """This process has been suspended, which says nothing of the board."""
        self._last_contact_at = time.monotonic()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            with suppress(OSError, RuntimeError, ValueError):
                self._exchange()
            self._wake.wait(_URGENT_POLL_SECONDS if self.urgent else _POLL_SECONDS)

    def _exchange(self) -> None:
        with self.matchmaker() as matchmaker:
            own, metadata = matchmaker.publish(), self.metadata
        self._board.write(self.name, own.beat, metadata | {"record": asdict(own)})
        asked_at, entries = time.monotonic(), {}
        for entry in self._board.read():
            with suppress(KeyError, TypeError, AttributeError):
                record = Record.read(entry["record"])
                entries[record.name] = entry | {"record": record}
        with self.matchmaker() as matchmaker:
            known = self.entries
            self.seen_alive |= {name for name in entries if name in known and known[name] != entries[name]}
            self.entries, self.listed = known | entries, set(entries)
            matchmaker.observe((entry["record"] for entry in entries.values()), asked_at)
        self._last_contact_at, self._exchanges = time.monotonic(), self._exchanges + 1

    def synchronize(self, patience: float = 3.0) -> bool:
        """Publish what has changed, and read afresh. False if the board does not answer."""
        wanted, deadline = self._exchanges + 2, time.monotonic() + patience  # one exchange may be under way
        while self._exchanges < wanted and time.monotonic() < deadline:
            self._wake.set()
            time.sleep(0.005)
        return self._exchanges >= wanted

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(3)
        if not self._thread.is_alive():
            with self.matchmaker() as matchmaker:
                dead = [name for name in self.entries if matchmaker.is_silent(name)]
            for name in (*dead, self.name):
                self._board.remove(name)
