"""`data.skip`, `data.weights` and `batch.given` from the command line."""

import json
import re

import pytest

from lab import workload
from lab.processes import last_step, rows, summary, wait_until

CONFIG = workload.config(0) | {"stop": "1M samples", "batch": {"size": 8, "micro": 4}, "eval": {"every": 10**6}}
CONFIG |= {"lr": {"schedule": "linear"}, "checkpoint": {"every": 10**6, "keep": 9}, "workers": 2}


def positions(project, source, step, *overrides):
    shown = json.loads(project.vbtrain("show", source, *overrides, "--step", step, "--json").stdout)
    return [sample["position"] for sample in shown["samples"]]


@pytest.mark.slow
def test_a_live_skip_survives_a_kill_is_a_resume_with_it_and_passes_the_audit(project):
    project.write(CONFIG | {"data": CONFIG["data"] | {"skip": [[2, 5]], "loaders": 1}})
    (project / "slow").write_text("0.02")
    run, command = project / "run", project.start("run", "config.yaml", "output=run")
    wait_until(lambda: last_step(run) >= 3, "step 3")
    assert "past the positions [[6, 9]]" in project.vbtrain("set", "run", "data.skip=[[6, 9]]", status=2).stderr
    change = "data.skip=[[10, 900000]]"
    done = project.vbtrain("set", "run", change)
    assert "cannot be skipped any more" in done.stderr
    step = int(re.search(r"after step (\d+)\.", done.stdout)[1])
    command.kill()
    (project / "slow").unlink()
    end = last_step(run) + 3
    assert "Live changes still hold" in project.run("run", "--resume", "--stop-after", end, "workers=1").stderr

    assert positions(project, "run", 1) == [0, 1, 5, 6, 7, 8, 9, 10]
    assert positions(project, "run", step + 1) == list(range(900000, 900008))
    future = 900000 + 8 * (end - step)
    assert positions(project, "run", end + 1, f"data.skip=[[0, {future + 1}]]")[0] == future + 1
    project.vbtrain("audit", "run")
    project.run("resumed", "--stop-after", step, "workers=1")
    project.vbtrain("resume", "resumed", change, "--stop-after", end)
    assert summary(project / "resumed")["weights_sha256"] == summary(run)["weights_sha256"]
    assert len(rows(run)) == end


GIVEN = """
import torch

def data(split, rank, workers):
    if split == "train":
        return ([(torch.randn(3), 0) for _ in range(1 + (number + rank) % 4)] for number in range(9))

def shared(split):
    return data(split, 0, 1)

def heavy_first(dataset):
    return [9] + [0] * (len(dataset) - 1)

def model():
    return torch.nn.Linear(3, 2)
"""


@pytest.mark.slow
def test_given_batches_in_a_config(project):
    project.write(GIVEN, "task.py")
    data = {"name": "task.py:shared", "skip": [[2, 7]]}
    config = {"model": "task.py:model", "data": data, "batch": {"given": True, "micro": 2}, "exact": True}
    project.write(config | {"stop": 6, "lr": {"schedule": "cosine", "warmup": 2}})
    assert "from the first batch" in project.run("run", "--dry-run").stdout
    project.run("whole")
    project.run("run", "workers=3", "--stop-after", 3)
    assert "differ" not in project.vbtrain("resume", "run", "workers=2").stderr
    assert [row["batch_size"] for row in rows(project / "run")] == [1, 1, 3, 1, 2, 3]
    assert summary(project / "run")["weights_sha256"] == summary(project / "whole")["weights_sha256"]
    assert positions(project, "run", 3) == [7, 8, 9]
    project.vbtrain("audit", "run")
    project.run("own", "data.name=task.py:data", "workers=2", "stop=null", "lr.schedule=constant", "exact=false")
    assert [row["batch_size"] for row in rows(project / "own")] == [2, 1, 7, 5, 3, 5, 7, 5, 3]
    assert positions(project, "own", 2) == [7]


def test_weights_in_a_config(project):
    project.write(GIVEN, "task.py")
    project.write(
        {"model": "mlp", "data": {"name": "digits", "weights": "balanced"}, "batch": 9, "stop": 4, "exact": True}
    )
    project.run("run", "--stop-after", 2)
    assert "samples' weights" in project.vbtrain("resume", "run", "data.weights=task.py:heavy_first").stderr
    indices = [
        {
            each["index"]
            for each in json.loads(project.vbtrain("show", "run", "--step", step, "--json").stdout)["samples"]
        }
        for step in (2, 3)
    ]
    assert len(indices[0]) > 1 and indices[1] == {0}
    project.vbtrain("audit", "run")
