"""Define the callbacks that the command line adds to a run."""

import json
import signal
import time
import zlib
from collections.abc import Callable
from typing import Any

from vbtrain.buckets.local import with_urls
from vbtrain.comm.communicator import raw_bytes
from vbtrain.config.schema import Config
from vbtrain.engine.batch_norm import describe_batch_norm
from vbtrain.engine.step import Report, Step
from vbtrain.fields import MAX_WAIT_SECONDS
from vbtrain.processes import STOP_SIGNALS
from vbtrain.run.credentials import settings_of_run
from vbtrain.run.job import Emit
from vbtrain.sizes import plain_size
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.logs import strict_json
from vbtrain.trainer.restore import current_config
from vbtrain.trainer.summary import model_tensors, whole_tensors
from vbtrain.trainer.trainer import Trainer

_PROGRESS_SECONDS = 0.2


class ReportToLauncher(Callback):
    """Sends the launcher heartbeats, and the events that the terminal shows."""

    def __init__(
        self, config: Config, emit: Emit, beat: Callable[[], None], report_step: Callable[[int], None], watched: bool
    ) -> None:
        self._watched = watched
        self._config = config
        self._emit = emit
        self._beat = beat
        self._report_step = report_step
        self._shown_at = 0.0
        self._changes_reported: int | None = None

    def on_start(self, trainer: Trainer) -> None:
        engine = trainer.engine
        config = self._config
        progress = engine.progress
        headline = {
            "model": config.model.name,
            "data": config.data.name,
            "parameters": sum(parameter.numel() for parameter in engine.model.parameters()),
            "trained": sum(parameter.numel() for parameter in engine.state.weights.trained.values()),
            "workers": engine.workers,
            "device": next(engine.model.parameters()).device.type,
            "backend": config.sync.backend,
            "batch_norm": describe_batch_norm(
                engine.model, engine.options, progress.config, progress.lengths, engine.state.strategy, engine.workers
            ),
            "micro": plain_size(engine.options.micro),
            "step": engine.step,
            "steps": engine.progress.total_steps,
            "output": with_urls(trainer.output),
        }
        engine.state.writer.beat = self._beat
        self._emit("started", headline)
        self._report_settings(trainer)
        if self._watched:  # the workers' own timeout would expire while the whole job is suspended
            engine.state.group.set_timeout(MAX_WAIT_SECONDS)

    def _report_settings(self, trainer: Trainer) -> None:
        """Tell the launcher what the run has filled in or changed, as a node that resumes it has those values."""
        engine = trainer.engine
        changes = len(engine.state.steering.log)
        if changes != self._changes_reported:
            self._changes_reported = changes
            self._emit("settings", settings_of_run(current_config(trainer) or {}, engine.state.steering.live))
            if engine.options.micro_is_auto:
                self._emit("settings", {"batch.micro": "auto"})

    def on_step_start(self, trainer: Trainer, step: Step) -> None:
        self._beat()

    def on_micro_batch_end(self, trainer: Trainer) -> None:
        self._beat()

    def on_log(self, trainer: Trainer, row: dict[str, Any]) -> None:
        self._beat()
        if row["kind"] == "train":
            self._report_step(row["step"])
        self._report_settings(trainer)
        progress = trainer.engine.progress
        if trainer.engine.rank:
            return
        if row["kind"] == "eval":
            self._emit("eval", json.loads(strict_json(row)))
        elif row["step"] == progress.step and (time.monotonic() - self._shown_at > _PROGRESS_SECONDS or trainer.ending):
            self._shown_at = time.monotonic()
            self._emit(
                "progress",
                {
                    "members": None,
                    **row,
                    "steps": progress.total_steps,
                    "done": progress.completion,
                    "epochs": progress.epochs,
                    "peak_memory": trainer.engine.state.device.peak_memory(),
                    "peak_speed": trainer.peak_speed,
                },
            )

    def close(self) -> None:
        """Ignore stop signals from now on, as the launcher repeats a signal until it has this worker's result."""
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


class WeightHashes(Callback):
    """Records a checksum of every tensor after every step, for `vbtrain verify`."""

    def on_step_end(self, trainer: Trainer, report: Report) -> None:
        hashes = {name: zlib.crc32(raw_bytes(tensor).numpy().data) for name, tensor in whole_tensors(trainer.engine)}
        if trainer.engine.rank == 0 and trainer.output:
            hashes = {name: hashes[name] for name in model_tensors(trainer.engine.model)}  # in the model's order
            with (trainer.output / "hashes.jsonl").open("a") as file:
                file.write(json.dumps({"step": report["step"], "tensors": hashes}) + "\n")
