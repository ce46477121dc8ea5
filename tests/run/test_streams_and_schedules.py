"""Streams, `wsd`, floors and the user's own schedule, from a config."""

import math

import pytest

from lab.processes import rows, summary

OWN = """
import torch

def items(count, step=1, first=0):
    for index in range(first, count, step):
        yield torch.tensor([index / 50, 1.0]), index % 2

def shared(split):
    return items(100 if split == "train" else 11)

def own(split, rank, workers):
    return items(100 if split == "train" else 11, workers, rank)

def listed(split):
    return list(shared(split))

def falling(fraction):
    return (1 - fraction) ** 2

def negative(fraction):
    return -1
"""
CONFIG = {"model": {"name": "mlp", "args": {"classes": 2}}, "data": "own.py:listed", "batch": {"size": 10, "micro": 4}}
CONFIG |= {"stop": "100 samples", "optimizer": {"lr": 0.1}, "exact": True}


@pytest.fixture(autouse=True)
def files(project):
    project.write(OWN, "own.py")
    project.write(CONFIG)


def test_a_stream_trains_as_its_list_does_on_any_workers_and_over_a_resume(project):
    project.run("list", "data.shuffle=false")
    assert "a stream" in project.run("stream", "data=own.py:shared", "--dry-run").stdout
    project.run("stream", "data=own.py:shared", "workers=3", "--stop-after", 4)
    project.vbtrain("resume", "stream", "workers=2")
    for key in ("weights_sha256", "val_loss"):
        assert summary(project / "stream")[key] == summary(project / "list")[key]
    assert "before `stop`" in project.run("own", "data=own.py:own", "workers=2", "exact=false", "stop=1000").stderr
    assert summary(project / "own")["samples"] == 100
    assert summary(project / "own")["val_loss"] == pytest.approx(summary(project / "list")["val_loss"], rel=1e-4)
    assert "Remove `shuffle`" in project.run("no", "data={name: own.py:shared, shuffle: true}", status=2).stderr


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("{schedule: wsd, decay: 4 steps, warmup: 2}", [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ("{schedule: wsd, decay: 20 samples, floor: 0.2}", [1] * 9 + [0.6]),
        ("{schedule: cosine, floor: 0.5}", [0.75 + math.cos(math.pi * step / 10) / 4 for step in range(10)]),
        ("{schedule: step, milestones: [2, 4], floor: 0.05}", [1, 1, 0.1, 0.1] + [0.05] * 6),
        ("{schedule: own.py:falling}", [(1 - step / 10) ** 2 for step in range(10)]),
    ],
)
def test_rates(project, schedule, factors):
    project.run("run", f"lr={schedule}")
    assert [row["lr"] for row in rows(project / "run")] == pytest.approx([0.1 * factor for factor in factors])
    project.vbtrain("audit", "run")


def test_a_stable_phase_is_extended_and_branched_without_a_jump(project):
    project.run("run", "lr={schedule: wsd, decay: 40 samples}", "--stop-after", 5)
    said = project.vbtrain("resume", "run", "output=early", "lr.decay=20 samples", "stop=70 samples").stderr
    said += project.vbtrain("resume", "run", "stop=200 samples").stderr
    assert "takes the rate" not in said and [row["lr"] for row in rows(project / "early")] == [0.1] * 6 + [0.05]
    project.run("whole", "lr={schedule: wsd, decay: 40 samples}", "stop=200 samples")
    assert summary(project / "whole")["weights_sha256"] == summary(project / "run")["weights_sha256"]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("{schedule: wsd}", "go together"),
        ("{floor: 0.1}", "needs a `schedule`"),
        ("{schedule: wds}", "Did you mean 'wsd'"),
        ("{schedule: own.py:negative}", "returned -1"),
    ],
)
def test_refusals(project, schedule, message):
    assert message in project.run("run", f"lr={schedule}", status=2).stderr
