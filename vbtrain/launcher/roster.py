"""Keep this node's entry on the board up to date, and read the entries of the other nodes."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from vbtrain.launcher.board import Board, Entry
from vbtrain.membership.matchmaking import Matchmaker, Record

SILENCE_SECONDS = 10.0
_POLL_SECONDS = 0.5  # while training
_URGENT_POLL_SECONDS = 0.1  # while a group forms, and while the node leaves


class Roster:
    """A roster polls the board on its own thread, and passes the nodes' records to the matchmaker."""

    def __init__(self, board: Board, min_nodes: int, max_nodes: int, metadata: Entry) -> None:
        self.name = secrets.token_hex(4)
        self._board = board
        self._matchmaker = Matchmaker(Record(self.name), min_nodes, max_nodes, SILENCE_SECONDS)
        # This is published with the record. Replace it rather than change it in place, as the thread may be reading it.
        self.metadata = metadata
        self.entries: dict[str, Entry] = {}  # the latest entry of each node, with its "record"
        self.listed: set[str] = set()  # the nodes in the last poll
        self.seen_alive: set[str] = set()  # nodes whose entry has changed, unlike one left by an earlier run
        self.urgent = True  # whether to poll at the higher rate
        self._exchanges = 0
        self._last_contact_at = time.monotonic()
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="vbtrain-roster", daemon=True)
        self._thread.start()

    @contextmanager
    def matchmaker(self) -> Iterator[Matchmaker]:
        """Yield the matchmaker, locked against the polling thread."""
        with self._lock:
            yield self._matchmaker

    @property
    def cut_off(self) -> bool:
        """Return whether the board has been unreachable for so long that the others count this node as dead."""
        return time.monotonic() - self._last_contact_at > SILENCE_SECONDS

    def reset_timeouts(self) -> None:
        """Restart the board's timeout after this process was suspended, since the board was not at fault."""
        self._last_contact_at = time.monotonic()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            with suppress(OSError, RuntimeError, ValueError):
                self._exchange()
            self._wake.wait(_URGENT_POLL_SECONDS if self.urgent else _POLL_SECONDS)

    def _exchange(self) -> None:
        """Write this node's entry, and read all entries."""
        with self.matchmaker() as matchmaker:
            own_record = matchmaker.publish()
            metadata = self.metadata
        self._board.write(self.name, own_record.beat, metadata | {"record": asdict(own_record)})
        asked_at = time.monotonic()
        entries = {}
        for entry in self._board.read():
            with suppress(KeyError, TypeError, AttributeError):
                record = Record.read(entry["record"])
                entries[record.name] = entry | {"record": record}
        with self.matchmaker() as matchmaker:
            known = self.entries
            self.seen_alive |= {name for name in entries if name in known and known[name] != entries[name]}
            self.entries = known | entries
            self.listed = set(entries)
            matchmaker.observe((entry["record"] for entry in entries.values()), asked_at)
        self._last_contact_at = time.monotonic()
        self._exchanges += 1

    def synchronize(self, timeout: float = 3.0) -> bool:
        """Wait until this node's changes are published and the board is read again. Return False on a timeout."""
        wanted = self._exchanges + 2  # one exchange may already be under way
        deadline = time.monotonic() + timeout
        while self._exchanges < wanted and time.monotonic() < deadline:
            self._wake.set()
            time.sleep(0.005)
        return self._exchanges >= wanted

    def close(self) -> None:
        """Stop polling, and remove the entries of this node and of dead nodes."""
        self._closed = True
        self._wake.set()
        self._thread.join(3)
        if not self._thread.is_alive():
            with self.matchmaker() as matchmaker:
                dead = [name for name in self.entries if matchmaker.is_silent(name)]
            for name in (*dead, self.name):
                self._board.remove(name)
