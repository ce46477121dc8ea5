"""Whether cost grows with the length of a run, and how long large inputs take."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from lab.bench.common import median_seconds
from lab.processes import Command, last_step, rows, wait_until
from vbtrain.checkpoint.manifest import NAME, manifest_text, read_manifest, step_folder

BILLION = """
import torch
class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9
    def __getitem__(self, index):
        return torch.tensor([index / 1e9]), index % 2
def data(split):
    return Numbers() if split == "train" else None
"""
FAR = 5_000_000


def growth(folder: Path) -> Iterator[list]:
    """A data set of a billion samples, and a trace of 5 million rows that changes at every step."""
    (folder / "billion.py").write_text(BILLION)
    (folder / "trace.csv").write_text("2\n3\n" * (FAR // 2 + 10))
    config = {
        "model": {"name": "mlp", "args": {"classes": 2, "hidden": 8}},
        "data": "billion.py:data",
        "batch": "trace.csv",
        "threads": 1,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command, memory = Command("run", "config.yaml", "output=long", "--stop-after", 103_000, cwd=folder), {}
    for step in (10_000, 100_000):
        wait_until(lambda step=step: last_step(folder / "long") >= step, f"step {step}", 600, 0.2)
        memory[step] = command.workers()[0].memory_info().rss
    command.wait()
    logged = rows(folder / "long")
    yield ["at step", "ms a step", "worker's RSS, MB", "seconds to resume and take a step"]
    for step, size in memory.items():
        yield [
            f"{step:,}",
            f"{(logged[step]['seconds'] - logged[step - 5000]['seconds']) / 5:.3f}",
            f"{size / 1e6:.1f}",
            "",
        ]
    for step in (5, FAR):
        Command("run", "config.yaml", f"output={step}", "--stop-after", 5, cwd=folder).wait()
        _move_to(folder / str(step), step)
        yield [f"{step:,}", "", "", f"{_resume_seconds(folder, step):.2f}"]


def _resume_seconds(folder: Path, step: int) -> float:
    stops = itertools.count(step + 1)
    return median_seconds(lambda: Command("resume", step, "--stop-after", next(stops), cwd=folder).wait(), 7)


def _move_to(run: Path, step: int) -> None:
    """Make a run that stopped after step 5 look as if it had come to `step`."""
    manifest = read_manifest(step_folder(run / "checkpoints", 5))
    manifest.content["step"] = step
    del manifest.content["tensors"]["batches"]  # so the past is taken from the trace
    manifest.content["states"][0]["course"]["position"] |= {
        "step": step,
        "samples": step * 5 // 2,
        "offset": step * 5 // 2,
    }
    (manifest.folder / NAME).write_text(manifest_text(manifest.content))
    manifest.folder.rename(step_folder(run / "checkpoints", step))
    metrics = '{"kind": "train", "step": %d, "batch_size": 2, "lr": 0.001}\n'
    for name, row in (("metrics.jsonl", metrics), ("trace.csv", "%d,2\n")):
        with (run / name).open("a") as file:
            file.writelines(row % number for number in range(6, step + 1))
    os.sync()  # or the next checkpoint would pay for flushing these logs


def large_inputs(folder: Path) -> Iterator[list]:
    for name, count in (("million.csv", 10**6), ("ten-million.csv", 10**7)):
        (folder / name).write_text("step,batchsize\n" + "".join(f"{step},{32 + step % 997}\n" for step in range(count)))
    (folder / "run").mkdir()
    with (folder / "run/metrics.jsonl").open("w") as file:
        for step in range(1, 10**6 + 1):
            row = {"kind": "train", "step": step, "batch_size": 8, "samples": 8 * step, "loss": step**-0.3, "lr": 0.1}
            file.write(json.dumps(row | {"seconds": step / 77}) + "\n")
    yield ["command", "seconds"]
    for words, repeats in (
        ("--help", 5),
        ("validate-trace million.csv", 3),
        ("validate-trace ten-million.csv", 1),
        ("report run", 1),
    ):
        command = [sys.executable, "-m", "vbtrain", *words.split()]
        seconds = median_seconds(
            lambda c=command: subprocess.run(c, cwd=folder, check=True, capture_output=True), repeats
        )
        yield [f"`vbtrain {words}`" + (" (a million steps)" if words == "report run" else ""), f"{seconds:.2f}"]
