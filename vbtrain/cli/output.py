"""Standard output and error that cannot end or hold up a run, whatever becomes of the terminal or the pipe."""

import io
import os
import select
import sys
from typing import Any

_PATIENCE_SECONDS = 2.0


class _Forgiving(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._stuck = descriptor, False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        """What the reader does not take in time is dropped, until it reads again."""
        try:
            self._stuck = not select.select([], [self._descriptor], [], 0 if self._stuck else _PATIENCE_SECONDS)[1]
            return len(data) if self._stuck else os.write(self._descriptor, data[: select.PIPE_BUF])
        except BlockingIOError:
            return len(data)
        except OSError:  # the reader or the terminal is gone, or the disk is full
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._descriptor)
            return len(data)


def forgive_output() -> None:
    """Workers inherit this, so a `print` in the user's code is safe too."""
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        encoding = getattr(getattr(sys, name), "encoding", None)
        stream = io.BufferedWriter(_Forgiving(descriptor))
        setattr(sys, name, io.TextIOWrapper(stream, encoding, "backslashreplace", line_buffering=True))
