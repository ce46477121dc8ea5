"""A user's task for elastic nodes, and a fleet of them. The variable ODD makes one node differ from the others."""

import os
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import vbtrain
from lab.processes import last_step, rows, summary, wait_until

CONFIG = {
    "exact": True,
    "loss": f"{__file__}:loss",
    "model": {"name": f"{__file__}:model"},
    "data": {"name": f"{__file__}:data"},
    "stop": 100_000,
    "batch": {"size": 24, "micro": 2},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "checkpoint": {"every": "1 hour"},
    "eval": {"every": "1 hour"},
}


def _odd():
    return os.environ.get("ODD")


def data(split):
    if _odd() == "no file":
        Path("missing.csv").read_text()
    inputs = torch.randn(4000, 4, generator=torch.Generator().manual_seed(len(split)))
    labels = (inputs[:, 0] > 0).long()
    size = 32 if split == "val" else 3000 if _odd() == "fewer rows" else 4000
    return torch.utils.data.TensorDataset(inputs[:size], (1 - labels if _odd() == "flipped data" else labels)[:size])


def stream(split, passes=1000):
    return data(split) if split == "val" else (sample for _ in range(passes) for sample in data(split))


def model():
    with open(f"built-{os.getpid()}", "a") as file:
        file.write(".")
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 2))


def loss(model, batch):
    inputs, targets = batch
    if model.training and torch.is_grad_enabled():
        with suppress(OSError):
            time.sleep(float(Path("slow").read_text()) * (8 if _odd() == "slow" else 1))
        while os.path.exists("hold"):
            Path("held").touch()
            time.sleep(0.02)
        if _odd() == "fails" or any(map(os.path.exists, ("all-fail", f"fail-{os.getppid()}"))):
            raise OSError("a file has gone")
    targets = 1 - targets if _odd() == "flipped loss" else targets
    return nn.functional.cross_entropy(model(inputs), targets, reduction="sum"), len(targets)


class Meddle(vbtrain.Callback):
    """Changes the model when it starts, as users' callbacks do, and has a state."""

    def __init__(self):
        self.steps = 0

    def on_start(self, trainer):
        trainer.engine.model[2].register_forward_hook(lambda module, inputs, output: output * 0.5)

    def on_step_end(self, trainer, report):
        self.steps += 1
        trainer.engine.model[0].weight.requires_grad_(self.steps % 4 != 3)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Fleet:
    """The nodes of one run, which goes on until `finish`."""

    def __init__(self, project, *settings, nodes="1:4", meeting="./meet"):
        project.write(CONFIG)
        (project / "slow").write_text("0.004")
        self.project = project
        self.run = project / "run"
        self.settings = settings
        self.meeting = ["--nodes", nodes, "--rendezvous", meeting]

    def add(self, *settings, odd=None, **how):
        arguments = ["run", "config.yaml", "output=run", "--resume", *self.settings, *settings, *self.meeting]
        return self.project.start(*arguments, env={"ODD": odd} if odd else None, **how)

    def start(self, count, *settings):
        nodes = [self.add(*settings) for _ in range(count)]
        self.trains_on(*nodes)
        return sorted(nodes, key=lambda node: self.members().index(node.pid))

    def events(self, *kinds):
        return rows(self.run, kinds, "events.jsonl")

    def members(self):
        latest = self.events("start", "resume", "restart")[-1:]
        return [int(name.rpartition(":")[2]) for event in latest for name in event["nodes"]]

    def trains_on(self, *nodes, steps=3):
        """Wait until exactly these nodes have taken some steps together."""

        def is_group():
            assert all(node.status is None for node in nodes), [node.stderr for node in nodes]
            return sorted(self.members()) == sorted(node.pid for node in nodes)

        wait_until(is_group, "the group to form")
        first = max(last_step(self.run), self.events("start", "resume", "restart")[-1]["step"])
        wait_until(lambda: is_group() and last_step(self.run) >= first + steps, "steps")

    def kill_during_passes(self, node):
        """A loss while a step is being applied can leave no whole copy, if a group of shards spans nodes."""
        (self.project / "hold").touch()
        wait_until((self.project / "held").exists, "a pass")
        time.sleep(0.5)  # for the others to finish the step before
        node.kill()
        (self.project / "hold").unlink()

    def finish(self, *nodes, lost_nothing=True):
        """Stop the run, and compare it with one that nothing has disturbed."""
        self.project.vbtrain("stop", "run")
        for node in nodes:
            assert "Traceback" not in node.wait(0).stderr
        (self.project / "slow").unlink()
        steps = summary(self.run)["steps"]
        assert [row["step"] for row in rows(self.run)] == list(range(1, steps + 1))
        assert not lost_nothing or not any(event["redone_steps"] for event in self.events("restart"))
        alone = [setting for setting in self.settings if "shards" not in setting]
        self.project.run("unbroken", *alone, "--stop-after", steps)
        assert summary(self.run)["weights_sha256"] == summary(self.project / "unbroken")["weights_sha256"]
