"""This machine's addresses and network interfaces."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs()
    return next(
        (name for name, entries in interfaces.items() if any(entry.address == address for entry in entries)), None
    )


def host_identity() -> str:
    """Equal for processes that reach each other over loopback."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def outward_address() -> str:
    """That of GLOO_SOCKET_IFNAME, or of this machine's name, or of its default route, or of its first interface."""
    candidates = {
        name: entry.address
        for name, addresses in psutil.net_if_addrs().items()
        for entry in reversed(addresses)
        if entry.family == socket.AF_INET
    }
    if configured := candidates.get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return configured
    candidates = {name: address for name, address in candidates.items() if not is_loopback(address)}
    with suppress(OSError):
        if (own := socket.gethostbyname(socket.gethostname())) in candidates.values():
            return own
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    defaults = [candidates[route[0]] for route in routes if route[1] == "00000000" and route[0] in candidates]
    return next(iter([*defaults, *candidates.values()]), "127.0.0.1")
