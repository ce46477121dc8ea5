"""Run the start of a config in several ways, and compare the weights step by step."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import load_file

from vbtrain.config.sync import AllReduceSync
from vbtrain.duration import Duration
from vbtrain.errors import InputError, Interrupted, TrainingError
from vbtrain.launcher.start import start
from vbtrain.run.job import Emit, Job
from vbtrain.run.preflight import local_workers

_NEVER = Duration(10**18, "steps")


@dataclass(frozen=True)
class Trial:
    name: str
    sha256: str
    largest_difference: float  # from the first trial
    first_difference: tuple[int, str] | None  # a step and a tensor


def verify(job: Job, steps: int, emit: Emit, on_trial: Callable[[str], None]) -> list[Trial]:
    several = max(local_workers(job.config), 3)  # they share GPUs if they must
    other = several - 1
    with tempfile.TemporaryDirectory(prefix="vbtrain-verify-") as scratch:
        folders = {name: Path(scratch, name) for name in ("one", "several", "resumed")}
        on_trial("1 worker")
        done, first = _run(job, folders["one"], 1, steps, emit)
        on_trial(f"{several} workers")
        _, second = _run(job, folders["several"], several, steps, emit)
        on_trial(resumed := f"{several} workers to step {max(1, done // 2)}, then {other}")
        _run(job, folders["resumed"], several, max(1, done // 2), emit)
        _, third = _run(job, folders["resumed"], other, steps, emit)
        names = ("1 worker", f"{several} workers", resumed)
        return [
            Trial(name, sha256, *_compare(folders["one"], folder))
            for name, sha256, folder in zip(names, (first, second, third), folders.values(), strict=True)
        ]


def _run(job: Job, output: Path, workers: int, steps: int, emit: Emit) -> tuple[int, str]:
    config = job.config.model_copy(deep=True)
    config.workers, config.log.tensorboard, config.log.wandb, config.log.mlflow = workers, False, None, None
    config.eval.every = config.checkpoint.every = _NEVER
    config.checkpoint.keep_every = None
    if config.sync.backend == "dht":  # never join the user's real swarm; its arithmetic is all-reduce's
        config.sync = AllReduceSync(diloco=config.sync.diloco)
    if config.sync.backend == "all-reduce" and (diloco := config.sync.diloco):
        diloco.replicas = diloco.replicas or job.config.workers or 1
    for section in (config.optimizer, config.model):
        if isinstance(section.shards, int) and workers % section.shards:
            section.shards = "all"
    result = start(replace(job, config=config, output=output, resume=True, stop_after=steps, record_hashes=True), emit)
    if result.signal:
        raise Interrupted(result.signal)
    if result.kind != "done":
        raise (InputError if result.kind == "refused" else TrainingError)(result.message)
    return result.summary["steps"], result.summary["weights_sha256"]


def _compare(reference: Path, other: Path) -> tuple[float, tuple[int, str] | None]:
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (reference, other))
    gaps = [
        float((ours[name].double() - theirs[name].double()).nan_to_num(0).abs().max())
        for name in ours
        if ours[name].numel()
    ]
    logs = ((folder / "hashes.jsonl").read_text().splitlines() for folder in (reference, other))
    for first, second in zip(*(map(json.loads, lines) for lines in logs), strict=False):
        for name, checksum in first["tensors"].items():
            if checksum != second["tensors"][name]:
                return max(gaps), (first["step"], name)
    return max(gaps), None
