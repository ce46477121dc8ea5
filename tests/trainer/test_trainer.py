"""The Trainer and a user's callbacks, from the library."""

import os
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import vbtrain
from lab import workload
from lab.processes import on_ranks, rows, summary
from tests.support import faulty
from tests.support.oracle import TRACE, dataset, network, plain, sgd, summed_loss, weights
from vbtrain import Callback, Engine, InputError, Trainer, UsageError


def loss(model, batch):
    return summed_loss(model, batch), len(batch[0])


class Tally(Callback):
    """Its state follows the steps and the weights, so a step that is seen twice or never shows."""

    def __init__(self):
        self.steps, self.total = [], torch.zeros(())

    def on_step_end(self, trainer, report):
        self.steps.append(report.step)
        self.total += next(trainer.engine.model.parameters()).detach().flatten()[0]
        trainer.log({"total": self.total})

    def state_dict(self):
        return {"steps": self.steps, "total": self.total}

    def load_state_dict(self, state):
        self.steps, self.total = state["steps"], state["total"]


def fit_workload(group, output, backend=None, callbacks=(), **options):
    torch.manual_seed(0)
    model, tally = workload.model(), Tally()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with Engine(model, optimizer, [21, 4, 37, 9] * 3, micro=4, exact=True, backend=backend, group=group) as engine:
        data = workload.data("train"), workload.data("val")
        result = Trainer(engine, workload.loss, *data, output, callbacks=[tally, *callbacks], **options).fit()
    return result["weights_sha256"], tally.steps, float(tally.total)


def stop_early(group, output):
    return fit_workload(group, output, stop_after=5)


def test_a_callbacks_state_is_resumed_on_other_workers(tmp_path):
    unbroken = fit_workload(None, tmp_path / "unbroken")
    on_ranks(stop_early, 3, tmp_path / "run")
    assert on_ranks(fit_workload, 2, tmp_path / "run") == [unbroken] * 2
    assert unbroken[1] == list(range(1, 13))
    assert [row["total"] for row in rows(tmp_path / "run")] == [row["total"] for row in rows(tmp_path / "unbroken")]


class AwaitNewcomer(Callback):
    """Gives out the swarm's address after step 3, and dawdles until another peer has joined."""

    def __init__(self, backend, store):
        self.backend, self.store = backend, store

    def on_step_end(self, trainer, report):
        if report.step == 3:
            self.store.set("address", self.backend.address)
            self.store.wait(["joining"])
        if report.step >= 3 and len(report.members) == 1:
            time.sleep(1)


class Announce(Callback):
    def __init__(self, store):
        self.store, self.steps = store, 0

    def on_start(self, trainer):
        self.store.set("joining", "")

    def on_step_end(self, trainer, report):
        self.steps += 1


def peer(group):
    if group.rank == 0:
        backend = vbtrain.Swarm("tally")
        return fit_workload(None, None, backend, [AwaitNewcomer(backend, group.store)])
    own = Announce(group.store)
    result = fit_workload(None, None, vbtrain.Swarm("tally", peers=[group.store.get("address").decode()]), [own])
    assert 0 < own.steps <= 9
    return result


def test_a_swarms_newcomer_is_handed_the_callbacks_state():
    assert on_ranks(peer, 2) == [fit_workload(None, None)] * 2


def test_the_library_writes_the_command_lines_folder(project):
    project.write(faulty.CONFIG | {"workers": 1, "threads": 1})
    project.run("command", "stop=1", "optimizer.lr=1e-30")
    project.run("command-12")
    model = faulty.model()
    model.load_state_dict(load_file(project / "command/model.safetensors"))  # the command line's initial weights
    with Engine(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), 16, micro=8, stop=12) as engine:
        data, intervals = map(faulty.data, ("train", "val")), {"checkpoint": {"every": 2}, "eval": {"every": 6}}
        returned = Trainer(engine, faulty.loss, *data, project / "library", **intervals).fit()

    def contents(run):
        logs = [{**row, "seconds": 0} for kind in ("train", "eval") for row in rows(run, kind)]
        files = sorted(str(path.relative_to(run)) for path in run.rglob("*"))
        return logs, files, summary(run).keys(), summary(run)["weights_sha256"], (run / "trace.csv").read_text()

    assert contents(project / "library") == contents(project / "command-12")
    assert returned == summary(project / "library")
    project.vbtrain("report", "library")
    assert "written by the library" in project.vbtrain("resume", "library", status=2).stderr


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, trainer):
        self.calls.append("start")

    def on_step_end(self, trainer, report):
        self.calls.append(report.step)

    def on_eval_end(self, trainer, metrics):
        self.calls.append("eval")
        trainer.log({"twice": 2 * metrics["val_loss"]})

    def on_end(self, trainer):
        self.calls.append("end")
        trainer.log({"model_saved": (trainer.output / "model.safetensors").exists()})

    def close(self):
        self.calls.append("close")


