"""A user's own code, with faults scripted by worker and by call: FAULT=kind:worker:call."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

CONFIG = {
    "loss": f"{__file__}:loss",
    "model": {"name": f"{__file__}:model"},
    "data": {"name": f"{__file__}:data"},
    "workers": 2,
    "stop": 12,
    "batch": {"size": 16, "micro": 8},
    "optimizer": {"lr": 0.1, "momentum": 0.9},
    "checkpoint": {"every": 2},
    "eval": {"every": 6},
}
calls = {True: 0, False: 0}


def data(split):
    generator = torch.Generator().manual_seed(len(split))
    return torch.utils.data.TensorDataset(torch.randn(64, 4, generator=generator), torch.arange(64) % 3)


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def _run_out_of_memory(_):
    raise torch.OutOfMemoryError("out of memory")


def _flip_lowest_bit(gradient, hook):
    hook.remove()
    gradient = gradient.clone()
    gradient.view(torch.int32)[3, 2] ^= 1
    return gradient


def _first_time():
    first = not os.path.exists("struck")
    Path("struck").touch()
    return first


def loss(model, batch):
    inputs, targets = batch
    kind, worker, call = os.environ.get("FAULT", "none:0:0").split(":")
    calls[model.training] += 1
    mine = worker in ("all", f"rank{os.environ.get('RANK')}") or multiprocessing.current_process().name.endswith(
        f" {worker}"
    )
    from_now = mine and calls[model.training] >= int(call) and model.training != kind.endswith("-in-eval")
    now = from_now and calls[model.training] == int(call)
    hidden = model[:2](inputs)
    if kind == "oom" and from_now and len(inputs) > 2:
        hidden.register_hook(_run_out_of_memory)
    if kind == "bit-flip" and now:
        flipping = model[0].weight.register_hook(lambda gradient: _flip_lowest_bit(gradient, flipping))
    total = nn.functional.cross_entropy(model[2](hidden), targets, reduction="sum")
    if (kind == "nan" and from_now) or (kind == "nan-once" and now):
        total = total * torch.nan
    if kind == "by-process" and now:
        total = total * (1 + os.getpid() % 1000 / 1000)
    if now and kind.startswith("raise"):
        raise ZeroDivisionError("[bold]a mistake of the user's[/bold]")
    if now and (kind == "always-killed" or (kind == "killed" and _first_time())):
        os.kill(os.getpid(), signal.SIGKILL)
    if now and kind == "unnamed-signal":
        os.kill(os.getpid(), signal.SIGRTMIN + 1)
    if now and kind == "frozen" and _first_time():
        os.kill(os.getpid(), signal.SIGSTOP)
    if now and kind.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, kind.removesuffix("-in-eval")))
    if now and (kind == "SIGTERM-in-eval" or (kind == "endless" and _first_time())):
        time.sleep(1000)
    if kind == "talk":
        print("step " * 4000, flush=True)
    if kind == "ponder" and from_now and calls[True] < int(call) + 2:
        time.sleep(5)
    if kind == "await-peer-in-eval" and from_now and Path("first/peer.txt").exists() and _first_time():
        deadline = time.monotonic() + 120
        while not Path("late/peer.txt").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(3)  # for its entry to spread
    if kind in ("slow", "talk"):
        time.sleep(0.05)
    return total, len(targets), {"big": (inputs[:, 0] > 0).sum()}
