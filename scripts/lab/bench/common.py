"""Timing, and starting torch.distributed for the programs that vbtrain is compared with."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def median_seconds(work: Callable[[], Any], repeats: int, between: Callable[[], Any] = lambda: None) -> float:
    times = []
    for _ in range(repeats + 1):
        between()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def start_gloo(group: Any, interface: str = "lo") -> None:
    import os

    import torch.distributed as dist

    os.environ |= {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1", "WORLD_SIZE": str(group.size)}
    os.environ |= {
        "RANK": str(group.rank),
        "LOCAL_RANK": str(group.rank),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }
    dist.init_process_group(
        "gloo", store=dist.PrefixStore("torch", group.store), rank=group.rank, world_size=group.size
    )


def engine_steps(engine: Any, model: Any, data: Any) -> Callable[[], None]:
    """A function that takes one more step of the command line's loop each time it is called."""
    steps = engine.steps(data)

    def take() -> None:
        from torch.nn.functional import cross_entropy

        for inputs, targets in next(steps):
            engine.backward(cross_entropy(model(inputs), targets, reduction="sum"), len(targets))
        engine.update(wait=False)

    return take
