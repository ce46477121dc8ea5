"""This module runs hivemind's libp2p daemon and DHT node from an event loop in a thread, with no fork."""

import asyncio
import hmac
import logging
import os
import shutil
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from vbtrain.errors import InputError
from vbtrain.membership.swarm.options import Endpoint, SwarmOptions, host_of

os.environ.setdefault("HIVEMIND_MEMORY_SHARING_STRATEGY", "file_descriptor")  # the default starts an extra process
os.environ.setdefault("HIVEMIND_LOGLEVEL", "CRITICAL")  # peers that vanish are normal, and not worth a log
with warnings.catch_warnings(action="ignore"):
    from hivemind.dht.node import DHTNode
    from hivemind.dht.routing import DHTID
    from hivemind.dht.validation import RecordValidatorBase
    from hivemind.p2p import P2P, PeerID
    from hivemind.utils.multiaddr import Multiaddr

T = TypeVar("T")

# This script waits until its input closes, which happens however this process ends. It then kills the daemon, unless
# that was shut down cleanly, and removes the node's temporary folder.
_CLEANUP_SCRIPT = (
    'trap "" TERM INT HUP USR1; read daemon; read ended; [ -n "$ended" ] || kill -9 $daemon; rm -rf -- "$0"'
)
_DIGEST_BYTES = 32
_P2P_CODE = b"\xa5\x03"  # the code of /p2p/ in a binary multiaddress


