"""The callback `rollback`, in the library. The oracle is a run without it that is told what to skip."""

import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from lab.processes import ROOT, on_ranks, rows
from vbtrain import (
    EMA,
    AllReduce,
    Callback,
    Engine,
    Given,
    Gossip,
    InputError,
    PerWorker,
    Rollback,
    Trainer,
    TrainingError,
)
from vbtrain.checkpoint.manifest import list_steps
from vbtrain.report.series import read_run
from vbtrain.schedule.tracefile import read_trace
from vbtrain.trainer.rollback.spikes import SpikeDetector

BATCH = 8
STEPS = 80
REACH = 10


def points(*poisoned, value=30.0):
    """Return a regression's samples, with `value` added to the targets in these ranges of steps."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4000, 4, generator=generator)
    targets = inputs.sum(1) + 0.1 * torch.randn(4000, generator=generator)
    for first, last in poisoned:
        targets[(first - 1) * BATCH : last * BATCH] += value
    return TensorDataset(inputs, targets)


def squares(model, batch):
    inputs, targets = batch
    return (model(inputs)[:, 0] - targets).square().sum(), len(targets)


def fit(data, output=None, callbacks=(), group=None, engine=None, loss=squares, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    settings = {"trace": BATCH, "stop": STEPS, "micro": 4, "exact": True, "schedule": "cosine"} | (engine or {})
    with Engine(model, optimizer, group=group, **settings) as made:
        shuffle = False if isinstance(data, TensorDataset) else None
        val = options.pop("val", None)
        return Trainer(made, loss, data, val, output, callbacks=callbacks, shuffle=shuffle, **options).fit()


def with_rollback(data, output=None, callbacks=(), tries=5, **options):
    rollback = Rollback(steps=REACH, tries=tries)
    return fit(data, output, [rollback, *callbacks], **options), rollback.decisions


def causes(decisions):
    return [decision["cause"] for decision in decisions]


def test_a_poisoned_batch_is_skipped_logged_and_reported(tmp_path):
    data = points((40, 40))
    summary, decisions = with_rollback(data, tmp_path / "run", [EMA("100 samples")], checkpoint={"every": "3 steps"})
    skip = [37 * BATCH, 42 * BATCH]
    assert [(each["step"], each["cause"], each["skip"]) for each in decisions] == [(40, "data", skip)]
    told = fit(data, tmp_path / "told", [EMA("100 samples")], skip=[skip])
    assert summary["weights_sha256"] == told["weights_sha256"] != fit(data)["weights_sha256"]
    assert (tmp_path / "run/ema.safetensors").read_bytes() == (tmp_path / "told/ema.safetensors").read_bytes()
    assert (summary["rollbacks"], summary["rollback_skipped_samples"]) == (1, 5 * BATCH) and summary["goodput"] < 1
    assert rows(tmp_path / "run", "rollback", "events.jsonl") == decisions
    assert f"{skip} are skipped" in read_run(tmp_path / "run")["rollbacks"][0]
    assert not (tmp_path / "run/set-aside").exists() and len(list_steps(tmp_path / "run/checkpoints")) == 3


@pytest.mark.parametrize("value", [30.0, math.nan])
def test_a_longer_stretch_widens_the_skip(value):
    data = points((40, 48), value=value)
    summary, decisions = with_rollback(data)
    start, end = decisions[-1]["skip"]
    assert causes(decisions) == ["data"] * 2 and start <= 39 * BATCH and end >= 48 * BATCH
    assert summary["weights_sha256"] == fit(data, skip=[[start, end]])["weights_sha256"]


def test_a_batch_that_harms_later_steps_is_found():
    data = points()
    data.tensors[1][35 * BATCH] = 0

    def with_a_trap(model, batch):
        """The batch with the target 0 has a normal loss, and a huge gradient."""
        loss, count = squares(model, batch)
        push = 2000 * model[1].bias.sum() * (batch[1] == 0).sum()
        return loss + push - push.detach(), count

    summary, decisions = with_rollback(data, loss=with_a_trap, engine={"loss_per_micro": True})
    assert decisions[0]["step"] == 37 and decisions[-1]["skip"][0] <= 35 * BATCH
    assert summary["rollback_skipped_samples"] == 5 * BATCH


def test_a_lasting_change_of_the_data_costs_no_samples():
    data = points((40, 500), value=4.0)
    summary, decisions = with_rollback(data, tries=3)
    assert causes(decisions) == ["data", "data", "data", "gave up"] and summary["rollback_skipped_samples"] == 0
    assert summary["weights_sha256"] == fit(data)["weights_sha256"]


def test_a_spike_in_the_last_step_is_handled():
    summary, decisions = with_rollback(points((STEPS, STEPS)))
    assert causes(decisions) == ["data"] and (summary["status"], summary["steps"]) == ("finished", STEPS)


class Crash(BaseException):
    """The Trainer saves nothing when this is raised."""


class Interrupter(Callback):
    """Crashes or stops the run after a number of steps, including those that it takes again."""

    def __init__(self, steps, crashes):
        self.steps, self.crashes = steps, crashes

    def on_step_end(self, trainer, report):
        self.steps -= 1
        if self.steps == 0 and self.crashes:
            trainer.engine.state.writer.wait()
            raise Crash
        if self.steps == 0:
            trainer.request_stop()


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 1, 2, 4))])
def test_crashes_and_stops_change_no_decision_bit_or_row(tmp_path, seed):
    generator = random.Random(seed)
    first = generator.randrange(20, 40)
    poisoned = [(first, first + generator.choice([0, 5])), (75, 500 if seed % 2 else 75)]
    data = points(*poisoned, value=4.0)
    options = {"val": TensorDataset(*points()[:8]), "eval": {"every": "25 steps"}, "tries": 2, "max_loss": False}
    # In epochs, a skip shortens the schedule. So the result depends on the step at which it takes effect.
    options["engine"] = {"stop": "0.22 epochs" if seed % 3 == 0 else STEPS}
    unbroken, expected = with_rollback(data, tmp_path / "unbroken", **options)
    options["checkpoint"] = {"every": f"{generator.choice([2, 7])} steps", "keep": 1}
    summary = {}
    while summary.get("status") != "finished":
        interrupter = Interrupter(generator.randrange(4, 22), crashes=generator.random() < 0.7)
        try:
            summary, decisions = with_rollback(data, tmp_path / "broken", [interrupter], **options)
        except Crash:
            assert len(list_steps(tmp_path / "broken/checkpoints")) <= 4
    assert expected and decisions == expected == rows(tmp_path / "broken", "rollback", "events.jsonl")
    assert summary["weights_sha256"] == unbroken["weights_sha256"]
    for kind in ("train", "eval"):
        logs = [[row | {"seconds": 0} for row in rows(tmp_path / run, kind)] for run in ("broken", "unbroken")]
        assert logs[0] == logs[1]


class FlipBit(Callback):
    """Flips a bit of the exponent in one worker's gradient or output, in every attempt at a step until it commits."""

    def __init__(self, step, rank, where):
        self.step, self.rank, self.where, self.armed = step, rank, where, False

    def on_start(self, trainer):
        def flip(tensor):
            flipped = tensor.detach().clone()
            flipped.view(-1).view(torch.int32)[flipped.abs().argmin()] ^= 1 << 30
            return flipped.clamp(-2000, 2000) if self.armed else tensor  # an infinite gradient would be skipped

        def on_output(_, __, output):
            if self.where == "output":
                return output + (flip(output) - output).detach() if self.armed else None
            if output.requires_grad:
                output.register_hook(flip)

        trainer.engine.model[1].register_forward_hook(on_output)

    def on_step_start(self, trainer, step):
        self.armed = (step.number, trainer.engine.rank) == (self.step, self.rank)

    def on_step_end(self, trainer, report):
        if report["step"] == self.step:
            self.step = None


