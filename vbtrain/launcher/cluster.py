"""A cluster gives a launcher's workers their ranks among all workers of the run."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from vbtrain.launcher.result import ExitResult


@dataclass(frozen=True)
class Round:
    """A round is one set of workers that train together, until they end or are replaced."""

    open_store: Callable[[], dist.Store]  # called in each worker
    first_rank: int  # the rank of this launcher's first worker
    size: int  # the number of workers on all nodes
    address: str = "127.0.0.1"


class RunOver(Exception):
    """The other nodes have ended the run while this one waited for a place."""


class Cluster:
    """This base class is the cluster of a single host. `Nodes` extends it to several."""

    owns_folder = True  # whether this launcher's first worker is the one that writes the run folder

    def join(self, workers: int, cancelled: Callable[[], object]) -> Round:
        """Return the next round for this launcher's workers. `cancelled` returns the stop signal, if one came."""
        # The store is a file without a name. A TCP store would listen on a port, and a named file could be left behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        path = f"/proc/self/fd/{self._file.fileno()}"
        return Round(lambda: dist.FileStore(path, -1), 0, workers)

    def membership_change(self) -> str | None:
        """Return 'joining' if another node waits to join, 'lost' if one is gone, and otherwise None."""
        return None

    def reset_timeouts(self) -> None:
        """Restart the timeouts after this launcher was suspended, so that the pause is not taken for a failure."""

    def announce_leaving(self) -> None:
        """Tell the other nodes that this launcher has received a stop signal."""

    def conclude(self, result: ExitResult, signalled: bool) -> ExitResult:
        """Return the round's result for this node, given what the others did. 'regroup' asks for another round."""
        return result

    def close(self) -> None:
        pass
