"""Local peers of a swarm. Each has a run folder of its own, and is replaced alone."""

import importlib
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from vbtrain.comm.group import DEFAULT_TIMEOUT, Team
from vbtrain.comm.reducer import Backend
from vbtrain.config.sync import SwarmSync
from vbtrain.errors import Interrupted, PeerLost
from vbtrain.files import write_text
from vbtrain.launch.cluster import Round
from vbtrain.launch.result import Ending
from vbtrain.launch.supervisor import Supervisor
from vbtrain.launch.worker_process import Worker
from vbtrain.membership.swarm.membership import Swarm
from vbtrain.membership.swarm.options import SECRET_VARIABLE, Endpoint
from vbtrain.membership.swarm.session import Owner
from vbtrain.run.job import Emit, Job
from vbtrain.run.worker import Post


class PeerSupervisor(Supervisor):
    def supervise(self) -> Ending:
        importlib.import_module("vbtrain.membership.swarm.node")  # once, for all peers and their replacements
        formation = self.cluster.join(self.count, lambda: self.signal)
        self.workers = [self._start(formation, index, False) for index in range(self.count)]
        patience = max(DEFAULT_TIMEOUT, self.job.config.sync.timeout.amount)
        while not all(worker.ending for worker in self.workers):
            self.listen()
            for index, worker in enumerate(self.workers):
                if worker.ending is None and (self.overdue() or worker.quiet_seconds > patience):
                    worker.ending = Ending("lost", f"{worker.name} has stopped making progress.")
                ending = worker.ending
                if ending and ending.kind == "lost" and not self.signal and self.may_restart(ending):
                    worker.end()
                    self.workers[index] = self._start(formation, index, worker.started or self.started)
                elif ending and ending.kind != "done" and not self.signal:
                    return ending
        first = self.workers[0].ending
        return first if first and first.kind == "done" else Ending("done", signal=self.signal)

    def _start(self, formation: Round, index: int, restarted: bool) -> Worker:
        job = self.job
        if index:
            job = replace(job, output=job.output / "peers" / str(index), resume=True)
        return Worker(f"Peer {index}", job, partial(self._take_peer_post, formation, job, index, restarted), index == 0)

    def _take_peer_post(
        self, formation: Round, job: Job, index: int, restarted: bool, emit: Emit, beat: Callable[[], None]
    ) -> Post:
        store = formation.open_store()
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        while index and not store.check(["address/0"]):  # until then the run may be refused, and must leave no trace
            if time.monotonic() > deadline:
                raise PeerLost("The first peer did not start.")
            time.sleep(0.02)
        post = Post(Team(), index, self.count, emit, beat, restarted)
        post.prepare_backend = _LocalPeer(job, post, store).adopt
        return post


class _LocalPeer(Owner):
    def __init__(self, job: Job, post: Post, store: dist.Store) -> None:
        self._job, self._post, self._store = job, post, store
        self._asked_at = 0.0
        self._members = job.output / "members.txt"
        self.expected = 0 if post.restarted else post.local_size
        self.resuming = post.restarted or bool(job.checkpoint) or (job.output / "metrics.jsonl").exists()

    def adopt(self, backend: Backend) -> None:
        """Peers after the first take the next ports, and key files of their own."""
        assert isinstance(backend, Swarm)
        backend.owner, options, index = self, backend.options, self._post.local_rank

        def shifted(text: str, option: str) -> str:
            endpoint = Endpoint.parse(text, option)
            return f"[{endpoint.host}]:{endpoint.port + index}" if endpoint.port else text

        if index:
            backend.options = replace(
                options,
                listen=shifted(options.listen, "listen"),
                announce=options.announce and shifted(options.announce, "announce"),
                identity=options.identity and f"{options.identity}.{index}",
            )

    def contacts(self) -> list[str]:
        """A peer that starts again must find its old swarm, even if it was the one that founded it."""
        keys = [f"address/{index}" for index in range(self._post.local_size) if index != self._post.local_rank]
        siblings = [self._store.get(key).decode() for key in keys if self._store.check([key])]
        return [*(self._members.read_text().split() if self._members.exists() else ()), *filter(None, siblings)]

    def listening(self, address: str | None) -> None:
        self._store.set(f"address/{self._post.local_rank}", address or "")
        if address:
            write_text(self._job.output / "peer.txt", address + "\n")
            self._post.emit("note", f"To add a peer: {self._join_command(address)}")

    def _join_command(self, address: str) -> str:
        sync, places = self._job.config.sync, self._job.places
        assert isinstance(sync, SwarmSync)
        own = [
            ("output",),
            ("workers",),
            *(("sync", key) for key in ("peers", "listen", "announce", "identity", "relay")),
        ]
        from_file = Path(places.source).is_file()
        words = ["vbtrain", "run", places.source if from_file else str(self._job.output / "config.yaml")]
        words += [text for key, text in places.overrides.items() if key not in own and from_file]
        listen = Endpoint.parse(sync.listen, "listen")
        words += [f"sync.peers={address}", "workers=1"]
        words += (
            ["sync.listen=" + ("127.0.0.1" if listen.loopback else "0.0.0.0")]
            if listen.port or not listen.loopback
            else []
        )
        words += [f"sync.{key}=null" for key in ("announce", "identity") if getattr(sync, key)]
        words += ["output=null"] if ("output",) in places.lines else []
        return shlex.join(words) + ("" if listen.loopback else f"  # with {SECRET_VARIABLE} set")

    def met(self, addresses: Sequence[str]) -> None:
        if addresses:
            write_text(self._members, "".join(f"{address}\n" for address in addresses))

    def waiting(self) -> None:
        self._post.beat()
        if self._post.stopper and self._post.stopper.number and self._overdue():
            raise Interrupted(self._post.stopper.number)

    def _overdue(self) -> bool:
        """A step that is nearly done is worth a moment."""
        self._asked_at = self._asked_at or time.monotonic()
        return time.monotonic() - self._asked_at > 2
