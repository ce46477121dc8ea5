"""What a step costs the host: a Trainer against a plain loop, on tensors so small that computing them costs nothing."""

import itertools
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import vbtrain

ROUNDS = 31  # short ones, so that both sides meet the machine at the same speed
BATCH = 8
WARM_STEPS = 6
STEPS = {6: 160, 304: 12}  # by the number of tensors


class TimedLoss:
    """A loss that notes the time of each call, so that both sides are timed from one forward pass to the next."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._times: list[float] = []

    def __call__(self, model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
        self._times.append(self._clock())
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

    def seconds_a_step(self, steps: int) -> float:
        return (self._times[-1] - self._times[-steps - 1]) / steps


def tiny_job(tensors: int) -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    layers = [(nn.Linear(8, 8), nn.Tanh()) for _ in range(tensors // 2)]
    model = nn.Sequential(*list(itertools.chain(*layers))[:-1])
    for layer, _ in layers:
        nn.init.orthogonal_(layer.weight)  # or a deep model's gradients would be denormal numbers, which are slow
    return model, TensorDataset(torch.randn(4096, 8), torch.randint(8, (4096,)))


def plain_loop(tensors: int, steps: int, loss: TimedLoss, _: Path) -> None:
    model, data = tiny_job(tensors)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for indices in torch.randint(len(data), (steps, BATCH)):
        total, count = loss(model, data[indices])
        (total / count).backward()
        optimizer.step()
        optimizer.zero_grad()


def trainer(tensors: int, steps: int, loss: TimedLoss, output: Path | None) -> None:
    model, data = tiny_job(tensors)
    with vbtrain.Engine(model, torch.optim.AdamW(model.parameters(), 1e-4), BATCH, stop=steps) as engine:
        vbtrain.Trainer(engine, loss, data, output=output).fit()


def trainer_without_folder(tensors: int, steps: int, loss: TimedLoss, _: Path) -> None:
    trainer(tensors, steps, loss, None)


def against_plain_loop(folder: Path) -> Iterator[list]:
    """Compare within each round, since the machine's speed drifts."""
    torch.set_num_threads(1)
    sides = {"plain loop": plain_loop, "Trainer": trainer_without_folder, "Trainer with a run folder": trainer}
    yield ["tensors", "trainer", "ms a step", "of the plain loop: median (quartiles)"]
    for tensors, steps in STEPS.items():
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(ROUNDS):
            for name, train in sides.items():
                shutil.rmtree(folder / "run", ignore_errors=True)
                loss = TimedLoss()
                train(tensors, WARM_STEPS + steps, loss, folder / "run")
                seconds[name].append(loss.seconds_a_step(steps))
        for name, times in seconds.items():
            ratios = [own / plain for own, plain in zip(times, seconds["plain loop"], strict=True)]
            low, median, high = statistics.quantiles(ratios)
            yield [tensors, name, f"{statistics.median(times) * 1000:.2f}", f"{median:.2f} ({low:.2f} to {high:.2f})"]
