"""Being one worker of a launch that torchrun made."""

import json
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vbtrain.comm.group import find_group
from vbtrain.errors import InputError, PeerLost
from vbtrain.files import write_text
from vbtrain.launcher.logs import forward_logs
from vbtrain.launcher.process import work
from vbtrain.launcher.result import ExitResult, result_of
from vbtrain.processes import die_with_parent
from vbtrain.run.job import Emit, Job
from vbtrain.run.preflight import check_job
from vbtrain.run.worker import WorkerContext
from vbtrain.trainer.folder import RunFolder


def run_under_torchrun(job: Job, emit: Emit) -> ExitResult:
    """An error that several workers meet is returned with its message by one of them."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if job.config.sync.backend == "dht":
        raise InputError("A swarm's peers come and go singly, and torchrun would end them all. Use `workers: N`.")
    first = os.environ["RANK"] == "0"
    local_rank, on_host = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    forward_logs(emit, first)
    job = check_job(job, int(os.environ["WORLD_SIZE"]))
    try:
        group = find_group(timeout=job.config.sync.timeout.amount)
        note = _launch_note()
        begun = dict(filter(None, group.gather(json.loads(note.read_text()) if note and note.exists() else None)))
        if job.config.output is None:  # its default name holds the time, which differs among workers and restarts
            job = replace(job, output=Path(group.gather(next(iter(begun.values()), str(job.output)))[0]))
    except PeerLost as error:
        return result_of(error)
    started, folder = False, RunFolder(job.output)

    def relay(kind: str, content: object) -> None:
        nonlocal started
        if kind in ("claimed", "started") and "started" not in begun and note and local_rank == 0:
            write_text(note, json.dumps([kind, str(job.output)]))
        if kind == "started":
            started = True
            folder.hold()
        if first or kind == "warning":
            emit(kind, content)

    result = work(
        job, lambda: WorkerContext(group, local_rank, on_host, relay, lambda: None, "started" in begun, bool(begun))
    )
    if result.summary:
        return result if first else ExitResult("done", signal=result.signal)
    speaks = True
    with suppress(RuntimeError):
        if result.kind == "lost" or result.secondhand:
            time.sleep(0.5)  # let the worker with the cause be first
        speaks = group.store.add("errors", 1) == 1
    if not speaks:
        time.sleep(1)  # torchrun kills the speaker as soon as anyone exits
    elif started:
        result.write_summary(folder)
    return result if speaks else ExitResult(result.kind, signal=result.signal)


def _launch_note() -> Path | None:
    """A file in the folder that torchrun makes for one launch. It tells restarted workers which run they had begun."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # <launch>/attempt_N/<rank>/error.json
    return error_file.parents[2] / "vbtrain-output" if error_file.parent.parent.name.startswith("attempt_") else None
