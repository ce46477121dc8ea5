"""Keeps this peer's record in the DHT and feeds the others' to the membership. No step ever waits for it."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from vbtrain.membership.swarm.matchmaking import Matchmaker, Record
from vbtrain.membership.swarm.node import Node
from vbtrain.membership.swarm.options import VERSION_KEY
from vbtrain.version import VERSION

_EXPIRY = 60.0  # also how far the peers' clocks may differ
_CALM, _URGENT = 1.0, 0.05  # seconds between polls, while training and while forming a group
_REMEMBERED = 32


def _read_entry(text: str) -> dict[str, Any] | None:
    """One that cannot be read must not hide the rest."""
    try:
        entry = json.loads(text)
        identity, record = dict(entry["identity"]), entry["record"]
        if identity.get(VERSION_KEY) != VERSION:
            # This peer never trains with that one. Read only what it takes to refuse it and name the cause.
            record = {key: record[key] for key in ("name", "beat", "ticket", "gone")} | {"group": ()}
        return (
            entry
            | {key: entry[key] for key in ("identity", "peer_id", "addresses", "notes")}
            | {"record": Record.read(record)}
        )
    except (ValueError, KeyError, TypeError):
        return None


class Directory:
    def __init__(
        self, node: Node, identity: dict[str, Any], contacts: Sequence[str], present: Callable[[], dict[str, Any]]
    ) -> None:
        self.node, self.identity, self._present = node, identity, present
        self._lock = threading.RLock()
        self._matchmaker = Matchmaker(Record(secrets.token_hex(4), node.options.client), node.options.min_peers)
        self.notes: dict[str, str] = {}  # published beside the record, for building the group's link
        self.entries: dict[str, dict[str, Any]] = {}  # the latest of every other peer, whatever its identity
        self.contacts = {address.rpartition("/")[2]: [address] for address in contacts}
        self.reached, self.polls = False, 0
        self.urgent = True
        self._key = f"vbtrain/{node.options.swarm}"
        self._wake = [asyncio.Event() for _ in range(3)]
        self._tasks = [
            asyncio.run_coroutine_threadsafe(self._repeat(work, wake), node.loop)
            for work, wake in zip((self._publish, self._poll, self._reconnect), self._wake, strict=True)
        ]

    @contextmanager
    def matchmaker(self) -> Iterator[Matchmaker]:
        with self._lock:
            yield self._matchmaker

    def hurry(self) -> None:
        """The record has changed: publish and poll now, and keep polling often."""
        self.urgent = True
        for wake in self._wake[:2]:
            self.node.loop.call_soon_threadsafe(wake.set)

    async def _repeat(self, work: Callable[[], Awaitable[float]], wake: asyncio.Event) -> None:
        while True:
            wake.clear()
            pause = _CALM
            with suppress(Exception):  # a failed call is one more silent second, which the membership allows for
                async with asyncio.timeout(10):
                    pause = await work()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await wake.wait()

    async def _publish(self) -> float:
        with self.matchmaker() as matchmaker:
            entry: dict[str, Any] = {
                "record": asdict(matchmaker.publish()),
                "notes": dict(self.notes),
                "identity": self.identity,
            }
        entry["changed"] = {key: value for key, value in self._present().items() if self.identity.get(key) != value}
        entry |= {"peer_id": self.node.peer_id, "addresses": self.node.addresses}
        name, client = matchmaker.own.name, self.node.options.client
        await self.node.dht.store(self._key, json.dumps(entry), time.time() + _EXPIRY, name, exclude_self=client)
        return _CALM / 4 if self.urgent else _CALM

    async def _poll(self) -> float:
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
        return _URGENT if self.urgent and not waited_long else _CALM

    async def _reconnect(self) -> float:
        """The DHT forgets peers that do not answer. Calling on them again is what heals a partition."""
        recent = [
            addresses for peer, addresses in list(self.contacts.items())[-_REMEMBERED:] if peer != self.node.peer_id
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
