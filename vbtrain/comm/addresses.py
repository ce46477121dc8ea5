"""This machine's addresses and network interfaces."""

import ipaddress
import socket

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
    return next((name for name, found in interfaces.items() if any(each.address == address for each in found)), None)
