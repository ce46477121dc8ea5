"""Memory and step time of a sharded AdamW on 4 workers, against DDP with ZeroRedundancyOptimizer."""

import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from lab.bench import own, rivals
from lab.bench.common import engine_steps, median_seconds, spread, start_gloo
from lab.processes import on_ranks
from vbtrain import Engine
from vbtrain.devices.malloc import keep_freed_memory

WIDTHS = (2048,) * 13 + (10,)


def measure(group: Any, ours: bool) -> tuple[float, int, float]:
    torch.manual_seed(0)
    model, data = own.mlp(WIDTHS), own.noise("train", (2048,))
    whole = 2 * sum(parameter.nbytes for parameter in model.parameters())
    keep_freed_memory()
    if ours:
        engine = Engine(model, torch.optim.AdamW(model.parameters()), 64, shards="all", group=group.sibling())
        step, state = engine_steps(engine, model, data), engine.state.optimizers.parts[0].state
    else:
        warnings.simplefilter("ignore")
        start_gloo(group)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, **rivals.DDP_OPTIONS)
        zero = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, fused=True
        )
        state = zero.optim.state

        def step() -> None:
            zero.zero_grad()
            rivals.mean_loss(wrapped, data[:16]).backward()
            zero.step()

    step()
    seconds = median_seconds(step, 5)
    group.gather(None)
    memory = psutil.Process().memory_full_info().pss
    return seconds, memory, sum(value.nbytes for entry in state.values() for value in entry.values()) / (whole / 4)


def against_zero(_: Path) -> Iterator[list]:
    size = sum(parameter.numel() for parameter in own.mlp(WIDTHS).parameters())
    yield [f"{size / 1e6:.1f}M parameters", "ms a step", "total PSS, MB", "largest state / a quarter"]
    rounds = [[on_ranks(measure, 4, ours) for ours in (True, False)] for _ in range(3)]
    for name, runs in zip(("vbtrain", "DDP + ZeroRedundancyOptimizer"), zip(*rounds, strict=True), strict=True):
        memory = statistics.median(sum(worker[1] for worker in run) for run in runs)
        yield [
            name,
            spread([1000 * run[0][0] for run in runs]),
            f"{memory / 1e6:,.0f}",
            f"{max(worker[2] for worker in runs[0]):.3f}",
        ]
