import pytest

TASK = """
import os
from pathlib import Path

import torch

import layers


def model(width=8, token=None):
    Path("ran").touch()
    if token not in (None, "s3cr3t-t0ken"):
        raise ValueError(f"the server turned away {token}")
    return layers.build(width)


def data(split, path=None, url=None):
    generator = torch.Generator().manual_seed(len(split))
    inputs = torch.randn(64, 4, generator=generator) * (float(Path(path).read_text()) if path else 1)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def schedule(done):
    return 1 - done / 2
"""
LAYERS = """
from torch import nn


def build(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
"""
CONFIG = {
    "model": {"name": "task.py:model"},
    "data": {"name": "task.py:data", "args": {"path": "scale.txt"}},
    "exact": True,
    "stop": 6,
    "batch": {"trace": "trace.csv", "trace_end": "hold"},
    "optimizer": {"lr": 0.1},
    "lr": {"schedule": "task.py:schedule"},
}


@pytest.fixture
def own(project):
    """A project with its own model, data, schedule and trace, in the folder `home`."""
    (project / "home").mkdir()
    files = {"task.py": TASK, "layers.py": LAYERS, "scale.txt": "1", "trace.csv": "batchsize\n8\n16\n"}
    for name, content in (files | {"config.yaml": CONFIG}).items():
        project.write(content, f"home/{name}")
    return project
