"""Resuming with other settings."""

import shutil

import pytest

from lab.processes import ROOT, rows, summary
from tests.support import faulty


@pytest.fixture
def halfway(project):
    settings = {
        "workers": 1,
        "stop": "1600 samples",
        "lr": {"schedule": "linear"},
        "checkpoint": {},
        "eval": {"every": 999},
    }
    project.write(faulty.CONFIG | settings)
    project.run("run", "--stop-after", 50)
    return project


def traced(run):
    return [int(line.split(",")[1]) for line in (run / "trace.csv").read_text().split()[1:]]


@pytest.mark.parametrize(("size", "steps"), [(64, 13), (24, 34), (8, 100)])
def test_another_batch_ends_where_stop_says_and_its_trace_is_true(halfway, size, steps):
    said = halfway.vbtrain("resume", "run", f"batch.size={size}", "output=branch").stderr
    assert traced(halfway / "branch") == [16] * 50 + [size] * steps
    assert (summary(halfway / "branch")["status"], summary(halfway / "branch")["samples"]) == (
        "finished",
        800 + size * steps,
    )
    rates = [0.1 * (size / 16) ** 0.5 * (1 - (800 + size * step) / 1600) for step in range(steps)]
    assert [row["lr"] for row in rows(halfway / "branch")[50:]] == pytest.approx(rates)
    assert f"takes the rate from 0.051 at step 50 to {rates[0]:.3g} at the next" in said


def test_a_ramp_in_samples_goes_on_from_those_consumed_and_holds(halfway):
    halfway.vbtrain("resume", "run", "batch.ramp={start: 10, end: 100, over: 1100 samples}")
    assert 75 < traced(halfway / "run")[50] <= 82 and traced(halfway / "run")[-1] == 100
    assert summary(halfway / "run")["samples"] >= 1600


def test_extending_a_finished_run_says_how_far_the_rate_jumps(halfway):
    assert "rate" not in halfway.vbtrain("resume", "run").stderr
    assert "from 0.001 at step 100 to 0.05 at" in halfway.vbtrain("resume", "run", "stop=3200 samples").stderr


def test_other_data_and_no_step_left_is_evaluated_anew(project):
    project.write({"model": "mlp", "data": {"name": "own.py:data"}, "batch": 8, "stop": 2})
    project.write(
        "import torch\ndef data(split, scale=1): return [(scale * torch.ones(3), n % 2) for n in range(8)]", "own.py"
    )
    project.run("run")
    before = summary(project / "run")["val_loss"]
    project.vbtrain("resume", "run", "data.args.scale=50")
    after = summary(project / "run")["val_loss"]
    project.vbtrain("resume", "run")
    assert before != after == summary(project / "run")["val_loss"] == rows(project / "run", "eval")[-1]["val_loss"]


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        (
            ["batch={steps: [[16, 9]], trace_end: stop}", "stop=1M tokens"],
            "the loss counts the tokens; the trace has 9",
        ),
        (["batch.per_worker=8", "stop=100 samples"], "the run chooses its batches"),
        (["lr.rule=adascale"], "AdaScale's gain sets the pace"),
    ],
)
def test_a_dry_run_does_not_guess(project, overrides, why):
    project.write(faulty.CONFIG)
    assert f"unknown, as {why}" in project.run("run", "--dry-run", *overrides).stdout


def test_a_format_1_run_learns_its_past_from_its_logs_and_can_be_audited_from_there(project):
    shutil.copytree(ROOT / "tests/fixtures/format-1-sharded", project / "old")
    done = traced(project / "old")
    project.vbtrain("resume", "old", "batch.size=10", f"stop={sum(done) + 25} samples", "output=branch")
    assert traced(project / "branch") == [*done, 10, 10, 10]
    assert f"Steps {len(done) + 1} to {len(done) + 3} are as" in project.vbtrain("audit", "branch").stdout


def test_a_batch_that_follows_the_workers_over_resumes_and_its_replay(hard):
    settings = ["batch.per_worker=6", "stop=200 samples", "lr={rule: root, schedule: cosine, warmup: 30 samples}"]
    hard.run("run", *settings, "workers=2", "--stop-after", 4)
    assert "differ" not in hard.vbtrain("resume", "run", "workers=3", "--stop-after", 8).stderr
    hard.vbtrain("resume", "run", "workers=1")
    assert traced(hard / "run") == [12] * 4 + [18] * 4 + [6] * 14
    hard.vbtrain("run", "run/config.yaml", "batch.trace=run/trace.csv", "output=replay")
    assert summary(hard / "replay")["weights_sha256"] == summary(hard / "run")["weights_sha256"]
    hard.vbtrain("audit", "run")
