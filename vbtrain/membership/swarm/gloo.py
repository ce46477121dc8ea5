"""A gloo group whose members meet through their signed records, so that none of them is a master."""

import base64
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from vbtrain.comm.addresses import address_towards
from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.comm.gloo import GlooCommunicator, gloo_backend
from vbtrain.errors import PeerLost
from vbtrain.membership.swarm.directory import Directory
from vbtrain.membership.swarm.matchmaking import Group
from vbtrain.membership.swarm.options import Endpoint, host_of


class _RecordStore(dist.Store):
    def __init__(self, directory: Directory, group: Group, wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._directory, self._group, self._wanted = directory, group, wanted
        self._own: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._own[key] = base64.b64encode(value.encode() if isinstance(value, str) else value).decode()
        with self._directory.matchmaker() as matchmaker:
            if matchmaker.own.group == self._group:
                self._directory.notes = dict(self._own)
        self._directory.hurry()

    def get(self, key: str) -> bytes:
        while self._wanted():
            entries = [self._directory.entries.get(name) for name, _ in self._group]
            for notes in (
                self._own,
                *(each["notes"] for each in entries if each and each["record"].group == self._group),
            ):
                if key in notes:
                    return base64.b64decode(notes[key])
            time.sleep(0.005)
        raise PeerLost("A member left before the group was formed.")

    def wait(self, keys: list[str], *_: Any) -> None:  # type: ignore[override]
        for key in keys:
            self.get(key)


def connect_gloo(
    directory: Directory, group: Group, rank: int, traffic: Traffic, wanted: Callable[[], bool]
) -> Communicator:
    options = directory.node.options
    store = _RecordStore(directory, group, wanted)
    comm = GlooCommunicator(
        gloo_backend(store, rank, len(group), _own_address(directory), options.timeout), traffic, options.timeout
    )
    comm.store = store  # type: ignore[attr-defined]  # gloo holds only the C++ half of it
    return comm


def _own_address(directory: Directory) -> str:
    """Gloo binds one address, even where the DHT listens on all."""
    options = directory.node.options
    listen = Endpoint.parse(options.listen, "listen")
    if listen.ip and not listen.ip.is_unspecified:
        return str(listen.ip)
    remote = [host for host in map(host_of, (*options.peers, *directory.node.addresses)) if not host.loopback]
    return address_towards(remote[0].host) if remote else "127.0.0.1"
