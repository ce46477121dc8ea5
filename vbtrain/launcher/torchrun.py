"""Run one worker of a launch that torchrun manages."""

import json
import os
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from vbtrain.comm.gloo import errors_as_peer_lost
from vbtrain.comm.group import WorkerGroup, find_group
from vbtrain.errors import InputError, PeerLost
from vbtrain.files import write_text
from vbtrain.launcher.board import serve_store
from vbtrain.launcher.logs import forward_logs
from vbtrain.launcher.result import ExitResult, result_of_error
from vbtrain.launcher.worker_process import run_in_this_process
from vbtrain.processes import stop_with_parent
from vbtrain.run.check_config import check_job
from vbtrain.run.job import Emit, Job
from vbtrain.run.worker import WorkerContext
from vbtrain.trainer.folder import RunFolder

# torchrun dies of a signal that it does not pass on, such as SIGUSR1. Its workers then have this long to save.
_ORPHAN_SECONDS = 25.0


def run_under_torchrun(job: Job, emit: Emit) -> ExitResult:
    """Run this process's worker. If several workers fail, only one of them returns a message."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        stop_with_parent(_ORPHAN_SECONDS)
    if job.config.sync.backend == "dht":
        raise InputError("A swarm's peers come and go singly, and torchrun would end them all. Use `workers: N`.")
    is_primary = os.environ["RANK"] == "0"
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    forward_logs(emit, is_primary)
    job = check_job(job, int(os.environ["WORLD_SIZE"]))
    try:
        group = find_group(timeout=job.config.sync.timeout.amount)
        launch_store = group.store
        group.store = _own_store(group)
        state_file = _launch_state_file()
        # Before a restart, a worker may have recorded "claimed" or "started", with the path of the run folder.
        record = json.loads(state_file.read_text()) if state_file and state_file.exists() else None
        earlier = dict(filter(None, group.gather(record)))
        if job.config.output is None:  # its default name holds the time, which differs among workers and restarts
            output = next(iter(earlier.values()), str(job.output))
            job = replace(job, output=Path(group.gather(output)[0]))
    except PeerLost as error:
        return result_of_error(error)
    started = False
    folder = RunFolder(job.output)

    def relay(kind: str, content: object) -> None:
        nonlocal started
        if kind in ("claimed", "started") and "started" not in earlier and state_file and local_rank == 0:
            write_text(state_file, json.dumps([kind, str(job.output)]))
        if kind == "started":
            started = True
            folder.pin()
        if (is_primary and kind != "settings") or kind == "warning":
            emit(kind, content)

    result = run_in_this_process(
        job,
        lambda: WorkerContext(group, local_rank, local_size, relay, lambda: None, "started" in earlier, bool(earlier)),
        f"Worker {group.rank}",
    )
    if result.summary:
        return result if is_primary else ExitResult("done", signal=result.signal)
    reports_error = True
    with suppress(RuntimeError):
        if result.kind == "lost" or result.from_other_worker:
            time.sleep(0.5)  # let the worker that caused the failure report first
        reports_error = launch_store.add("errors", 1) == 1
    if not reports_error:
        time.sleep(1)  # torchrun kills the reporting worker as soon as any worker exits
    elif started:
        result.write_summary(folder)
    return result if reports_error else ExitResult(result.kind, signal=result.signal)


def _own_store(group: WorkerGroup) -> dist.Store:
    """Return a store that the first worker serves. Saving needs one, and torchrun's ends with torchrun."""
    with errors_as_peer_lost():
        server = serve_store(group.address, 0, group.timeout) if group.rank == 0 else None
        host, port = group.gather([group.address, server.port] if server else None)[0]
        return server or dist.TCPStore(host, port, timeout=timedelta(seconds=group.timeout))


def _launch_state_file() -> Path | None:
    """Return the file that tells restarted workers which run they had begun, or None if there is no place for it.

    It is in the folder that torchrun makes for one launch.
    """
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # <launch>/attempt_N/<rank>/error.json
    return error_file.parents[2] / "vbtrain-output" if error_file.parent.parent.name.startswith("attempt_") else None