LAYOUTS = {
    "plain": {"shards": 1},
    "optimizer shards": {"shards": "all"},
    "model shards": {"model_shards": "all"},
    "diloco": {"backend": {"diloco": {"replicas": 2, "every": 4, "after": 0}}},
}


def faults_and_poison(group, layout, folder):
    def run(function, data, *arguments, **options):
        engine = dict(LAYOUTS[layout])
        if "backend" in engine:
            engine["backend"] = AllReduce(**engine["backend"])
        return function(data, *arguments, group=group.sibling(), engine=engine | {"stop": 45}, **options)

    clean = run(fit, points())["weights_sha256"]
    for where in ("gradient", "output"):
        summary, (decision,) = run(with_rollback, points(), None, [FlipBit(36, 1, where)])
        assert (decision["cause"], decision["faulty_step"], summary["weights_sha256"]) == ("hardware", 36, clean)
        assert [name.partition(" on ")[0] for name in decision["workers"]] == ["worker 1"]
    data = points((40, 40))
    run(with_rollback, data, folder, stop_after=38)
    summary, (decision,) = run(with_rollback, data, folder)  # its snapshots are too new, so it loads a checkpoint
    assert summary["weights_sha256"] == run(fit, data, skip=[decision["skip"]])["weights_sha256"]


