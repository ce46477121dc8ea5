"""Handle the requests of `vbtrain set` and `vbtrain stop`. Only the first worker has this callback."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from vbtrain.engine.steering import Change
from vbtrain.errors import InputError
from vbtrain.options.batch import Batch
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.data_settings import is_data_key
from vbtrain.schedule.sources import pack_source, unpack_source
from vbtrain.schedule.trace import Trace
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.callbacks.checkpoint import changes_are_saved
from vbtrain.trainer.control import BEAT_SECONDS, Mailbox
from vbtrain.trainer.folder import RunFolder

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

_POLL_SECONDS = 0.1


class Control(BuiltinCallback):
    """This callback polls the run's mailbox on a thread, so that no step waits for a slow disk."""

    def __init__(
        self,
        run: RunState,
        folder: RunFolder,
        end_waits: Callable[[], None],
        check_batch: Callable[[ScheduleConfig], None],
    ) -> None:
        self._mailbox = Mailbox(folder.root)
        self._run = run
        self._end_waits = end_waits
        self._check_batch = check_batch
        self._folder = folder
        self._requests: dict[str, dict[str, Any]] = {}  # the pending requests at the thread's last poll
        self._orders: dict[str, Change] = {}  # checked changes that are proposed to all workers
        self._answered: set[str] = set()
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def on_start(self, trainer: "Trainer") -> None:
        self._thread = threading.Thread(target=self._watch, args=[trainer], name="vbtrain-control", daemon=True)
        self._thread.start()

    def _watch(self, trainer: "Trainer") -> None:
        """Write the heartbeat and collect requests. Stop the run on request, or if its folder is deleted."""
        last_beat_at = -BEAT_SECONDS
        steps = None
        while True:
            with suppress(OSError):
                if time.monotonic() - last_beat_at > BEAT_SECONDS or steps != trainer.engine.progress.total_steps:
                    last_beat_at = time.monotonic()
                    steps = trainer.engine.progress.total_steps
                    self._mailbox.beat({"steps": steps, "nodes": trainer.engine.state.membership.members()})
                self._requests = self._mailbox.collect()
            if any("stop" in request for request in self._requests.values()) or self._folder.current_path is None:
                trainer.request_stop()
                self._end_waits()
            if self._done.wait(_POLL_SECONDS):
                return

    def orders(self) -> dict[str, Change]:
        return self._orders

    def between_steps(self, trainer: "Trainer") -> None:
        """Answer the requests that have an outcome, and check and propose the new ones."""
        state = trainer.engine.state
        for key, request in self._requests.items():
            if key in self._answered or "stop" in request:
                continue
            taken = [{"step": entry["step"], "warnings": []} for entry in state.steering.log if entry.get("id") == key]
            outcome = state.steering.outcomes.get(key) or next(iter(taken), None)
            if outcome:
                self._orders.pop(key, None)
                if changes_are_saved(trainer, self._run):
                    self._answer(key, outcome)
            elif key not in self._orders and not trainer.ending:
                try:
                    self._orders[key] = self._parse_change(trainer, request)
                except InputError as error:
                    self._answer(key, {"refused": str(error)})

    def _answer(self, key: str, answer: dict[str, Any] | None) -> None:
        self._orders.pop(key, None)
        with suppress(OSError):  # it is tried again after the next step
            self._mailbox.answer(key, answer)
            self._answered.add(key)

    def _parse_change(self, trainer: "Trainer", request: dict[str, Any]) -> Change:
        """Return the change that a request asks for. Raise an InputError if the run cannot apply it."""
        try:
            change = {key: {"value": value, "config": value} for key, value in request["set"].items()}
            if "batch" in change:
                change["batch"] = _batch_change(trainer, request)
            known = {
                "batch",
                "stop",
                "optimizer.lr",
                *filter(is_data_key, change),
                *trainer.engine.state.steering.intervals,
            }
            if unknown := change.keys() - known:
                raise KeyError(min(unknown))
            trainer.engine.state.steering.check(change)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, ValidationError) as error:
            raise InputError(
                f"The run cannot read this request ({error!r}). Send it with the version of vbtrain that the run uses."
            ) from None
        if "batch" in change:
            self._check_batch(trainer.engine.state.steering.schedule_after(change))
        return change

    def on_end(self, trainer: "Trainer") -> None:
        self._stop_watching()
        with suppress(OSError):
            self._requests = self._mailbox.collect()
        self.between_steps(trainer)
        for key in [key for key, request in self._requests.items() if "stop" in request]:
            self._answer(key, None)  # `vbtrain stop` waits for the run's end, and needs no answer

    def _stop_watching(self) -> None:
        self._done.set()
        if self._thread:
            self._thread.join(5)

    def close(self) -> None:
        self._stop_watching()
        self._mailbox.stop_beating()


def _batch_change(trainer: "Trainer", request: dict[str, Any]) -> dict[str, Any]:
    """Return the change of the batch source.

    A new trace comes in the request, since this machine may not see the file that the command read.
    """
    engine = trainer.engine
    section = Batch.model_validate(request["set"]["batch"])
    trace = unpack_source(request["trace"]) if "trace" in request else engine.progress.config.trace
    if section.source == "trace" and isinstance(trace, Trace):
        batches: Any = Trace(trace.sizes, section.trace_end or "stop", trace.source, in_tokens=trace.in_tokens)
    else:
        batches = section.make(engine.progress.data_info)
    return {"value": pack_source(batches), "config": request["set"]["batch"]}
