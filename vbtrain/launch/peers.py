"""Local peers of a swarm. Each has a run folder of its own, and is replaced alone."""

import importlib
import logging
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from vbtrain.backends import Backend, Swarm
from vbtrain.comm.group import DEFAULT_TIMEOUT, WorkerGroup
from vbtrain.config.sync import SwarmSync
from vbtrain.devices.placement import sharing_note
from vbtrain.errors import PeerLost
from vbtrain.files import write_text
from vbtrain.launch.cluster import Round
from vbtrain.launch.result import ExitResult
from vbtrain.launch.supervisor import Supervisor
from vbtrain.launch.worker_process import Worker
from vbtrain.membership.swarm.options import SECRET_VARIABLE, Endpoint
from vbtrain.membership.swarm.session import PeerHooks
from vbtrain.run.job import Emit, Job
from vbtrain.run.preflight import count_gpus
from vbtrain.run.worker import WorkerContext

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
            self.listen()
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
        job = self.job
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
        context = WorkerContext(WorkerGroup(), index, self.count, emit, beat, restarted)
        context.prepare_backend = _LocalPeer(job, context, store).adopt
        return context


class _LocalPeer(PeerHooks):
    def __init__(self, job: Job, context: WorkerContext, store: dist.Store) -> None:
        self._job, self._context, self._store = job, context, store
        self._members = job.output / "members.txt"
        self.expected = 0 if context.restarted else context.local_size
        self.resuming = context.restarted or bool(job.checkpoint) or (job.output / "metrics.jsonl").exists()

    def adopt(self, backend: Backend) -> None:
        """Peers after the first take the next ports, and key files of their own."""
        assert isinstance(backend, Swarm)
        membership, index = backend.membership, self._context.local_rank
        membership.hooks, options = self, membership.options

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

    def contacts(self) -> list[str]:
        """A peer that starts again must find its old swarm, even if it was the one that founded it."""
        keys = [f"address/{index}" for index in range(self._context.local_size) if index != self._context.local_rank]
        siblings = [self._store.get(key).decode() for key in keys if self._store.check([key])]
        return [*(self._members.read_text().split() if self._members.exists() else ()), *filter(None, siblings)]

    def listening(self, address: str | None) -> None:
        self._store.set(f"address/{self._context.local_rank}", address or "")
        if address:
            write_text(self._job.output / "peer.txt", address + "\n")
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
            write_text(self._members, "".join(f"{address}\n" for address in addresses))

    def waiting(self) -> None:
        self._context.beat()
