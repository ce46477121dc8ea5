"""What a worker process does around its run, whoever started it."""

import ctypes
import gc
import os
from collections.abc import Callable
from contextlib import suppress

from vbtrain.launcher.result import ExitResult, result_of
from vbtrain.run.job import Job
from vbtrain.run.worker import WorkerContext, run_worker

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(keep: bool = True) -> None:
    """By default glibc hands large blocks back to the kernel, and every step then pays to fault them in again.

    A sharded model must not `keep`: the holes that its whole units leave would add up to more than its shards.
    """
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(AttributeError):  # another C library
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20 if keep else 1 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def work(job: Job, make_context: Callable[[], WorkerContext]) -> ExitResult:
    keep_freed_memory(job.config.model.shards == 1)
    gc.freeze()  # a full collection would walk everything that torch imported
    try:
        summary, signal = run_worker(job, make_context())
    except BaseException as error:
        return result_of(error)
    return ExitResult("done", summary=summary, signal=signal, output=job.output)
