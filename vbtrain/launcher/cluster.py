"""Where a launcher's workers stand among all workers. This is the cluster of one host."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from vbtrain.launcher.result import ExitResult


@dataclass(frozen=True)
class Round:
    """One formation of workers."""

    open_store: Callable[[], dist.Store]  # called in each worker
    first_rank: int
    size: int
    address: str = "127.0.0.1"


class RunOver(Exception):
    """The other nodes have ended the run while this one waited for a place."""


class Cluster:
    owns_folder = True  # whether this launcher's first worker is the one that writes the run folder

    def join(self, workers: int, cancelled: Callable[[], object]) -> Round:
        # A file without a name: a TCP store would listen on a port, and a named file could be left behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        path = f"/proc/self/fd/{self._file.fileno()}"
        return Round(lambda: dist.FileStore(path, -1), 0, workers)

    def membership_change(self) -> str | None:
        """'joining' or 'lost', when the other nodes have changed."""
        return None

    def reset_timeouts(self) -> None:
        """This launcher has been suspended."""

    def announce_leaving(self) -> None:
        """This launcher got a signal."""

    def conclude(self, result: ExitResult, signalled: bool) -> ExitResult:
        """The round's ending for this node, given what the others did. 'regroup' asks for another round."""
        return result

    def close(self) -> None:
        pass
