"""Feeds a tracker from metrics.jsonl, on a thread. Training never waits for it, and an outage loses no row."""

import json
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vbtrain.files import write_text
from vbtrain.redaction import scrub
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.trackers.base import TITLES, TrackedRun, Tracker, chosen_trackers
from vbtrain.trainer.trackers.mlflow import Mlflow
from vbtrain.trainer.trackers.tensorboard import TensorBoard
from vbtrain.trainer.trackers.wandb import Wandb

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

CLOSE_SECONDS = 30.0
_POLL_SECONDS, _LONGEST_PAUSE = 1.0, 60.0
_BATCH_BYTES = 1 << 16
_BUFFERED_STEPS = 200  # are sent again after a kill, to a tracker that may have lost them


class Feed:
    """`.tracked-NAME.json` in the run folder has the tracker's id for the run, and the last row that it has taken."""

    def __init__(self, name: str, tracker: Tracker, folder: RunFolder, config: dict[str, Any], step: int) -> None:
        self.title, self._tracker, self._root, self._config = TITLES[name], tracker, folder.root, config
        self._metrics, self._record = folder.metrics, folder.root / f".tracked-{name}.json"
        self._id: str | None = None
        self._sent = 0.0  # a step, and a half more for its evaluation
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_bytes())
            self._id, self._sent = record["id"], record["sent"] if record["sent"] < step + 1 else step
        self._first, self._offset, self._tokens = self._sent, 0, dict[str, int]()
        self._started = self._failed = self._told = False
        self._rewinds: deque[int] = deque()
        self._done = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"vbtrain-{name}", daemon=True)
        self.thread.start()

    def rewind(self, step: int) -> None:
        """Have the thread read the log again, which has been cut after `step`."""
        self._rewinds.append(step)

    def finish(self, failed: bool) -> None:
        self._failed = failed
        self._done.set()

    def _run(self) -> None:
        pause, last = _POLL_SECONDS, False
        while not last:
            last = self._done.is_set()
            try:
                self._catch_up()
                if last:
                    self._tracker.close(self._failed)
                    self._note(closed=True)
                pause = _POLL_SECONDS
            except Exception as error:
                pause = min(2 * pause, _LONGEST_PAUSE)
                if not self._told:
                    self._told = True
                    cause = scrub(str(error))
                    log.warning(f"{self.title} cannot be written to ({cause}). Training goes on; it is tried again.")
            self._done.wait(pause)

    def _catch_up(self) -> None:
        if not self._started:
            self._id = self._tracker.start(TrackedRun(self._root, self._config, self._id, int(self._sent)))
            self._started = True
            self._note()
        while lines := self._next_lines():
            if rows := self._unsent(lines):
                self._tracker.log(rows)
                self._sent = _place(rows[-1])
                self._note()
            self._offset += sum(map(len, lines))

    def _next_lines(self) -> list[bytes]:
        while self._rewinds:
            self._sent = min(self._sent, self._rewinds.popleft())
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
                self._tokens |= {"tokens": row["tokens"]} if "tokens" in row else {}  # an eval row has none
                rows += [row | self._tokens] if _place(row) > self._sent else []
        return rows

    def _note(self, closed: bool = False) -> None:
        doubtful = self._tracker.buffers and not closed
        kept = max(self._first, self._sent - _BUFFERED_STEPS) if doubtful else self._sent
        with suppress(OSError):
            write_text(self._record, json.dumps({"id": self._id, "sent": kept}))


def _place(row: dict[str, Any]) -> float:
    return row["step"] + (row["kind"] == "eval") / 2


class Trackers(BuiltinCallback):
    """Only the first worker has this callback."""

    def __init__(self, run: RunState, folder: RunFolder) -> None:
        self._run, self._folder, self._feeds = run, folder, list[Feed]()

    def on_start(self, trainer: "Trainer") -> None:
        options, config = trainer.options, self._run.config or trainer.engine.state.settings()
        trackers: dict[str, Tracker | None] = {
            "tensorboard": TensorBoard(),
            "wandb": Wandb(options.wandb) if options.wandb else None,
            "mlflow": Mlflow(options.mlflow) if options.mlflow else None,
        }
        for name in chosen_trackers(options):
            if tracker := trackers[name]:
                self._feeds.append(Feed(name, tracker, self._folder, config, trainer.engine.step))

    def on_rewind(self, trainer: "Trainer") -> None:
        for feed in self._feeds:
            feed.rewind(trainer.engine.step)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for feed in self._feeds:
            feed.finish(failed=sys.exception() is not None)
        for feed in self._feeds:
            feed.thread.join(max(0, deadline - time.monotonic()))
            if feed.thread.is_alive():
                log.warning(f"{feed.title} has not taken every row. A resume sends the rest.")
