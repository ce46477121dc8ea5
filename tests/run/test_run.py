"""A run from the command line, and the folder that it leaves."""

import hashlib
import math
import shutil

import pytest
import torch
import yaml
from pytest import approx
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lab.processes import ROOT, rows, summary
from tests.support import faulty, oracle
from vbtrain.config.load import load_config
from vbtrain.devices.base import Device
from vbtrain.run.prepare_model import choose_memory_format
from vbtrain.run.task import Task
from vbtrain.tasks import data, models
from vbtrain.tasks.losses import cross_entropy

DIGITS = {
    "model": "mlp",
    "data": "digits",
    "batch": {"trace": "trace.csv", "micro": 8},
    "optimizer": {"lr": 0.05, "momentum": 0.9},
}

OWN_CODE = """
import torch
from torch import nn

class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 4, 3), nn.LazyLinear(10)
    def forward(self, x):
        return self.head(self.convolution(x).view(len(x), -1))

def normed():
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))

def sign():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[-1.0], [1.0]])
    return model

def two_right(split):
    return [(torch.tensor([100.0]), int(index < 2 or split == "train")) for index in range(10)]

def mean_only(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture
def project(project):
    project.write(DIGITS)
    project.write("batchsize\n4\n8\n16\n32\n1\n2000\n7\n", "trace.csv")
    project.write(OWN_CODE, "own.py")
    return project


def test_the_run_matches_plain_pytorch_and_its_folder_is_as_documented(project):
    torch.manual_seed(0)
    model, train = models.mlp((1, 8, 8), 10), data.digits("train")
    save_file(model.state_dict(), project / "start.safetensors")
    settings = [
        "model.weights=start.safetensors",
        "model.freeze=[1.bias]",
        "optimizer.weight_decay=0.1",
        "optimizer.no_decay=bias",
    ]
    settings += [
        "optimizer.groups=[{match: 3.weight, lr: 0.01}]",
        "data.shuffle=false",
        "lr.rule=constant",
        "workers=3",
    ]
    assert "run: model.safetensors" in project.run("run", *settings).stdout

    groups = [
        {"params": [model[1].weight]},
        {"params": [model[3].weight], "lr": 0.01},
        {"params": [model[3].bias], "weight_decay": 0},
    ]
    everything = torch.utils.data.TensorDataset(*next(iter(torch.utils.data.DataLoader(train, len(train)))))
    sizes = [4, 8, 16, 32, 1, 2000, 7]
    oracle.plain(model, torch.optim.SGD(groups, 0.05, 0.9, weight_decay=0.1), everything, sizes)
    saved, facts = load_file(project / "run/model.safetensors"), summary(project / "run")
    assert_close(saved, dict(model.state_dict()))

    digest = hashlib.sha256(b"".join(name.encode() + saved[name].numpy().tobytes() for name in sorted(saved)))
    assert (facts["status"], facts["steps"], facts["samples"], facts["weights_sha256"]) == (
        "finished",
        7,
        2068,
        digest.hexdigest(),
    )
    assert facts["seconds"].keys() == {"data", "compute", "sync", "update"} and facts["bytes_sent"] > 0
    assert [(row["step"], row["batch_size"], row["lr"]) for row in rows(project / "run")] == [
        (n, size, 0.05) for n, size in enumerate(sizes, 1)
    ]
    assert [row["step"] for row in rows(project / "run", "eval")] == [6, 7]
    assert "output" not in yaml.safe_load((project / "run/config.yaml").read_text())
    project.vbtrain("run", "run/config.yaml", "batch.trace=run/trace.csv", "output=again")
    assert summary(project / "again")["weights_sha256"] == facts["weights_sha256"]


@pytest.mark.parametrize(("epoch_end", "stops"), [("carry", (2, 5)), ("drop", (2, 3))])
def test_a_resume_needs_no_trace_file_and_sees_the_same_samples(project, epoch_end, stops):
    project.write("batchsize\n437\n1000\n16\n700\n900\n32\n", "trace.csv")  # step 2 ends exactly with the epoch
    settings = [f"data.epoch_end={epoch_end}", "lr.schedule=cosine", "batch.micro=200", "optimizer.lr=0.01"]
    project.run("unbroken", *settings)
    project.run("run", *settings, "--stop-after", stops[0])
    (project / "trace.csv").unlink()
    project.vbtrain("resume", "run", "--stop-after", stops[1])
    shutil.copytree(project / f"run/checkpoints/step-{stops[1]:08d}", project / "moved")
    project.vbtrain("resume", "moved", "output=elsewhere")
    project.vbtrain("resume", "run")
    project.vbtrain("resume", "run")  # a finished run stays as it is
    assert len({summary(project / name)["weights_sha256"] for name in ("unbroken", "run", "elsewhere")}) == 1
    for kind, key in (("train", "lr"), ("eval", "val_loss")):
        assert [row[key] for row in rows(project / "run", kind)] == [
            row[key] for row in rows(project / "unbroken", kind)
        ]


def test_run_never_overwrites_and_going_back_loses_no_checkpoint(project):
    project.run("run", "--resume", "checkpoint={every: 1, keep: 4}")
    assert "vbtrain resume run" in project.run("run", status=2).stderr
    assert "would overwrite config.yaml" in project.run(".", "--resume", status=2).stderr
    assert "needs a fixed folder" in project.vbtrain("run", "config.yaml", "--resume", status=2).stderr
    project.vbtrain("resume", "run/checkpoints/step-00000004", "--stop-after", 5)
    assert len(list(project.path.glob("run/set-aside/*/step-*"))) == 3 and len(rows(project / "run")) == 5


def test_evaluation_counts_each_sample_once(project):
    project.run(
        "run",
        "model.name=own.py:sign",
        "data.name=own.py:two_right",
        "workers=4",
        "batch={size: 4, micro: 3}",
        "stop=1",
    )
    assert summary(project / "run")["val_accuracy"] == 0.2


@pytest.mark.parametrize(("channels", "side", "reordered"), [(4, 16, True), (256, 2, False)])
def test_channels_last_is_chosen_where_outputs_outweigh_weights(project, channels, side, reordered):
    model = torch.nn.Sequential(torch.nn.Conv2d(channels, 10, 3, padding=1), torch.nn.AdaptiveAvgPool2d(1))
    samples = [(torch.randn(channels, side, side), torch.zeros(1, 1).long())] * 2
    config, _ = load_config(project / "config.yaml", [])
    choose_memory_format(Task(model, samples, None, None, cross_entropy, None, Device(), samples, False), config)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last) == reordered


def test_a_model_that_channels_last_would_break_still_trains(project):
    project.run("run", "model.name=own.py:Views", "workers=2")
    assert load_file(project / "run/model.safetensors")["head.weight"].shape == (10, 144)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.name=own.py:normed"], "trace.csv, line 6 (step 5): a batch of 1"),
        (["data.epoch_end=drop"], "trace.csv, line 7 (step 6): a batch of 2000"),
        (["model.name=own.py:norm"], "Did you mean 'normed'"),
        (["model.name=gone.py:f"], "there is no file"),
        (["model.args.hiden=3"], "Did you mean 'hidden'"),
        (["model.args.hidden=many"], "hidden"),
        (["data.name=digit"], "Did you mean 'digits'"),
        (["optimizer.name=adam"], "config.yaml, line 8: optimizer.momentum: Adam has no such argument"),
        (["optimizer.momentum=-1"], "SGD refuses"),
        (["optimizer.shards=2", "workers=3"], "do not divide"),
        (["model.weights=own.py"], "safetensors"),
        (["batch.size=8"], "Add `stop`"),
        (["batch.seconds=1", "stop=5", "lr.rule=constant"], "needs the dht backend"),
        (["sync.backend=gossip", "workers=8", "sync.rate=1.6"], "unstable"),
        (["sync.backend=dht", "sync.listen=0.0.0.0"], "VBTRAIN_SWARM_SECRET"),
        (["sync.backend=dht", "sync.transport=p2p", "sync.client=true"], "clients alone"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_refused_and_leaves_no_folder(project, overrides, message):
    assert message in project.run("run", *overrides, status=2).stderr
    assert not (project / "run").exists()


def test_a_loss_of_the_wrong_form(project):
    assert "how many were summed" in project.run("run", "loss=own.py:mean_only", status=2).stderr


def test_a_dry_run_shows_the_plan_and_writes_nothing(project):
    shown = project.run("run", "--dry-run", "workers=8", "lr.rule=linear", "sync={backend: gossip, algorithm: moniqua}")
    assert all(
        text in shown.stdout for text in ("2,068", "0.0125 to 25", "0.1953", f"{2 * math.ceil(19_210 / 4):,} from each")
    )
    assert "multiplies the rate by 500" in shown.stderr and not (project / "run").exists()


def test_extra_metrics_the_best_checkpoint_the_noise_scale_and_tensorboard(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    project.write(faulty.CONFIG)
    settings = [
        "checkpoint.best=val_loss",
        "eval.every=1",
        "log={tensorboard: true, noise_scale: true}",
        "optimizer.lr=1",
    ]
    project.run("run", *settings, "--stop-after", 8)
    project.vbtrain("resume", "run")
    evaluations = rows(project / "run", "eval")
    assert evaluations[0]["val_big"] == float((faulty.data("val").tensors[0][:, 0] > 0).double().mean())
    best = min(evaluations, key=lambda row: row["val_loss"])
    model, (inputs, targets) = faulty.model(), faulty.data("val").tensors
    model.load_state_dict(load_file(project / "run/best.safetensors"))
    assert torch.nn.functional.cross_entropy(model(inputs), targets).item() == approx(best["val_loss"])
    assert f'"step": {best["step"]},' in (project / "run/checkpoints/best/manifest.json").read_text()[:40]
    assert all("noise_scale" in row and "big" in row for row in rows(project / "run"))
    assert [
        event.step for event in EventAccumulator(str(project / "run/tensorboard")).Reload().Scalars("train/loss")
    ] == list(range(1, 13))


COMPILE_SPY = """
import torch
from torch._dynamo.utils import counters
from vbtrain.tasks.losses import cross_entropy

