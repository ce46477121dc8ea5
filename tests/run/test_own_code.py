"""A user's own models, optimizers and data from a config: what is said before training, and what a dry run accepts."""

import math

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from lab.processes import rows, summary
from tests.support import faulty
from tests.support.oracle import TRACE, adamw, batches, dataset, network, plain, train, weights
from vbtrain import Engine
from vbtrain.cli.display import speed

OWN = """
import torch
from torch import nn
from tests.support import faulty

def half(): return faulty.model().bfloat16()
def mixed(): return faulty.model().append(nn.Linear(3, 3).double())
def wide(): return nn.Linear(9, 3)
def normed(): return faulty.model().append(nn.BatchNorm1d(3))
def synced(): return faulty.model().append(nn.SyncBatchNorm(3))
def sparse():
    model = faulty.model()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return model

def data(split):
    return faulty.data(split) if split == "train" else [*faulty.data(split), (torch.zeros(2), 0)]

def vector_metric(model, batch): return *faulty.loss(model, batch)[:2], {"each": torch.ones(3)}
def accurate(model, batch):
    total, count, _ = faulty.loss(model, batch)
    return total, count, {"acc": (model(batch[0]).argmax(1) == batch[1]).sum()}

class Mine(torch.optim.SGD): pass

def lookahead(groups, lr):
    from timm.optim import Lookahead
    return Lookahead(torch.optim.AdamW(groups, lr), k=2)
"""


