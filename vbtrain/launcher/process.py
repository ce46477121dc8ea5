"""This is the entry point of a worker process, whether vbtrain or torchrun started it."""

import gc
from collections.abc import Callable
from dataclasses import replace

from vbtrain.devices.malloc import keep_freed_memory
from vbtrain.launcher.result import ExitResult, result_of_error
from vbtrain.redaction import scrub
from vbtrain.run.job import Job
from vbtrain.run.worker import WorkerContext, run_worker


def work(job: Job, make_context: Callable[[], WorkerContext], name: str) -> ExitResult:
    """Run the job in this process, and return how it ended. An error becomes a result, with secrets removed."""
    keep_freed_memory()
    gc.freeze()  # a full collection would walk everything that torch imported
    try:
        summary, signal = run_worker(job, make_context())
    except BaseException as error:
        result = result_of_error(error, name)
        return replace(result, message=scrub(result.message))
    return ExitResult("done", summary=summary, signal=signal, output=job.output)
