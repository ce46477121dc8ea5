"""A run that goes back to a snapshot ends as one that never did."""

import itertools

import pytest
import torch

from lab.processes import on_ranks, rows, summary
from tests.support import oracle
from vbtrain import Callback, Engine, Gossip, InputError, Trainer, UsageError
from vbtrain.checkpoint.manifest import list_steps


class GoBack(Callback):
    """Takes a snapshot after step 4, and goes back to it from steps 9 and 7."""

    def __init__(self):
        self.turns = [9, 7]

    def on_step_end(self, trainer, report):
        if report["step"] == 4:
            self.snapshot = trainer.engine.snapshot()
        elif self.turns[:1] == [report["step"]]:
            self.turns.pop(0)
            trainer.engine.restore(self.snapshot)


def without_times(run, kind):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows(run, kind)]


QUICK = {
    "optimizer shards": ["optimizer.shards=all", "data.loaders=1"],
    "model shards": ["model.shards=all"],
    "gossip": ["exact=false", "lr.rule=root", "sync={backend: gossip, algorithm: choco}"],
    "diloco": ["sync.diloco={every: 3, after: 2, bits: 4, replicas: 3}"],
}
SLOW = {
    "swarm": ["sync.backend=dht"],
    "fp16": ["precision=fp16", "optimizer.shards=1"],
    "bf16": ["precision=bf16", "optimizer.state_dtype=bf16", "optimizer.parameter_dtype=bf16"],
    "two groups of shards": ["workers=4", "model.shards=2"],
    "adaptive": ["batch.adaptive={min: 8, max: 32}", "stop=400 samples", "lr.warmup=0"],
    "adafactor": ["optimizer.name=adafactor", "lr.rule=root"],
    "power": ["exact=false", "lr.rule=root", "workers=3", "sync={backend: gossip, algorithm: power}"],
}


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)])
def test_a_callback_that_restores_leaves_the_run_folder_of_an_unbroken_run(hard, case):
    settings = ["workers=2", "eval.every=3", *(QUICK | SLOW)[case]]
    ema = "{name: ema, args: {half_life: 40 samples}}"
    hard.run("unbroken", *settings, f"callbacks=[{ema}]")
    hard.run("run", *settings, f"callbacks=[{ema}, '{__file__}:GoBack']")
    assert [row["step"] for row in rows(hard / "run", "rewind", "events.jsonl")] == [4, 4]
    assert summary(hard / "run")["weights_sha256"] == summary(hard / "unbroken")["weights_sha256"]
    for name in ("trace.csv", "ema.safetensors"):
        assert (hard / "run" / name).read_bytes() == (hard / "unbroken" / name).read_bytes()
    for kind in ("train", "eval"):
        assert without_times(hard / "run", kind) == without_times(hard / "unbroken", kind)


class Repeating(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(oracle.dataset())


def own_loop_with_a_detour(group, stream):
    model = oracle.network()
    with Engine(model, oracle.adamw(model), oracle.TRACE, rule="constant", micro=oracle.MICRO, group=group) as engine:
        detours = 2
        for step in engine.steps(Repeating() if stream else oracle.dataset(), shuffle=False, shared=stream):
            for batch in step:
                sign = -1 if detours and step.number > 2 else 1  # steps that must leave no trace
                engine.backward(sign * oracle.summed_loss(model, batch), count=len(batch[0]))
            engine.update()
            if engine.step == 2:
                snapshot = engine.snapshot()
            if engine.step == len(oracle.TRACE) and detours:
                detours -= 1
                engine.restore(snapshot)
        return oracle.weights(model)


@pytest.mark.parametrize("stream", [False, True])
def test_a_users_own_loop_goes_on_from_a_snapshot_as_plain_pytorch_would(stream):
    model = oracle.network()
    expected = oracle.plain(model, oracle.adamw(model), oracle.dataset(), oracle.TRACE)
    torch.testing.assert_close(on_ranks(own_loop_with_a_detour, 2, stream), [expected] * 2)


def test_a_load_during_an_evaluation_and_a_restore_between_fits_rewind_the_logs(tmp_path):
    class LoadOnce(Callback):
        done = False

        def on_eval_end(self, trainer, metrics):
            if trainer.engine.step == 6 and not self.done:
                self.done = True
                trainer.engine.load(tmp_path / "checkpoints/step-00000002")

    with Engine(model := oracle.network(), oracle.sgd(model), 8, stop=8) as engine:
        options = {"callbacks": [LoadOnce()], "eval": {"every": 3}, "checkpoint": {"every": 2, "keep": 9}}
        trainer = Trainer(engine, "cross-entropy", oracle.dataset(), oracle.dataset(), tmp_path, **options)
        start = engine.snapshot()
        first = trainer.fit()
        assert [row["step"] for row in rows(tmp_path)] == list(range(1, 9))
        assert [row["step"] for row in rows(tmp_path, "eval")] == [3, 6, 8]
        engine.restore(start)
        trainer.options.stop_after = 3
        assert trainer.fit()["steps"] == len(rows(tmp_path)) == max(list_steps(tmp_path / "checkpoints")) == 3
        trainer.options.stop_after = None
        assert trainer.fit()["weights_sha256"] == first["weights_sha256"]


def test_what_cannot_go_back_is_refused():
    first, second = (Engine(model := oracle.network(), oracle.sgd(model), 8, stop=4) for _ in range(2))
    with first, second:
        snapshot = second.snapshot()
        with pytest.raises(UsageError, match="same engine"):
            first.restore(snapshot)
        with pytest.raises(InputError, match="An iterator cannot go back"):
            for step in second.steps(itertools.cycle(oracle.dataset())):
                for batch in step:
                    second.backward(oracle.summed_loss(model, batch), count=len(batch[0]))
                second.update()
                if second.step == 3:
                    second.restore(snapshot)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Rprop])
def test_a_range_test_of_rates_before_the_first_step_leaves_no_trace(kind):
    """The optimizer has no state yet when the snapshot is taken, and its rate is edited afterwards."""

    def run(range_tests):
        model = oracle.network()
        optimizer = kind(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        with Engine(model, optimizer, oracle.TRACE, rule="constant", scheduler=scheduler) as engine:
            start = engine.snapshot()
            for _ in range(range_tests):
                for until in (1, 2, 3):
                    optimizer.param_groups[0]["lr"] *= 10
                    oracle.train(engine, model, oracle.dataset(), until=until)
                engine.restore(start)
            oracle.train(engine, model, oracle.dataset())
        return oracle.weights(model)

    assert torch.equal(run(2), run(0))


def snapshot_of_the_mean(group):
    model = oracle.network()
    with Engine(model, oracle.sgd(model), 8, stop=1, backend=Gossip(), group=group) as engine, engine.consensus():
        with pytest.raises(UsageError, match="own weights"):
            engine.snapshot()
        return True


def test_no_snapshot_is_taken_while_the_model_holds_the_replicas_mean():
    assert all(on_ranks(snapshot_of_the_mean, 2))


def test_a_step_that_the_others_will_commit_cannot_be_abandoned():
    model = oracle.network()
    with Engine(model, oracle.sgd(model), [8]) as engine:
        for step in engine.steps(oracle.dataset()):
            for batch in step:
                engine.backward(oracle.summed_loss(model, batch), len(batch[0]))
            engine.reduce()
            with pytest.raises(UsageError, match=r"after engine\.reduce"):
                engine.abandon()
            assert engine.update().committed
