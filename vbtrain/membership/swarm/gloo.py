"""This transport is a gloo group whose rendezvous goes through the signed DHT entries, so it needs no master."""

import base64
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from vbtrain.comm.addresses import address_towards
from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.comm.gloo import GlooCommunicator, gloo_backend
from vbtrain.errors import PeerLost
from vbtrain.membership.matchmaking import Group
from vbtrain.membership.swarm.directory import Directory
from vbtrain.membership.swarm.options import Endpoint, host_of


class _RecordStore(dist.Store):
    """This rendezvous store publishes keys as this peer's notes in the DHT, and looks keys up in all members' notes."""

    def __init__(self, directory: Directory, group: Group, keep_waiting: Callable[[], bool]) -> None:
        super().__init__()
        self._directory = directory
        self._group = group
        self._keep_waiting = keep_waiting
        self._notes: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._notes[key] = base64.b64encode(value.encode() if isinstance(value, str) else value).decode()
        with self._directory.matchmaker() as matchmaker:
            if matchmaker.own.group == self._group:
                self._directory.notes = dict(self._notes)
        self._directory.sync_now()

    def get(self, key: str) -> bytes:
        while self._keep_waiting():
            entries = [self._directory.entries.get(name) for name, _ in self._group]
            member_notes = [entry["notes"] for entry in entries if entry and entry["record"].group == self._group]
            for notes in (self._notes, *member_notes):
                if key in notes:
                    return base64.b64decode(notes[key])
            time.sleep(0.005)
        raise PeerLost("A member left before the group was formed.")

    def wait(self, keys: list[str], *_: Any) -> None:  # type: ignore[override]
        for key in keys:
            self.get(key)


def connect_gloo(
    directory: Directory, group: Group, rank: int, traffic: Traffic, keep_waiting: Callable[[], bool]
) -> Communicator:
    """Connect to the members of `group`, and return their communicator. Give up once `keep_waiting` returns False."""
    options = directory.node.options
    store = _RecordStore(directory, group, keep_waiting)
    comm = GlooCommunicator(
        gloo_backend(store, rank, len(group), _bind_address(directory), options.timeout), traffic, options.timeout
    )
    comm.store = store  # type: ignore[attr-defined]  # keep it alive: gloo references only its C++ object
    return comm


def _bind_address(directory: Directory) -> str:
    """Return the IP address for gloo to bind. It needs a single one, even if the DHT listens on all interfaces."""
    options = directory.node.options
    listen = Endpoint.parse(options.listen, "listen")
    if listen.ip and not listen.ip.is_unspecified:
        return str(listen.ip)
    remote = [host for host in map(host_of, (*options.peers, *directory.node.addresses)) if not host.loopback]
    return address_towards(remote[0].host) if remote else "127.0.0.1"