@pytest.mark.parametrize(
    "layout", [name if name == "optimizer shards" else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
def test_a_flipped_bit_is_blamed_on_its_worker_and_costs_no_data(layout, tmp_path):
    on_ranks(faults_and_poison, 2, layout, tmp_path / "run")


def test_outside_exact_mode_a_spike_that_does_not_repeat_costs_no_data():
    inexact = {"exact": False, "trace": PerWorker(BATCH)}
    summary, decisions = with_rollback(points(), None, [FlipBit(36, 0, "output")], engine=inexact)
    assert causes(decisions) == ["chance"]
    assert summary["weights_sha256"] == fit(points(), engine=inexact)["weights_sha256"]
    assert causes(with_rollback(points((40, 40)), engine=inexact)[1]) == ["data"]


def test_it_never_goes_back_over_a_live_change():
    class HalveTheRate(Callback):
        def on_step_end(self, trainer, report):
            if report["step"] == 38:
                trainer.engine.state.steering.take({"id": {"optimizer.lr": {"value": 0.01, "config": 0.01}}})

    data = points((40, 40))
    summary, (decision,) = with_rollback(data, None, [HalveTheRate()])
    assert decision["skip"] == [38 * BATCH, 42 * BATCH]
    assert summary["weights_sha256"] == fit(data, None, [HalveTheRate()], skip=[decision["skip"]])["weights_sha256"]


def test_a_branch_goes_back_no_further_than_its_start(tmp_path):
    data = points((40, 40))
    with_rollback(data, tmp_path / "trunk", stop_after=38)
    _, (decision,) = with_rollback(data, tmp_path / "branch", resume=tmp_path / "trunk")
    assert decision["skip"] == [38 * BATCH, 42 * BATCH]


def test_a_damaged_older_checkpoint_stops_the_run_until_it_is_deleted(tmp_path):
    data = points((40, 40))
    with_rollback(data, tmp_path, stop_after=38, checkpoint={"every": "1000 steps"})
    (tmp_path / "checkpoints/step-00000000/part-00000.safetensors").write_bytes(b"")
    with pytest.raises(TrainingError, match="must go back to step 29"):
        with_rollback(data, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-00000000")
    summary, decisions = with_rollback(data, tmp_path)
    assert summary["status"] == "finished" and decisions[-1]["skip"][0] == 38 * BATCH


def test_one_callback_serves_two_runs():
    rollback = Rollback(steps=REACH)
    counts = [fit(data, None, [rollback])["rollbacks"] for data in (points((40, 40)), points())]
    assert counts == [1, 0]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*points((40, 40)).tensors, strict=True)


def test_a_stream_is_read_again():
    summary, decisions = with_rollback(Stream())
    assert summary["weights_sha256"] == fit(points((40, 40)), skip=[decisions[0]["skip"]])["weights_sha256"]


def test_steps_that_the_caller_sizes_are_asked_for_again():
    samples = list(Stream())

    def step(index):
        return samples[index * BATCH :][: BATCH - index % 3]

    given = {"trace": Given(), "stop": f"{STEPS} steps"}
    summary, (decision,) = with_rollback(step, engine=given)
    assert summary["weights_sha256"] == fit(step, engine=given, skip=[decision["skip"]])["weights_sha256"]


def test_what_cannot_go_back_is_refused():
    with pytest.raises(InputError, match="generator"):
        with_rollback(iter(Stream()))
    with pytest.raises(InputError, match="gossip"):
        with_rollback(points(), engine={"backend": Gossip(), "exact": False})
    with pytest.raises(InputError, match="twice"):
        with_rollback(points(), None, [Rollback()])
    for arguments in ({"steps": 0}, {"tries": 2.5}, {"deviations": math.nan}):
        with pytest.raises(InputError, match=next(iter(arguments))):
            Rollback(**arguments)


@pytest.mark.parametrize("trace", sorted(path.name for path in (ROOT / "traces").glob("*.csv")))
def test_no_batch_of_a_shipped_trace_makes_heavy_tailed_losses_a_spike(trace):
    """As in a classifier that has learnt, most samples have a loss near 0, and one in fifty a high one."""
    generator = np.random.default_rng(0)
    detector = SpikeDetector(start=2.3, start_samples=1000)
    for size in read_trace(Path(ROOT, "traces", trace))[0].sizes.tolist():
        loss = float(np.mean(generator.exponential(3, size) * (generator.random(size) < 0.02)))
        assert loss <= (detector.limit(size, size, 6.0) or math.inf)
        detector.observe(loss, size)
    assert detector.limit(1024, 1024, 6.0) < 1 < detector.limit(4, 4, 6.0)
