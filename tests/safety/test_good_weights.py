"""A blow-up fails the run, and neither pruning nor an error in the user's code costs good weights."""

import itertools
import json
import math
import random
import statistics
from types import SimpleNamespace

import pytest
import torch

from lab.processes import ROOT, on_ranks, rows, summary
from tests.support import faulty, oracle
from tests.support.sweeps import sweep
from vbtrain import Callback, Engine, Trainer, TrainingError
from vbtrain.checkpoint.manifest import list_steps
from vbtrain.trainer import interval
from vbtrain.trainer.loss_watch import LossWatch

DIGITS = {"model": "mlp", "data": "digits", "batch": 32, "stop": 100, "optimizer": {"lr": 0.1}}


def saved_steps(run):
    return list(list_steps(run / "checkpoints"))


def watched(losses, samples=(32,) * 2000, rates=(0.1,) * 2000):
    """Returns the watch, and the step at which it found a blow-up, if it did."""
    watch = LossWatch(good_step=0)
    for step, (loss, size, rate) in enumerate(zip(losses, samples, rates, strict=False), 1):
        watch.observe(step, loss, size, rate)
        watch = LossWatch(**json.loads(json.dumps(vars(watch)))) if step % 97 == 0 else watch
        if watch.has_blown_up("auto", finished=step == len(losses)):
            return watch, step
    return watch, None


def falling(steps, start=2.3, end=0.05):
    return [end + (start - end) * math.exp(-step / 30) for step in range(steps)]


@pytest.mark.parametrize("seed", range(30))
def test_noise_small_batches_and_other_data_are_no_blow_up(seed):
    generator = random.Random(seed)
    curves = {
        "falling": falling(500),
        "flat": [900.0] * 500,
        "near zero": falling(300, end=1e-9) + [1e-3] * 200,
        "harder data": falling(250) + falling(250, start=6, end=2),
        "a spike that passes": [*falling(250), 1e4, 300, 20, *falling(250)],
    }
    for name, means in curves.items():
        sizes = [size for _ in range(60) for size in [generator.choice([1, 1, 2, 8, 64])] * 10]
        losses = [mean * generator.gammavariate(size / 2, 2 / size) for mean, size in zip(means, sizes, strict=False)]
        assert watched(losses, sizes, [0.01 * size**0.5 for size in sizes])[1] is None, name
    assert watched(falling(250) + [200.0] * 500)[1] is None  # targets in other units
    assert watched([-step / 10 + generator.gauss(0, 3) for step in range(500)])[1] is None
    assert watched([1.01**step for step in range(2000)])[1] is None  # as a critic's loss grows with the returns


@pytest.mark.parametrize("seed", range(30))
def test_heavy_tails_and_a_loss_that_rises_in_the_warm_up_are_no_blow_up(seed):
    generator = random.Random(seed)
    warm_up = [min(step, 100) / 1000 for step in range(1, 501)]
    squared_errors = [statistics.fmean(generator.lognormvariate(0, 2.7) for _ in range(16)) for _ in range(500)]
    assert watched(squared_errors, [16] * 500, warm_up)[1] is None
    assert watched([1 + step / 50 for step in range(500)], rates=warm_up)[1] is None
    assert watched([1.0] * 40 + [6.0] * 460, rates=warm_up)[1] is None


@pytest.mark.parametrize(
    ("after", "rate"),
    [
        ([1.3**step for step in range(1, 200)], 0.1),
        ([1e10] * 200, 0.1),
        ([1e10] * 3, 0.1),
        ([30.0] * 200, 1),
        ([5e3, 800] + [2.3] * 200, 1),
    ],
    ids=["growing", "huge", "huge at the end", "after a higher rate", "collapsed"],
)
def test_a_blow_up_is_found_with_the_last_good_step(after, rate):
    watch, step = watched(falling(150) + after, rates=[0.1] * 149 + [rate] * 201)
    assert step is not None and step <= 230 and watch.good_step == 149


def test_max_loss_replaces_the_rule():
    watch, _ = watched(falling(150) + [2.0] * 20)
    assert [watch.has_blown_up(limit, finished=False) for limit in ("auto", 1.5, 2.5)] == [False, True, False]


