"""A cluster puts a launcher's workers in a group, and says when that group must change."""

import os
import secrets
import tempfile
from typing import IO, Any

from vbtrain.launcher.result import ExitResult
from vbtrain.run.meeting import Round


class RunOver(Exception):
    """This node cannot go on, because of what the others have done or have failed to do."""

    def __init__(self, result: ExitResult) -> None:
        self.result = result


class Cluster:
    """This base class is the cluster of a single host. `Nodes` extends it to several."""

    checks_newcomers = False
    others_go_on = False  # whether other nodes are still alive
    _store_file: IO[bytes] | None = None

    def next_round(self, workers: int, is_unsaved: bool, must_save: bool) -> Round | None:
        """Return the next round if it has formed. Call this again and again while all workers wait for one.

        `is_unsaved` says that they hold a state that no checkpoint has. With `must_save`, the round only saves that.
        """
        return self.local_round(workers, trains=not must_save)

    def local_round(self, workers: int, trains: bool) -> Round:
        """Return a round of only this launcher's workers."""
        if self._store_file:
            self._store_file.close()
        # The store is a file without a name. A TCP store would listen on a port, and a named file could be left behind.
        self._store_file = tempfile.TemporaryFile()  # noqa: SIM115
        path = f"/proc/{os.getpid()}/fd/{self._store_file.fileno()}"
        return Round(secrets.token_hex(4), path, workers, trains=trains)

    def change(self) -> str | None:
        """Return 'regroup' if another node waits to join, 'lost' if one has left the round, and otherwise None."""
        return None

    def report(self, kind: str, content: Any) -> None:
        """Take in the credentials of this node's first worker, or settings that it has reported since."""

    def count_steps(self, steps: int) -> None:
        """Note how many steps this node's first worker has taken."""

    def withdraw(self) -> None:
        """Let the other nodes go on without this one, while it replaces a worker."""

    def close(self, result: ExitResult | None) -> None:
        """Leave the cluster, and tell the others how this node has ended."""
