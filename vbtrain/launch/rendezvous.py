"""torchelastic's rendezvous on a store of our own, with its state as JSON and not as a pickle."""

import ipaddress
import json
import os
import pickle
import socket
from datetime import datetime, timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as elastic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from vbtrain.comm.addresses import is_loopback
from vbtrain.errors import InputError, TrainingError

HEARTBEAT_SECONDS, MISSED_HEARTBEATS = 1, 10
_LAST_CALL_SECONDS = 3


def open_store(host: str, port: int, timeout: float) -> tuple[dist.TCPStore, bool]:
    """Serve the store if the address is this machine's and free, else connect to it. Also returns which."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise InputError(f"--rendezvous: cannot find the host '{host}': {error.strerror}.") from None
    # A machine's own name may resolve to loopback on it, while the other nodes must still reach it.
    anywhere = is_loopback(str(address[0])) and host != "localhost" and not _is_literal(host)
    try:
        listener = socket.create_server(("" if anywhere else str(address[0]), port), family=family).detach()
    except OSError:
        listener = None
    try:
        store = dist.TCPStore(
            host, port, None, listener is not None, timedelta(seconds=timeout), False, master_listen_fd=listener
        )
    except RuntimeError:
        raise TrainingError(f"No node answers at {host}:{port}. Start the one that has this address.") from None
    return store, listener is not None


def _is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def make_handler(store: dist.Store, nodes: tuple[int, int], address: str, timeout: float) -> Any:
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or it serves a second store, on every interface
    limits = elastic.RendezvousTimeout(timedelta(seconds=timeout), timedelta(seconds=_LAST_CALL_SECONDS))
    return elastic.DynamicRendezvousHandler.from_backend(
        "vbtrain", store, _JsonBackend(store), *nodes, address, limits, HEARTBEAT_SECONDS, MISSED_HEARTBEATS
    )


class _JsonBackend(elastic.RendezvousBackend):
    """torchelastic unpickles whatever its backend returns, so this one returns only pickles that it has just made."""

    name = "c10d"

    def __init__(self, store: dist.Store) -> None:
        self._inner = C10dRendezvousBackend(store, "vbtrain")

    def get_state(self) -> tuple[bytes, Any] | None:
        found = self._inner.get_state()
        return (_from_json(found[0]), found[1]) if found else None

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        found = self._inner.set_state(_to_json(state), token)
        return (_from_json(found[0]), found[1], found[2]) if found else None


def _to_json(own_pickle: bytes) -> bytes:
    state = pickle.loads(own_pickle)

    def node(desc: Any) -> list[Any]:
        return [desc.addr, desc.pid, desc.local_id]

    return json.dumps(
        {
            "flags": [state.round, state.complete, state.closed],
            "deadline": state.deadline and state.deadline.isoformat(),
            "participants": [[node(desc), rank] for desc, rank in state.participants.items()],
            "waiting": [list(map(node, group)) for group in (state.wait_list, state.redundancy_list)],
            "heartbeats": [[node(desc), moment.isoformat()] for desc, moment in state.last_heartbeats.items()],
        }
    ).encode()


def _from_json(text: bytes) -> bytes:
    fields, state, node = json.loads(text), elastic._RendezvousState(), elastic._NodeDesc
    state.round, state.complete, state.closed = fields["flags"]
    state.deadline = fields["deadline"] and datetime.fromisoformat(fields["deadline"])
    state.participants = {node(*desc): rank for desc, rank in fields["participants"]}
    state.wait_list, state.redundancy_list = ({node(*desc) for desc in group} for group in fields["waiting"])
    state.last_heartbeats = {node(*desc): datetime.fromisoformat(moment) for desc, moment in fields["heartbeats"]}
    return pickle.dumps(state)
