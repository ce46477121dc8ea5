"""Training on a GPU."""

from pathlib import Path

import pytest

from lab.processes import ROOT, summary
from tests.params.test_fsdp import write_language_project
from tests.support.sweeps import sweep

pytestmark = pytest.mark.gpu
PROGRAMS, DIGITS = Path(__file__).with_name("programs.py"), ROOT / "configs/digits.yaml"


@pytest.mark.parametrize(
    ("program", "nccl"),
    [
        ("every_rule", False),
        ("every_rule", True),
        ("rnn_that_flattens_its_parameters", True),
        ("capturable_optimizer_resumes", False),
        ("whole_batch_loss", True),
        ("real_out_of_memory", False),
        ("real_out_of_memory", True),
    ],
)
def test_the_library_gives_plain_pytorchs_weights(python, program, nccl):
    assert python(PROGRAMS, program, nccl=nccl).count("as plain PyTorch") == 1 + nccl


def test_one_hash_alone_on_a_shared_gpu_on_nccl_and_over_a_resume(hard, train, python):
    train("alone")
    assert train("shared", "workers=3", "data.loaders=1").count("3 workers share 1 GPU") == 1
    assert "share" not in train("nccl", nccl=True)
    train("resumed", "optimizer.shards=all", "--stop-after", 5, nccl=True)
    python("-m", "vbtrain", "resume", "resumed", "workers=1")
    assert len({summary(hard / run)["weights_sha256"] for run in ("alone", "shared", "nccl", "resumed")}) == 1


def test_a_sharded_language_model_has_the_hash_of_one_worker(project, train):
    write_language_project(project)
    settings = ["precision=bf16", "model.recompute=true", "data.args.pack=true"]
    train("alone", *settings)
    train("shared", *settings, "model.shards=all", "workers=2")
    train("nccl", *settings, "model.shards=all", nccl=True)
    assert len({summary(project / run)["weights_sha256"] for run in ("alone", "shared", "nccl")}) == 1


def test_dilocos_replicas_have_one_hash_on_any_workers(hard, train):
    setting = "sync.diloco={replicas: 2, every: 4, after: 2, bits: 4, fragments: 2}"
    train("alone", setting)
    train("nccl", setting, nccl=True)
    assert summary(hard / "alone")["weights_sha256"] == summary(hard / "nccl")["weights_sha256"]


def test_graphs_and_the_kernel_keep_the_bits(real_gpu, project, train):
    settings = ["workers=1", "precision=bf16", "batch.shapes=few", "optimizer.clip_norm=1", "data.loaders=1"]
    train("eager", *settings, config=DIGITS)
    assert "arning" not in train("fast", *settings, "graphs=auto", "triton=true", config=DIGITS)
    assert summary(project / "fast")["weights_sha256"] == summary(project / "eager")["weights_sha256"]


def test_a_loss_that_reads_a_value_trains_without_graphs(real_gpu, hard, train):
    assert "without CUDA graphs" in train("run", "graphs=true")


def test_a_checkpoint_moves_to_the_cpu(hard, train):
    train("run", "--stop-after", 5)
    assert "hardware is" in hard.vbtrain("resume", "run").stderr and summary(hard / "run")["steps"] == 12


@pytest.mark.parametrize("precision", sweep(["fp32", "bf16", "fp16"], in_ci=["fp16"]))
def test_the_digits_config_learns(project, train, precision):
    train("run", f"precision={precision}", config=DIGITS)
    assert summary(project / "run")["val_accuracy"] > 0.96


@pytest.mark.parametrize("sync", ["{backend: gossip, algorithm: choco}", "dht"])
def test_other_backends_learn(project, train, sync):
    if sync == "dht":
        pytest.importorskip("hivemind")
    train("run", "exact=false", f"sync={sync}", config=DIGITS)
    assert summary(project / "run")["val_accuracy"] > 0.9


@pytest.mark.parametrize("model", ["cnn", "vgg11", "alexnet"])
def test_verify_compares_several_workers_on_one_gpu(request, python, model):
    if model != "cnn":
        request.getfixturevalue("real_gpu")
    said = python("-m", "vbtrain", "verify", DIGITS, f"model.name={model}", "optimizer.lr=0.001", "--steps", 4)
    assert "3 workers" in said and "All runs have the same bits" in said


def test_an_operation_without_a_deterministic_kernel_is_refused(real_gpu, project, train):
    layers = "nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(18, 10)"
    project.write(f"from torch import nn\ndef model(): return nn.Sequential({layers})", "own.py")
    assert "adaptive_avg_pool2d_backward" in train("run", "model.name=own.py:model", config=DIGITS, status=2)
