"""Random combinations of features. Each is refused up front as the docs say, or keeps every promise."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import yaml

from lab import workload
from lab.processes import Command, rows, summary

_LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}
_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
_DOCUMENTS = {"path": "../a.jsonl", "tokenizer": "bytes", "context": 32, "val_fraction": 0.1, "cache": ".."}
_COMMON = {"stop": "260 samples", "optimizer": {"name": "adamw", "lr": 0.01}, "lr": {"reference_batch": 16}}
_COMMON |= {"checkpoint": {"every": 4, "keep": 9}, "eval": {"every": 5}}
_IN_SAMPLES = [
    ["batch.ramp={start: 6, end: 40, over: 150 samples}", "batch.adaptive={min: 12, max: 48}", "batch.size=21"],
    ["batch.shapes=few"],
    ["data.epoch_end=keep", "data.epoch_end=drop"],
]

# For each task: its config, and the features that only it has. Of each list, a run takes one or none.
_TASKS = {
    "cnn": (
        {"model": {"name": "cnn"}, "data": {"name": "digits", "args": {"augment": True}}}
        | {"batch": {"size": 24, "micro": 8}},
        [*_IN_SAMPLES, ["model.lora={targets: ['10']}", "model.freeze=['0']"], ["model.channels_last=true"]],
    ),
    "own": (
        {key: workload.config(12)[key] for key in ("model", "data", "loss", "batch")},
        [*_IN_SAMPLES, ["model.buffers={running_mean: max}"], ["model.recompute=['1']"]],
    ),
    "llama": (
        {"model": {"name": "causal-lm", "args": {"config": _LLAMA}}, "data": {"name": "documents", "args": _DOCUMENTS}}
        | {"batch": {"size": "120 tokens", "micro": "40 tokens"}, "lr": {"reference_batch": "100 tokens"}}
        | {"stop": "1400 tokens"},
        [
            [
                "batch.ramp={start: 60 tokens, end: 200 tokens, over: 900 tokens}",
                "batch.adaptive={min: 100 tokens, max: 300 tokens}",
            ],
            ["data.args.pack=true"],
            ["model.lora={dropout: 0.1}", "model.freeze=[embed_tokens]"],
            ["model.recompute=true"],
        ],
    ),
}
_FEATURES = [
    [
        "sync.backend=gossip",
        "sync={backend: gossip, algorithm: choco, overlap: true}",
        "model.shards=all",
        "optimizer.shards=all",
        "sync.diloco={replicas: 3, every: 3, after: 2, bits: 4}",
        "sync.diloco={replicas: 2, every: 4, fragments: 2}",
    ],
    ["optimizer.name=muon", "optimizer.name=sgd", "optimizer.name=adafactor"],
    ["optimizer.clip_norm=0.1"],
    ["optimizer.state_dtype=bf16", "optimizer.parameter_dtype=bf16"],
    ["precision=bf16", "precision=fp16"],
    ["lr.schedule=cosine", "lr={schedule: wsd, decay: 80 samples, floor: 0.1}"],
    ["lr.rule=adascale", "lr.rule=adam", "lr.rule=linear"],
    ["lr.warmup=50 samples", "lr.scale_decay=true"],
    ["callbacks=[{name: ema, args: {half_life: 40 samples}}]"],
    ["checkpoint.best=val_loss"],
    ["data.loaders=1", "data.shuffle=false"],
    ["log.noise_scale=true"],
]
_CHANGES = ["optimizer.lr=0.003", "seed=5", "model.shards=1", "model.shards=all", "precision=bf16", "lr.rule=root"]

# The features that the docs say do not combine, by the start of their settings. Any other refusal is a fault.
_GOSSIP = ("sync.backend=gossip", "sync={backend: gossip")
_NOT_ELEMENTWISE = ("optimizer.name=muon", "optimizer.name=adafactor")
_CONFLICTS = [
    (_GOSSIP, ("batch.adaptive", "lr.rule=adascale", "log.noise_scale", "precision=fp16", "model.buffers")),
    ((*_GOSSIP, "sync.diloco", "model.shards=all"), ("optimizer.parameter_dtype",)),
    (("sync.diloco",), ("precision=fp16", "model.buffers", "optimizer.name=adafactor")),
    (("model.shards=all",), (*_NOT_ELEMENTWISE, "model.channels_last", "sync.diloco", "optimizer.shards=all")),
    (("optimizer.shards=all",), ("optimizer.name=adafactor",)),
    (_NOT_ELEMENTWISE, ("optimizer.state_dtype", "optimizer.parameter_dtype")),
    (("lr.rule=adam",), (*_NOT_ELEMENTWISE, "optimizer.name=sgd")),
    (("batch.adaptive",), ("data.epoch_end",)),
]


def has_conflict(settings: list[str]) -> bool:
    """Return whether the docs say that these settings are refused."""
    return any(all(any(each.startswith(side) for each in settings) for side in pair) for pair in _CONFLICTS)


def combine_features(folder: Path, runs: int, seed: int) -> Counter:
    """One that is refused loses a feature at a time until it trains. Returns the count of each outcome."""
    texts = random.Random(0)
    documents = ["".join(texts.choices("abc \n", k=texts.choice([3, 9, 20, 70]))) for _ in range(80)]
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": f"{text}."}) + "\n" for text in documents))
    found: Counter = Counter()
    for number in range(seed, seed + runs):
        rng = random.Random(number)
        config, own = _TASKS[task := rng.choice(list(_TASKS))]
        settings = [rng.choice(choices) for choices in (*own, *_FEATURES) if rng.random() < 0.4 + (len(choices) > 3)]
        exact = rng.random() < 0.8 and "gossip" not in str(settings)
        (here := folder / str(number)).mkdir()
        (here / "config.yaml").write_text(yaml.safe_dump(_COMMON | config | {"exact": exact}))
        workers = rng.sample([1, 2, 3], 3) if exact else [rng.choice([2, 3])] * 3
        try:
            while _refused(here, "run", "config.yaml", "output=unbroken", f"workers={workers[0]}", *settings):
                assert has_conflict(settings), "it was refused, although the docs allow it"
                assert not rows(here / "unbroken"), "it was refused only after a step"
                _vbtrain(here, "run", "config.yaml", f"workers={workers[0]}", *settings, "--dry-run", status=2)
                settings.remove(rng.choice(settings))
                found["refused"] += 1
            assert not has_conflict(settings), "it trained, although the docs say that it is refused"
            _check(here, settings, workers[1:], exact, rng)
        except AssertionError as error:
            raise AssertionError(f"--seed {number}, {task} on {workers} with {settings}: {error}") from None
        found["trained"] += 1
    return found


def _vbtrain(folder: Path, *arguments: object, status: int | None = 0) -> Command:
    command = Command(*arguments, cwd=folder).wait(status)
    assert "Traceback" not in command.stderr, command.stderr
    return command


def _refused(folder: Path, *arguments: object) -> bool:
    command = _vbtrain(folder, *arguments, status=None)
    assert command.status in (0, 2), command.stderr
    return command.status == 2


def _check(folder: Path, settings: list[str], workers: list[int], exact: bool, rng: random.Random) -> None:
    unbroken, run = folder / "unbroken", folder / "run"
    stop = rng.randrange(1, summary(unbroken)["steps"])
    _vbtrain(folder, "run", "config.yaml", "output=run", f"workers={workers[0]}", *settings, "--stop-after", stop)
    said = _vbtrain(folder, "resume", "run", f"workers={workers[1]}").stderr
    assert "unbroken run" not in said, said
    for file in unbroken.glob("*.safetensors"):
        assert file.read_bytes() == (run / file.name).read_bytes(), f"{file.name} differs"
    assert rows(unbroken, "eval") == rows(run, "eval"), "the evaluations differ"
    loss, logged = json.loads(_vbtrain(folder, "eval", "run", "--json").stdout)["val_loss"], summary(run)["val_loss"]
    assert math.isclose(loss, logged, rel_tol=0 if exact else 0.01), f"`eval` gives {loss}, and the log {logged}"
    if exact:
        _vbtrain(folder, "audit", "run")
        branch = ["resume", f"run/checkpoints/step-{stop:08}", "output=branch", change := rng.choice(_CHANGES)]
        if _refused(folder, *branch):
            assert has_conflict([*settings, change]), f"{change} was refused, although the docs allow it"
        else:
            assert not _vbtrain(folder, "audit", "branch", status=None).status, f"the audit fails after {change}"
