"""A sharded model, and the loss of a node, on NCCL."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lab.processes import last_step, rows, summary, wait_until

pytestmark = pytest.mark.gpu
ALONE = """
from tests.params.test_fsdp_gather import in_16_bits
from vbtrain.comm.group import find_group
print("Fingerprint:", in_16_bits(find_group(), "bf16", "cuda")[1])
"""


def test_a_sharded_model_waits_little_sends_16_bits_and_has_the_bits_of_one_worker(python):
    said = python(Path(__file__).with_name("sharded_programs.py"), nccl=True)
    found = json.loads(re.search("Found: (.*)", said)[1])
    assert f"Fingerprint: {found['fingerprint']}\n" in python("-c", ALONE)
    assert found["attempts"][-1][1] < 0.85 * found["attempts"][0][1]
    assert found["waits"] == 2 and found["exact waits"] == 3


def test_a_node_survives_the_kill_of_its_nccl_peer(hard, gpu_environment, python, train):
    settings = ["stop=100000", "workers=1", "optimizer.shards=all"]
    command = [sys.executable, "-m", "vbtrain", "run", "config.yaml", "output=run", "--resume", *settings]
    command += ["--nodes", "1:2", "--rendezvous", "./meet"]
    env = gpu_environment | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    def trains_on(nodes):
        def has_taken_steps():
            assert all(node.poll() is None for node in nodes), (hard / "log").read_text()
            groups = rows(hard / "run", ("start", "resume", "restart"), "events.jsonl")
            return (
                groups and len(groups[-1]["nodes"]) == len(nodes) and last_step(hard / "run") > groups[-1]["step"] + 2
            )

        wait_until(has_taken_steps, f"steps on {len(nodes)} node(s)")

    with (hard / "log").open("a") as log:
        how = {"cwd": hard.path, "stdout": log, "stderr": log}
        nodes = [subprocess.Popen(command, env=env | {"NCCL_HOSTID": name}, **how) for name in ("a", "b")]
    try:
        trains_on(nodes)
        nodes[0].kill()
        trains_on(nodes[1:])
        hard.vbtrain("stop", "run")
        assert nodes[1].wait(100) == 0 and "share 1 GPU" not in (hard / "log").read_text()
    finally:
        for node in nodes:
            node.kill()
            node.wait(30)
    train("unbroken", *settings, "--stop-after", summary(hard / "run")["steps"])
    assert summary(hard / "run")["weights_sha256"] == summary(hard / "unbroken")["weights_sha256"]
