"""What a run comes to: its model file and its summary."""

import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from vbtrain.comm.communicator import raw_bytes
from vbtrain.engine.engine import Engine
from vbtrain.files import replacing
from vbtrain.trainer.folder import writing_run_files


def summarize(engine: Engine, status: str, last_eval: dict[str, Any], model_file: Path | None) -> dict[str, Any]:
    """All workers call this and get the same. The first writes the model."""
    group, progress, watch = engine.state.group, engine.progress, engine.state.stopwatch
    sent, messages = zip(*group.gather([group.traffic.bytes, group.traffic.messages]), strict=True)
    summary: dict[str, Any] = {"status": status, "steps": progress.step, "samples": progress.samples}
    summary |= {"tokens": progress.tokens} if progress.counts_tokens else {}
    summary |= {"val_loss": None, "val_accuracy": None, "val_step": last_eval.get("step")}
    summary |= {key: value for key, value in last_eval.items() if key.startswith("val_")}
    with engine.consensus():
        if engine.rank == 0:
            summary["weights_sha256"] = weights_sha256(engine.model)
            if model_file:
                save_model(engine.model, model_file)
    summary |= {"bytes_sent": sum(sent) // group.size, "messages_sent": sum(messages) // group.size}
    summary |= {"seconds": {phase: round(seconds, 6) for phase, seconds in watch.phases.items()}}
    summary |= {"total_seconds": round(watch.seconds, 6), "workers": group.size, "threads": torch.get_num_threads()}
    speed = progress.samples / (sum(watch.phases.values()) or math.inf)
    summary["samples_per_second"] = round(speed, 1) if speed >= 10 else float(f"{speed:.3g}")
    return group.gather(summary if engine.rank == 0 else None)[0]


def weights_sha256(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model_tensors(model).items()):
        digest.update(name.encode())
        digest.update(raw_bytes(tensor).numpy().data)
    return digest.hexdigest()


@writing_run_files()
def save_model(model: nn.Module, path: Path) -> None:
    """Tied weights are written under each of their names, so that a strict `load_state_dict` takes the file."""
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in model_tensors(model).items()
    }
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from None
        scratch.chmod(path.parent.stat().st_mode & 0o666)


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
