"""Produces the results of a run: its model file and its summary."""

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
from vbtrain.files import atomic_write
from vbtrain.names import unwrapped
from vbtrain.sizes import plain_size
from vbtrain.trainer.callback import RunState
from vbtrain.trainer.folder import RunFolder, writing_run_files
from vbtrain.trainer.goodput import goodput


def summarize(engine: Engine, status: str, run: RunState, folder: RunFolder | None) -> dict[str, Any]:
    """Return the run's summary, and save the model if there is a folder. All workers call this and get the same."""
    group = engine.state.group
    progress = engine.progress
    watch = engine.state.stopwatch
    local_usage = [group.traffic.bytes, group.traffic.messages, engine.state.device.peak_memory()]
    last_eval = run.last_eval
    sent, messages, memory = zip(*group.gather(local_usage), strict=True)
    summary: dict[str, Any] = {"status": status, "steps": progress.step, "samples": progress.samples}
    if progress.counts_tokens:
        summary["tokens"] = progress.tokens
    summary |= {"val_loss": None, "val_accuracy": None, "val_step": last_eval.get("step")}
    summary |= {key: value for key, value in last_eval.items() if key.startswith("val_")}
    with engine.consensus():
        summary["weights_sha256"] = weights_sha256(engine)
        if folder:
            save_model(engine, folder.model)
    summary |= {"bytes_sent": sum(sent) // group.size, "messages_sent": sum(messages) // group.size}
    summary |= {"seconds": {phase: round(seconds, 6) for phase, seconds in watch.phases.items()}}
    summary |= {"total_seconds": round(watch.seconds, 6), "workers": group.size, "threads": torch.get_num_threads()}
    summary["micro"] = plain_size(engine.options.micro)
    speed = progress.samples / (sum(watch.phases.values()) or math.inf)
    summary["samples_per_second"] = round(speed, 1) if speed >= 10 else float(f"{speed:.3g}")
    if progress.counts_tokens:
        summary["tokens_per_second"] = round(speed * progress.tokens / (progress.samples or 1), 1)
    summary["peak_memory_bytes"] = max(memory)
    if run.peak_speed:
        summary["mfu"] = round(speed / (run.peak_speed * progress.workers), 4)
    summary |= engine.state.strategy.metrics | engine.state.device.report()
    if engine.rank == 0:
        summary |= goodput(watch, folder)
    return group.gather(summary if engine.rank == 0 else None)[0]


def whole_tensors(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's unsharded tensors one at a time, sorted by name.

    All workers must iterate to the end, but only the first receives any tensors.
    """
    for name, tensor in sorted(model_tensors(engine.model).items()):
        whole = engine.state.weights.full_tensor(tensor)
        if engine.rank == 0:
            yield name, whole


def weights_sha256(engine: Engine) -> str:
    """Return the SHA-256 of the model's tensors and their names. All workers call this; only the first's is valid."""
    digest = hashlib.sha256()
    for name, tensor in whole_tensors(engine):
        digest.update(name.encode())
        for piece in byte_pieces(tensor):
            digest.update(piece)
    return digest.hexdigest()


@writing_run_files()
def save_model(engine: Engine, path: Path) -> None:
    """Write the model to a safetensors file, without the unchanged weights of a base model.

    All workers call this, and the first writes. Tied weights are stored under each of their names, as a strict
    `load_state_dict` requires.
    """
    weights = engine.state.weights
    base = engine.state.base.unchanged()
    tensors = {name: tensor for name, tensor in model_tensors(engine.model).items() if unwrapped(name) not in base}
    if engine.rank:  # take part in each gather, in the order in which the first worker writes
        for name in storage_order(tensors):
            weights.full_tensor(tensors[name])
        return
    with atomic_write(path, engine.state.writer.guard) as scratch:
        write_tensors(
            scratch, LazyTensors(tensors, lambda name: weights.full_tensor(tensors[name])), {"format": "pt"}, tensors
        )


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the entries of the model's state dict that are tensors."""
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
