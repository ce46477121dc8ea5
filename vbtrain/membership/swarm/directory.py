"""The directory publishes this peer's record in the DHT, and passes the others' records to the matchmaker."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from vbtrain.membership.admission import Credentials
from vbtrain.membership.matchmaking import Matchmaker, Record
from vbtrain.membership.swarm.node import Node
from vbtrain.membership.swarm.options import VERSION_KEY
from vbtrain.version import VERSION

_EXPIRY = 60.0  # seconds that an entry lives, and so also how far the peers' clocks may differ
_SLOW_POLL = 1.0  # seconds between polls while training
_FAST_POLL = 0.05  # seconds between polls while forming a group
_MAX_CONTACTS = 32


def _read_entry(text: str) -> dict[str, Any] | None:
    """Parse one peer's entry. Return None if it is malformed, so that it does not hide the other entries."""
    try:
        entry = json.loads(text)
        identity = dict(entry["identity"])
        record = entry["record"]
        credentials = entry.get("credentials", {})
        if identity.get(VERSION_KEY) != VERSION:
            # This peer never trains with that one. Read only what it takes to refuse it and name the cause.
            record = {key: record[key] for key in ("name", "beat", "ticket", "gone")} | {"group": ()}
            credentials = {}
        if not entry.keys() >= {"peer_id", "addresses", "notes"}:
            return None
        return entry | {"record": Record.read(record), "credentials": Credentials(**credentials)}
    except (ValueError, KeyError, TypeError):
        return None


class Directory:
    """A directory publishes, polls and reconnects in the background, so that no step ever waits for the DHT.

    A peer's entry holds its record, its addresses, its notes, and its identity: the settings that all peers must share.
    """

    def __init__(
        self,
        node: Node,
        identity: dict[str, Any],
        contacts: Sequence[str],
        current_settings: Callable[[], dict[str, Any]],
        credentials: Credentials,
    ) -> None:
        self.node = node
        self.identity = identity
        self._credentials = credentials
        self._current_settings = current_settings
        self._lock = threading.RLock()
        self._matchmaker = Matchmaker(Record(secrets.token_hex(4), node.options.client), node.options.min_peers)
        self.notes: dict[str, str] = {}  # published with the record; gloo's rendezvous uses them
        self.entries: dict[str, dict[str, Any]] = {}  # every other peer's latest entry, whatever its identity
        self.contacts = {address.rpartition("/")[2]: [address] for address in contacts}
        self.reached = False  # whether any contact has answered
        self.polls = 0
        self.urgent = True
        self._key = f"vbtrain/{node.options.swarm}"
        self._wake = [asyncio.Event() for _ in range(3)]
        self._tasks = [
            asyncio.run_coroutine_threadsafe(self._repeat(work, wake), node.loop)
            for work, wake in zip((self._publish, self._poll, self._reconnect), self._wake, strict=True)
        ]

    @contextmanager
    def matchmaker(self) -> Iterator[Matchmaker]:
        """Yield the matchmaker while holding the lock that guards it."""
        with self._lock:
            yield self._matchmaker

    def sync_now(self) -> None:
        """Publish and poll now, and keep doing so often until `urgent` is cleared."""
        self.urgent = True
        for wake in self._wake[:2]:
            self.node.loop.call_soon_threadsafe(wake.set)

    async def _repeat(self, work: Callable[[], Awaitable[float]], wake: asyncio.Event) -> None:
        """Run `work` for ever. After each run, sleep for the seconds that it returns, or until `wake` is set."""
        while True:
            wake.clear()
            pause = _SLOW_POLL
            with suppress(Exception):  # a failed call adds a second of silence, which matchmaking tolerates
                async with asyncio.timeout(10):
                    pause = await work()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await wake.wait()

    async def _publish(self) -> float:
        """Store this peer's entry in the DHT. Return the seconds until the next publication."""
        with self.matchmaker() as matchmaker:
            entry: dict[str, Any] = {
                "record": asdict(matchmaker.publish()),
                "notes": dict(self.notes),
                "identity": self.identity,
                "credentials": asdict(self._credentials),
            }
        settings = self._current_settings()
        entry["changed"] = {key: value for key, value in settings.items() if self.identity.get(key) != value}
        entry |= {"peer_id": self.node.peer_id, "addresses": self.node.addresses}
        name = matchmaker.own.name
        client = self.node.options.client
        await self.node.dht.store(self._key, json.dumps(entry), time.time() + _EXPIRY, name, exclude_self=client)
        return _SLOW_POLL / 4 if self.urgent else _SLOW_POLL

    async def _poll(self) -> float:
        """Read all entries, and show the matchmaker those with this identity. Return the seconds to the next poll."""
        asked_at = time.monotonic()
        found = await self.node.dht.get(self._key, latest=True)
        entries = list(filter(None, (_read_entry(item.value) for item in found.value.values()))) if found else []
        with self.matchmaker() as matchmaker:
            self.polls += 1
            for entry in entries:
                record = entry["record"]
                known = self.entries.get(record.name)
                if record.name != matchmaker.own.name and (not known or record.beat > known["record"].beat):
                    self.entries[record.name] = entry
                    self.contacts.pop(entry["peer_id"], None)
                    if entry["addresses"] and not record.gone:
                        self.contacts[entry["peer_id"]] = entry["addresses"]
            matchmaker.observe((entry["record"] for entry in entries if entry["identity"] == self.identity), asked_at)
            waited_long = matchmaker.own.seeking and matchmaker.sought_for > 10
        return _FAST_POLL if self.urgent and not waited_long else _SLOW_POLL

    async def _reconnect(self) -> float:
        """Contact the most recently seen peers again. Return the seconds until the next attempt.

        The DHT forgets peers that do not answer, so this is what heals a network partition.
        """
        recent = [
            addresses for peer, addresses in list(self.contacts.items())[-_MAX_CONTACTS:] if peer != self.node.peer_id
        ]
        calls = [asyncio.ensure_future(self.node.contact(addresses)) for addresses in recent]
        for call in asyncio.as_completed(calls):
            self.reached |= await call
        await self.node.refresh_addresses()
        return 2.0 if self.reached else 0.3

    def close(self) -> None:
        with self.matchmaker() as matchmaker:
            matchmaker.leave()
        with suppress(Exception):
            self.node.call(self._publish(), 1.5)
        self.node.close()
