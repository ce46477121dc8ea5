"""Find the other nodes of a run, and keep their latest entries.

A board, or the node at HOST:PORT, only tells the nodes each other's addresses. All else travels over their own links,
so a run goes on while its meeting place is slow or gone.
"""

import ipaddress
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from vbtrain.comm.addresses import address_towards, host_identity, is_loopback, outward_address
from vbtrain.errors import InputError
from vbtrain.launcher.board import Board, Entry
from vbtrain.launcher.links import SILENCE_SECONDS, Links
from vbtrain.membership.matchmaking import Matchmaker, Record

_LOOPBACK = "127.0.0.1"
_REWRITE_SECONDS = 60.0  # how often the entry on the board is renewed, so that it does not look left over
_CONTACT = ("name", "host", "addresses")  # the fields of an entry that say how to reach its node


class Roster:
    """A roster holds the nodes' entries, and this node's matchmaker. Hold `lock` to use the matchmaker."""

    def __init__(self, workers: int) -> None:
        self.name = f"{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"  # names sort by age
        self.lock = threading.RLock()
        # A node that is alive but busy in a broken group may hold the only state, so the others wait for it.
        self.matchmaker = Matchmaker(Record(self.name, is_new=True), 1, SILENCE_SECONDS, grace=float("inf"))
        self.own: Entry = {
            "name": self.name,
            "label": f"{socket.gethostname()}:{os.getpid()}",
            "host": host_identity(),
            "addresses": [],  # the first is for nodes on this host, and the last for the others
            "workers": workers,
        }
        self.entries: dict[str, Entry] = {}  # the other nodes' latest, each with its "record"
        self._heard_at: dict[str, float] = {}
        self._links = Links(self.name, self._entry_to_send, self._on_entry, self._on_death)
        self._board: Board | None = None
        self._has_looked = False  # whether this node has looked for the others at the meeting place
        self._dead: set[str] = set()
        self._wake = threading.Event()
        self._closed = False

    def meet_on(self, board: Board) -> None:
        """Find the others on a board. This node listens beyond loopback only once it sees one on another host."""
        self._board = board
        self._listen(_LOOPBACK)
        self._polling = threading.Thread(target=self._poll, args=[board], name="vbtrain-board", daemon=True)
        self._polling.start()

    def meet_at(self, host: str, port: int) -> None:
        """Find the others through the node at this address. If it is this machine's and free, be that node."""
        try:
            address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
            self._listen(address_towards(address))
        except OSError as error:
            raise InputError(f"--rendezvous: cannot find the host '{host}': {error.strerror}.") from None
        # A machine's own name may resolve to loopback on it, while the other nodes must still reach it.
        is_own_name = is_loopback(address) and host != "localhost" and not _is_ip_address(host)
        self._has_looked = True
        try:
            self._links.listen(("::" if ":" in address else "") if is_own_name else address, port)
        except OSError:
            self._links.follow(None, (address, port))

    def _listen(self, host: str) -> None:
        self.publish(addresses=[*self.own["addresses"], [host, self._links.listen(host)]])
        self._wake.set()

    def _poll(self, board: Board) -> None:
        """Keep this node's address on the board, and dial the nodes that are there."""
        written: tuple[Entry, float] | None = None
        while not self._closed:
            self._wake.clear()
            with suppress(OSError, RuntimeError, ValueError):
                contact = _contact(self.own)
                if not written or written[0] != contact or time.monotonic() - written[1] > _REWRITE_SECONDS:
                    board.write(self.name, time.time_ns() // 10**7, contact)
                    written = (contact, time.monotonic())
                for entry in board.read():
                    with suppress(KeyError, TypeError, IndexError):
                        if entry["name"] in self._dead:
                            board.remove(entry["name"])
                        self._dial(entry)
                self._has_looked = True
            self._wake.wait(board.poll_seconds)

    def _dial(self, contact: Entry) -> None:
        """Follow a node. For one on another host, first listen where it can reach this one."""
        if contact["name"] == self.name or contact["name"] in self._dead:
            return
        is_remote = contact["host"] != self.own["host"]
        with self.lock:
            if is_remote and is_loopback(self.own["addresses"][-1][0]) and not is_loopback(outward_address()):
                self._listen(outward_address())
        host, port = contact["addresses"][-1 if is_remote else 0]
        if not (is_remote and is_loopback(host)):
            self._links.follow(contact["name"], (host, port))

    def publish(self, **fields: Any) -> None:
        """Change this node's entry, and send it to the others together with the matchmaker's record."""
        with self.lock:
            self.own = self.own | fields
        self._links.announce()

    def _entry_to_send(self) -> Entry:
        with self.lock:
            peers = [_contact(entry) for entry in self.present().values()]
            return self.own | {"record": asdict(self.matchmaker.publish()), "peers": peers}

    def _on_entry(self, entry: Entry) -> None:
        record = Record.read(entry["record"])
        with self.lock:
            known = self.entries.get(record.name)
            if record.name == self.name or record.name in self._dead or (known and known["record"].beat >= record.beat):
                return
            self.entries = self.entries | {record.name: entry | {"record": record}}
            self._heard_at[record.name] = time.monotonic()
        for contact in (entry, *entry["peers"]):
            self._dial(contact)
        if not known:
            self._links.announce()

    def _on_death(self, name: str) -> None:
        with self.lock:
            self._dead.add(name)
            if entry := self.entries.get(name):
                record = replace(entry["record"], gone=True, beat=entry["record"].beat + 1)
                self.entries = self.entries | {name: entry | {"record": record}}
        self._links.announce()

    def present(self) -> dict[str, Entry]:
        """Return the entries of the other nodes that are alive, whether they train, wait or still build."""
        now = time.monotonic()
        return {
            name: entry
            for name, entry in self.entries.items()
            if name not in self._dead and now - self._heard_at[name] < SILENCE_SECONDS and not entry.get("ended")
        }

    @property
    def has_looked_around(self) -> bool:
        """Whether this node has called every node that it has heard of, so that it would have found a live run."""
        return self._has_looked and not self._links.unanswered

    def unlinked(self) -> set[str]:
        """Return the live nodes that do not hear this one, or that only the others hear."""
        present = self.present()
        heard_by = {name: {peer["name"] for peer in entry["peers"]} for name, entry in present.items()}
        deaf = {name for name, heard in heard_by.items() if self.name not in heard}
        unheard = set().union(*heard_by.values()) - {self.name, *present, *self._dead}
        return deaf | unheard

    def close(self) -> None:
        """Stop listening, and remove the board's entries of this node and of dead ones."""
        self._closed = True
        self._wake.set()
        self._links.close()
        if self._board:
            self._polling.join(3)
            if not self._polling.is_alive():
                for name in (*self._dead, self.name):
                    self._board.remove(name)


def _contact(entry: Entry) -> Entry:
    return {key: entry[key] for key in _CONTACT}


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
