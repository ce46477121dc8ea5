"""Feed a tracker from metrics.jsonl, on a thread. Training never waits for it, and an outage loses no row."""

import json
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vbtrain.errors import PeerLost, WorkerFailed
from vbtrain.files import write_text
from vbtrain.redaction import scrub
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.trackers.base import TITLES, TrackedRun, Tracker, chosen_trackers
from vbtrain.trainer.trackers.mlflow import Mlflow
from vbtrain.trainer.trackers.tensorboard import TensorBoard
from vbtrain.trainer.trackers.wandb import Wandb

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

CLOSE_SECONDS = 30.0
_POLL_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 60.0
_BATCH_BYTES = 1 << 16
_BUFFERED_STEPS = 200  # after a kill, this many steps are sent again to a tracker that buffers


class Feed:
    """A feed sends the log's rows to one tracker.

    `.tracked-NAME.json` in the run folder records the tracker's id for the run, and the last row that it received.
    """

    def __init__(
        self,
        name: str,
        tracker: Tracker,
        folder: RunFolder,
        config: dict[str, Any],
        step: int,
        earlier: "Feed | None" = None,
    ) -> None:
        """`earlier` is this tracker's feed in the last group of workers, which may still be closing."""
        self.title = TITLES[name]
        self._tracker = tracker
        self._descriptor = os.open(folder.root, os.O_RDONLY)  # the feed may outlast the claim of the folder
        self._root = Path(f"/proc/self/fd/{self._descriptor}")
        self._config = config
        self._metrics = self._root / folder.metrics.name
        self._progress_file = self._root / f".tracked-{name}.json"
        self._id: str | None = None
        self._sent = 0.0  # the `_position` of the last row that was sent
        self._sent_at_start = 0.0
        self._offset = 0  # in metrics.jsonl, in bytes
        self._tokens: dict[str, int] = {}  # the latest token count, which is added to eval rows
        self._started = self._failed = self._warned = False
        self._rewinds: deque[int] = deque()
        self._done = threading.Event()
        self.thread = threading.Thread(target=self._run, args=[step, earlier], name=f"vbtrain-{name}", daemon=True)
        self.thread.start()

    def rewind(self, step: int) -> None:
        """Have the thread read the log again, which has been cut after `step`."""
        self._rewinds.append(step)

    def finish(self, failed: bool) -> None:
        """Ask the thread to send the remaining rows and close the tracker."""
        self._failed = failed
        self._done.set()

    def _run(self, step: int, earlier: "Feed | None") -> None:
        if earlier:
            earlier.thread.join(CLOSE_SECONDS)
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._progress_file.read_bytes())
            sent = record["sent"] if record["sent"] < step + 1 else step  # later steps are being redone
            self._id = record["id"]
            self._sent = self._sent_at_start = sent
        self._send_until_finished()
        os.close(self._descriptor)

    def _send_until_finished(self) -> None:
        pause = _POLL_SECONDS
        last = False
        while not last:
            last = self._done.is_set()
            try:
                self._catch_up()
                if last:
                    self._tracker.close(self._failed)
                    self._save_progress(closed=True)
                pause = _POLL_SECONDS
            except Exception as error:
                pause = min(2 * pause, _LONGEST_BACKOFF_SECONDS)
                if not self._warned:
                    self._warned = True
                    cause = scrub(str(error))
                    log.warning(f"{self.title} cannot be written to ({cause}). Training goes on; it is tried again.")
            self._done.wait(pause)

    def _catch_up(self) -> None:
        """Start the tracker if necessary, and send all rows that it does not have yet."""
        if not self._started:
            self._id = self._tracker.start(TrackedRun(self._root, self._config, self._id, int(self._sent)))
            self._started = True
            self._save_progress()
        while lines := self._next_lines():
            if rows := self._unsent(lines):
                self._tracker.log(rows)
                self._sent = _position(rows[-1])
                self._save_progress()
            self._offset += sum(map(len, lines))

    def _next_lines(self) -> list[bytes]:
        """Return the next complete lines of the log."""
        while self._rewinds:
            self._sent = min(self._sent, self._rewinds.popleft())
            self._sent_at_start = min(self._sent_at_start, self._sent)
            self._offset = 0
        if not self._metrics.is_file():
            return []
        with self._metrics.open("rb") as file:
            file.seek(self._offset)
            return [line for line in file.readlines(_BATCH_BYTES) if line.endswith(b"\n")]

    def _unsent(self, lines: Sequence[bytes]) -> list[dict[str, Any]]:
        rows = []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if "tokens" in row:  # an eval row has none
                    self._tokens["tokens"] = row["tokens"]
                if _position(row) > self._sent:
                    rows.append(row | self._tokens)
        return rows

    def _save_progress(self, closed: bool = False) -> None:
        """Record the run's id and the last row that the tracker is sure to have."""
        may_lose_rows = self._tracker.buffers and not closed
        delivered = max(self._sent_at_start, self._sent - _BUFFERED_STEPS) if may_lose_rows else self._sent
        with suppress(OSError):
            write_text(self._progress_file, json.dumps({"id": self._id, "sent": delivered}))


def _position(row: dict[str, Any]) -> float:
    """Return a row's place in the log: its step, plus a half for an eval row."""
    return row["step"] + (row["kind"] == "eval") / 2


class Trackers(BuiltinCallback):
    """This callback runs a feed for each chosen tracker. Only the first worker has it."""

    def __init__(self, run: RunState, claim: Claim) -> None:
        self._run = run
        self._folder = claim.folder
        self._handover = claim.handover
        self._feeds: list[Feed] = []

    def on_start(self, trainer: "Trainer") -> None:
        options = trainer.options
        config = self._run.config or trainer.engine.state.settings()
        trackers: dict[str, Tracker | None] = {
            "tensorboard": TensorBoard(),
            "wandb": Wandb(options.wandb) if options.wandb else None,
            "mlflow": Mlflow(options.mlflow) if options.mlflow else None,
        }
        for name in chosen_trackers(options):
            if tracker := trackers[name]:
                earlier = self._handover.closing_feeds.pop(TITLES[name], None) if self._handover else None
                self._feeds.append(Feed(name, tracker, self._folder, config, trainer.engine.step, earlier))

    def on_rewind(self, trainer: "Trainer") -> None:
        for feed in self._feeds:
            feed.rewind(trainer.engine.step)

    def close(self) -> None:
        error = sys.exception()
        if (
            self._handover and isinstance(error, PeerLost) and not isinstance(error, WorkerFailed)
        ):  # the next group must not wait for a tracker
            for feed in self._feeds:
                feed.finish(failed=False)
                self._handover.closing_feeds[feed.title] = feed
            return
        deadline = time.monotonic() + CLOSE_SECONDS
        for feed in self._feeds:
            feed.finish(failed=error is not None)
        for feed in self._feeds:
            feed.thread.join(max(0, deadline - time.monotonic()))
            if feed.thread.is_alive():
                log.warning(f"{feed.title} has not taken every row of the metrics. A resume sends the rest.")
