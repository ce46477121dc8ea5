"""What a checkpoint costs: seconds for many tensors, and memory for large ones."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import vbtrain
from lab.bench.common import median_seconds
from lab.processes import on_ranks


def peak_memory(reset: bool = False) -> int:
    """This process's largest resident size, in bytes."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _measure(group, folder: Path, tensors: int, size: int) -> list:
    model = torch.nn.ParameterList(torch.randn(size) for _ in range(tensors))
    engine = vbtrain.Engine(model, torch.optim.Adam(model.parameters()), [1], group=group)
    for step in engine.steps(torch.utils.data.TensorDataset(torch.zeros(1))):
        for _ in step:
            engine.backward(sum(each.sum() for each in model), 1)
        engine.update()
    before, started = peak_memory(reset=True), time.perf_counter()
    engine.save(folder)
    seconds, added = time.perf_counter() - started, peak_memory() - before
    resuming = median_seconds(lambda: engine.load(folder), 3)
    return [f"{tensors:,} x {size:,}", f"{seconds:.2f}", f"{resuming:.2f}", f"{added / (12 * tensors * size):.1%}"]


def saving(folder: Path) -> Iterator[list]:
    yield ["parameters, with Adam", "seconds to save", "seconds to load", "memory added by saving / the state"]
    for tensors, size in ((500, 4096), (5000, 4096), (50, 4_000_000)):
        yield on_ranks(_measure, 1, folder / str(tensors), tensors, size)[0]
