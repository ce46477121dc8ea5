"""Being one worker of a launch that torchrun made."""

import os
import time
from contextlib import suppress

from vbtrain.errors import InputError
from vbtrain.launch.ending import Ending
from vbtrain.launch.logs import forward_logs
from vbtrain.launch.process import work
from vbtrain.processes import die_with_parent
from vbtrain.run.folder import RunFolder
from vbtrain.run.job import Emit, Job
from vbtrain.run.preflight import check_job
from vbtrain.run.worker import Post
from vbtrain.sync.team import Team, find_team


def run_under_torchrun(job: Job, emit: Emit) -> Ending:
    """An error that several workers meet is returned with its message by one of them."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if job.config.sync.backend == "dht":
        raise InputError("A swarm's peers come and go singly, and torchrun would end them all. Use `workers: N`.")
    first = os.environ["RANK"] == "0"
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    forward_logs(emit, first)
    job = check_job(job, on_host, int(os.environ["WORLD_SIZE"]))
    team: Team | None = None
    started = False

    def relay(kind: str, content: object) -> None:
        nonlocal started
        started |= kind == "started"
        if first or kind == "warning":
            emit(kind, content)

    def take_post() -> Post:
        nonlocal team
        team = find_team(timeout=job.config.sync.timeout.amount)
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return Post(team, int(os.environ.get("LOCAL_RANK", 0)), on_host, relay, lambda: None, restarted)

    ending = work(job, take_post)
    if ending.summary or team is None:
        return ending if first or team is None else Ending("done", signal=ending.signal)
    speaks = True
    with suppress(RuntimeError):
        if ending.kind == "lost":
            time.sleep(0.5)  # let the worker with the cause be first
        speaks = team.store.add("errors", 1) == 1
    if not speaks:
        time.sleep(1)  # torchrun kills the speaker as soon as anyone exits
    elif started:
        RunFolder(job.output).mark_ended("stopped" if ending.kind == "done" else "failed", ending.message)
    return ending if speaks else Ending(ending.kind, signal=ending.signal)