torch.compiler.set_stance(force_backend="aot_eager")  # the same graphs, without a C++ compiler

@torch.compiler.disable
def noted(total, count):
    return total, count, {"graphs": counters["stats"]["unique_graphs"] * int(count)}

def loss(model, batch):
    return noted(*cross_entropy(model, batch)[:2])
"""


@pytest.mark.parametrize("settings", [["exact=false"], ["exact=true"]])
def test_compile_does_not_recompile_for_each_batch_size(project, settings):
    project.write("batchsize\n8\n5\n3\n7\n6\n13\n", "trace.csv")
    project.write(COMPILE_SPY, "spy.py")
    project.run("run", "compile=true", "loss=spy.py:loss", *settings)
    project.run("eager", *settings)
    ours, eager = rows(project / "run"), rows(project / "eager")
    assert max(row["graphs"] for row in ours) in (1, 2)
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in eager], rel=1e-5)


@pytest.mark.slow
def test_the_digits_config_reaches_97_percent_and_bf16_is_within_a_point(project):
    for precision in ("fp32", "bf16"):
        project.vbtrain("run", ROOT / "configs/digits.yaml", f"output={precision}", f"precision={precision}")
    full, narrow = (summary(project / name)["val_accuracy"] for name in ("fp32", "bf16"))
    assert full >= 0.97 and abs(full - narrow) <= 0.01


def test_the_gpt_config_learns_and_counts_tokens(project):
    small = [
        "model.args={layers: 1, width: 32}",
        "data.args.val_fraction=0.001",
        "lr.warmup=2k tokens",
        "stop=30k tokens",
    ]
    project.vbtrain("run", ROOT / "configs/gpt.yaml", "output=run", *small)
    facts = summary(project / "run")
    assert facts["tokens"] == 64 * facts["samples"] >= 30_000
    assert facts["val_perplexity"] == approx(math.exp(facts["val_loss"])) and facts["val_perplexity"] < 100


def test_resuming_a_finished_run_logs_its_last_evaluation_once(project):
    for _ in range(2):
        project.run("step-decay", "--resume", "stop=4", "checkpoint.every=2")
    project.vbtrain("resume", "step-decay")
    assert [row["step"] for row in rows(project / "step-decay", "eval")] == [4]


def test_a_run_whose_checkpoints_were_deleted_is_not_started_again(project):
    project.run("run")
    before = (project / "run/config.yaml").read_text()
    assert "no step to take" in project.vbtrain("resume", "run", "seed=1").stderr
    shutil.rmtree(project / "run/checkpoints")
    assert "no checkpoint" in project.vbtrain("resume", "run", status=2).stderr
    assert len(rows(project / "run")) == 7 and (project / "run/config.yaml").read_text() == before
