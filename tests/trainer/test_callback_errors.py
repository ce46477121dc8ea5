"""After an error in a callback, no checkpoint pairs a step's weights with a callback's state of another step."""

import os
import signal
from pathlib import Path

import pytest
import torch

import vbtrain
from lab.processes import on_ranks, summary
from tests.support import elastic
from tests.support.elastic import Fleet
from tests.support.logs import warnings_heard
from vbtrain.checkpoint.manifest import latest_checkpoint, list_steps, read_manifest

HOOKS = ("on_step_start", "on_micro_batch_end", "on_step_end", "on_log", "on_eval_end")


class Tally(vbtrain.Callback):
    """Counts in two halves, between which it may fail. The count changes the training."""

    def __init__(self, hook="on_step_end", fails_at=None, only_first=False):
        self.halves = [0, 0]
        self.fails_at = fails_at
        self.only_first = only_first
        setattr(self, hook, self.count)

    def on_start(self, trainer):
        trainer.engine.model[2].register_forward_hook(lambda _, inputs, output: output / (1 + self.halves[1] % 3))

    def count(self, trainer, *_):
        if self.only_first and trainer.engine.rank:
            return
        self.halves[0] += 1
        if trainer.engine.step == self.fails_at or os.path.exists(f"fail-callback-{os.getppid()}"):
            raise ZeroDivisionError("a mistake")
        self.halves[1] += 1

    def state_dict(self):
        return {"halves": self.halves}

    def load_state_dict(self, state):
        self.halves = state["halves"]


class Record(Tally):
    """Leaves the training alone, so that its count may differ among workers."""

    def on_start(self, trainer):
        pass


class Stateless(vbtrain.Callback):
    def __init__(self, hook, fails_at, kind=None):
        self.kind = kind
        self.fails_at = fails_at
        setattr(self, hook, self.fail)

    def fail(self, trainer, what=None):
        if trainer.engine.step == self.fails_at and (self.kind is None or what["kind"] == self.kind):
            raise ZeroDivisionError("a mistake")


def fit(group, output, *callbacks, every=3, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Identity(), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    group = group and group.sibling()
    with vbtrain.Engine(model, optimizer, [8] * 6, micro=4, exact=True, group=group) as engine:
        options = {"checkpoint": {"every": every} | options, "resume": True} if output else {}
        options |= {"callbacks": callbacks, "eval": {"every": 2}}
        data = elastic.data("val")
        return vbtrain.Trainer(engine, elastic.loss, data, data, output, **options).fit()["weights_sha256"]


def fail(*arguments, **options):
    with warnings_heard() as heard, pytest.raises((ZeroDivisionError, vbtrain.TrainingError), match="a mistake"):
        fit(*arguments, **options)
    return " ".join(heard)


def _fail_and_mend(group, folder, hook, failing=0, every=3):
    rank = group.rank if group else 0
    make = Record if hook == "on_micro_batch_end" else Tally
    unbroken, mended = make(hook), make(hook)
    expected = fit(None, None, unbroken)
    said = fail(group, folder, make(hook, 4 if rank == failing else None), every=every)
    assert rank or ("Step 4 is not saved, because the" in said and "checkpoint is of step 3." in said), said
    assert latest_checkpoint(folder / "checkpoints").step == 3
    assert fit(group, folder, mended) == expected and mended.halves == unbroken.halves


@pytest.mark.parametrize("hook", HOOKS)
def test_a_mended_run_ends_like_an_unbroken_one(tmp_path, hook):
    _fail_and_mend(None, tmp_path, hook)


def _on_two_workers(group, folder):
    for hook, failing, every in (("on_step_end", 0, 3), ("on_log", 1, 1), ("on_eval_end", 1, 3)):
        _fail_and_mend(group, folder / hook, hook, failing, every)


@pytest.mark.slow
def test_it_does_so_whichever_worker_failed(tmp_path):
    on_ranks(_on_two_workers, 2, tmp_path)


@pytest.mark.parametrize(
    ("failing", "counting", "saved"),
    [("on_step_start", "on_step_end", 4), ("on_step_end", "on_step_end", 4), ("on_eval_end", "on_eval_end", 3)],
)
def test_the_error_of_a_callback_without_state_costs_a_step_only_if_it_must(tmp_path, failing, counting, saved):
    def callbacks():
        return Tally(counting), vbtrain.EMA("20 samples")

    expected = fit(None, None, *callbacks())
    fail(None, tmp_path / "run", *callbacks(), Stateless(failing, 4))
    assert max(list_steps(tmp_path / "run/checkpoints")) == saved
    assert fit(None, tmp_path / "run", *callbacks()) == expected


def test_a_best_step_is_saved_although_its_row_made_a_callback_fail(tmp_path):
    fail(None, tmp_path, Stateless("on_log", 2, "eval"), best="val_loss")
    assert read_manifest(tmp_path / "checkpoints/best").step == 2


class EvaluatesWhenSignalled(Record):
    def count(self, trainer, *_):
        self.halves[0] += 1
        if trainer.engine.step == 4:
            os.kill(os.getpid(), signal.SIGTERM)
            trainer._loop.run.signal = signal.SIGTERM  # as if it had interrupted the first micro-batch
            trainer.evaluate()
        self.halves[1] += 1


@pytest.mark.parametrize(("hook", "count"), [("on_step_end", 4), ("on_eval_end", 2)])
def test_a_signal_lets_a_callback_with_a_state_finish_its_evaluation(tmp_path, hook, count):
    fit(None, tmp_path, EvaluatesWhenSignalled(hook))
    checkpoint = latest_checkpoint(tmp_path / "checkpoints")
    assert checkpoint.step == 4 and saved_halves(tmp_path) == [count, count]


def saved_halves(run):
    (state,) = latest_checkpoint(Path(run) / "checkpoints").content["states"][0]["callbacks"].values()
    return dict(state["dict"])["halves"]


def test_the_command_line_says_what_it_has_kept(project):
    project.write(elastic.CONFIG | {"stop": 6, "callbacks": [{"name": f"{__file__}:Tally"}], "workers": 2})
    broken = f"callbacks=[{{name: '{__file__}:Tally', args: {{fails_at: 4}}}}]"
    failed = project.start("run", "config.yaml", "output=run", broken).wait(1)
    assert "There is no checkpoint yet" in failed.stderr and not list_steps(project / "run/checkpoints")
    project.run("run", "--resume")
    assert saved_halves(project / "run") == [6, 6]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "failing"), [("Tally", 0), ("Record, args: {only_first: true}", 0)])
def test_the_other_nodes_go_on_with_a_whole_state(project, name, failing):
    name, comma, args = name.partition(",")
    fleet = Fleet(project, f"callbacks=[{{name: '{__file__}:{name}'{comma}{args}}}]", "checkpoint.every=7")
    nodes = fleet.start(2)
    (project / f"fail-callback-{nodes[failing].pid}").touch()
    assert "a mistake" in nodes.pop(failing).wait(1).stderr
    fleet.trains_on(*nodes)
    fleet.finish(*nodes, lost_nothing=not args)
    assert saved_halves(fleet.run) == [summary(fleet.run)["steps"]] * 2
