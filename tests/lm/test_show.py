"""`vbtrain show`, against what a run's loss really receives."""

import json

import pytest

from vbtrain import InputError
from vbtrain.run.show import describe_step

TASK = """
import json, os, torch

def data(split):
    return [(torch.tensor([float(n), 0.0]), n % 2) for n in range(23)] if split == "train" else None

class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([float(index), torch.rand(()).item()]), index % 2

def noisy(split):
    return Noisy() if split == "train" else None

def streams(split, rank, workers):
    if split == "train":
        return ((torch.tensor([100.0 * rank + n, 0.0]), 0) for n in range(4 if rank else 20))

def model():
    return torch.nn.Linear(2, 2)

def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])

import vbtrain

class Record(vbtrain.Callback):
    def on_start(self, trainer):
        def hook(_, inputs):
            with open(f"seen-{os.getpid()}.jsonl", "a") as file:
                file.write(json.dumps([trainer.engine.step + 1, inputs[0].tolist()]) + "\\n")
        trainer.engine.model.register_forward_pre_hook(hook)
"""
OWN = {"model": "task.py:model", "loss": "task.py:loss", "callbacks": [{"name": "task.py:Record"}], "batch": 5}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
TEMPLATE += "{{ '<assistant>' if add_generation_prompt }}"
TINY = {"model_type": "llama", "vocab_size": 260, "hidden_size": 16, "intermediate_size": 16}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def seen(project):
    """The inputs of each step, on all workers."""
    steps = {}
    for path in project.path.glob("seen-*.jsonl"):
        for step, inputs in map(json.loads, path.read_text().splitlines()):
            steps.setdefault(step, set()).update(map(tuple, inputs))
    return steps


def shown(path, step, *overrides):
    return {tuple(sample["values"][0]) for sample in describe_step(path, overrides, step, trust_code=True)}


def test_the_samples_are_those_of_the_run_also_across_changes(project):
    project.write(TASK, "task.py")
    project.write(OWN | {"data": {"name": "task.py:noisy", "epoch_end": "drop"}, "stop": "12 steps"})
    planned = {step: shown(project / "config.yaml", step) for step in (1, 4, 5)}
    project.run("a", "--stop-after", "5")
    project.vbtrain("resume", "a", "batch=7", "seed=3", "--stop-after", "8")
    files = {path: path.stat().st_mtime_ns for path in (project / "a").rglob("*")}
    told = {step: shown(project / "a", step) for step in range(1, 13)}
    assert files == {path: path.stat().st_mtime_ns for path in (project / "a").rglob("*")}
    project.vbtrain("resume", "a")
    assert told == seen(project) and planned.items() <= told.items()
    with pytest.raises(InputError, match="ends with step 12"):
        shown(project / "a", 13)


def test_the_workers_streams_are_shared_out_as_in_the_run(project):
    project.write(TASK, "task.py")
    project.write(OWN | {"data": "task.py:streams", "stop": "9 steps", "workers": 2})
    project.run("a")
    assert {step: shown(project / "config.yaml", step) for step in range(1, 6)} == seen(project)
    with pytest.raises(InputError, match="stream ends with step 5"):
        shown(project / "config.yaml", 6)


def test_built_in_data_and_batches_that_cannot_be_known(project):
    project.write({"model": "mlp", "data": "digits", "batch": 3, "stop": "2 epochs"})
    lines = project.vbtrain("show", "config.yaml", "--step", "2").stdout.splitlines()
    assert len(lines) == 4 and lines[1].startswith("position 3, index ") and "of digits: [float32[1, 8, 8]" in lines[1]
    assert [path.name for path in project.path.iterdir() if not path.name.startswith(".")] == ["config.yaml"]
    with pytest.raises(InputError, match="chooses its batches"):
        shown(project / "config.yaml", 2, "batch={adaptive: {min: 4, max: 8}}")
    project.write("abcdefghijklmnopqrstuvwxyz", "a.txt")
    text = f"data={{name: text, shuffle: false, args: {{path: {project / 'a.txt'}, context: 4}}}}"
    assert [each["text"] for each in describe_step(project / "config.yaml", [text], 1, False)] == [
        *("a«bcde»", "e«fghi»", "i«jklm»")
    ]


def test_chats_are_marked_and_a_run_prints_one(project):
    rows = [{"instruction": f"Say [bold]{n}\x1b[2J", "output": f"It is {n}."} for n in range(9)]
    project.write(json.dumps(rows), "alpaca.json")
    project.write(TEMPLATE, "chat.jinja")
    arguments = {"path": "alpaca.json", "tokenizer": "bytes", "chat_template": "chat.jinja", "add_tokens": ["<end>"]}
    data = {"name": "chat", "shuffle": False, "args": arguments | {"cache": "tokens", "val_fraction": 0}}
    model = {"name": "causal-lm", "args": {"config": TINY}}
    project.write({"model": model, "data": data, "batch": "20 tokens", "stop": "3 steps"})

    def expected(n):
        return f"<user>Say [bold]{n}\\x1b[2J<end>\n<assistant>«It is {n}.<end>»"

    assert expected(0) in project.run("a").stderr
    printed = project.vbtrain("show", "a", "--step", "2").stdout
    assert expected(2) in printed and expected(3) in printed and "position 2, index 2 of alpaca" in printed
    packed = json.loads(project.vbtrain("show", "config.yaml", "data.args.pack=true", "--json").stdout)
    assert packed["samples"][0]["learnt"] == [f"It is {n}.<end>" for n in range(9)]
