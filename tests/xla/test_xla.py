"""On XLA's CPU runtime, which is the real compiler. scripts/test-xla runs these.

The runtime is started only in processes of their own, as it does not survive a fork.
"""

import importlib.util
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lab import workload
from lab.processes import on_ranks, rows, summary
from tests.support import oracle, whole_batch_losses
from vbtrain import EMA, Engine, Trainer

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")


def on_xla(model):
    import torch_xla

    return model.to(torch_xla.device())


def with_rule(group, rule):
    model = on_xla(oracle.network())
    optimizer = (oracle.adamw if rule == "adam" else oracle.sgd)(model)
    with Engine(
        model, optimizer, oracle.TRACE, micro=oracle.MICRO, rule=rule, group=group, **oracle.SCHEDULE
    ) as engine:
        return [report.lr for report in oracle.train(engine, model, oracle.dataset())], oracle.weights(model).cpu()


def every_rule(group):
    return [with_rule(group.sibling(), rule) for rule in oracle.RULES]


@pytest.mark.parametrize("hosts", [[1], [1, 1]])
def test_every_rule_gives_plain_pytorchs_weights_on_a_ragged_trace(hosts):
    expected = [oracle.by_formula(rule, len(hosts)) for rule in oracle.RULES]
    assert_close(on_ranks(every_rule, hosts)[0], expected, rtol=1e-5, atol=1e-6)


def across_samples(group):
    model = on_xla(whole_batch_losses.Towers())
    with Engine(model, torch.optim.SGD(model.parameters(), 0.1), [8, 8], micro=2, group=group) as engine:
        for step in engine.steps(whole_batch_losses.data(), shuffle=False):
            for batch in step:
                engine.backward(whole_batch_losses.contrastive(model, batch))
            engine.update()
    return oracle.weights(model).cpu()


def test_a_whole_batch_loss_gives_plain_pytorchs_weights():
    def on_one_batch(model, batch):
        result = whole_batch_losses.contrastive(model, batch)
        return result.function(*result.tensors)[0]

    model = whole_batch_losses.Towers()
    expected = oracle.plain(
        model, torch.optim.SGD(model.parameters(), 0.1), whole_batch_losses.data(), [8, 8], on_one_batch
    )
    assert_close(on_ranks(across_samples, [1, 1])[0], expected, rtol=1e-5, atol=1e-6)


def many_sizes(group):
    from torch_xla.debug import metrics

    rng, model = (
        random.Random(0),
        on_xla(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))),
    )
    trace, reads = rng.sample(list(range(2, 102)) * 5, 500), []
    options = {
        "micro": 16,
        "shapes": "few",
        "rule": "adascale",
        "clock": "samples",
        "schedule": "cosine",
        "clip_norm": 1,
    }
    with Engine(model, oracle.adamw(model), trace, group=group, **options) as engine:
        trainer = Trainer(engine, "cross-entropy", oracle.dataset(torch.float32), stop_after=499)
        shapes = {size for batch in trace for size in engine.cut(batch)}
        compilations = trainer.fit()["compilations"]
        for step in engine.steps(trainer.train):
            reads.append(metrics.metric_data("TransferFromDeviceTime")[0])
            for batch in step:
                engine.backward(oracle.summed_loss(model, batch), len(batch[0]))
            engine.update()
        return len(shapes), compilations, metrics.metric_data("TransferFromDeviceTime")[0] - reads[0]


@pytest.mark.parametrize("hosts", [[1], [1, 1]])
def test_a_hundred_batch_sizes_compile_within_the_bound_and_a_step_reads_once(hosts):
    shapes, compilations, reads = on_ranks(many_sizes, hosts)[0]
    assert compilations <= 2 * shapes + 10 + 20 and reads == 1, (shapes, compilations, reads)  # 20 for the preflight


def keeps_compiling(_):
    import logging

    said, steps, model = [], iter(range(1, 999)), on_xla(oracle.network(torch.float32, 50))
    logging.getLogger("vbtrain").addFilter(lambda record: said.append(record.getMessage()))

    def loss(model, batch):
        return oracle.summed_loss(model, batch) + model[0].bias[: next(steps)].sum(), len(batch[0])

    with Engine(model, oracle.sgd(model), 4, stop=30) as engine:
        Trainer(engine, loss, oracle.dataset(torch.float32), callbacks=[EMA("9 samples")]).fit()
    return "".join(said)


def test_a_run_that_keeps_compiling_says_why():
    assert "shapes are not new" in on_ranks(keeps_compiling, 1)[0]


def test_one_hash_on_any_workers_and_over_a_resume(project):
    project.write(workload.config(8) | {"device": "xla", "eval": {"every": 4}})
    project.run("one")
    project.run("two", "workers=2", "--stop-after", 5)
    project.vbtrain("resume", "two", "workers=3")
    assert summary(project / "one")["weights_sha256"] == summary(project / "two")["weights_sha256"]
    assert rows(project / "one", "eval") == rows(project / "two", "eval")


def test_tied_weights_bf16_and_a_checkpoint_that_moves_between_devices(project):
    config = {"model": {"name": "gpt", "args": {"layers": 1, "width": 16}}, "batch": {"size": 6, "micro": 3}, "stop": 9}
    project.write(
        config
        | {
            "data": {"name": "text", "args": {"context": 8, "val_fraction": 1e-5}},
            "optimizer": {"lr": 0.1, "momentum": 0.9},
        }
    )
    project.run("cpu")
    project.run("moved", "--stop-after", 3)
    assert "(xla," in project.vbtrain("resume", "moved", "device=xla", "--stop-after", 6).stderr
    project.vbtrain("resume", "moved", "device=cpu")
    assert_close(*(load_file(project / name / "model.safetensors") for name in ("moved", "cpu")), rtol=1e-3, atol=1e-4)
    project.run("bf16", "device=xla", "precision=bf16")
    full, narrow = (summary(project / name)["val_loss"] for name in ("cpu", "bf16"))
    assert 1e-6 < abs(full - narrow) < 0.05


@pytest.mark.parametrize(
    "setting",
    [
        "sync=gossip",
        "sync.diloco=true",
        "precision=fp16",
        "optimizer.shards=2",
        "compile=true",
        "model.channels_last=true",
    ],
)
def test_refusals(project, setting):
    project.write({"model": "mlp", "data": "digits", "batch": 8, "stop": 2, "device": "xla", "workers": 2})
    assert "XLA" in project.run("run", setting, status=2).stderr


def test_this_torch_is_too_old_to_shard_a_model(hard):
    assert "Upgrade torch" in hard.run("run", "workers=2", "model.shards=2", status=2).stderr
