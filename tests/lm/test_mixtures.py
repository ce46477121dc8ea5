"""Mixtures of documents whose weights change, from the command line."""

import json
import re
import subprocess

import pytest

from lab.processes import ROOT, last_step, summary, wait_until
from lab.release.compare import Version, has_commit
from vbtrain.run.show import describe_step

TASK = """
import json, os, time, torch

def model():
    return torch.nn.Embedding(300, 1)

def loss(model, batch):
    time.sleep(0.03 * os.path.exists("slow"))
    return model(batch["input_ids"]).square().sum(), int((batch["targets"] >= 0).sum())

import vbtrain

class Record(vbtrain.Callback):
    def on_start(self, trainer):
        def hook(model, inputs):
            if model.training:
                with open(f"seen-{os.getpid()}.jsonl", "a") as file:
                    file.write(json.dumps([trainer.engine.step + 1, inputs[0].tolist()]) + "\\n")
        trainer.engine.model.register_forward_pre_hook(hook)
"""
SOURCES = [{"path": "a.jsonl", "weight": 0.8}, {"path": "b.jsonl", "weight": 0.2}]
ARGUMENTS = {"sources": SOURCES, "tokenizer": "bytes", "val_fraction": 0, "cache": "tokens"}
CONFIG = {"model": "task.py:model", "loss": "task.py:loss", "callbacks": [{"name": "task.py:Record"}], "exact": True}
CONFIG |= {"data": {"name": "documents", "args": ARGUMENTS}, "batch": 20, "stop": 100, "optimizer": {"lr": 1e-3}}
SWAPPED = ["data.args.sources.0.weight=0.2", "data.args.sources.1.weight=0.8"]


@pytest.fixture
def mixed(project):
    for name in "abc":
        project.write("".join(json.dumps({"text": f"{name}{row:04}"}) + "\n" for row in range(2000)), f"{name}.jsonl")
    project.write(TASK, "task.py")
    project.write(CONFIG)
    return project


def text_of(ids):
    return "".join(chr(each + 33) for each in ids if each < 94)  # the byte tokenizer begins at "!"


def take_seen(project):
    """Return the texts of each step, and forget them."""
    steps = {}
    for path in project.path.glob("seen-*.jsonl"):
        for step, inputs in map(json.loads, path.read_text().splitlines()):
            steps.setdefault(step, set()).update(map(text_of, inputs))
        path.unlink()
    return steps


def shown(path, step, *overrides):
    return {text_of(each["input_ids"]) for each in describe_step(path, overrides, step, trust_code=True)}


@pytest.mark.slow
def test_swapping_the_weights_at_step_30_repeats_and_skips_nothing(mixed):
    mixed.run("run", "data.shuffle=false", "--stop-after", 30)
    mixed.vbtrain("resume", "run", *SWAPPED, "workers=2", "data.loaders=1")
    seen = take_seen(mixed)
    for name in "ab":
        texts = [text for step in range(1, 101) for text in sorted(seen[step]) if text[0] == name]
        assert texts == [f"{name}{row:04}" for row in range(len(texts))]
    assert sum(text[0] == "a" for step in range(51, 101) for text in seen[step]) == 200
    assert all(shown(mixed / "run", step) == seen[step] for step in (30, 31, 100))

    schedule = ["data.args.sources.0.weight=[[0, 0.8], [30, 0.2]]", "data.args.sources.1.weight=[[0, 0.2], [30, 0.8]]"]
    assert all(shown(mixed / "config.yaml", step, "data.shuffle=false", *schedule) == seen[step] for step in (30, 31))
    mixed.run("scheduled", "data.shuffle=false", *schedule)
    assert summary(mixed / "scheduled")["weights_sha256"] == summary(mixed / "run")["weights_sha256"]
    mixed.vbtrain("audit", "run")


@pytest.mark.slow
def test_a_live_weight_survives_a_kill_and_a_source_can_be_added(mixed):
    mixed.write(CONFIG | {"stop": 10_000, "batch": {"size": "50 tokens", "micro": "30 tokens"}})
    mixed.write("", "slow")
    run, command = mixed / "run", mixed.start("run", "config.yaml", "output=run", "data.loaders=1")
    wait_until(lambda: last_step(run) >= 2, "step 2")
    for change, message in {
        "data.args.sources.2.weight=1": "numbered from 0 to 1",
        "data.args.sources.1.weight=1e9": "under 1/1000",
        "data.args.sources.1.weight=much": "a number from 0 up",
        "data.args.sources.1.path=c.jsonl": "cannot change in a live run",
    }.items():
        assert message in mixed.vbtrain("set", "run", change, status=2).stderr
    step = int(re.search(r"after step (\d+)\.", mixed.vbtrain("set", "run", "data.args.sources.0.weight=0").stdout)[1])
    wait_until(lambda: last_step(run) >= step + 2, "two more steps")
    command.kill()
    (mixed / "slow").unlink()
    end = last_step(run) + 3
    said = mixed.run("run", "--resume", "--stop-after", end).stderr
    assert "still hold: data.args.sources.0.weight=0" in said and "differ" not in said
    mixed.vbtrain("resume", "run", "data.args.sources.2={path: c.jsonl}", "--stop-after", end + 3)
    seen = take_seen(mixed)
    assert len(set().union(*seen.values())) == sum(map(len, seen.values()))
    assert {text[0] for number in range(step + 1, end + 1) for text in seen[number]} == {"b"}
    assert {text[0] for number in range(end + 1, end + 4) for text in seen[number]} == {"b", "c"}
    assert all(shown(run, number) == seen[number] for number in (step, step + 1, end + 3))
    mixed.vbtrain("audit", "run")


@pytest.mark.slow
def test_a_mixture_of_the_first_release_keeps_its_bits_and_can_be_changed(mixed):
    if not has_commit("48553dd"):
        pytest.skip("needs the git history")
    (tree := mixed / "release").mkdir()
    archive = subprocess.run(["git", "archive", "48553dd", "vbtrain"], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    with Version(tree, mixed.path) as released:
        released.run("vbtrain", "run", "config.yaml", "output=whole")
        take_seen(mixed)
        released.run("vbtrain", "run", "config.yaml", "output=run", "--stop-after", 30)
    before = set().union(*take_seen(mixed).values())
    mixed.vbtrain("resume", "run", "output=changed", *SWAPPED, "--trust-code")
    assert len(before.union(*take_seen(mixed).values())) == 2000
    assert "content" not in mixed.vbtrain("resume", "run", "--trust-code").stderr
    assert summary(mixed / "run")["weights_sha256"] == summary(mixed / "whole")["weights_sha256"]
    mixed.vbtrain("audit", "changed", "--trust-code")
