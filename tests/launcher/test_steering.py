"""`vbtrain status`, `set` and `stop` on live runs."""

import json
import re
import socket

import pytest
import torch
import yaml

from lab import workload
from lab.processes import last_step, on_ranks, rows, summary, wait_until
from tests.support import faulty
from vbtrain import Engine, Trainer
from vbtrain.processes import in_thread
from vbtrain.report.series import read_run

ENDLESS = workload.config(0) | {"stop": "1M samples", "batch": {"size": 8, "micro": 4}, "eval": {"every": 10**6}}
ENDLESS |= {"lr": {"schedule": "linear"}, "checkpoint": {"every": 10**6}, "restarts": 20}


@pytest.fixture
def endless(project):
    project.write(ENDLESS)
    (project / "slow").write_text("0.005")
    return project


def status(project, run="run"):
    return json.loads(project.vbtrain("status", run, "--json").stdout)


def steer(project, *changes, run="run"):
    return int(re.search(r"after step (\d+)", project.vbtrain("set", run, *changes).stdout)[1])


def advance(run, steps=3):
    target = last_step(run) + steps
    wait_until(lambda: last_step(run) >= target, f"step {target}")


def sizes(run):
    return [row["batch_size"] for row in rows(run)]


@pytest.mark.parametrize("backend", [["workers=2"], ["workers=3", "sync.backend=gossip", "exact=false"]])
def test_a_change_is_taken_at_one_step_and_is_a_resume_with_it(endless, backend):
    run, command = endless / "run", endless.start("run", "config.yaml", "output=run", "data.loaders=1", *backend)
    advance(run)
    changes = ["batch.size=20", "optimizer.lr=0.003", "stop=2M samples", "eval.every=2"]
    done = endless.vbtrain("set", "run", *changes)
    step = int(re.search(r"after step (\d+)\.", done.stdout)[1])
    assert "takes the rate from 0.00" in done.stderr or "takes the rate from 0.01" in done.stderr
    advance(run)
    facts = status(endless)
    assert (facts["status"], facts["batch_size"], facts["workers"]) == ("running", 20, int(backend[0][-1]))
    assert "batch.size=20" in endless.vbtrain("status", "run").stdout
    assert "has stopped after step" in endless.vbtrain("stop", "run").stdout
    end = summary(run)["steps"]
    assert command.wait(0) and (status(endless)["status"], status(endless)["step"]) == ("stopped", end)
    assert sizes(run) == [8] * step + [20] * (end - step) and rows(run, "eval")[0]["step"] <= step + 2
    assert yaml.safe_load((run / "config.yaml").read_text())["batch"]["size"] == 20
    assert "optimizer.lr=0.003" in read_run(run)["marks"]["text"][0] and not (run / "control").exists()

    (endless / "slow").unlink()
    endless.run("resumed", *backend, "--stop-after", step)
    endless.vbtrain("resume", "resumed", *changes, "--stop-after", end)
    assert summary(endless / "resumed")["weights_sha256"] == summary(run)["weights_sha256"]


def test_a_resume_sets_its_own_micro_and_a_branch_has_only_the_changes_before_it(endless):
    run, command = endless / "run", endless.start("run", "config.yaml", "output=run")
    advance(run)
    first = steer(endless, "batch.size=12")
    advance(run)
    steer(endless, "optimizer.lr=0.003")
    assert "one source" in endless.vbtrain("set", "run", "batch.size=9", "batch.per_worker=3", status=2).stderr
    endless.vbtrain("stop", "run")
    command.wait(0)
    start = run / f"checkpoints/step-{first:08d}"
    endless.vbtrain("resume", start, "output=branch", "batch.micro=3", "--stop-after", first + 2)
    assert yaml.safe_load((endless / "branch/config.yaml").read_text())["batch"]["micro"] == 3
    assert [change["step"] for change in status(endless, "branch")["changes"]] == [first]
    endless.vbtrain("audit", "branch")
    assert "Live changes still hold: batch.size=12" in endless.run("branch", "--resume", "--stop-after", 1).stderr


def test_a_bad_change_leaves_the_run_alone(endless):
    endless.write(
        "from torch import nn\ndef model(): return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))", "own.py"
    )
    endless.write(faulty.CONFIG | {"model": "own.py:model", "loss": "cross-entropy", "stop": 10**7, "checkpoint": {}})
    command = endless.start("run", "config.yaml", "output=run", "workers=1", "data.epoch_end=drop", "eval.every=1 hour")
    advance(endless / "run")
    for change, message in {
        "seed=3": "cannot change in a live run",
        "batch.micro=2": "cannot change in a live run",
        "batch.size=0": "greater than or equal to 1",
        "optimizer.lr=null": "positive number",
        "batch.trace=gone.csv": "cannot read the trace",
        "batch.size=100": "does not fit an epoch",
        "batch.size=1": "BatchNorm cannot take",
        "batch.steps=[[4, 1], [8, 1]] batch.trace_end=stop": "no step left",
        "stop=2": "no step left",
        "stop=null": "never end",
    }.items():
        assert message in endless.vbtrain("set", "run", *re.split(r" (?=batch)", change), status=2).stderr
    advance(endless / "run")
    endless.vbtrain("stop", "run")
    assert (
        command.wait(0) and set(sizes(endless / "run")) == {16} and not rows(endless / "run", "change", "events.jsonl")
    )
    assert "vbtrain resume run stop=5" in endless.vbtrain("set", "run", "stop=5", status=2).stderr
    assert "holds no run" in endless.vbtrain("status", ".", status=2).stderr


