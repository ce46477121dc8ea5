"""The callback `rollback` on the command line, with real workers and kills."""

import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest

from lab.processes import ROOT, last_step, rows, summary, wait_until

CONTEXT = 32
BATCH = 24
POISONED = range(100, 108)  # steps, counted from 0

GPT = {
    "exact": True,
    "stop": "120 steps",
    "model": {"name": "gpt", "args": {"layers": 1, "width": 32, "heads": 2}},
    "data": {"name": "text", "shuffle": False, "args": {"path": "poisoned.txt", "context": CONTEXT}},
    "batch": {"size": BATCH, "micro": 8},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "lr": {"schedule": "cosine", "warmup": "10 steps", "floor": 0.1},
    "checkpoint": {"every": "7 steps"},
    "callbacks": [{"name": "rollback", "args": {"steps": 20}}],
}
ROLLBACK = "{name: rollback, args: {steps: 20}}"

HOOKS = """
import os, signal, time
import torch, vbtrain

class KillOnce(vbtrain.Callback):
    '''Kills the last worker at each of these counts of steps since the workers began.'''

    def __init__(self, counts):
        self.counts, self.count = counts, 0

    def on_step_end(self, trainer, report):
        self.count += 1
        kills = len([name for name in os.listdir() if name.startswith("killed")])
        if trainer.engine.rank == trainer.engine.workers - 1 and self.counts[kills:kills + 1] == [self.count]:
            open(f"killed-{kills}", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

class FlipBit(vbtrain.Callback):
    '''Flips one bit of one logit on worker 1, the first time that step 60 is taken.'''

    armed = done = False

    def on_start(self, trainer):
        def flip(_, __, logits):
            if self.armed:
                flipped = logits.detach().clone()
                flat = flipped.view(-1)
                flat.view(torch.int32)[int(((flat > 2) & (flat < 100)).nonzero()[0])] ^= 1 << 27
                return logits + (flipped - logits).detach()

        trainer.engine.model.register_forward_hook(flip)

    def on_step_start(self, trainer, step):
        self.armed = step.number == 60 and trainer.engine.rank == 1 and not self.done

    def on_step_end(self, trainer, report):
        self.done |= report["step"] == 60

class Hold(vbtrain.Callback):
    '''Slows a lone worker from step 90 on, so that a second node comes just before the spike.'''

    def on_step_end(self, trainer, report):
        if trainer.engine.workers == 1 and report["step"] > 90:
            time.sleep(3)
"""