def test_the_step_before_a_lasting_rise_stays_protected():
    watch, step = watched(falling(150) + [2.0] * 400)
    assert step is None and watch.good_steps() == [549, 149]


def test_an_extension_that_blows_up_fails_and_keeps_the_finished_model(project):
    project.write(DIGITS | {"checkpoint": {"every": 10}, "workers": 2})
    project.run("run")
    model = (project / "run/model.safetensors").read_bytes()
    changes = ["stop=200", "optimizer.lr=0.001", "optimizer.weight_decay=2100"]
    said = project.vbtrain("resume", "run", *changes, status=1).stderr
    assert "blown up" in said and "The last good checkpoint is run/checkpoints/step-000001" in said
    assert summary(project / "run")["status"] == "failed" and 100 in saved_steps(project / "run")
    assert (project / "run/model.safetensors").read_bytes() == model
    assert json.loads(project.vbtrain("eval", "run", "--json").stdout)["val_accuracy"] > 0.8
    project.vbtrain("resume", "run", "optimizer.lr=0.1", "optimizer.weight_decay=0", "stop=200")
    assert saved_steps(project / "run") == [100, 180, 190, 200]


class Wreck(Callback):
    def on_step_end(self, trainer, report):
        if report["step"] == 30:
            with torch.no_grad():
                trainer.engine.model[2].weight *= 1e9


def test_the_last_good_checkpoint_outlives_keep_1(tmp_path):
    def fit(output, **options):
        with Engine(model := oracle.network(), oracle.sgd(model), 16, stop=80) as engine:
            options |= {"callbacks": [Wreck()], "checkpoint": {"every": 1, "keep": 1}}
            return Trainer(engine, "cross-entropy", oracle.dataset(), output=output, **options).fit()

    with pytest.raises(TrainingError, match=r"last good checkpoint is .*step-00000029"):
        fit(tmp_path / "a")
    assert saved_steps(tmp_path / "a") == [29]
    assert fit(tmp_path / "b", max_loss=False)["status"] == "finished" and saved_steps(tmp_path / "b") == [29, 80]


def test_weights_that_overflow_in_a_short_extension_replace_no_model(project):
    project.write(DIGITS | {"stop": 30, "checkpoint": {"every": 1, "keep": 1, "best": "val_loss"}})
    project.run("run")
    models = {path: path.read_bytes() for path in project.path.glob("run/*.safetensors")}
    said = project.vbtrain("resume", "run", "stop=38", "optimizer.lr=1e38", status=1).stderr
    assert "The last good checkpoint is run/checkpoints/step-00000030" in said
    assert len(models) == 2 and models == {path: path.read_bytes() for path in models}


def test_a_blow_up_that_is_stopped_writes_no_model_and_says_what_to_repeat(project):
    project.write(DIGITS | {"stop": 30})
    project.run("run")
    model = (project / "run/model.safetensors").read_bytes()
    changes = ["stop=400", "optimizer.weight_decay=40", "--stop-after", 45]
    assert "before you changed stop and optimizer" in project.vbtrain("resume", "run", *changes, status=1).stderr
    assert (project / "run/model.safetensors").read_bytes() == model


def test_keep_every_outlasts_pruning_and_a_resume(project):
    project.write(DIGITS | {"stop": 40, "checkpoint": {"every": 4, "keep": 2, "keep_every": "15 steps"}})
    project.run("run", "--stop-after", 18)
    project.vbtrain("resume", "run")
    assert saved_steps(project / "run") == [15, 30, 36, 40]


@pytest.mark.parametrize("cost", [1, 100])
def test_auto_saves_after_fifty_times_the_cost_and_within_ten_minutes(tmp_path, monkeypatch, cost):
    """On a clock of the test's own, a step takes 10 seconds."""
    now, saved = [0.0], []
    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(interval, "time", clock)
    monkeypatch.setattr("vbtrain.trainer.callbacks.checkpoint.time", clock)

    def loss(model, batch):
        now[0] += 10
        return oracle.summed_loss(model, batch), len(batch[0])

    def save(*_, **__):
        saved.append(engine.step)
        now[0] += cost

    with Engine(model := oracle.network(width=2), oracle.sgd(model), 1, stop=110) as engine:
        monkeypatch.setattr(engine.state, "save", save)
        Trainer(engine, loss, oracle.dataset(), output=tmp_path).fit()
    assert saved[:3] == ([1, 6, 11] if cost == 1 else [1, 51, 101])


