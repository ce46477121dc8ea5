"""What a checkpoint costs: how long training pauses for it, how long it takes to write and load, and memory."""

import re
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import vbtrain
from lab.bench.common import median_seconds
from lab.processes import on_ranks

_REPEATS = 3


def peak_memory(reset: bool = False) -> int:
    """This process's largest resident size, in bytes."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _measure(group, folder: Path, tensors: int, size: int) -> list[str]:
    model = torch.nn.ParameterList(torch.randn(size) for _ in range(tensors))
    engine = vbtrain.Engine(model, torch.optim.Adam(model.parameters()), [1], group=group)
    for step in engine.steps(torch.utils.data.TensorDataset(torch.zeros(1))):
        for _ in step:
            engine.backward(sum(each.sum() for each in model), 1)
        engine.update()
    saves = [_time_save(engine, folder, wait=True) for _ in range(_REPEATS)]
    copying_saves = [_time_save(engine, folder, wait=False) for _ in range(1 + _REPEATS)]
    writing = statistics.median(pause for pause, _, _ in saves)
    first_pause, _, copy_memory = copying_saves[0]
    pause = statistics.median(pause for pause, _, _ in copying_saves[1:])
    committing = statistics.median(total for _, total, _ in copying_saves[1:])
    loading = median_seconds(lambda: engine.load(folder), _REPEATS)
    seconds = [f"{each:.2f}" for each in (writing, first_pause, pause, committing, loading)]
    memory = " and ".join(f"{added / (12 * tensors * size):.0%}" for added in (saves[0][2], copy_memory))
    return [f"{tensors:,} x {size:,}", *seconds, f"{pause / writing:.2f}", memory]


def _time_save(engine: vbtrain.Engine, folder: Path, wait: bool) -> tuple[float, float, int]:
    """Return the seconds until `save` returns, those until the commit, and the bytes of memory that it adds."""
    shutil.rmtree(folder, ignore_errors=True)
    before = peak_memory(reset=True)
    started = time.perf_counter()
    engine.save(folder, wait=wait)
    pause = time.perf_counter() - started
    engine.state.writer.wait()
    return pause, time.perf_counter() - started, peak_memory() - before


def saving(folder: Path) -> Iterator[list]:
    seconds = ["writing, s", "first pause, s", "later pauses, s", "to the commit, s", "loading, s"]
    yield ["parameters, with Adam", *seconds, "pause / writing", "memory added / the state, without and with a copy"]
    for tensors, size in ((500, 4096), (5000, 4096), (21, 4_000_000)):  # the last is 1 GB
        yield on_ranks(_measure, 1, folder / str(tensors), tensors, size)[0]
