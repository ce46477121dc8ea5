"""What a run leaves behind: logs, checkpoints, the model and the summary. Only the first worker writes files."""

import hashlib
import json
import math
import time
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from vbtrain.checkpoint.manifest import NAME, Manifest, prune, read_manifest, step_folder
from vbtrain.checkpoint.write import Entry
from vbtrain.comm.communicator import raw_bytes
from vbtrain.engine.engine import Engine
from vbtrain.errors import suggest
from vbtrain.files import replacing
from vbtrain.run.job import TRACE_TENSOR, Emit, Job
from vbtrain.trainer.folder import RunFolder, strict_json

_PROGRESS_SECONDS, _TRAFFIC_SECONDS = 0.2, 5.0


class Records:
    def __init__(self, job: Job, engine: Engine, folder: RunFolder, resumed: Manifest | None, emit: Emit) -> None:
        self._job, self._engine, self._folder, self._emit = job, engine, folder, emit
        self._state, self._first = engine._state, engine.rank == 0
        self._config = job.config.to_plain()
        self._saved_step = resumed.step if resumed and step_folder(folder.checkpoints, resumed.step).exists() else None
        self.last_eval: dict[str, Any] = resumed.run["last_eval"] if resumed else {}
        self._best: float | None = None
        if job.config.checkpoint.best and (folder.checkpoints / "best" / NAME).exists():
            self._best = read_manifest(folder.checkpoints / "best").run["last_eval"].get(job.config.checkpoint.best)
        self._shown_at = self._metered_at = 0.0
        self._members: list[str] | None = None
        self._board: Any = None
        if job.config.log.tensorboard and self._first:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder.path / "tensorboard"), purge_step=engine.step + 1)

    def train(self, rows: list[dict[str, Any]]) -> None:
        if not self._first:
            return
        progress = self._state.progress
        for row in rows:
            members = row.pop("members", None)
            if members and list(members) != self._members:
                self._members = list(members)
                self._folder.log_event("members", row["step"], members=self._members)
            self._log(row)
        self._folder.log_batches(progress.position.step, progress.batch_of)
        if self._job.record_hashes:
            self._log_hashes()
        # Traffic differs with the workers, so it stays out of the metrics, which do not.
        if time.monotonic() - self._metered_at > _TRAFFIC_SECONDS or progress.finished:
            self._metered_at = time.monotonic()
            self._folder.log_event("traffic", progress.position.step, bytes_sent=self._state.backend.traffic.bytes)
        if time.monotonic() - self._shown_at > _PROGRESS_SECONDS or progress.finished:
            self._shown_at = time.monotonic()
            self._emit(
                "progress", rows[-1] | {"done": progress.completion, "epochs": progress.epochs, "members": members}
            )

    def _log(self, row: dict[str, Any]) -> None:
        self._folder.log(row)
        for name, value in row.items() if self._board else ():
            if name not in ("kind", "step") and math.isfinite(value):
                self._board.add_scalar(f"{row['kind']}/{name}", value, row["step"])

    def _log_hashes(self) -> None:
        self._state.backend.wait()
        hashes = {
            name: zlib.crc32(raw_bytes(value).numpy().data) for name, value in _tensors(self._state.model).items()
        }
        with (self._folder.path / "hashes.jsonl").open("a") as file:
            file.write(json.dumps({"step": self._engine.step, "tensors": hashes}) + "\n")

    def evaluated(self, metrics: dict[str, float]) -> bool:
        """Log an evaluation while the model is the one that it measured. Returns whether it is the best so far."""
        position = self._state.progress.position
        row = {"kind": "eval", "step": position.step, "samples": position.samples, **metrics}
        self.last_eval = json.loads(strict_json(row))
        if self._first:
            self._log(row)
            self._emit("eval", self.last_eval)
        section = self._job.config.checkpoint
        if not section.best:
            return False
        if section.best not in metrics:
            raise self._job.locations.error(
                "checkpoint.best", f"there is no such metric. {suggest(section.best, metrics)}"
            )
        value, higher = metrics[section.best], section.best_is == "max"
        higher |= section.best_is == "auto" and "accuracy" in section.best
        if not math.isfinite(value) or (
            self._best is not None and (value <= self._best if higher else value >= self._best)
        ):
            return False
        self._best = value
        if self._first:
            save_model(self._state.model, self._folder.path / "best.safetensors")
        return True

    def checkpoint(self, eval_due: bool = False) -> None:
        """With `eval_due`, a resume begins with the evaluation that this step is still owed."""
        if self._saved_step != self._engine.step:
            self._saved_step = self._engine.step
            self._save(step_folder(self._folder.checkpoints, self._engine.step), eval_due)

    def checkpoint_best(self) -> None:
        self._save(self._folder.checkpoints / "best", False)

    def _save(self, path: Path, eval_due: bool) -> None:
        part = self._state.part()
        if self._first and self._job.trace:
            part.entries[TRACE_TENSOR] = Entry(torch.from_numpy(self._job.trace.sizes).int())
        run = {"config": self._config, "last_eval": self.last_eval, "eval_due": eval_due}
        self._engine._writer.start(path, part, {"step": self._engine.step, "run": run}, self._after_commit)

    def _after_commit(self) -> None:
        self._folder.flush_logs()
        prune(self._folder.checkpoints, self._job.config.checkpoint.keep)

    def finish(self, status: str) -> dict[str, Any]:
        state, backend = self._state, self._state.backend
        sent, messages = zip(*backend.group.gather(list(vars(backend.traffic).values())), strict=True)
        progress, watch = state.progress, state.stopwatch
        summary = {"status": status, "steps": state.step, "samples": progress.position.samples}
        summary |= {"tokens": progress.tokens} if progress.counts_tokens(backend.replicas_equal) else {}
        summary |= {"val_loss": None, "val_accuracy": None, "val_step": self.last_eval.get("step")}
        summary |= {key: value for key, value in self.last_eval.items() if key.startswith("val_")}
        self._engine._writer.wait()  # a model never stands without its checkpoint
        with backend.consensus():
            if self._first:
                summary["weights_sha256"] = weights_sha256(state.model)
                save_model(state.model, self._folder.model)
        summary |= {"bytes_sent": sum(sent) // len(sent), "messages_sent": sum(messages) // len(sent)}
        summary |= {"seconds": {phase: round(seconds, 6) for phase, seconds in watch.phases.items()}}
        summary |= {"total_seconds": round(watch.seconds, 6), "workers": len(sent), "threads": torch.get_num_threads()}
        summary["samples_per_second"] = round(progress.position.samples / (watch.busy + watch.overhead or math.inf), 1)
        if self._first:
            self._folder.write_summary(summary)
            if self._board:
                self._board.close()
        backend.group.gather(None)  # under torchrun, the first worker to exit ends the others
        return summary


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(_tensors(model).items()):
        digest.update(name.encode())
        digest.update(raw_bytes(tensor).numpy().data)
    return digest.hexdigest()


def save_model(model: nn.Module, path: Path) -> None:
    """Tied weights are written under each of their names, so that a strict `load_state_dict` takes the file."""
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in _tensors(model).items()
    }
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from None
        scratch.chmod(path.parent.stat().st_mode & 0o666)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
