"""Keep standard output and error from ending or blocking a run, whatever happens to the terminal or the pipe."""

import io
import os
import select
import sys
from typing import Any

_WRITE_TIMEOUT_SECONDS = 2.0


class _LossyStream(io.RawIOBase):
    """This stream drops its data instead of raising an error or blocking for long."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._stuck = False

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        """Write the data, or drop it if the reader is too slow. Later writes do not wait until it reads again."""
        try:
            timeout = 0 if self._stuck else _WRITE_TIMEOUT_SECONDS
            _, writable, _ = select.select([], [self._descriptor], [], timeout)
            self._stuck = not writable
            if self._stuck:
                return len(data)
            return os.write(self._descriptor, data[: select.PIPE_BUF])
        except BlockingIOError:
            return len(data)
        except OSError:  # the reader or the terminal is gone, or the disk is full
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._descriptor)
            return len(data)


def make_output_lossy() -> None:
    """Replace sys.stdout and sys.stderr. Workers inherit them, so a `print` in the user's code is safe too."""
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        encoding = getattr(getattr(sys, name), "encoding", None)
        stream = io.BufferedWriter(_LossyStream(descriptor))
        setattr(sys, name, io.TextIOWrapper(stream, encoding, "backslashreplace", line_buffering=True))
