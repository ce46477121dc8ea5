"""Run the start of a config in several ways, and compare the weights step by step."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from vbtrain.config.sync import AllReduceSync
from vbtrain.duration import Duration
from vbtrain.errors import InputError, Interrupted, TrainingError
from vbtrain.launcher.start import start
from vbtrain.run.check_config import local_workers
from vbtrain.run.job import Emit, Job

_NEVER = Duration(10**18, "steps")


@dataclass(frozen=True)
class Trial:
    """A trial is one way of running the config, compared with the run on one worker."""

    name: str
    sha256: str
    largest_difference: float  # from the first trial
    first_difference: tuple[int, str] | None  # a step and a tensor


def verify(job: Job, steps: int, emit: Emit, on_trial: Callable[[str], None]) -> list[Trial]:
    """Train for `steps` steps on one worker, on several, and across a resume with one worker fewer."""
    several = max(local_workers(job.config), 3)  # they share GPUs if they must
    fewer = several - 1
    with tempfile.TemporaryDirectory(prefix="vbtrain-verify-") as scratch:
        folders = {name: Path(scratch, name) for name in ("one", "several", "resumed")}
        on_trial("1 worker")
        steps_done, one_hash = _run(job, folders["one"], 1, steps, emit)
        on_trial(f"{several} workers")
        _, several_hash = _run(job, folders["several"], several, steps, emit)
        halfway = max(1, steps_done // 2)
        resumed = f"{several} workers to step {halfway}, then {fewer}"
        on_trial(resumed)
        _run(job, folders["resumed"], several, halfway, emit)
        _, resumed_hash = _run(job, folders["resumed"], fewer, steps, emit)
        names = ("1 worker", f"{several} workers", resumed)
        hashes = (one_hash, several_hash, resumed_hash)
        return [
            Trial(name, sha256, *_compare(folders["one"], folder))
            for name, sha256, folder in zip(names, hashes, folders.values(), strict=True)
        ]


def _run(job: Job, output: Path, workers: int, steps: int, emit: Emit) -> tuple[int, str]:
    """Train up to step `steps` in `output`. Return the number of steps taken and the hash of the weights."""
    config = job.config.model_copy(deep=True)
    config.workers = workers
    config.log.tensorboard = False
    config.log.wandb = None
    config.log.mlflow = None
    config.eval.every = config.checkpoint.every = _NEVER
    config.checkpoint.keep_every = None
    if config.sync.backend == "dht":  # never join the user's real swarm; all-reduce does the same arithmetic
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
    """Return the largest difference of two runs' final weights, and the first step and tensor that differ."""
    expected, actual = (load_file(folder / "model.safetensors") for folder in (reference, other))
    differences = [
        float((expected[name].to(torch.complex128) - actual[name]).nan_to_num(0).abs().max())
        for name in expected
        if expected[name].numel()
    ]
    logs = ((folder / "hashes.jsonl").read_text().splitlines() for folder in (reference, other))
    for expected_row, actual_row in zip(*(map(json.loads, lines) for lines in logs), strict=False):
        for name, checksum in expected_row["tensors"].items():
            if checksum != actual_row["tensors"][name]:
                return max(differences), (expected_row["step"], name)
    return max(differences), None
