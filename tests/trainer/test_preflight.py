"""`vbtrain run`, `--dry-run` and the Trainer refuse the same jobs in the same words."""

import math
import runpy
import shlex

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from vbtrain import EarlyStop, Engine, InputError, Trainer, UsageError
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device
from vbtrain.run.job import new_job
from vbtrain.run.plan import plan
from vbtrain.run.worker import WorkerContext, run_worker

TASK = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy


def data(split):
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(torch.randn(41, 5, generator=generator), torch.arange(41) % 3)


def linear():
    return nn.Linear(5, 3)


def normalised():
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))


def sparse():
    model = linear()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return model


def summed(model, batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def reserved_name(model, batch):
    return *summed(model, batch), {"lr": 1}


def mean(model, batch):
    return cross_entropy(model(batch[0]), batch[1]), len(batch[1])


def across_samples(model, batch):
    return model(batch[0]).logsumexp(0).sum(), len(batch[1])


def queued():
    model = linear()
    model.register_buffer("queue", torch.zeros(50))

    def enqueue(_, inputs):
        model.queue = torch.cat([inputs[0][:, 0], model.queue])[:50]

    model.register_forward_pre_hook(enqueue)
    return model


def no_count(model, batch):
    return summed(model, batch)[0]
"""

# The model, the loss, the config's overrides, the same as the Trainer's options, and a part of the message.
BAD_JOBS = [
    ("normalised", "summed", "data.epoch_end=keep", {"epoch_end": "keep"}, "step 6 has a batch of 1 and puts a single"),
    ("linear", "mean", "", {}, "The loss is a mean"),
    ("linear", "across_samples", "", {}, "not the sum of the losses of its parts"),
    ("queued", "summed", "", {}, "The buffer 'queue' changes in training"),
    ("sparse", "summed", "", {}, "which a checkpoint cannot hold"),
    ("linear", "reserved_name", "", {}, "'lr' is already a field"),
    ("linear", "no_count", "", {}, "A loss returns"),
    ("linear", "summed", "checkpoint.best=val_los", {"checkpoint": {"best": "val_los"}}, "Did you mean 'val_loss'"),
    (
        "linear",
        "summed",
        "'callbacks=[{name: early-stop, args: {metric: val_f1, patience: 2}}]'",
        {"callbacks": [EarlyStop(metric="val_f1", patience=2)]},
        "no such metric as 'val_f1'",
    ),
    (
        "linear",
        "summed",
        "checkpoint.best=val_accuracy",
        {"checkpoint": {"best": "val_accuracy"}},
        "no such metric as 'val_accuracy'",
    ),
]


@pytest.mark.parametrize(("model", "loss", "overrides", "options", "message"), BAD_JOBS, ids=range(len(BAD_JOBS)))
def test_all_entry_points_refuse_alike(project, model, loss, overrides, options, message):
    project.write(TASK, "task.py")
    project.write(
        {
            "model": f"task.py:{model}",
            "data": "task.py:data",
            "loss": f"task.py:{loss}",
            "batch": {"size": 8, "micro": 4},
            "stop": "8 steps",
        }
    )
    task = runpy.run_path(str(project / "task.py"))
    network = task[model]()
    with Engine(network, torch.optim.SGD(network.parameters()), 8, micro=4, stop="8 steps") as engine:
        with pytest.raises((InputError, UsageError), match=message) as by_trainer:
            Trainer(
                engine, task[loss], task["data"]("train"), task["data"]("val"), project / "library", **options
            ).fit()
        assert engine.step == 0
    job = new_job(project / "config.yaml", [f"output={project / 'run'}", *shlex.split(overrides)])
    with pytest.raises((InputError, UsageError)) as by_dry_run:
        plan(job, 1, 1, Device())
    with pytest.raises((InputError, UsageError)) as by_run:
        run_worker(job, WorkerContext(WorkerGroup(), 0, 1, lambda *_: None, lambda: None))
    assert str(by_run.value) == str(by_dry_run.value) and str(by_run.value).endswith(str(by_trainer.value))


def token_loss(kind):
    def loss(model, batch):
        logits, targets = model(batch[0]).flatten(0, 1), batch[0].flatten()
        entropy = cross_entropy(logits, targets, reduction="none")
        totals = {
            "sum": lambda: entropy.sum(),
            "squares": lambda: logits.square().sum(),
            "with another term": lambda: entropy.sum() + logits.square().sum(),
        }
        return totals[kind](), len(targets)

    return loss


@pytest.mark.parametrize("kind", ["sum", "squares", "with another term"])
def test_only_a_cross_entropy_has_a_perplexity(kind):
    model, data = torch.nn.Embedding(7, 7), TensorDataset(torch.arange(60).view(10, 6) % 7)
    with Engine(model, torch.optim.SGD(model.parameters()), 4) as engine:
        metrics = Trainer(engine, token_loss(kind), data, data).evaluate()
    assert metrics.get("val_perplexity") == (pytest.approx(math.exp(metrics["val_loss"])) if kind == "sum" else None)
