"""What a run comes to: its model file and its summary."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.checkpoint.tensorfile import LazyTensors, storage_order, write_tensors
from vbtrain.comm.communicator import byte_pieces
from vbtrain.engine.engine import Engine
from vbtrain.files import replacing
from vbtrain.names import unwrapped
from vbtrain.trainer.callback import RunState
from vbtrain.trainer.folder import RunFolder, writing_run_files
from vbtrain.trainer.goodput import goodput


def summarize(engine: Engine, status: str, run: RunState, folder: RunFolder | None) -> dict[str, Any]:
    """All workers call this and get the same. The first writes the model."""
    group, progress, watch = engine.state.group, engine.progress, engine.state.stopwatch
    own, last_eval = [group.traffic.bytes, group.traffic.messages, engine.state.device.peak_memory()], run.last_eval
    sent, messages, memory = zip(*group.gather(own), strict=True)
    summary: dict[str, Any] = {"status": status, "steps": progress.step, "samples": progress.samples}
    summary |= {"tokens": progress.tokens} if progress.counts_tokens else {}
    summary |= {"val_loss": None, "val_accuracy": None, "val_step": last_eval.get("step")}
    summary |= {key: value for key, value in last_eval.items() if key.startswith("val_")}
    with engine.consensus():
        summary["weights_sha256"] = weights_sha256(engine)
        if folder:
            save_model(engine, folder.model)
    summary |= {"bytes_sent": sum(sent) // group.size, "messages_sent": sum(messages) // group.size}
    summary |= {"seconds": {phase: round(seconds, 6) for phase, seconds in watch.phases.items()}}
    summary |= {"total_seconds": round(watch.seconds, 6), "workers": group.size, "threads": torch.get_num_threads()}
    speed = progress.samples / (sum(watch.phases.values()) or math.inf)
    summary["samples_per_second"] = round(speed, 1) if speed >= 10 else float(f"{speed:.3g}")
    if progress.counts_tokens:
        summary["tokens_per_second"] = round(speed * progress.tokens / (progress.samples or 1), 1)
    summary["peak_memory_bytes"] = max(memory)
    summary |= {"mfu": round(speed / (run.peak_speed * progress.workers), 4)} if run.peak_speed else {}
    summary |= engine.state.strategy.report() | engine.state.device.report()
    summary |= goodput(watch, folder) if engine.rank == 0 else {}
    return group.gather(summary if engine.rank == 0 else None)[0]


def whole_tensors(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    """One at a time, by name. All workers go through this, and only the first gets any."""
    for name, tensor in sorted(model_tensors(engine.model).items()):
        whole = engine.state.params.whole(tensor)
        if engine.rank == 0:
            yield name, whole


def weights_sha256(engine: Engine) -> str:
    digest = hashlib.sha256()
    for name, tensor in whole_tensors(engine):
        digest.update(name.encode())
        for piece in byte_pieces(tensor):
            digest.update(piece)
    return digest.hexdigest()


@writing_run_files()
def save_model(engine: Engine, path: Path) -> None:
    """All workers call this. Tied weights stand under each of their names, as a strict `load_state_dict` wants."""
    params, base = engine.state.params, engine.state.base.unchanged()
    tensors = {name: each for name, each in model_tensors(engine.model).items() if unwrapped(name) not in base}
    if engine.rank:
        for name in storage_order(tensors):
            params.whole(tensors[name])
        return
    with replacing(path) as scratch:
        write_tensors(
            scratch, LazyTensors(tensors, lambda name: params.whole(tensors[name])), {"format": "pt"}, tensors
        )


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