def test_a_change_outlasts_kills_and_the_first_command_but_not_a_newer_setting(endless):
    endless.write("batchsize\n8\n9\n", "two.csv")
    launch = ["config.yaml", "output=run", "batch={trace: two.csv, micro: 4, trace_end: repeat}", "--resume"]
    endless.vbtrain("run", *launch, "--stop-after", 2)
    run, command = endless / "run", endless.start("resume", "run", "workers=2")
    advance(run)
    step = steer(endless, "batch.adaptive={min: 12, max: 12}", "optimizer.lr=0.002")
    command.workers()[1].kill()
    wait_until(lambda: rows(run, "restart", "events.jsonl"), "the restart")
    advance(run)
    command.kill()
    wait_until(lambda: status(endless)["status"] == "lost", "the workers to die")
    assert "differ" not in endless.vbtrain("run", *launch, "--stop-after", step + 5).stderr
    endless.vbtrain("resume", "run", "--stop-after", step + 7)
    endless.vbtrain("resume", "run", "optimizer.lr=0.01", "--stop-after", step + 9)
    assert sizes(run)[step - 1] in (8, 9) and sizes(run)[step:] == [12] * 9
    assert [round(row["lr"] / 1.5**0.5, 3) for row in rows(run)[step:]] == [0.002] * 7 + [0.01] * 2
    assert len(rows(run, "change", "events.jsonl")) == 1
    endless.vbtrain("audit", "run")


@pytest.mark.slow
def test_steered_three_times_while_nodes_come_and_go_with_a_kill_it_passes_an_audit(endless):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = ["--nodes", "1:3", "--rendezvous", f"127.0.0.1:{server.getsockname()[1]}"]
    run, settings = endless / "run", ["output=run", "batch.per_worker=4", "checkpoint.every=25", "--resume"]
    (endless / "slow").write_text("0.03")

    def batch_becomes(size):
        wait_until(lambda: sizes(run)[-3:] == [size] * 3, f"a batch of {size}")

    first = endless.start("run", "config.yaml", *settings, *meeting)
    batch_becomes(4)
    steer(endless, "optimizer.lr=0.005")
    second = endless.start("run", "config.yaml", *settings, "workers=2", *meeting)
    batch_becomes(12)
    steer(endless, "batch.per_worker=5", "stop=100k samples")
    batch_becomes(15)
    second.kill()
    batch_becomes(5)
    steer(
        endless, "batch.ramp={start: 4, end: 9, over: 100 samples}", f"stop={status(endless)['samples'] + 300} samples"
    )
    first.wait(0)
    assert summary(run)["status"] == "finished" and sizes(run)[-1] == 9
    assert [each["step"] for each in status(endless)["changes"]] == [
        e["step"] for e in rows(run, "change", "events.jsonl")
    ]
    (endless / "slow").unlink()
    assert f"Steps 1 to {summary(run)['steps']} are as logged" in endless.vbtrain("audit", "run").stdout


@pytest.mark.slow
def test_in_a_swarm_one_peers_change_reaches_all_and_newcomers_too(endless):
    settings = ["sync.backend=dht", "batch.per_worker=4"]
    (endless / "slow").write_text("0.03")
    founders = endless.start("run", "config.yaml", "output=run", "workers=2", *settings)
    advance(endless / "run/peers/1")
    step = steer(endless, "batch.per_worker=3", "optimizer.lr=0.002", "data.skip=[[1, 90k]]", run="run/peers/1")
    address = f"sync.peers={(endless / 'run/peer.txt').read_text().strip()}"
    wait_until(lambda: rows(endless / "run", "change", "events.jsonl"), "the first peer to log it")
    newcomers = [
        endless.start("run", "config.yaml", "output=with-old", *settings, address),
        endless.start("run", "run/config.yaml", "output=with-new", "workers=1", address),
    ]
    wait_until(lambda: sizes(endless / "run")[-3:] == [12] * 3, "four members")
    assert status(endless)["workers"] == 4 and sizes(endless / "run")[step - 1 : step + 1] == [8, 6]
    endless.vbtrain("stop", "run")
    founders.wait(0)
    wait_until(lambda: sizes(endless / "with-old")[-2:] == [6] * 2, "the newcomers to go on")
    steer(endless, f"stop={status(endless, 'with-old')['samples'] + 200} samples", run="with-new")
    assert (
        len(
            {
                summary(endless / name)["weights_sha256"]
                for each, name in zip(newcomers, ("with-old", "with-new"), strict=True)
                if each.wait(0)
            }
        )
        == 1
    )
    (endless / "slow").unlink()
    for name in ("run", "with-old", "with-new"):
        endless.vbtrain("audit", name)


def script(group, output, stop_after):
    model = faulty.model()
    with Engine(model, torch.optim.SGD(model.parameters(), 0.01), 16, stop=10**7, group=group) as engine:
        return Trainer(engine, "cross-entropy", faulty.data("train"), output=output, stop_after=stop_after).fit()


def test_a_scripts_run_is_steered_too_and_keeps_the_change_when_it_runs_again(project):
    training = in_thread(lambda: on_ranks(script, 2, project / "run", None))
    advance(project / "run")
    step = steer(project, "batch.size=64", "optimizer.lr=0.001")
    project.vbtrain("stop", "run")
    end = training.result(60)[0]["steps"]
    script(None, project / "run", end + 2)
    assert {(row["batch_size"], row["lr"]) for row in rows(project / "run")[step:]} == {(64, 0.002)}
