"""Look up this machine's addresses and network interfaces."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. Connecting a UDP socket sends no packet."""
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this address, or None."""
    interfaces = psutil.net_if_addrs()
    return next(
        (name for name, entries in interfaces.items() if any(entry.address == address for entry in entries)), None
    )


def host_identity() -> str:
    """Return an id that is equal for processes that can reach each other over loopback."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def outward_address() -> str:
    """Return the IPv4 address at which other machines can probably reach this one.

    In order of preference, it is the address of GLOO_SOCKET_IFNAME, of the hostname, of the default route, or of the
    first interface other than loopback. Without any of these it is 127.0.0.1.
    """
    candidates = {
        name: entry.address
        for name, addresses in psutil.net_if_addrs().items()
        for entry in reversed(addresses)
        if entry.family == socket.AF_INET
    }
    configured = candidates.get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])
    if configured:
        return configured
    candidates = {name: address for name, address in candidates.items() if not is_loopback(address)}
    with suppress(OSError):
        hostname_address = socket.gethostbyname(socket.gethostname())
        if hostname_address in candidates.values():
            return hostname_address
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    defaults = [candidates[route[0]] for route in routes if route[1] == "00000000" and route[0] in candidates]
    return next(iter([*defaults, *candidates.values()]), "127.0.0.1")
