"""How many operations a step dispatches. On a GPU most are a launch each, and they can be counted without one."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vbtrain
from lab.bench import own
from lab.bench.common import engine_steps


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[str(function)] += not function.is_view
        return function(*args, **kwargs or {})


def _count(step: Callable[[], None]) -> Counter[str]:
    for _ in range(4):
        step()
    with Counting() as seen:
        step()
    return seen.counts


def count_operations(trainer: str) -> Counter[str]:
    """Of ResNet-18 on one micro-batch, with SGD. `trainer` is "plain", "vbtrain" or "exact"."""
    torch.manual_seed(0)
    model, data = own.resnet18(), own.noise("train")
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=trainer == "plain" or None)

    def plain() -> None:
        inputs, targets = data[:8]
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    if trainer == "plain":
        return _count(plain)
    with vbtrain.Engine(model, optimizer, 8, stop=9, exact=trainer == "exact") as engine:
        return _count(engine_steps(engine, model, data))


def operations(_: Path) -> Iterator[list]:
    yield ["a step of ResNet-18", "operations other than views"]
    yield from ([trainer, count_operations(trainer).total()] for trainer in ("plain", "vbtrain", "exact"))
