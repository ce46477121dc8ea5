"""A small task with everything that could make two runs differ.

It has dropout, BatchNorm, augmentation from three generators and a token-weighted loss. Files in the working
folder slow it down, or make a peer die in the middle of a round.
"""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

CLASSES = 5


def config(steps: int) -> dict:
    here = str(Path(__file__).resolve())
    return {
        "exact": True,
        "stop": steps,
        "loss": f"{here}:loss",
        "model": {"name": f"{here}:model"},
        "data": {"name": f"{here}:data"},
        "batch": {"steps": [[21, 2], [4, 1], [37, 1], [9, 2], [26, 1]], "micro": 4, "trace_end": "repeat"},
        "optimizer": {"name": "adamw", "lr": 0.01, "clip_norm": 0.5},
        "lr": {"rule": "adascale", "clock": "samples", "schedule": "cosine", "warmup": 3},
        "checkpoint": {"every": 3, "keep": 2},
        "eval": {"every": 25},
    }


class Sequences(torch.utils.data.Dataset):
    def __init__(self, size: int, noisy: bool) -> None:
        self.values, self.noisy = torch.randn(size, 3, 6, generator=torch.Generator().manual_seed(size)), noisy

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = self.values[index]
        targets = inputs.sum(0).abs().long() % CLASSES
        targets[1 + index % 6 :] = -100
        if self.noisy:
            inputs = inputs + 0.1 * (torch.randn(3, 6) + np.random.randn() + random.random())
        return inputs, targets


def data(split: str) -> Sequences:
    return Sequences(101, True) if split == "train" else Sequences(23, False)


def model() -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(3, 200, 1), nn.BatchNorm1d(200), nn.ReLU(), nn.Dropout(0.2), nn.Conv1d(200, CLASSES, 1)
    )


def loss(model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    with suppress(OSError, ValueError):  # there is no such file, or it is being rewritten
        time.sleep(float(Path("slow").read_text()) * model.training * int(os.environ.get("SLOWER", 1)))
    if os.path.exists(order := f"die-{os.getppid()}"):
        countdown = int(Path(order).read_text())
        os.remove(order)
        _die_in_exchange(countdown)
    inputs, targets = batch
    return nn.functional.cross_entropy(model(inputs), targets, reduction="sum"), int((targets >= 0).sum())


def loss_over_samples(model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    return loss(model, batch)[0], len(batch[0])


def _die_in_exchange(countdown: int) -> None:
    """A round is four exchanges. In the chosen one, only one of the other members gets its message."""
    from vbtrain.comm.communicator import Communicator

    exchange = Communicator.exchange

    def last_words(comm: Communicator, sends: dict, receives: dict) -> None:
        nonlocal countdown
        if countdown == 0:
            exchange(comm, dict(list(sends.items())[:1]), {})
            os.kill(os.getppid(), signal.SIGKILL)  # the launcher, or it would replace this peer
            os.kill(os.getpid(), signal.SIGKILL)
        countdown -= 1
        exchange(comm, sends, receives)

    Communicator.exchange = last_words