class Signatures(RecordValidatorBase):
    """This validator keeps DHT nodes from storing or returning a record that is not signed with the swarm's key."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.rejected = 0  # the number of records with a wrong signature

    def _sign(self, record: Any, value: bytes) -> bytes:
        return hmac.digest(
            self._key, repr((record.key, record.subkey, record.expiration_time)).encode() + value, "sha256"
        )

    def sign_value(self, record: Any) -> bytes:
        return record.value + self._sign(record, record.value)

    def strip_value(self, record: Any) -> bytes:
        return record.value[:-_DIGEST_BYTES]

    def validate(self, record: Any) -> bool:
        valid = hmac.compare_digest(record.value[-_DIGEST_BYTES:], self._sign(record, record.value[:-_DIGEST_BYTES]))
        if not valid:
            self.rejected += 1
        return valid


def _route(address: str) -> Any:
    """Return the multiaddress without the peer id at its end.

    A relay's id is encoded here, because hivemind would encode it in a form that its daemon rejects.
    """
    host, *ids = address.split("/p2p/")
    if len(ids) == 1:
        return Multiaddr(host)
    relay = PeerID.from_base58(ids[0].removesuffix("/p2p-circuit")).to_bytes()
    hop = _P2P_CODE + bytes([len(relay)]) + relay + Multiaddr("/p2p-circuit").to_bytes()
    return Multiaddr(Multiaddr(host).to_bytes() + hop)


class Node:
    """A node is this peer's network endpoint: a libp2p daemon, a DHT node, and the event loop that drives them."""

    def __init__(self, options: SwarmOptions) -> None:
        self.options = options
        self.key = options.key()
        self.signatures = Signatures(self.key)
        self.p2p: Any = None
        parent = "/tmp" if len(tempfile.gettempdir()) > 40 else None  # a Unix socket's path must be short
        self._folder = tempfile.mkdtemp(prefix="vbtrain-swarm-", dir=parent)
        self.key_file = Path(options.identity or f"{self._folder}/peer.key")  # made if it is missing
        self._cleanup = subprocess.Popen(
            ["sh", "-c", _CLEANUP_SCRIPT, self._folder], stdin=subprocess.PIPE, bufsize=0, start_new_session=True,
            stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_exception_handler(lambda _, context: logging.getLogger(__name__).debug(context))
        threading.Thread(target=self.loop.run_forever, name="vbtrain-swarm", daemon=True).start()
        try:
            self.call(self._start(), 60)
        except Exception as error:
            self.close()
            raise InputError(
                f"Cannot start a peer on {options.listen}: {error}. Check that the address is this machine's and "
                "that the port is free."
            ) from None

    def call(self, work: Coroutine[Any, Any, T], timeout: float) -> T:
        """Run a coroutine on the node's event loop, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, timeout), self.loop).result(timeout + 30)

    async def _start(self) -> None:
        """Start the daemon and the DHT node."""
        options = self.options
        listen = Endpoint.parse(options.listen, "listen")
        cleanup_input = self._cleanup.stdin
        announce = Endpoint.parse(options.announce, "announce") if options.announce else None

        class Daemon(P2P):
            """This daemon keeps its sockets in the node's folder, and reports its pid to the cleanup script."""

            _UNIX_SOCKET_PREFIX = f"/unix{self._folder}/"

            def __setattr__(self, name: str, value: Any) -> None:
                # Report the pid as soon as it is known, as this process may be killed while the daemon starts.
                if name == "_child" and value and cleanup_input:
                    cleanup_input.write(f"{value.pid}\n".encode())
                super().__setattr__(name, value)

            @staticmethod
            def _make_process_args(*args: Any, **kwargs: Any) -> list[str]:
                # A session of its own keeps Ctrl-C from ending the daemon before this peer has left cleanly.
                detached = ["setsid"] if shutil.which("setsid") else []
                # With discovery on, it looks for more relays for minutes before it uses the ones that it was given.
                relaying = {"relayService": options.relay, "relayDiscovery": False}
                return [*detached, *P2P._make_process_args(*args, **kwargs, **relaying)]

        reachability = None
        if options.relays:
            reachability = "private"
        elif options.relay:
            reachability = "public"
        self.p2p = await Daemon.create(
            host_maddrs=None if options.client else [listen.multiaddr()],
            no_listen=options.client,
            announce_maddrs=[Endpoint(announce.host, announce.port or listen.port).multiaddr()] if announce else None,
            dht_mode="client" if options.client else "server",
            identity_path=str(self.key_file),
            check_if_identity_free=False,  # that check starts a daemon with port mapping on
            auto_nat=False,
            nat_port_map=options.port_mapping,
            use_relay=options.transport == "p2p",  # lets it dial a peer that asked for a relay, and nothing more
            use_auto_relay=bool(options.relays),
            trusted_relays=options.relays,
            force_reachability=reachability,
            idle_timeout=60,
        )
        self.dht = await DHTNode.create(
            self.p2p,
            node_id=DHTID.generate(os.urandom(32)),  # by default it comes from `random`, which all peers seed alike
            record_validator=self.signatures,
            client_mode=options.client,
            wait_timeout=1,
            blacklist_time=2,
            backoff_rate=1,
            cache_locally=False,
            cache_nearest=0,
            cache_on_store=False,
            reuse_get_requests=False,
        )
        self.peer_id = self.p2p.peer_id.to_base58()
        await self.refresh_addresses()

    async def refresh_addresses(self) -> None:
        """Update `addresses`, and put first the one that others are most likely to reach.

        This is repeated, because a port mapping shows up only after a while.
        """
        direct = [] if self.options.client else map(str, await self.p2p.get_visible_maddrs(latest=True))
        relayed = [f"{relay}/p2p-circuit/p2p/{self.peer_id}" for relay in self.options.relays]
        self.addresses = relayed + sorted(direct, key=lambda address: host_of(address).loopback)

    async def dial(self, addresses: list[str]) -> Any:
        """Connect to the one peer that has these addresses, and return its id."""
        peer = PeerID.from_base58(addresses[0].rpartition("/")[2])
        await self.p2p._client.connect(peer, [_route(address) for address in addresses])
        return peer

    async def contact(self, addresses: list[str]) -> bool:
        """Put a peer in the routing table, if it is missing there and answers."""
        with suppress(Exception):
            peer = PeerID.from_base58(addresses[0].rpartition("/")[2])
            if peer in self.dht.protocol.routing_table.peer_id_to_uid:
                return True
            await asyncio.wait_for(self.dial(addresses), 5)
            return await self.dht.protocol.call_ping(peer) is not None
        return False

    async def _stop(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        if self.p2p:
            await self.p2p.shutdown()

    def close(self) -> None:
        assert self._cleanup.stdin
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._stop(), self.loop).result(3)
            if self.p2p:
                self._cleanup.stdin.write(b"ended\n")
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._cleanup.stdin.close()
        self._cleanup.wait(10)
