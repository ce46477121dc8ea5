"""Supervise the local peers of a swarm. Each has its own run folder, and is restarted without the others."""

import importlib
import logging
import os
import shlex
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from vbtrain.backends import Backend, Swarm
from vbtrain.comm.group import DEFAULT_TIMEOUT, WorkerGroup
from vbtrain.config.sync import SwarmSync
from vbtrain.devices.placement import sharing_note
from vbtrain.errors import PeerLost
from vbtrain.files import atomic_write, write_text
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.supervisor import Supervisor
from vbtrain.launcher.worker_process import Channel, Worker
from vbtrain.membership.swarm.options import SECRET_VARIABLE, Endpoint, TrainingSwarmOptions, host_of, is_address
from vbtrain.membership.swarm.session import PeerHooks
from vbtrain.processes import wait_until
from vbtrain.run.check_config import count_gpus
from vbtrain.run.job import Job
from vbtrain.run.meeting import Round, open_store
from vbtrain.run.worker import WorkerContext
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import warn_on_write_error

log = logging.getLogger(__name__)


class PeerSupervisor(Supervisor):
    """This supervisor runs each worker as an independent peer of a swarm."""

    def supervise(self) -> ExitResult:
        importlib.import_module("vbtrain.membership.swarm.node")  # once here, so that forked peers inherit it
        gpus = count_gpus(self.job.config)
        if 0 < gpus < self.count:
            log.info(sharing_note(self.count, gpus))
        current_round = self.cluster.local_round(self.count, trains=True)
        self.workers = [self._start(current_round, index, False) for index in range(self.count)]
        patience = max(DEFAULT_TIMEOUT, self.job.config.sync.timeout.amount)
        while not all(worker.result for worker in self.workers):
            self.poll()
            for index, worker in enumerate(self.workers):
                if worker.result is None and (self.overdue() or worker.quiet_seconds > patience):
                    worker.result = ExitResult("lost", f"{worker.name} has stopped making progress.")
                result = worker.result
                if (
                    result
                    and result.kind == "lost"
                    and not self.signal
                    and self.may_restart(result, "Going on from the last checkpoint")
                ):
                    worker.end()
                    self.workers[index] = self._start(current_round, index, worker.started or self.started)
                elif result and result.kind != "done" and not self.signal:
                    return result
        first = self.workers[0].result
        return first if first and first.kind == "done" else ExitResult("done", signal=self.signal)

    def _start(self, current_round: Round, index: int, restarted: bool) -> Worker:
        """Start a peer. All but the first write to `peers/INDEX` in the run folder."""
        job = self.current_job()
        if index:
            job = replace(job, output=job.output / "peers" / str(index), resume=True)
        return Worker(
            f"Peer {index}", job, partial(self._make_peer_context, current_round, job, index, restarted), index == 0
        )

    def _make_peer_context(
        self, current_round: Round, job: Job, index: int, restarted: bool, channel: Channel
    ) -> WorkerContext:
        store = open_store(current_round)
        # Wait until the first peer listens. Until then the run may be refused, and must not have written any files.
        if index and not wait_until(lambda: store.check(["address/0"]), DEFAULT_TIMEOUT, 0.02):
            raise PeerLost("The first peer did not start.")
        context = WorkerContext(WorkerGroup(), index, self.count, channel.emit, channel.beat, restarted, self.claimed)
        context.report_step = channel.report_step
        context.prepare_backend = _LocalPeer(job, context, store).install
        return context


