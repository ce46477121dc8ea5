"""How a worker or a run has ended, and the one message that the user sees of it."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import vbtrain
from vbtrain.errors import InputError, Interrupted, PeerLost, TrainingError, UsageError

_OUR_CODE = str(Path(vbtrain.__file__).parent) + "/"


@dataclass(frozen=True)
class ExitResult:
    kind: str  # done; refused (bad input); failed; lost (worth another try)
    message: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    signal: int | None = None
    output: Path = Path()

    @property
    def exit_status(self) -> int:
        if self.kind == "done":
            return 128 + self.signal if self.signal else 0
        return 2 if self.kind == "refused" else 1


def result_of(error: BaseException) -> ExitResult:
    if isinstance(error, Interrupted):
        return ExitResult(
            "done", "The step in hand could not be finished. Resume from the last checkpoint.", signal=error.signal
        )
    if isinstance(error, InputError | UsageError):
        return ExitResult("refused", str(error))
    if isinstance(error, TrainingError):
        return ExitResult("lost" if isinstance(error, PeerLost) else "failed", str(error))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame for frame in frames if not frame.filename.startswith(_OUR_CODE) and "importlib" not in frame.filename
    ]
    if isinstance(error, OSError) and all("/pathlib" in frame.filename for frame in theirs):
        return ExitResult(
            "failed", f"Cannot write the run's files: {error}. Checkpoints are whole; make room and resume."
        )
    last_line = "".join(traceback.format_exception_only(error)).rstrip()
    return ExitResult("failed", f"{last_line}\n{''.join(traceback.format_list(theirs or frames)).rstrip()}")
