"""The built-in callbacks, metrics that are not sums, and `vbtrain eval`."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import vbtrain
from lab import workload
from lab.processes import on_ranks, rows, summary
from tests.run.test_audit import contents
from tests.support.oracle import TRACE, dataset, network, sgd, weights
from vbtrain import EMA, Callback, EarlyStop, Engine, InputError, Trainer

OWN = """
import vbtrain

class Count(vbtrain.Callback):
    def __init__(self, by):
        self.by, self.total = by, 0.0
    def on_step_end(self, trainer, report):
        self.total += self.by * report.loss
        trainer.log({"total": self.total})
    def state_dict(self):
        return {"total": self.total}
    def load_state_dict(self, state):
        self.total = state["total"]

def metrics():
    from torchmetrics.classification import MulticlassF1Score
    averages = {"f1": "macro", "each": None}
    return {name: MulticlassF1Score(5, average=each, ignore_index=-100) for name, each in averages.items()}
"""
CALLBACKS = [{"name": "own.py:Count", "args": {"by": 2}}, {"name": "ema", "args": {"half_life": "100 tokens"}}]


class History(Callback):
    def on_start(self, trainer):
        self.weights = []

    def on_step_end(self, trainer, report):
        self.weights.append(weights(trainer.engine.model))


def averaged(group, folder, backend):
    model, history = network(), History()
    with Engine(model, sgd(model), TRACE, group=group, backend=backend and vbtrain.Gossip()) as engine:
        Trainer(engine, "cross-entropy", dataset(), dataset(), folder, callbacks=[history, EMA("30 samples")]).fit()
    return torch.stack(history.weights)


@pytest.mark.parametrize("gossip", [None, True])
def test_the_average_halves_a_steps_weight_in_each_half_life(tmp_path, gossip):
    history, sizes = torch.stack(on_ranks(averaged, 3, tmp_path, gossip)).mean(0), torch.tensor(TRACE).double()
    shares = (1 - 0.5 ** (sizes / 30)) * 0.5 ** ((sizes.sum() - sizes.cumsum(0)) / 30)
    model = network()
    model.load_state_dict(load_file(tmp_path / "ema.safetensors"))
    assert_close(weights(model), shares @ history / shares.sum())
    inputs, targets = dataset().tensors
    expected = torch.nn.functional.cross_entropy(model(inputs), targets).item()
    assert summary(tmp_path)["val_ema_loss"] == pytest.approx(expected)


def test_one_state_and_one_average_on_any_workers_and_over_a_resume(project):
    project.write(OWN, "own.py")
    settings = {"callbacks": [*CALLBACKS, "early-stop"], "metrics": "own.py:metrics", "eval": {"every": 4}}
    project.write(workload.config(12) | settings | {"checkpoint": {"best": "val_ema_f1"}})
    project.run("one")
    project.run("three", "workers=3", "--stop-after", 5)
    project.vbtrain("resume", "three", "workers=2")
    for name in ("ema.safetensors", "best.safetensors"):
        assert (project / "one" / name).read_bytes() == (project / "three" / name).read_bytes()
    assert rows(project / "one", "eval") == rows(project / "three", "eval")
    assert rows(project / "one")[-1]["total"] == rows(project / "three")[-1]["total"]
    assert {"val_each_4", "val_ema_f1"} < rows(project / "one", "eval")[0].keys()

    before = contents(project / "one")
    assert json.loads(project.vbtrain("eval", "one", "--json").stdout) == rows(project / "one", "eval")[-1]
    assert contents(project / "one") == before
    project.vbtrain("audit", "three")


def scores(group):
    from torchmetrics import classification, regression

    metrics = {
        "f1": classification.MulticlassF1Score(3, average="macro"),
        "auc": classification.MulticlassAUROC(3),
        "r": (regression.PearsonCorrCoef().double(), lambda output, batch: (output[:, 0], batch[0][:, 0])),
    }
    model = network()
    with Engine(model, sgd(model), [4], micro=7, group=group) as engine:
        return Trainer(engine, "cross-entropy", dataset(), dataset(), metrics=metrics).evaluate()


def test_each_sample_counts_once_as_in_scikit_learn():
    from sklearn.metrics import f1_score, roc_auc_score

    (inputs, targets), found = dataset().tensors, on_ranks(scores, 3)
    output = network()(inputs).detach()
    assert found[0]["val_f1"] == pytest.approx(f1_score(targets, output.argmax(1), average="macro"))
    assert found[0]["val_auc"] == pytest.approx(roc_auc_score(targets, output.softmax(1), multi_class="ovr"))
    assert found[0]["val_r"] == pytest.approx(torch.corrcoef(torch.stack([output[:, 0], inputs[:, 0]]))[0, 1].item())
    assert found == [scores(None)] * 3


def test_early_stopping_counts_over_a_resume_and_stays_stopped(tmp_path):
    class Scripted(Callback):
        def on_eval_end(self, trainer, metrics):
            metrics["val_f1"] = [0.1, 0.3, 0.2, 0.5, 0.505, float("nan"), 0.4, 0.9, 0.9][trainer.engine.step - 1]

    def fit(patience=3, **options):
        model, callbacks = network(), [EarlyStop("val_f1", patience, min_delta=0.01), Scripted()]
        with Engine(model, sgd(model), [4] * 9) as engine:
            options |= {"callbacks": callbacks, "eval": {"every": 1}}
            return Trainer(engine, "cross-entropy", dataset(), dataset(), tmp_path, **options).fit()["steps"]

    assert [fit(stop_after=5), fit(), fit(), fit(patience=4)] == [5, 7, 7, 9]


def test_another_frameworks_hook_is_named(caplog):
    class Keras(Callback):
        def on_train_end(self): ...

    model = network()
    with Engine(model, sgd(model), [4]) as engine:
        Trainer(engine, "cross-entropy", dataset(), callbacks=[Keras()])
    assert "Keras.on_train_end is no hook" in caplog.text


def test_a_profile_of_chosen_steps(hard):
    hard.run("run", "callbacks=[{name: profile, args: {first: 3, steps: 2}}]")
    events = json.loads((hard / "run/profile/steps-3-4-rank-0.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("callbacks=[emma]", "Did you mean 'ema'"),
        ("callbacks=[ema]", "half_life: 10k samples"),
        ("callbacks=[{name: ema, args: {half_life: 10 steps}}]", "would change with the batch"),
        ("callbacks=[{name: early-stop, args: {patients: 1}}]", "Did you mean 'patience'"),
        ("callbacks=[{name: early-stop, args: {metric: val_los}}]", "Did you mean 'val_loss'"),
        ("callbacks=[json:JSONDecoder]", "subclass of vbtrain.Callback"),
        ("metrics=os:getcwd", "dictionary of torchmetrics"),
        ("log.wandb={projct: x}", "Did you mean 'project'"),
    ],
)
def test_refused_before_training(hard, setting, message):
    assert message in hard.run("run", setting, status=2).stderr and not (hard / "run").exists()


def test_a_metric_that_does_not_fit_is_refused_before_training():
    from torchmetrics.classification import MulticlassF1Score

    model = network()
    with Engine(model, sgd(model), [4]) as engine, warnings.catch_warnings(action="ignore"):
        with pytest.raises(InputError, match="The metric 'f1' refuses"):
            Trainer(engine, "cross-entropy", dataset(), dataset(), metrics={"f1": MulticlassF1Score(7)}).fit()
        assert engine.step == 0
