"""Describe how a worker or a run has ended, with the one message that the user sees."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import vbtrain
from vbtrain.errors import Diverged, InputError, Interrupted, PeerLost, TrainingError, UsageError, WorkerFailed
from vbtrain.trainer.folder import RunFolder

_PACKAGE_FOLDER = str(Path(vbtrain.__file__).parent) + "/"


@dataclass(frozen=True)
class ExitResult:
    """This is the outcome of a worker, a round or a whole run."""

    kind: str  # "done", "refused" (bad input), "failed" or "lost" (worth a restart)
    message: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    signal: int | None = None
    output: Path = Path()
    died_here: bool = False  # one of this launcher's workers died or froze, as opposed to losing a peer
    diverged: bool = False
    from_other_worker: bool = False  # another worker raised the error, and has the details

    @property
    def exit_status(self) -> int:
        if self.kind == "done":
            return 128 + self.signal if self.signal else 0
        return 2 if self.kind == "refused" else 1

    def write_summary(self, folder: RunFolder) -> None:
        """Record the end of a run whose workers could not write its summary."""
        folder.mark_ended("stopped" if self.kind == "done" else "failed", self.message, self.diverged)


def result_of_error(error: BaseException, worker: str = "") -> ExitResult:
    """Convert an exception to a result, with a message for the user. That of an unexpected error names `worker`."""
    if isinstance(error, Interrupted):
        return ExitResult(
            "done", "The current step could not be finished. Resume from the last checkpoint.", signal=error.signal
        )
    if isinstance(error, InputError | UsageError):
        return ExitResult("refused", str(error))
    if isinstance(error, WorkerFailed):
        return ExitResult("failed", str(error), from_other_worker=True)
    if isinstance(error, TrainingError):
        kind = "lost" if isinstance(error, PeerLost) else "failed"
        return ExitResult(kind, str(error), diverged=isinstance(error, Diverged))
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # outside a micro-batch
        return ExitResult(
            "failed",
            "Out of memory for the weights or the optimizer's state. Try `model.shards: all` on more workers, or "
            "`model.lora`. `--dry-run` estimates the memory.",
        )
    # Leave vbtrain's and importlib's frames out of the traceback, unless there are no others.
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [
        frame
        for frame in frames
        if not frame.filename.startswith(_PACKAGE_FOLDER) and "importlib" not in frame.filename
    ]
    last_line = "".join(traceback.format_exception_only(error)).rstrip()
    if worker:
        last_line = f"{worker} failed with {last_line}"
    return ExitResult("failed", f"{last_line}\n{''.join(traceback.format_list(user_frames or frames)).rstrip()}")


@contextmanager
def user_facing_errors() -> Iterator[None]:
    """Convert an exception in the block to an InputError or a TrainingError, with the message from `result_of_error`.

    This is for commands that run the user's code in their own process.
    """
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        result = result_of_error(error)
        raise (InputError if result.kind == "refused" else TrainingError)(result.message) from None
