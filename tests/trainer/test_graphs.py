"""Replayed micro-batches give the eager bits, or the run says why it goes on without them."""

import itertools
import random

import pytest
import torch
from torch import nn

from tests.support.oracle import dataset
from tests.support.recorder import RecordingDevice
from vbtrain import Callback, Engine, Trainer
from vbtrain.tasks.losses import cross_entropy

TRACE = [12, 7, 12, 70, 24, 12] * 4


@pytest.fixture(autouse=True)
def recording(monkeypatch):
    monkeypatch.setattr("vbtrain.engine.setup.device_for", RecordingDevice)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
    model[0].unused = nn.Parameter(torch.ones(2))
    return model


def fit(graphs, loss=cross_entropy, prepare=None, trainer=None, **options):
    model = network()
    if prepare:
        prepare(model)
    with Engine(model, torch.optim.AdamW(model.parameters(), 0.01), TRACE, micro=8, **options) as engine:
        trainer = Trainer(engine, loss, dataset(torch.float32), dataset(torch.float32), graphs=graphs, **trainer or {})
        return trainer.fit(), engine.state.device.graphs


@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 0.5, "rule": "adam"},
        {"exact": True, "rule": "adascale", "shapes": "few"},
        {"precision": "bf16"},
        {"precision": "fp16"},
    ],
)
def test_the_same_bits_over_a_resume(options, tmp_path, caplog):
    fit(True, trainer={"output": tmp_path, "stop_after": 9}, **options)
    graphed, device = fit(True, trainer={"output": tmp_path}, **options)
    assert graphed["weights_sha256"] == fit(False, **options)[0]["weights_sha256"]
    assert device.replays > 40 and "without CUDA graphs" not in caplog.text


def test_freezing_a_layer_captures_anew():
    class Freeze(Callback):
        def on_step_end(self, trainer, report):
            trainer.engine.model[0].requires_grad_(not 10 <= report.step < 17)

    (graphed, device), (eager, _) = (fit(graphs, trainer={"callbacks": [Freeze()]}) for graphs in (True, False))
    assert graphed["weights_sha256"] == eager["weights_sha256"] and device.captures > 12


def scaled_by(factor):
    def loss(model, batch):
        return cross_entropy(model, [batch[0] * factor(model, batch), batch[1]])

    return loss


def replace_buffer(model, batch):
    model[1].running_mean = model[1].running_mean + 0
    return 1


@pytest.mark.parametrize(
    ("loss", "prepare", "reason"),
    [
        (scaled_by(lambda *_: random.random()), None, "random numbers on the host"),
        (scaled_by(lambda _, batch: (0 * batch[0].max()).item() + 2), None, "synchronizing"),
        (scaled_by(replace_buffer), None, "replaces a buffer"),
        (scaled_by(lambda model, _: model[3].bias.data.clamp_(-0.1, 0.1).sum()), None, "writes to the parameter"),
        (cross_entropy, lambda model: model[3].bias.register_hook(lambda each: each * 2), "a hook"),
    ],
)
def test_what_cannot_be_replayed_is_named_and_trains_as_ever(loss, prepare, reason, caplog):
    assert fit(True, loss, prepare)[0]["weights_sha256"] == fit(False, loss, prepare)[0]["weights_sha256"]
    assert reason in caplog.text


def test_a_python_value_that_changes_is_noticed(caplog):
    calls = itertools.count()
    fit(True, scaled_by(lambda *_: 1 + next(calls) % 7))
    assert "differed from the eager pass" in caplog.text


@pytest.mark.slow
def test_compile_takes_in_the_loss_with_one_static_shape_and_one_dynamic():
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance(force_backend="aot_eager"):  # the same graphs, without a C++ compiler
        compiled, _ = fit(False, trainer={"compile": True})
    assert counters["stats"]["unique_graphs"] - before == 2
    assert compiled["val_loss"] == pytest.approx(fit(False)[0]["val_loss"], rel=1e-3)


def test_mfu_and_the_hint_for_a_gpu_that_idles(caplog):
    caplog.set_level("INFO")
    model = network()
    with Engine(model, torch.optim.SGD(model.parameters()), 8, stop=30, exact=True, precision="bf16") as engine:
        summary = Trainer(engine, cross_entropy, dataset(torch.float32)).fit()
    flops = 2 * (2 * 5 * 16 + 3 * 16 * 3)  # the inputs need no gradient
    assert summary["mfu"] == pytest.approx(flops * summary["samples_per_second"] / 1e6, rel=0.01)
    assert "Try `graphs: true`" in caplog.text and summary["peak_memory_bytes"] > 1e8
