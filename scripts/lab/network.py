"""Hosts in network namespaces, joined by a bridge in a namespace of its own. Needs root and iproute2."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache


@cache
def available() -> bool:
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc", "unshare"))):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0


class Network:
    def __init__(self, hosts: int, rate: str | None = None) -> None:
        """`rate`, like '50mbit', limits what each host sends and what it receives."""
        prefix = f"vbtrain-{secrets.token_hex(3)}"
        self.names, self._switch, self._rate = [f"{prefix}-{host}" for host in range(hosts)], f"{prefix}-switch", rate

    def __enter__(self) -> "Network":
        with ExitStack() as cleanup:
            for name in (self._switch, *self.names):
                subprocess.run(["ip", "netns", "add", name], check=True)
                cleanup.callback(subprocess.run, ["ip", "netns", "delete", name])
            for bridge in ("main", "island"):
                self._run(self._switch, f"ip link add {bridge} up type bridge")
            for host, name in enumerate(self.names):
                self._run(self._switch, f"ip link add port{host} type veth peer name eth0 netns {name}")
                self._run(self._switch, f"ip link set port{host} master main up")
                for command in (f"addr add {self.address(host)}/24 dev eth0", "link set eth0 up", "link set lo up"):
                    self._run(name, f"ip {command}")
                for place, device in ((name, "eth0"), (self._switch, f"port{host}")) if self._rate else ():
                    self._run(place, f"tc qdisc add dev {device} root tbf rate {self._rate} burst 128kb latency 400ms")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def cut_off(self, *hosts: int) -> None:
        """These hosts reach only each other. Packets to the rest vanish without an answer."""
        for host in hosts:
            self._run(self._switch, f"ip link set port{host} master island")

    def heal(self) -> None:
        for host in range(len(self.names)):
            self._run(self._switch, f"ip link set port{host} master main")

    def drop_inbound(self, host: int) -> None:
        rules = """table inet wall { chain input { type filter hook input priority 0; policy drop;
                   iif lo accept; ct state established accept; }; }"""
        subprocess.run(["ip", "netns", "exec", self.names[host], "nft", "-f", "-"], input=rules, text=True, check=True)

    def bytes_sent(self, host: int) -> int:
        return json.loads(self._run(self.names[host], "ip -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]

    @staticmethod
    def _run(namespace: str, command: str) -> str:
        return subprocess.run(
            ["ip", "netns", "exec", namespace, *command.split()], check=True, stdout=subprocess.PIPE, text=True
        ).stdout