@pytest.fixture
def own(project):
    project.write(OWN, "own.py")
    project.write(faulty.CONFIG | {"loss": "cross-entropy"})
    return project


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (["model.name=own.py:half"], 0, "bf16 weights are trained and saved as float32"),
        (["lr.warmup=null", "checkpoint.best=val_loss"], 0, "lowest val_loss"),
        (["model.name=own.py:synced", "batch.micro=4"], 2, "`micro` (4) splits a share of the batch of 16"),
        (["model.name=own.py:mixed"], 2, "'3.weight' (also '3.bias') is torch.float64"),
        (["model.name=own.py:sparse"], 2, "'graph' is a torch.sparse_coo tensor"),
        (["model.name=own.py:wide"], 1, "shapes cannot be multiplied"),
        (["model.buffers={count: sum}"], 2, "matches no buffer"),
        (["optimizer.keep_fp32=nothing"], 2, "matches no parameter"),
        (["optimizer.name=own.py:Mine", "optimizer.shards=all"], 2, "cannot be sharded"),
        (["optimizer={name: prodigyopt:Prodigy, groups: [{match: bias, lr: 2}]}"], 1, "different lr values"),
        (["optimizer={name: muon, groups: [{match: bias, name: muon}]}"], 2, "Muon takes only matrices"),
        (["optimizer.groups=[{match: bias, name: adamw, momentum: 1}]"], 2, "AdamW has no such argument"),
        (["optimizer.groups=[{match: bias, rule: adam}]"], 2, "for Adam and AdamW, not SGD"),
        (["loss=own.py:vector_metric"], 2, "'each' is of shape (3,)"),
        (["data.name=own.py:data"], 1, "shapes cannot be multiplied"),
        (["checkpoint.best=val_acuracy"], 2, "Did you mean 'val_accuracy'"),
        (["sync.backend=gossip", "stop=100 tokens"], 2, "token counts"),
        (["batch={ramp: {start: 2, end: 8, over: 1k tokens}}"], 2, "needs data with `tokens_per_sample`. Give the"),
        (["sync.timeout=1e18 seconds"], 2, "the limit is 720 hours"),
        (["threads=100000"], 2, "1024"),
        (["data.loaders=100000"], 2, "1024"),
        (["model={name: mlp, args: {hidden: 0}}"], 2, "hidden: Input should be greater than 0"),
        (["output=own.py/run"], 2, "is no writable folder"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_dry_run_says_what_the_run_says_and_a_run_fails_before_its_first_step(own, overrides, status, message):
    for flags in (["--dry-run"], []):
        assert own.run("run", *overrides, *flags, status=status).stderr.count(message) >= 1
    assert len(rows(own / "run")) == (0 if status else 12)


def test_nor_does_a_dry_run_accept_a_folder_that_holds_a_run(own):
    own.run("run", "stop=1")
    assert "already holds a run" in own.run("run", "--dry-run", status=2).stderr


def test_a_group_with_its_own_optimizer_and_rule(own):
    groups = "[{match: bias, name: adamw, lr: 0.01, rule: constant}, {match: weight, name: muon}]"
    optimizer = f"optimizer={{name: muon, lr: 0.02, shards: all, groups: {groups}}}"
    settings = ["batch={steps: [[16, 6], [64, 6]]}", "data.shuffle=false"]
    own.run("start", "optimizer.lr=1e-30", "stop=1")
    own.run("run", optimizer, *settings, "--stop-after", 8)
    assert "differ" not in own.vbtrain("resume", "run", "workers=3").stderr
    model = faulty.model()
    model.load_state_dict(load_file(own / "start/model.safetensors"))
    muon = torch.optim.Muon([model[0].weight, model[2].weight])
    vectors = torch.optim.AdamW([model[0].bias, model[2].bias], 0.01)
    for inputs, targets in batches(faulty.data("train"), [16] * 6 + [64] * 6):
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        muon.param_groups[0]["lr"] = 0.02 * math.sqrt(len(targets) / 16)
        muon.step()
        vectors.step()
    assert_close(
        load_file(own / "run/model.safetensors"), dict(model.state_dict()), rtol=0, atol=2e-3
    )  # Muon uses bf16


def test_a_wrapper_from_a_function_is_resumed_to_the_same_bits(own):
    settings = ["optimizer={name: own.py:lookahead, lr: 0.05, no_decay: bias}", "exact=true", "workers=1"]
    own.run("unbroken", *settings)
    own.run("resumed", *settings, "--stop-after", 5)
    own.vbtrain("resume", "resumed")
    assert summary(own / "resumed")["weights_sha256"] == summary(own / "unbroken")["weights_sha256"]


def test_the_best_checkpoint_by_a_score_is_the_highest(own):
    said = own.run("run", "loss=own.py:accurate", "checkpoint.best=val_acc", "eval.every=1", "optimizer.lr=1").stderr
    best = max(rows(own / "run", "eval"), key=lambda row: row["val_acc"])
    assert "highest val_acc" in said
    assert f'"step": {best["step"]},' in (own / "run/checkpoints/best/manifest.json").read_text()[:40]


WRAPPERS = [
    lambda model: torch.compile(model, backend="eager"),
    lambda model: model.append(checkpoint_wrapper(model.pop(2))),
    lambda model: model,
]


def test_a_checkpoint_moves_between_a_model_and_its_wrappers(tmp_path, caplog):
    for number, wrap in enumerate(WRAPPERS):
        model = wrap(network())
        with Engine(model, adamw(model), TRACE, rule="constant") as engine, torch.compiler.set_stance("force_eager"):
            if number:
                engine.load(tmp_path / "saved")
            train(engine, model, dataset(), until=[2, 4, None][number])
            engine.save(tmp_path / "saved")
    expected = network()
    assert_close(weights(model), plain(expected, adamw(expected), dataset(), TRACE))
    assert not caplog.text


def test_weights_that_a_wrapped_model_saved(own):
    state = faulty.model().state_dict()
    save_file({f"module._orig_mod.{name}": each for name, each in state.items()}, own / "wrapped.safetensors")
    own.run("run", "model.weights=wrapped.safetensors", "optimizer.lr=1e-30", "stop=1")
    assert_close(load_file(own / "run/model.safetensors"), dict(state))


def test_hidden_files_among_images_are_passed_over_and_a_broken_one_costs_no_training(project):
    for name in ("train/a/0.png", "train/b/0.png", *(f"val/a/{number}.png" for number in range(5))):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(project / name)
    (project / "train/.ipynb_checkpoints").mkdir()
    (project / "val/a/._0.png").write_bytes(b"\0\5\x16\7")
    data = {"name": "image-folder", "args": {"root": ".", "size": 8}}
    project.write({"model": "mlp", "data": data, "batch": {"size": 2, "micro": 2}, "stop": 3, "eval": {"every": 100}})
    project.run("whole")
    (project / "val/a/3.png").write_bytes(b"")
    assert "3.png cannot be read as an image" in project.run("run", status=2).stderr
    (project / "val/a/3.png").unlink()
    project.vbtrain("resume", "run")
    assert summary(project / "run")["weights_sha256"] == summary(project / "whole")["weights_sha256"]
    assert not rows(project / "run", "start", "events.jsonl")[1:]


def test_keep_ends_an_epoch_as_a_data_loader_does(own):
    settings = ["data.epoch_end=keep", "data.shuffle=false", "batch.size=20", "stop=2 epochs", "lr.rule=constant"]
    own.run("start", "optimizer.lr=1e-30", "stop=1")
    assert "steps         8\n" in own.run("run", *settings, "--dry-run").stdout
    own.run("run", *settings, "data.loaders=1", "--stop-after", 3)
    own.vbtrain("resume", "run")
    model = faulty.model()
    model.load_state_dict(load_file(own / "start/model.safetensors"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for inputs, targets in [*torch.utils.data.DataLoader(faulty.data("train"), 20)] * 2:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert_close(load_file(own / "run/model.safetensors"), dict(model.state_dict()))
    assert [line.split(",")[1] for line in (own / "run/trace.csv").read_text().split()[1:]] == [
        "20",
        "20",
        "20",
        "4",
    ] * 2


def test_a_slow_run_has_a_speed():
    assert [speed(each) for each in (0.0312, 4.26, 12345.6)] == ["0.0312", "4.26", "12,346"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.name=own.py:normed"], "statistics from each micro-batch (up to 8 samples, which is few)"),
        (["model.name=own.py:synced", "batch.micro=auto", "workers=2"], "statistics from the whole batch"),
    ],
)
def test_the_plan_says_where_batch_norm_takes_its_statistics(own, overrides, words):
    assert words in " ".join(own.run("run", *overrides, "--dry-run").stdout.split())
    said = " ".join(own.run("run", *overrides).stderr.split())
    assert said.index("Training ") < said.index(words)
