"""Samples a second on one GPU, in bf16: vbtrain's command line against the loop that an expert would write.

With DEVICE=cpu it runs on the CPU, which only shows that the benchmark works.
"""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from lab.bench import own
from lab.bench.common import spread
from lab.bench.speed import OWN, vbtrain
from lab.processes import on_ranks
from vbtrain.config.load import load_config
from vbtrain.data.batches import Batches
from vbtrain.devices import device_for
from vbtrain.devices.malloc import keep_freed_memory
from vbtrain.run.optimizers import arguments_of, optimizer_class
from vbtrain.run.task import build_task

DEVICE, ROUNDS = os.environ.get("DEVICE", "cuda"), int(os.environ.get("ROUNDS", 3))
BASE = {"device": DEVICE, "workers": 1, "precision": "bf16", "stop": 10**6, "loss": f"{OWN}:loss"}
BASE |= {"optimizer": {"lr": 0.001, "momentum": 0.9}, "lr": {"rule": "constant"}}
EXACT = {"exact": ["exact=true"], "exact, triton": ["exact=true", "triton=true"]}
GRAPHS = {"graphs": ["graphs=true"], "graphs, exact, triton": ["graphs=true", "exact=true", "triton=true"]}
CHANGING = ["batch.trace=changing.csv", "batch.trace_end=repeat", "batch.shapes=few", "graphs=true"]


def _config(model: str, data: str, shape: list[int], size: int, micro: int, loaders: int = 0) -> dict:
    dataset = {"name": f"{OWN}:{data}", "args": {"shape": shape}, "loaders": loaders}
    return {"model": f"{OWN}:{model}", "data": dataset, "batch": {"size": size, "micro": micro}}


# For each workload: its config, its warm-up and as many timed steps, vbtrain's variants, and modes of torch.compile.
WORKLOADS = {
    "cnn": (_config("cnn", "noise", [1, 28, 28], 128, 128), 300, EXACT | GRAPHS, []),
    "resnet18": (
        _config("resnet18", "noise", [3, 32, 32], 256, 384),
        300,
        EXACT | GRAPHS | {"graphs, a changing batch": CHANGING},
        ["reduce-overhead"],
    ),
    "resnet50": (_config("resnet50", "samples", [3, 224, 224], 256, 256, loaders=8), 30, EXACT, []),
    "gpt2": (
        _config("gpt2", "samples", [1024], 64, 16) | {"optimizer": {"name": "adamw", "lr": 1e-4, "clip_norm": 1}},
        15,
        EXACT | {"compiled": ["compile=true"]},
        ["default"],
    ),
}


def available() -> bool:
    return DEVICE == "cpu" or torch.cuda.device_count() > 0


def plain(_: Any, path: Path, mode: str | None, steps: int) -> float:
    """With a fused optimizer, `channels_last`, `cudnn.benchmark`, pinned batches and no reads by the host."""
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()  # as the command line does
    config, locations = load_config(path)
    task = build_task(config, locations, device := device_for(torch.device(DEVICE, 0 if DEVICE == "cuda" else None)))
    model, size, micro = task.model.to(memory_format=torch.channels_last), config.batch.size, config.batch.micro
    optimizer = optimizer_class(config.optimizer.name)(model.parameters(), **arguments_of(config.optimizer), fused=True)
    loss, micro = torch.compile(own.loss, mode=mode) if mode else own.loss, min(micro, size)
    source = Batches(task.train, 0, True)
    batches: Iterator[Any] = (source[range(start, start + micro)] for start in itertools.count(0, micro))
    if loaders := config.data.loaders:
        batches = iter(torch.utils.data.DataLoader(task.train, micro, num_workers=loaders, pin_memory=DEVICE != "cpu"))
    for step in range(2 * steps):
        if step == steps:
            device.synchronize()
            started = time.perf_counter()
        for batch in itertools.islice(batches, size // micro):
            with device.autocast(torch.bfloat16):
                total, count = loss(model, device.move(batch))
            (total * (micro / size / count)).backward()
        if config.optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
    device.synchronize()
    return steps * size / (time.perf_counter() - started)


def write_workload(name: str, folder: Path) -> None:
    (folder / "config.yaml").write_text(yaml.safe_dump(BASE | WORKLOADS[name][0]))
    (folder / "changing.csv").write_text("\n".join(map(str, random.Random(0).choices(range(128, 385), k=100))))


def trainers(name: str) -> dict[str, Callable[[Path, int], float]]:
    """Each takes the workload's folder, and the number of steps to warm up and to time. It returns samples a second."""
    _, _, variants, modes = WORKLOADS[name]

    def theirs(mode: str | None, folder: Path, steps: int) -> float:
        return on_ranks(plain, 1, folder / "config.yaml", mode, steps, timeout=900)[0]

    def ours(overrides: list[str], folder: Path, steps: int) -> float:
        return vbtrain(folder, overrides, steps, 2 * steps)[0]

    found = {"plain": partial(theirs, None)}
    found |= {f"plain, compiled ({mode})": partial(theirs, mode) for mode in modes}
    return found | {f"vbtrain {label}".strip(): partial(ours, each) for label, each in {"": [], **variants}.items()}


def against_plain(name: str) -> Callable[[Path], Iterator[list]]:
    def benchmark(folder: Path) -> Iterator[list]:
        write_workload(name, folder)
        measures = trainers(name)
        speeds = {label: [] for label in measures}
        for number in range(ROUNDS):
            for label in random.Random(number).sample(list(speeds), len(speeds)):
                speeds[label].append(measures[label](folder, WORKLOADS[name][1]))
        yield ["trainer", "samples/s: median (range)", "this / plain"]
        for label, found in speeds.items():
            yield [label, spread(found), f"{statistics.median(found) / statistics.median(speeds['plain']):.2f}"]

    return benchmark
