"""`vbtrain.launch` runs a function on several workers, from a script or a notebook.

The workers are new interpreters, since a process that has computed with torch cannot be forked safely. The function and
its result travel only through pipes between parent and child.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import cloudpickle

from vbtrain.errors import InputError, PeerLost, TrainingError, UsageError
from vbtrain.fields import MAX_PROCESSES
from vbtrain.processes import die_with_parent, handling_stop_signals

T = TypeVar("T")

_AFTER_FAILURE_SECONDS = 3.0  # time for the worker that caused a failure to report its error
_AFTER_SIGNAL_SECONDS = 600.0
_CHILD = "import sys; sys.path[:] = {path!r}; from vbtrain.launcher.function import serve; serve({}, {}, {})"


def launch(function: Callable[..., T], workers: int | None = None, *, args: tuple[Any, ...] = ()) -> T:
    """Call `function(*args)` on each worker, by default one per GPU, and return the first worker's result.

    An Engine that the function creates connects to the other workers by itself. A stop signal is forwarded to the
    workers, so that a Trainer saves and returns.
    """
    from vbtrain.devices.placement import find_gpus

    if workers is None:
        workers = find_gpus()[0] or 1
    if not isinstance(workers, int) or not 1 <= workers <= MAX_PROCESSES:
        raise InputError(f"`workers` is a number from 1 to {MAX_PROCESSES:,}, not {workers!r}.")
    try:
        task = cloudpickle.dumps((function, args))
    except Exception as error:
        raise UsageError(f"The function cannot be sent to workers ({error}). Make such objects inside it.") from None
    with ExitStack() as cleanup:
        store = cleanup.enter_context(tempfile.TemporaryFile())
        children = dict(_start(rank, workers, store.fileno(), cleanup) for rank in range(workers))
        signalled: list[float] = []
        with handling_stop_signals(partial(_forward_signal, list(children.values()), signalled)):
            for pipe in children:
                with suppress(OSError):  # `_await_results` reports a worker that has died
                    pipe.send_bytes(task)
            return _await_results(children, signalled)


def _start(rank: int, workers: int, store: int, cleanup: ExitStack) -> tuple[Connection, subprocess.Popen[bytes]]:
    """Start one worker, and return the pipe to it and its process. `store` is the descriptor of the store's file."""
    parent_pipe, child_pipe = Pipe()
    rank_variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers}
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // workers))}
    env = threads | os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    program = _CHILD.format(child_pipe.fileno(), store, os.getpid(), path=list(map(str, sys.path)))
    with child_pipe:
        child = subprocess.Popen(
            [sys.executable, "-c", program],
            env=env | {name: str(value) for name, value in rank_variables.items()},
            pass_fds=(child_pipe.fileno(), store),
        )
    # These run in reverse order.
    cleanup.callback(parent_pipe.close)
    cleanup.callback(child.wait, 30)
    cleanup.callback(child.kill)
    return parent_pipe, child


def _forward_signal(children: list[subprocess.Popen[bytes]], times: list[float], number: int, _: object) -> None:
    """Send a stop signal on to the children, and append the time of its arrival to `times`."""
    if number == signal.SIGINT and times and time.monotonic() - times[0] > 1:  # a second Ctrl-C
        raise KeyboardInterrupt
    times.append(time.monotonic())
    for child in children:
        child.send_signal(number)


def _await_results(children: dict[Connection, subprocess.Popen[bytes]], signalled: list[float]) -> Any:
    """Wait for all workers, and return the first worker's result or raise the most informative error."""
    ranks = {pipe: rank for rank, pipe in enumerate(children)}  # of the workers that have not answered yet
    results = {}
    errors: list[BaseException] = []
    deadline = float("inf")
    while ranks and time.monotonic() < min([deadline, *(at + _AFTER_SIGNAL_SECONDS for at in signalled)]):
        for pipe in [pipe for pipe in ranks if pipe in wait(list(ranks), 0.1)]:
            rank = ranks.pop(pipe)
            try:
                results[rank], error = cloudpickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                error = TrainingError(f"Worker {rank} ended with status {children[pipe].wait(30)}.")
            if error:
                errors.append(error)
                deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
    if errors or ranks:
        errors.append(PeerLost("The workers did not stop in time after the signal."))
        if signalled:
            raise KeyboardInterrupt
        # PeerLost is usually the effect of another worker's error, so any other error is preferred.
        raise min(errors, key=lambda failure: isinstance(failure, PeerLost))
    for child in children.values():
        with suppress(subprocess.TimeoutExpired):
            child.wait(10)  # so that it can close its files
    return results[0]


def serve(descriptor: int, store: int, parent: int) -> None:
    """Run in a worker process: receive the function, call it, and send back its result or error."""
    die_with_parent(parent)
    import torch
    import torch.distributed as dist

    pipe = Connection(descriptor)
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    if rank:  # all workers log the same messages, so only the first shows them
        logging.getLogger("vbtrain").addHandler(logging.NullHandler())
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())
        task = pipe.recv_bytes()
        dist.init_process_group("gloo", store=dist.FileStore(f"/proc/self/fd/{store}", -1), rank=rank, world_size=size)
        function, args = cloudpickle.loads(task)
        result = function(*args)
        answer = cloudpickle.dumps((None if rank else result, None))
    except (InputError, TrainingError, UsageError) as error:
        error_type = next(kind for kind in (PeerLost, InputError, TrainingError, UsageError) if isinstance(error, kind))
        answer = cloudpickle.dumps((None, error_type(str(error))))
    except BaseException:
        answer = cloudpickle.dumps((None, TrainingError(f"Worker {rank} failed:\n{traceback.format_exc()}")))
    pipe.send_bytes(answer)
    if dist.is_initialized():
        dist.destroy_process_group()