class _LocalPeer(PeerHooks):
    """These hooks connect a peer to the other local peers, and keep its address and key in its run folder."""

    def __init__(self, job: Job, context: WorkerContext, store: dist.Store) -> None:
        self._job = job
        self._context = context
        self._store = store
        self.expected = 0 if context.restarted else context.local_size
        self.resuming = context.restarted or bool(job.checkpoint) or (job.output / "metrics.jsonl").exists()

    def install(self, backend: Backend, folder: RunFolder) -> None:
        """Install these hooks in the backend. Peers after the first take the next ports, and their own key files."""
        assert isinstance(backend, Swarm)
        membership = backend.membership
        index = self._context.local_rank
        membership.hooks = self
        options = membership.options
        self._members_file = folder.root / "members.txt"
        self._address_file = folder.root / "peer.txt"
        self._key_file = folder.root / "peer.key"

        def with_shifted_port(text: str, option: str) -> str:
            endpoint = Endpoint.parse(text, option)
            return f"[{endpoint.host}]:{endpoint.port + index}" if endpoint.port else text

        if index:
            membership.options = replace(
                options,
                listen=with_shifted_port(options.listen, "listen"),
                announce=options.announce and with_shifted_port(options.announce, "announce"),
                identity=options.identity and f"{options.identity}.{index}",
            )

        self._keeps_key = not options.identity
        if self._keeps_key and self.resuming:
            membership.options = self._with_previous_identity(membership.options)

    def _with_previous_identity(self, options: TrainingSwarmOptions) -> TrainingSwarmOptions:
        """Return the options with the peer's previous key and port, if the key is intact and the port is free.

        Other peers that know only its old address can then find it again.
        """
        listen = Endpoint.parse(options.listen, "listen")
        with suppress(OSError, ValueError, IndexError):
            port = listen.port or host_of(self._address_file.read_text().strip()).port
            if options.client or not _is_complete_key(self._key_file.read_bytes()):
                return options
            with socket.create_server(
                (str(listen.ip), port), family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET
            ):
                return replace(options, listen=f"[{listen.host}]:{port}", identity=str(self._key_file.resolve()))
        return options  # if the port is taken, a copy of this run may be using it

    def contacts(self) -> list[str]:
        """Return the addresses of earlier members and of the other local peers.

        A restarted peer needs them to find its old swarm, even if it founded that swarm.
        """
        keys = [f"address/{index}" for index in range(self._context.local_size) if index != self._context.local_rank]
        siblings = [self._store.get(key).decode() for key in keys if self._store.check([key])]
        earlier = self._members_file.read_text(errors="replace").split() if self._members_file.is_file() else []
        earlier = [address for address in earlier if is_address(address)]
        if not os.environ.get(SECRET_VARIABLE):  # this peer stays on loopback, whatever a file in its folder says
            earlier = [address for address in earlier if host_of(address).loopback]
        return [*earlier, *filter(None, siblings)]

    def listening(self, address: str | None, key_file: Path) -> None:
        """Publish the peer's address to the other local peers, save it with the key, and show how to join."""
        self._store.set(f"address/{self._context.local_rank}", address or "")
        if address:
            with warn_on_write_error(self._address_file):
                if self._keeps_key:
                    key = key_file.read_bytes()
                    with atomic_write(self._key_file) as scratch:
                        scratch.touch(0o600)
                        scratch.write_bytes(key)
                write_text(self._address_file, address + "\n")
            self._context.emit("note", f"To add a peer: {self._join_command(address)}")

    def _join_command(self, address: str) -> str:
        """Return the shell command that adds another peer to this swarm."""
        sync = self._job.config.sync
        locations = self._job.locations
        assert isinstance(sync, SwarmSync)
        per_peer_keys = [
            ("output",),
            ("workers",),
            *(("sync", key) for key in ("peers", "listen", "announce", "identity", "relay")),
        ]
        from_file = Path(locations.source).is_file()
        words = ["vbtrain", "run", locations.source if from_file else str(self._job.output / "config.yaml")]
        if from_file:
            words += [text for key, text in locations.overrides.items() if key not in per_peer_keys]
        listen = Endpoint.parse(sync.listen, "listen")
        words += [f"sync.peers={address}", "workers=1"]
        if listen.port or not listen.loopback:
            words.append("sync.listen=" + ("127.0.0.1" if listen.loopback else "0.0.0.0"))
        words += [f"sync.{key}=null" for key in ("announce", "identity") if getattr(sync, key)]
        if ("output",) in locations.lines:
            words.append("output=null")
        return shlex.join(words) + ("" if listen.loopback else f"  # with {SECRET_VARIABLE} set")

    def group_formed(self, addresses: Sequence[str]) -> None:
        if addresses:
            with warn_on_write_error(self._members_file):
                write_text(self._members_file, "".join(f"{address}\n" for address in addresses))

    def waiting(self) -> None:
        self._context.beat()


def _is_complete_key(key: bytes) -> bool:
    """Return whether a libp2p key file has its full length.

    The file is a protobuf: three bytes of tags, two of length, and the key.
    """
    return len(key) == 5 + (key[3] & 127 | key[4] << 7)
