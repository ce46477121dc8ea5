"""Nodes come, go, die and freeze, and the survivors go on from memory."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lab.processes import ROOT, last_step, processes_in, rows, summary, wait_until
from tests.support import elastic
from tests.support.elastic import Fleet
from vbtrain.checkpoint.manifest import list_steps

MEDDLING = f"callbacks=[{{name: '{elastic.__file__}:Meddle'}}, {{name: ema, args: {{half_life: 100 samples}}}}]"
SLOW = pytest.mark.slow
FUNCTIONS = ("loss", "model.name", "data.name")


def pids(node):
    return [worker.pid for worker in node.workers()]


def test_survivors_keep_their_processes_and_every_step(project):
    fleet = Fleet(project, MEDDLING, "eval.every=5")
    writer, second = fleet.start(2)
    third = fleet.add("workers=2")
    fleet.trains_on(writer, second, third)
    before = pids(third)
    writer.kill()
    fleet.trains_on(second, third)
    second.kill()
    fleet.trains_on(third)
    assert pids(third) == before and not list_steps(fleet.run / "checkpoints")
    assert [(project / f"built-{pid}").read_text() for pid in before] == [".", "."]
    fleet.finish(third)
    assert (fleet.run / "ema.safetensors").read_bytes() == (project / "unbroken/ema.safetensors").read_bytes()
    assert summary(fleet.run)["restarts"] == summary(fleet.run)["restarts_from_memory"] >= 3


def test_a_frozen_writer_is_replaced_and_joins_again_when_it_wakes(project):
    fleet = Fleet(project, "checkpoint.every=2")
    writer, other = fleet.start(2)
    writer.signal_all(signal.SIGSTOP)
    fleet.trains_on(other)
    writer.signal_all(signal.SIGCONT)
    fleet.trains_on(writer, other)
    fleet.finish(writer, other)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, *(pytest.param(each, marks=SLOW) for each in (signal.SIGKILL, signal.SIGINT))]
)
def test_below_the_minimum_the_rest_save_and_wait(project, number):
    fleet = Fleet(project, nodes="2:4")
    leaver, stayer = fleet.start(2)
    leaver.signal_all(number)
    assert leaver.wait(None).status in (128 + number, -number)
    wait_until(lambda: "Waiting for 2 node(s)" in stayer.stderr.rpartition("Training")[2], "the other to wait")
    assert max(list_steps(fleet.run / "checkpoints")) == rows(fleet.run)[-1]["step"]
    newcomer = fleet.add()
    fleet.trains_on(stayer, newcomer)
    fleet.finish(stayer, newcomer)


def test_odd_newcomers_are_turned_away_and_end_nobody(project):
    fleet = Fleet(project, nodes="2:4")
    members = fleet.start(2)
    edited = project / "other/elastic.py"
    edited.parent.mkdir()
    edited.write_text(open(elastic.__file__).read() + "# edited\n")  # noqa: SIM115
    odd = {
        "the loss of a probe batch is": fleet.add(odd="flipped loss"),
        "a checksum of the training set's labels": fleet.add(odd="flipped data"),
        "the size of the training set is 4000 in the run and 3000 here": fleet.add(odd="fewer rows"),
        "optimizer.lr is 0.01 in the run and 0.02 here": fleet.add("optimizer.lr=0.02"),
        "the optimizer's arguments is {} in the run and {'eps': 0.1} here": fleet.add("optimizer.eps=0.1"),
        "the hash of elastic.py": fleet.add(*(f"{key}={edited}:{key.partition('.')[0]}" for key in FUNCTIONS)),
    }
    for reason, node in odd.items():
        assert "turned this node away" in node.wait(2).stderr and reason in node.stderr
    assert "missing.csv" in fleet.add(odd="no file").wait(None).stderr
    assert all(len(event["nodes"]) == 2 for event in fleet.events("start", "restart"))  # none has got into a group
    assert "a file has gone" in fleet.add(odd="fails").wait(1).stderr
    fleet.trains_on(*members)
    fleet.finish(*members)


@pytest.mark.slow
def test_of_nodes_that_start_together_the_odd_one_is_turned_away(project):
    fleet = Fleet(project, nodes="2:4")
    first = fleet.add()
    wait_until(lambda: "Waiting for 2" in first.stderr, "the eldest")
    odd = fleet.add("optimizer.lr=0.02")
    others = [first, fleet.add()]
    fleet.trains_on(*others)
    assert "optimizer.lr is 0.01 in the run and 0.02 here" in odd.wait(2).stderr
    fleet.finish(*others)


@pytest.mark.slow
def test_a_node_may_join_by_resume_after_a_live_change(project):
    fleet = Fleet(project, "exact=false")
    (first,) = fleet.start(1)
    project.vbtrain("set", "run", "optimizer.lr=0.003", "batch.size=12")
    resumed = project.start("resume", "run", *fleet.meeting)
    fleet.trains_on(first, resumed)
    first.kill()
    launched = fleet.add()
    fleet.trains_on(resumed, launched)
    assert rows(fleet.run)[-1]["batch_size"] == 12 and len(fleet.events("change")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["1:2", "2:2"])
def test_an_error_on_every_node_ends_the_run_with_its_last_step_saved(project, nodes):
    fleet = Fleet(project, nodes=nodes)
    members = fleet.start(2)
    (project / "all-fail").touch()
    for node in members:
        assert "a file has gone" in node.wait(1).stderr
    assert summary(fleet.run)["status"] == "failed"
    assert max(list_steps(fleet.run / "checkpoints")) == last_step(fleet.run)


@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=SLOW)])
def test_a_slow_node_is_named_and_gets_less(project, exact):
    fleet = Fleet(project, f"exact={exact}")
    fast, slow = fleet.add(), fleet.add(odd="slow")
    fleet.trains_on(fast, slow)
    wait_until(lambda: any(event["name"].endswith(f":{slow.pid}") for event in fleet.events("straggler")), "its name")

    def speeds():
        listed = json.loads(project.vbtrain("status", "run", "--json").stdout).get("nodes", [])
        return {int(node["name"].rpartition(":")[2]): node for node in listed if node["samples_per_second"]}

    wait_until(lambda: speeds().get(slow.pid, {}).get("straggler"), "the status to show it")
    assert f":{slow.pid}" in project.vbtrain("status", "run").stdout
    if exact:
        fleet.finish(fast, slow)


@pytest.mark.slow
def test_the_node_at_the_meeting_address_may_be_lost_and_come_back(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        fleet = Fleet(project, meeting=f"127.0.0.1:{server.getsockname()[1]}")
    (host,) = fleet.start(1)
    other = fleet.add()
    fleet.trains_on(host, other)
    host.kill()
    fleet.trains_on(other)
    again = fleet.add()
    fleet.trains_on(other, again)
    fleet.finish(other, again)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "workers", "nodes"),
    [
        (["model.shards=2"], 2, 2),
        (["optimizer.shards=2"], 1, 4),
        (["optimizer.shards=2", "sync.overlap=false"], 2, 2),
        ([f"data.name={elastic.__file__}:stream", "data.loaders=1"], 1, 2),
    ],
    ids=["sharded model", "shards across nodes", "shards within nodes", "stream"],
)
def test_one_whole_copy_is_enough(project, settings, workers, nodes):
    fleet = Fleet(project, *settings)
    first, *others = fleet.start(nodes, f"workers={workers}")
    fleet.kill_during_passes(first)
    wait_until(lambda: first.pid not in fleet.members(), "the others to go on")
    others.append(fleet.add(f"workers={workers}"))
    fleet.trains_on(*others)
    fleet.finish(*others)


@pytest.mark.slow
def test_without_a_whole_copy_the_run_goes_back_to_its_checkpoint(project):
    fleet = Fleet(project, "optimizer.shards=all", "checkpoint.every=4")
    first, second = fleet.start(2)
    first.kill()
    fleet.trains_on(second)
    assert "from the last checkpoint" in second.stderr
    fleet.finish(second, lost_nothing=False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sync.backend=gossip", "sync.diloco={replicas: 2, every: 4, after: 4}"])
def test_gossip_and_diloco_save_for_a_newcomer_and_go_back_after_a_loss(project, backend):
    fleet = Fleet(project, backend, "exact=false", "checkpoint.every=8")
    (first,) = fleet.start(1)
    second = fleet.add()
    fleet.trains_on(first, second)
    assert [event["redone_steps"] for event in fleet.events("restart")] == [0]
    first.kill()
    fleet.trains_on(second, steps=10)
    project.vbtrain("stop", "run")
    second.wait(0)
    assert [row["step"] for row in rows(fleet.run)] == list(range(1, summary(fleet.run)["steps"] + 1))


@pytest.mark.parametrize(
    "settings",
    [["optimizer.shards=1"], pytest.param(["model.shards=2", "workers=4"], marks=SLOW)],
    ids=["copies", "two groups of shards"],
)
def test_on_one_host_any_number_of_workers_is_lost_and_no_step(project, settings):
    fleet = Fleet(project, "restarts=1")
    launcher = project.start("run", "config.yaml", "output=run", "workers=2", *fleet.settings, *settings)
    for lost in range(7 if len(settings) == 1 else 2):
        wait_until(lambda lost=lost: len(fleet.events("start", "restart")) == lost + 1, "a new group")
        wait_until(lambda: last_step(fleet.run) > fleet.events("start", "restart")[-1]["step"] + 1, "steps")
        launcher.workers()[0].kill()
    wait_until(lambda: len(fleet.events("restart")) == lost + 1, "the last group")
    fleet.finish(launcher)


def test_when_no_restart_is_left_the_survivors_save(project):
    fleet = Fleet(project)
    launcher = project.start("run", "config.yaml", "output=run", "workers=2", "optimizer.shards=1", "restarts=0")
    wait_until(lambda: last_step(fleet.run) > 3, "steps")
    launcher.workers()[0].kill()
    assert "Worker 0 was killed" in launcher.wait(1).stderr
    assert max(list_steps(fleet.run / "checkpoints")) == rows(fleet.run)[-1]["step"]
    project.vbtrain("resume", "run", "--stop-after", rows(fleet.run)[-1]["step"] + 2)


@pytest.mark.slow
def test_a_stream_ends_after_the_same_samples_although_a_node_came_and_went(project):
    fleet = Fleet(project, f"data.name={elastic.__file__}:stream", "data.args.passes=3", "log.tensorboard=true")
    (first,) = fleet.start(1)
    second = fleet.add()
    fleet.trains_on(first, second)
    first.kill()
    fleet.trains_on(second)
    (project / "slow").unlink()
    second.wait(0)
    project.run("unbroken", *fleet.settings)
    assert summary(fleet.run)["weights_sha256"] == summary(project / "unbroken")["weights_sha256"]
    tracked = EventAccumulator(str(fleet.run / "tensorboard"), {"scalars": 0}).Reload().Scalars("train/loss")
    assert {event.step for event in tracked} == set(range(1, 501))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGUSR1 to torchrun", "first worker killed"])
def test_under_torchrun_no_step_is_lost(project, fault):
    fleet = Fleet(project)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "vbtrain", "run", "config.yaml", "output=run", "optimizer.shards=1"]
    with subprocess.Popen(
        [*launch, *command], cwd=project.path, env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/scripts"}
    ) as torchrun:
        try:
            wait_until(lambda: last_step(fleet.run) > 3, "steps")
            workers = psutil.Process(torchrun.pid).children()
            if fault == "SIGUSR1 to torchrun":
                torchrun.send_signal(signal.SIGUSR1)
            else:
                next(worker for worker in workers if worker.environ().get("RANK") == "0").kill()
            wait_until(lambda: not processes_in(project.path), "every process to end")
        finally:
            torchrun.kill()
    assert max(list_steps(fleet.run / "checkpoints")) == rows(fleet.run)[-1]["step"]


@pytest.mark.slow
def test_a_swarm_turns_away_a_peer_with_another_loss(project):
    project.write(elastic.CONFIG)
    founder = project.start("run", "config.yaml", "output=run", "sync.backend=dht")
    wait_until(lambda: last_step(project / "run") > 3, "steps")
    joining = ["sync.backend=dht", f"sync.peers={(project / 'run/peer.txt').read_text().strip()}"]
    assert "the loss of a probe batch" in project.run("odd", *joining, env={"ODD": "flipped loss"}, status=2).stderr
    assert founder.status is None


@pytest.mark.slow
def test_a_node_that_wakes_after_the_run_was_stopped_leaves_it_alone(project):
    fleet = Fleet(project)
    sleeper, other = fleet.start(2)
    sleeper.signal_all(signal.SIGSTOP)
    fleet.trains_on(other)
    project.vbtrain("stop", "run")
    other.wait(0)
    before = {path: path.read_bytes() for path in fleet.run.rglob("[!.]*.*") if path.is_file()}
    sleeper.signal_all(signal.SIGCONT)
    assert "ended the run without this one" in sleeper.wait(0).stderr
    assert {path: path.read_bytes() for path in fleet.run.rglob("[!.]*.*") if path.is_file()} == before


@pytest.mark.slow
def test_the_error_of_a_node_that_was_replaced_ends_nobody_later(project):
    fleet = Fleet(project, nodes="2:2")
    stayer, failing = fleet.start(2)
    fleet.trains_on(stayer, failing, steps=12)
    spare = fleet.add()
    wait_until(lambda: "as a spare" in spare.stderr, "the spare")
    (project / f"fail-{failing.pid}").touch()
    failing.wait(1)
    fleet.trains_on(stayer, spare)
    wait_until(lambda: "a file has gone" in stayer.stderr, "the report of the error")
    spare.kill()
    wait_until(lambda: "Waiting for 2" in stayer.stderr.rpartition("Training")[2], "the other to wait")
    assert stayer.status is None