@pytest.mark.parametrize(
    ("fault", "overrides"),
    [("raise:0:9", ["workers=1"]), ("raise:1:9", []), ("raise:0:9", ["model.shards=all"]), ("raise-in-eval:1:4", [])],
)
def test_an_error_in_the_loss_saves_the_last_committed_step(project, fault, overrides):
    project.write(faulty.CONFIG | {"exact": True, "checkpoint": {"every": 1000}})
    said = project.run("run", *overrides, status=1, env={"FAULT": fault}).stderr
    assert "ZeroDivisionError" in said and "faulty.py" in said and "restart" not in said
    assert saved_steps(project / "run") == [rows(project / "run")[-1]["step"]]
    project.vbtrain("resume", "run")
    project.run("whole", *overrides)
    assert summary(project / "run")["weights_sha256"] == summary(project / "whole")["weights_sha256"]


def fit_until_a_fault(group, output, place):
    def strike(where, step):
        if (where, step, engine.rank) == (place, 5, 1):
            raise ConnectionResetError(place)

    class Faulty(Callback):
        def on_step_start(self, trainer, step):
            strike("on_step_start", step.number - 1)

        def on_step_end(self, trainer, report):
            strike("on_step_end", report["step"])

        def on_log(self, trainer, row):
            strike("on_log", row["step"])

        def on_eval_end(self, trainer, metrics):
            strike("on_eval_end", trainer.engine.step)

    def stream():
        for sample in itertools.cycle(oracle.dataset()):
            strike("stream", engine.step)
            yield sample

    with Engine(model := oracle.network(width=4), oracle.sgd(model), 8, stop=9, group=group.sibling()) as engine:
        options = {"callbacks": [Faulty()], "eval": {"every": 5}, "checkpoint": {"every": 100}}
        with pytest.raises(ConnectionResetError if engine.rank else TrainingError, match=place):
            Trainer(engine, "cross-entropy", stream(), oracle.dataset(), output, **options).fit()


@pytest.mark.parametrize("place", ["on_step_start", "on_step_end", "on_log", "on_eval_end", "stream"])
def test_an_error_on_one_worker_in_a_callback_or_a_stream_saves_too(tmp_path, place):
    on_ranks(fit_until_a_fault, 2, tmp_path, place)
    assert saved_steps(tmp_path) == [5]


@pytest.mark.slow
@pytest.mark.parametrize("trace", sweep(sorted(path.name for path in (ROOT / "traces").iterdir()), in_ci=["spiky.csv"]))
def test_no_shipped_trace_is_taken_for_a_blow_up(project, trace):
    arguments = [f"batch.trace={ROOT / 'traces' / trace}", "batch.trace_end=repeat", "stop=20 epochs", "workers=1"]
    project.vbtrain("run", ROOT / "configs/digits.yaml", "output=run", *arguments)
    assert summary(project / "run")["status"] == "finished"


SMALL_GPT = ["model.args={layers: 1, width: 32}", "data.args={context: 16, val_fraction: 0.001}", "lr.warmup=20"]
SHORTENED = {
    "adaptive": ["data=digits", "stop=15 epochs"],
    **{name: ["data=digits"] for name in ("fashion-mnist", "gossip")},
    **dict.fromkeys(("gpt", "ramps", "diloco"), SMALL_GPT),
    "swarm": [],
    "llama": ["model.args.config.num_hidden_layers=1", "batch=256 tokens", "workers=1", "lr.warmup=20", "lr.decay=20"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(SHORTENED, in_ci=["adaptive", "gpt"]))
def test_no_shipped_config_is_taken_for_a_blow_up(project, name):
    project.vbtrain("run", ROOT / f"configs/{name}.yaml", "output=run", "stop=150", *SHORTENED[name])
    assert summary(project / "run")["status"] == "finished"
