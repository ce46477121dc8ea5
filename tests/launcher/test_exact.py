"""One hash on any workers and through any history."""

import os
import socket
import subprocess
import sys

import pytest

from lab import chaos, workload
from lab.processes import ROOT, last_step, rows, summary, wait_until
from tests.support import faulty


def hash_of(run):
    return summary(run)["weights_sha256"]


def timeless(run):
    return [
        {key: value for key, value in row.items() if key != "seconds"}
        for kind in ("train", "eval")
        for row in rows(run, kind)
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_any_workers_loaders_and_resumes_give_one_hash_and_one_log(hard):
    for workers in (1, 2, 3, 4):
        hard.run(workers, f"workers={workers}", f"data.loaders={workers - 2 if workers > 2 else 0}")
    hard.run("resumed", "workers=3", "--stop-after", 4)
    assert summary(hard / "resumed")["status"] == "stopped"
    hard.vbtrain("resume", "resumed", "workers=1", "--stop-after", 9)
    assert "differ" not in hard.vbtrain("resume", "resumed", "workers=2").stderr
    assert len({hash_of(hard / name) for name in ("1", "2", "3", "4", "resumed")}) == 1
    assert timeless(hard / "1") == timeless(hard / "4") == timeless(hard / "resumed")


def test_without_exact_the_workers_matter_but_a_resume_does_not(hard):
    for workers in (1, 3):
        hard.run(workers, f"workers={workers}", "exact=false")
    hard.run("resumed", "workers=3", "exact=false", "--stop-after", 7)
    hard.vbtrain("resume", "resumed")
    assert hash_of(hard / "1") != hash_of(hard / "3") == hash_of(hard / "resumed")


def test_a_resume_says_what_the_bits_depend_on(hard):
    hard.run("run", "--stop-after", 2)
    message = hard.vbtrain("resume", "run", "threads=2", "batch.micro=3").stderr
    assert "threads is 1 in the checkpoint and 2 now" in message and "micro is 4" in message


def test_an_adaptive_run_is_exact_and_its_trace_replays(hard):
    adaptive = ["batch.adaptive={min: 8, max: 64}", "stop=500 samples", "lr.warmup=50 samples"]
    hard.run("adaptive", *adaptive, "workers=2", "--stop-after", 15)
    hard.vbtrain("resume", "adaptive", "workers=3", "data.loaders=1")
    hard.run("unbroken", *adaptive)
    hard.run("replay", "batch.trace=adaptive/trace.csv", *adaptive[1:])
    assert hash_of(hard / "adaptive") == hash_of(hard / "unbroken") == hash_of(hard / "replay")
    assert len({row["batch_size"] for row in rows(hard / "adaptive")}) > 2
    hard.run("goodput", *adaptive, "batch.adaptive.goal=goodput", "workers=2")
    assert all(8 <= row["batch_size"] <= 64 for row in rows(hard / "goodput"))


def torchrun_nodes(folder, *program, env=None):
    port = free_port()
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--monitor-interval=0.1",
    ]
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={rank}", f"--nproc-per-node={size}", *program],
            cwd=folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, size in enumerate((2, 1))
    ]
    try:
        output = "".join(node.communicate(timeout=250)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    return output


@pytest.mark.slow
def test_every_rule_on_two_torchrun_nodes_of_unequal_size(project):
    assert torchrun_nodes(project.path, ROOT / "tests/support/oracle.py").count("every rule matches") == 3


@pytest.mark.slow
def test_the_command_line_under_torchrun_with_a_crash_on_one_node(project):
    """Each agent counts only its own restarts."""
    project.write(faulty.CONFIG | {"exact": True, "batch": {"size": 24, "micro": 8}})
    program = ["--max-restarts=3", "-m", "vbtrain", "run", "config.yaml", "output=nodes"]
    assert (
        torchrun_nodes(project.path, *program, env={"FAULT": "killed:rank2:7", "PYTHONPATH": str(ROOT)}).count(
            "finished"
        )
        == 1
    )
    project.run("alone")
    assert hash_of(project / "nodes") == hash_of(project / "alone")
    assert (summary(project / "nodes")["workers"], summary(project / "nodes")["restarts"]) == (3, 1)


def test_nodes_that_share_no_folder_are_refused(hard):
    meeting = ["--nodes", 2, "--rendezvous", f"127.0.0.1:{free_port()}"]
    for node in [hard.start("run", "config.yaml", f"output={name}", *meeting) for name in "ab"]:
        assert "do not share" in node.wait(2).stderr
    assert not (hard / "a").exists() and not (hard / "b").exists()


@pytest.mark.slow
def test_one_node_is_cut_off_and_another_added(project, namespaces):
    project.write(workload.config(400))
    project.run("alone", "checkpoint.every=1000")
    (project / "slow").write_text("0.05")
    run = project / "nodes"
    with namespaces(4) as network:

        def node(host):
            meeting = ["--nodes", "2:3", "--rendezvous", f"{network.address(0)}:29400", f"workers={1 + (host == 1)}"]
            return project.start("run", "config.yaml", "output=nodes", *meeting, namespace=network.names[host])

        def training_with(workers):
            events = [row for kind in ("start", "restart") for row in rows(run, kind, "events.jsonl")]
            return events and events[-1]["workers"] == workers and last_step(run) > events[-1]["step"] + 4

        nodes = [node(host) for host in range(3)]
        wait_until(lambda: training_with(4), "three nodes")
        network.cut_off(2)
        wait_until(lambda: training_with(3), "the other two to go on")
        nodes.append(node(3))
        wait_until(lambda: training_with(4), "the new node")
        (project / "slow").write_text("0")
        assert [each.wait(None).status for each in nodes] == [0, 0, 0, 0]  # the one that was cut off sees the summary
    assert hash_of(run) == hash_of(project / "alone")
    assert [row["step"] for row in rows(run)] == list(range(1, 401))


@pytest.mark.slow
def test_chaos(tmp_path):
    assert chaos.strike_launch(tmp_path, 16, seed=1).total() == 16


@pytest.mark.slow
def test_chaos_among_nodes(tmp_path):
    assert chaos.churn_nodes(tmp_path, 3, seed=2).total() == 3


@pytest.mark.parametrize("exact", [True, False])
def test_verify(hard, exact):
    output = hard.vbtrain("verify", "config.yaml", f"exact={exact}", "--steps", 4).stdout
    assert "3 workers to step 2, then 2" in output and ("same bits" in output) == exact
