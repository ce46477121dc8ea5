"""Local peers of a swarm. Each has a run folder of its own, and is replaced alone."""

import importlib
import logging
import os
import shlex
import socket
import time
from collections.abc import Callable, Sequence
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
from vbtrain.files import replacing, write_text
from vbtrain.launcher.cluster import Round
from vbtrain.launcher.result import ExitResult
from vbtrain.launcher.supervisor import Supervisor
from vbtrain.launcher.worker_process import Worker
from vbtrain.membership.swarm.options import SECRET_VARIABLE, Endpoint, TrainingSwarmOptions, host_of, is_address
from vbtrain.membership.swarm.session import PeerHooks
from vbtrain.run.job import Emit, Job
from vbtrain.run.preflight import count_gpus
from vbtrain.run.worker import WorkerContext
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import forgiving

log = logging.getLogger(__name__)


class PeerSupervisor(Supervisor):
    def supervise(self) -> ExitResult:
        importlib.import_module("vbtrain.membership.swarm.node")  # once, for all peers and their replacements
        if 0 < (gpus := count_gpus(self.job.config)) < self.count:
            log.info(sharing_note(self.count, gpus))
        formation = self.cluster.join(self.count, lambda: self.signal)
        self.workers = [self._start(formation, index, False) for index in range(self.count)]
        patience = max(DEFAULT_TIMEOUT, self.job.config.sync.timeout.amount)
        while not all(worker.result for worker in self.workers):
            self.poll()
            for index, worker in enumerate(self.workers):
                if worker.result is None and (self.overdue() or worker.quiet_seconds > patience):
                    worker.result = ExitResult("lost", f"{worker.name} has stopped making progress.")
                result = worker.result
                if result and result.kind == "lost" and not self.signal and self.may_restart(result):
                    worker.end()
                    self.workers[index] = self._start(formation, index, worker.started or self.started)
                elif result and result.kind != "done" and not self.signal:
                    return result
        first = self.workers[0].result
        return first if first and first.kind == "done" else ExitResult("done", signal=self.signal)

    def _start(self, formation: Round, index: int, restarted: bool) -> Worker:
        job = self.current_job()
        if index:
            job = replace(job, output=job.output / "peers" / str(index), resume=True)
        return Worker(
            f"Peer {index}", job, partial(self._make_peer_context, formation, job, index, restarted), index == 0
        )

    def _make_peer_context(
        self, formation: Round, job: Job, index: int, restarted: bool, emit: Emit, beat: Callable[[], None]
    ) -> WorkerContext:
        store = formation.open_store()
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        while index and not store.check(["address/0"]):  # until then the run may be refused, and must leave no trace
            if time.monotonic() > deadline:
                raise PeerLost("The first peer did not start.")
            time.sleep(0.02)
        context = WorkerContext(WorkerGroup(), index, self.count, emit, beat, restarted, self.claimed)
        context.prepare_backend = _LocalPeer(job, context, store).adopt
        return context


class _LocalPeer(PeerHooks):
    def __init__(self, job: Job, context: WorkerContext, store: dist.Store) -> None:
        self._job, self._context, self._store = job, context, store
        self.expected = 0 if context.restarted else context.local_size
        self.resuming = context.restarted or bool(job.checkpoint) or (job.output / "metrics.jsonl").exists()

    def adopt(self, backend: Backend, folder: RunFolder) -> None:
        """Peers after the first take the next ports, and key files of their own."""
        assert isinstance(backend, Swarm)
        membership, index = backend.membership, self._context.local_rank
        membership.hooks, options = self, membership.options
        self._members_file, self._address_file, self._key_file = (
            folder.root / name for name in ("members.txt", "peer.txt", "peer.key")
        )

        def shifted(text: str, option: str) -> str:
            endpoint = Endpoint.parse(text, option)
            return f"[{endpoint.host}]:{endpoint.port + index}" if endpoint.port else text

        if index:
            membership.options = replace(
                options,
                listen=shifted(options.listen, "listen"),
                announce=options.announce and shifted(options.announce, "announce"),
                identity=options.identity and f"{options.identity}.{index}",
            )

        self._keeps_key = not options.identity
        if self._keeps_key and self.resuming:
            membership.options = self._with_previous_identity(membership.options)

    def _with_previous_identity(self, options: TrainingSwarmOptions) -> TrainingSwarmOptions:
        """With its old key and port, a peer is found by others that know only its old address."""
        listen = Endpoint.parse(options.listen, "listen")
        with suppress(OSError, ValueError, IndexError):
            port = listen.port or host_of(self._address_file.read_text().strip()).port
            if options.client or not _is_complete_key(self._key_file.read_bytes()):
                return options
            with socket.create_server(
                (str(listen.ip), port), family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET
            ):
                return replace(options, listen=f"[{listen.host}]:{port}", identity=str(self._key_file.resolve()))
        return options  # a copy of this folder may be running there

    def contacts(self) -> list[str]:
        """A peer that starts again must find its old swarm, even if it was the one that founded it."""
        keys = [f"address/{index}" for index in range(self._context.local_size) if index != self._context.local_rank]
        siblings = [self._store.get(key).decode() for key in keys if self._store.check([key])]
        earlier = self._members_file.read_text(errors="replace").split() if self._members_file.is_file() else []
        earlier = [address for address in earlier if is_address(address)]
        if not os.environ.get(SECRET_VARIABLE):  # this peer stays on loopback, whatever a file in its folder says
            earlier = [address for address in earlier if host_of(address).loopback]
        return [*earlier, *filter(None, siblings)]

    def listening(self, address: str | None, key_file: Path) -> None:
        self._store.set(f"address/{self._context.local_rank}", address or "")
        if address:
            with forgiving(self._address_file):
                if self._keeps_key:
                    key = key_file.read_bytes()
                    with replacing(self._key_file) as scratch:
                        scratch.touch(0o600)
                        scratch.write_bytes(key)
                write_text(self._address_file, address + "\n")
            self._context.emit("note", f"To add a peer: {self._join_command(address)}")

    def _join_command(self, address: str) -> str:
        sync, locations = self._job.config.sync, self._job.locations
        assert isinstance(sync, SwarmSync)
        own = [
            ("output",),
            ("workers",),
            *(("sync", key) for key in ("peers", "listen", "announce", "identity", "relay")),
        ]
        from_file = Path(locations.source).is_file()
        words = ["vbtrain", "run", locations.source if from_file else str(self._job.output / "config.yaml")]
        words += [text for key, text in locations.overrides.items() if key not in own and from_file]
        listen = Endpoint.parse(sync.listen, "listen")
        words += [f"sync.peers={address}", "workers=1"]
        words += (
            ["sync.listen=" + ("127.0.0.1" if listen.loopback else "0.0.0.0")]
            if listen.port or not listen.loopback
            else []
        )
        words += [f"sync.{key}=null" for key in ("announce", "identity") if getattr(sync, key)]
        words += ["output=null"] if ("output",) in locations.lines else []
        return shlex.join(words) + ("" if listen.loopback else f"  # with {SECRET_VARIABLE} set")

    def met(self, addresses: Sequence[str]) -> None:
        if addresses:
            with forgiving(self._members_file):
                write_text(self._members_file, "".join(f"{address}\n" for address in addresses))

    def waiting(self) -> None:
        self._context.beat()


def _is_complete_key(key: bytes) -> bool:
    """libp2p's key file is a protobuf: three bytes of tags, two of length, and the key."""
    return len(key) == 5 + (key[3] & 127 | key[4] << 7)
