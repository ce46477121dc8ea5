"""This module defines and validates the options with which a peer reaches its swarm. It does not import hivemind."""

import hashlib
import importlib.util
import ipaddress
import os
import re
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vbtrain.errors import InputError
from vbtrain.fields import Count, Texts, check_choices, default
from vbtrain.files import state_folder

SECRET_VARIABLE = "VBTRAIN_SWARM_SECRET"
VERSION_KEY = "vbtrain version"  # the name of the version among the settings that peers compare
_ADDRESS = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/\d+(/p2p/\w+/p2p-circuit)?/p2p/[1-9A-HJ-NP-Za-km-z]{40,}")


@dataclass(frozen=True)
class Endpoint:
    """An endpoint is a host and a TCP port. Port 0 means that none was given."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str) -> "Endpoint":
        """Parse `host`, `host:port` or `[host]:port`, the value of `option`. Only `announce` may have a DNS name."""
        match = re.fullmatch(r"\[(.+)\](?::(\d+))?|([^:]+)(?::(\d+))?", text)
        endpoint = cls(match[1] or match[3], int(match[2] or match[4] or 0)) if match else cls(text, 0)
        valid_host = endpoint.ip or (option == "announce" and re.fullmatch(r"[\w.-]+", endpoint.host))
        if endpoint.port > 65535 or not valid_host:
            raise InputError(f"`{option}` takes an IP address with an optional port, like 10.0.0.5:4001, not '{text}'.")
        return endpoint

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """Return the host as an IP address, or None if it is a DNS name."""
        try:
            return ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            return None

    @property
    def loopback(self) -> bool:
        return bool(self.ip and self.ip.is_loopback)

    def multiaddr(self) -> str:
        """Return the endpoint as a libp2p multiaddress."""
        return f"/ip{self.ip.version}/{self.ip}/tcp/{self.port}" if self.ip else f"/dns/{self.host}/tcp/{self.port}"


def is_address(text: str) -> bool:
    """Return whether `text` is a peer's full multiaddress, which ends in its peer id."""
    return bool(_ADDRESS.fullmatch(text))


def host_of(address: str) -> Endpoint:
    """Return the host and port at the start of a peer's multiaddress."""
    return Endpoint(address.split("/")[2], int(address.split("/")[4]))


@dataclass
class SwarmOptions:
    """These are the options of one peer in a swarm."""

    swarm: Annotated[str, Field(min_length=1)] = "vbtrain"
    """The swarm's name. Peers with the same name train together."""
    peers: Texts = default(())
    """The address of any member, as in its `peer.txt`. Without one, the peer starts a new swarm."""
    listen: str = "127.0.0.1"
    """An IP address of this machine, with an optional `:port`. Additional local peers take the next ports."""
    announce: str | None = None
    """The host at which other peers reach this one, with the port if it differs from that of `listen`."""
    min_peers: Count = 1
    """The fewest peers that may train. With fewer, the peers wait and say so."""
    timeout: float = 30
    patience: float = 3600
    transport: Literal["gloo", "p2p"] = "gloo"
    """How gradients travel. `gloo` is neither encrypted nor authenticated. `p2p` is both, and needs one open port."""
    client: bool = False
    """With `p2p`: whether this peer accepts no incoming connections, as behind a firewall."""
    compression: Literal["none", "fp16", "8bit"] = "none"
    """How gradients are compressed, with one scale for every 32,768 values. Exact mode allows only `none`."""
    identity: str | None = None
    """A key file, which is created if it is missing. With a fixed port, it keeps the peer's address the same."""
    relays: Texts = default(())
    """With `p2p`: the addresses of the peers through which others reach this one."""
    relay: bool = False
    """With `p2p`: whether this peer serves as a relay for others."""
    port_mapping: bool = False
    """With `p2p`: whether to ask the router to open a port, by UPnP or NAT-PMP. No real router has been tried."""

    def __post_init__(self) -> None:
        check_choices(self)
        if not importlib.util.find_spec("hivemind"):
            raise InputError(
                "The dht backend needs hivemind. Install the extra `dht`: run `pip install '.[dht]'` in a clone of "
                "vbtrain."
            )
        if isinstance(self.peers, str):
            self.peers = [self.peers]
        for address in (*self.peers, *self.relays):
            if not is_address(address):
                raise InputError(
                    f"'{address}' is not a peer's address. Copy one from a member's peer.txt: /ip4/.../p2p/..."
                )
        listen = Endpoint.parse(self.listen, "listen")
        if self.announce and not (Endpoint.parse(self.announce, "announce").port or listen.port):
            raise InputError("An announced address needs a fixed port. Give one in `listen`, like 0.0.0.0:4001.")
        exposed = not listen.loopback or self.announce or self.relays or self.relay or self.port_mapping
        remote = [address for address in self.peers if not host_of(address).loopback]
        if (exposed or remote) and not os.environ.get(SECRET_VARIABLE):
            raise InputError(
                f"A swarm beyond loopback needs a secret. Set {SECRET_VARIABLE} to the same long text on every peer."
            )
        if remote and listen.loopback and not (self.client or self.relays or self.announce):
            raise InputError("Other machines cannot reach a peer on loopback. Set `listen` to this machine's address.")
        self._check_firewall_options()

    def _check_firewall_options(self) -> None:
        given = [name for name in ("client", "relays", "relay", "port_mapping") if getattr(self, name)]
        if given and self.transport != "p2p":
            raise InputError(f"Under gloo every peer must reach every other, so `{given[0]}` needs `transport: p2p`.")
        if self.client and not self.peers:
            raise InputError("A swarm of clients alone cannot train. Name a peer that accepts connections in `peers`.")
        if self.client and (len(given) > 1 or self.announce):
            raise InputError("A client accepts no connections, so it takes no `announce`, relay or port mapping.")
        if self.relay and self.relays:
            raise InputError("A peer that needs `relays` cannot serve as a `relay`. Choose one.")

    def key(self) -> bytes:
        """Derive the key that signs records and streams. The derivation is slow, so that guessing the secret is too."""
        secret = os.environb.get(SECRET_VARIABLE.encode()) or _loopback_secret()
        return hashlib.scrypt(secret, salt=b"vbtrain swarm", n=1 << 14, r=8, p=1)


def _loopback_secret() -> bytes:
    """Return the secret of this user's swarms on loopback. It is made on first use, and only the user can read it."""
    path = state_folder() / "swarm-secret"
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
                file.write(secrets.token_hex(32).encode())
                os.link(file.name, path)  # of several peers that start together, the first one's secret stays
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot keep the swarm's secret in {path}: {error.strerror}. Set {SECRET_VARIABLE} to a long text."
        ) from None


@dataclass
class TrainingSwarmOptions(SwarmOptions):
    """These options add the one that only an engine needs: where gradients are accumulated."""

    accumulate: Literal["device", "cpu"] = "device"
    """Where the buffer that accumulates gradients lives. `device` is beside the parameters, and `cpu` is off the GPU.
    """