@pytest.fixture
def gpt(project):
    """A project with shuffled pieces of Python's source, and a copy in which some steps have one rare byte."""
    text = np.frombuffer(b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py"))), "u1")
    pieces = np.random.default_rng(0).permutation(text[: len(text) // CONTEXT * CONTEXT].reshape(-1, CONTEXT))[:40_000]
    pieces.tofile(project / "clean.txt")
    pieces[POISONED.start * BATCH : POISONED.stop * BATCH] = 200
    pieces.tofile(project / "poisoned.txt")
    project.write(GPT)
    project.write(HOOKS, "hooks.py")
    return project


def decisions(run):
    return rows(run, "rollback", "events.jsonl")


@pytest.mark.slow
def test_a_poisoned_gpt_ends_as_the_clean_one_with_one_hash_on_any_workers_and_over_kills(gpt):
    gpt.run("clean", "data.args.path=clean.txt")
    gpt.run("unprotected", "callbacks=[]")
    assert "cause is the data" in gpt.run("one").stderr
    clean, unprotected, one = (summary(gpt / name) for name in ("clean", "unprotected", "one"))
    print([each["val_loss"] for each in (clean, unprotected, one)], decisions(gpt / "one"))
    assert abs(one["val_loss"] / clean["val_loss"] - 1) < 0.01 < unprotected["val_loss"] / clean["val_loss"] - 1
    start, end = decisions(gpt / "one")[-1]["skip"]
    assert start <= POISONED.start * BATCH and end >= POISONED.stop * BATCH and not decisions(gpt / "clean")

    # The first kill comes just before the spike and loses the snapshots. The second comes in the replay.
    kills = "{name: hooks.py:KillOnce, args: {counts: [100, 15]}}"
    gpt.run("three", "workers=3", f"callbacks=[{ROLLBACK}, {kills}]")
    assert (summary(gpt / "three")["weights_sha256"], summary(gpt / "three")["restarts"]) == (one["weights_sha256"], 2)
    assert decisions(gpt / "three") == decisions(gpt / "one")
    assert "Steps 1 to 120 are as logged" in gpt.vbtrain("audit", "one").stdout.replace("\n", " ")
    assert "to 120 are as logged" in gpt.vbtrain("audit", "three", "--steps", "95:").stdout
    gpt.vbtrain("report", "three", "-o", "report.html")
    assert f"[{start}, {end}] are skipped" in (gpt / "report.html").read_text()

    hooked = f"callbacks=[{ROLLBACK}, {{name: hooks.py:FlipBit}}]"
    assert "faulty hardware: worker 1 on" in gpt.run("flip", "data.args.path=clean.txt", "workers=3", hooked).stderr
    assert summary(gpt / "flip")["weights_sha256"] == clean["weights_sha256"]
    assert [each["cause"] for each in decisions(gpt / "flip")] == ["hardware"]


@pytest.mark.slow
def test_a_node_that_joins_just_before_a_spike_changes_no_decision(gpt):
    gpt.run("alone")
    command = ["run", "config.yaml", "output=nodes", f"callbacks=[{ROLLBACK}, {{name: hooks.py:Hold}}]"]
    first = gpt.start(*command, "--resume", "--nodes", "1:2", "--rendezvous", "./meet")
    wait_until(lambda: last_step(gpt / "nodes") >= 90, "the first node to be held")
    gpt.start(*command, "--resume", "--nodes", "1:2", "--rendezvous", "./meet").wait()
    first.wait()
    assert summary(gpt / "nodes")["workers"] == 2 and decisions(gpt / "nodes") == decisions(gpt / "alone")
    assert summary(gpt / "nodes")["weights_sha256"] == summary(gpt / "alone")["weights_sha256"]


@pytest.mark.slow
def test_fresh_nodes_go_back_to_a_checkpoint_in_their_bucket(gpt, bucket):
    gpt.run("alone")
    gpt.run(f"{bucket}/run", "--stop-after", 99, env={"XDG_CACHE_HOME": str(gpt / "first")})
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = ["--nodes", 2, "--rendezvous", f"127.0.0.1:{server.getsockname()[1]}"]
    disks = [{"XDG_CACHE_HOME": str(gpt / name)} for name in "ab"]
    for node in [gpt.start("resume", f"{bucket}/run", *meeting, env=disk) for disk in disks]:
        node.wait()
    result = json.loads((bucket / "run/summary.json").get()[0])
    assert result["rollbacks"] and result["weights_sha256"] == summary(gpt / "alone")["weights_sha256"]


@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(path.name, marks=() if path.stem == "spiky" else pytest.mark.slow)
        for path in sorted((ROOT / "traces").glob("*.csv"))
    ],
)
def test_no_shipped_trace_causes_a_rollback(project, trace):
    overrides = [f"batch.trace={ROOT}/traces/{trace}", "model.name=mlp", "exact=false", "batch.micro=512", "workers=1"]
    project.vbtrain("run", ROOT / "configs/digits.yaml", "output=run", "callbacks=[{name: rollback}]", *overrides)
    assert summary(project / "run")["rollbacks"] == 0


@pytest.mark.parametrize("backend", ["gossip", "dht"])
def test_backends_that_cannot_go_back_are_refused_up_front(project, backend):
    project.write({"model": "mlp", "data": "digits", "batch": 8, "stop": 5, "callbacks": [{"name": "rollback"}]})
    assert "`rollback` needs" in project.run("run", f"sync.backend={backend}", status=2).stderr
    assert not (project / "run").exists()