def test_hooks_come_in_order_and_the_weights_are_plain_pytorchs(tmp_path):
    model, expected, recorder = network(), network(), Recorder()
    with Engine(model, sgd(model), TRACE, rule="constant") as engine:
        options = {"shuffle": False, "callbacks": [recorder], "eval": {"every": 4}}
        result = Trainer(engine, loss, dataset(), dataset(), tmp_path, **options).fit()
    assert recorder.calls == ["start", 1, 2, 3, 4, "eval", 5, 6, 7, "eval", "end", "close"]
    assert [row["twice"] / row["val_loss"] for row in rows(tmp_path, "eval")] == [2, 2] and result["model_saved"]
    assert_close(weights(model), plain(expected, sgd(expected), dataset(), TRACE))


class Stopper(Callback):
    def __init__(self, how):
        self.how = how

    def on_step_end(self, trainer, report):
        if report.step == 3 and trainer.engine.rank == 1:
            trainer.request_stop() if self.how == "request" else os.kill(os.getpid(), signal.SIGTERM)


def stopped(group, how, backend, output):
    model = network()
    with Engine(model, sgd(model), 8, stop=500, backend=getattr(vbtrain, backend)(), group=group) as engine:
        trainer = Trainer(engine, loss, dataset(), output=output, callbacks=[Stopper(how)])
        return trainer.fit()["status"], engine.step, trainer.signal


@pytest.mark.parametrize("backend", ["AllReduce", "Gossip"])
@pytest.mark.parametrize("how", ["request", "signal"])
def test_one_worker_stops_and_saves_all(tmp_path, how, backend):
    first, second = on_ranks(stopped, 2, how, backend, tmp_path)
    status, step, number = first
    assert first == second and (status, number) == ("stopped", signal.SIGTERM if how == "signal" else None)
    assert (tmp_path / f"checkpoints/step-{step:08d}").is_dir()
    assert step == 3 + (how == "signal") or (backend == "Gossip" and step < 110)  # gossip agrees now and then


def test_running_out_of_memory_is_retried_and_the_step_is_seen_once():
    def hungry(model, batch):
        if len(batch[0]) > 5:
            raise torch.OutOfMemoryError
        return loss(model, batch)

    model, expected, tally = network(), network(), Tally()
    with Engine(model, sgd(model), TRACE, rule="constant") as engine:
        Trainer(engine, hungry, dataset(), shuffle=False, callbacks=[tally]).fit()
    assert tally.steps == list(range(1, 8))
    assert_close(weights(model), plain(expected, sgd(expected), dataset(), TRACE))


def test_a_stream_is_resumed_and_finishes_when_it_ends(tmp_path):
    for stop_after in (2, None):
        model = network()
        with Engine(model, sgd(model), 12, rule="constant") as engine:
            result = Trainer(engine, loss, iter(dataset()), dataset(), tmp_path, stop_after=stop_after).fit()
    expected = network()
    assert (result["status"], result["samples"], result["val_step"]) == ("finished", 50, 5)
    assert_close(weights(model), plain(expected, sgd(expected), dataset(), [12, 12, 12, 12, 2]))


class Unsavable(Callback):
    def state_dict(self):
        return {"file": object()}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"callbacks": [Tally]}, UsageError, "instances"),
        ({"callbacks": [Unsavable()]}, InputError, "callback Unsavable.*without pickle"),
        ({"checkpoint": {"evry": 2}}, InputError, "Did you mean 'every'"),
        ({"checkpoint": {"every": 2}}, InputError, "need a run folder"),
        ({"val": iter(())}, InputError, "validation set needs"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(options, error, message):
    model = network()
    with Engine(model, sgd(model), TRACE) as engine, pytest.raises(error, match=message):
        Trainer(engine, loss, dataset(), **options).fit()
    assert engine.step == 0
