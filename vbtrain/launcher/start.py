"""Run a job in whichever way it was launched."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from vbtrain.buckets.local import local_copy, url_of, with_urls
from vbtrain.buckets.pull import pull
from vbtrain.buckets.url import is_url
from vbtrain.errors import InputError
from vbtrain.launcher.result import ExitResult
from vbtrain.processes import under_torchrun
from vbtrain.run.job import Emit, Job
from vbtrain.run.trust import remember_launch
from vbtrain.trainer.folder import RunFolder


@dataclass(frozen=True)
class RendezvousOptions:
    """These are the values of --nodes and --rendezvous: how many nodes train, and where they meet."""

    min_nodes: int
    max_nodes: int
    host: str
    port: int
    folder: Path | None = None  # in place of a host; it may stand for a URL

    def __str__(self) -> str:
        return with_urls(self.folder or f"{self.host}:{self.port}")

    @classmethod
    def parse(cls, nodes: str | None, rendezvous: str | None) -> "RendezvousOptions | None":
        """Parse the two options. Return None if neither is given."""
        if nodes is None and rendezvous is None:
            return None
        counts = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", nodes or "")
        address = re.fullmatch(r"\[?(.+?)\]?:(\d{1,5})", rendezvous or "")
        if not counts or not 1 <= int(counts[1]) <= int(counts[2] or counts[1]):
            raise InputError("--nodes takes MIN or MIN:MAX, like 2:4, and goes with --rendezvous.")
        min_nodes, max_nodes = int(counts[1]), int(counts[2] or counts[1])
        if rendezvous and is_url(rendezvous):
            return cls(min_nodes, max_nodes, "", 0, local_copy(rendezvous))
        if rendezvous and "/" in rendezvous and "://" not in rendezvous.removeprefix("file://"):
            return cls(min_nodes, max_nodes, "", 0, Path(rendezvous.removeprefix("file://")).expanduser().absolute())
        if not address or not 0 < int(address[2]) < 65536 or "/" in address[1]:
            raise InputError(
                "--rendezvous takes HOST:PORT, like node1:29400, or a shared folder with a slash in it, like ./meet "
                "or s3://bucket/meet. It goes with --nodes MIN[:MAX]."
            )
        return cls(min_nodes, max_nodes, address[1], int(address[2]))


def check_launch(job: Job, rendezvous: RendezvousOptions | None) -> None:
    """Refuse --nodes where it has no use, and an output folder that is already taken."""
    swarm = job.config.sync.backend == "dht"
    if rendezvous and (swarm or under_torchrun()):
        reason = "a swarm finds its peers through sync.peers" if swarm else "torchrun has started the workers"
        raise InputError(f"--nodes has no use here, as {reason}. Remove it.")
    if url := url_of(job.output):
        if swarm:
            raise InputError("A swarm's peers keep their keys in their run folders. Give each a local `output`.")
        url.require_writable()
    if not (rendezvous or job.checkpoint or under_torchrun()):  # otherwise the first worker checks the folder
        if url:
            pull(job.output)
        RunFolder(job.output).require_free(job.resume)


def start(job: Job, emit: Emit, rendezvous: RendezvousOptions | None = None) -> ExitResult:
    """Check the job, run it under torchrun or a supervisor, and return how it ended."""
    check_launch(job, rendezvous)
    remember_launch(job.config)

    # Imported only now, so that bad input is refused before the slow import of torch.
    from vbtrain.launcher.groups import GroupSupervisor
    from vbtrain.launcher.nodes import Nodes
    from vbtrain.launcher.peers import PeerSupervisor
    from vbtrain.launcher.torchrun import run_under_torchrun
    from vbtrain.run.check_config import check_job, local_workers

    if under_torchrun():
        return run_under_torchrun(job, emit)
    workers = local_workers(job.config)
    job = check_job(job, None if rendezvous else workers)
    job = replace(job, elastic=bool(rendezvous and rendezvous.max_nodes > rendezvous.min_nodes))
    cluster = Nodes(rendezvous, job, workers) if rendezvous else None
    supervisor_class = PeerSupervisor if job.config.sync.backend == "dht" else GroupSupervisor
    return supervisor_class(job, workers, emit, cluster).run()
