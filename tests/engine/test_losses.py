"""Counts, metrics, and losses that are not the sum they should be."""

import pytest
import torch
from pytest import approx
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from lab.processes import on_ranks
from tests.support.logs import warnings_heard
from tests.support.oracle import TRACE, batches, dataset, network, plain, sgd, summed_loss, train, weights
from vbtrain import Callback, Engine, Gossip, Trainer, UsageError
from vbtrain.tasks import losses
from vbtrain.trainer.options import CheckpointOptions


def weighted_loss(class_weights, own_count=True):
    class_weights = torch.tensor(class_weights, dtype=torch.float64)

    def loss(model, batch):
        logits, targets = model(batch[0]), batch[1]
        right, rare = logits.argmax(1) == targets, targets == 0
        metrics = {"accuracy": (right.sum(), len(targets)) if own_count else right.sum()}
        metrics["recall"] = (right[rare].sum(), rare.sum())
        return cross_entropy(logits, targets, class_weights, reduction="sum"), class_weights[targets].sum(), metrics

    return loss


def fit(loss, group=None, data=None, **options):
    model = network()
    with Engine(model, sgd(model), TRACE, **{"micro": 6, "rule": "constant"} | options, group=group) as engine:
        return model, Trainer(engine, loss, data or dataset(), data or dataset(), shuffle=False).fit()


def weighted(group, class_weights, options):
    model, summary = fit(weighted_loss(class_weights), group, **options)
    return weights(model), summary


@pytest.mark.parametrize("class_weights", [[0.01, 0.3, 0.07], [1.0, 5.0, 2.0]])
def test_class_weights_as_the_count_and_metrics_with_their_own(class_weights):
    def mean(model, batch):
        return cross_entropy(model(batch[0]), batch[1], torch.tensor(class_weights).double()) * len(batch[1])

    model, (inputs, targets) = network(), dataset().tensors
    (alone, _), (found, summary) = (on_ranks(weighted, n, class_weights, {"exact": True})[0] for n in (1, 3))
    assert found.equal(alone)
    assert_close(found, plain(model, sgd(model), dataset(), TRACE, mean))
    right = model(inputs).argmax(1) == targets
    assert summary["val_loss"] == approx(mean(model, (inputs, targets)).item() / len(targets))
    assert (summary["val_accuracy"], summary["val_recall"]) == (
        right.double().mean(),
        right[targets == 0].double().mean(),
    )
    assert "val_perplexity" not in summary


def gossip_rows(group):
    model, rows = network(), []

    class Rows(Callback):
        def on_log(self, trainer, row):
            rows.append(row["accuracy"])

    with (
        warnings_heard() as said,
        Engine(model, torch.optim.SGD(model.parameters(), 0), TRACE, backend=Gossip(), group=group) as engine,
    ):
        Trainer(engine, weighted_loss([0.01, 0.3, 0.07]), dataset(), shuffle=False, callbacks=[Rows()]).fit()
    assert not said
    return rows


def test_under_gossip_too():
    expected = [float((network()(x).argmax(1) == y).double().mean()) for x, y in batches(dataset(), TRACE)]
    assert on_ranks(gossip_rows, 2)[0] == approx(expected)


@pytest.mark.parametrize(
    ("loss", "warning"),
    [
        (weighted_loss([1.0, 5.0, 2.0], own_count=False), "`accuracy` is divided by that count"),
        (lambda model, batch: (summed_loss(model, batch), len(batch[1])), None),
    ],
)
def test_a_loss_of_doubtful_form_gets_one_warning_and_trains(caplog, loss, warning):
    assert fit(loss)[1]["status"] == "finished"
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_loss_that_only_works_in_training_is_not_in_the_way():
    def penalised(model, batch):
        inputs = batch[0].requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().sum(), len(inputs)

    model = network()
    assert Trainer(Engine(model, sgd(model), TRACE), penalised, dataset()).fit()["status"] == "finished"


@pytest.mark.parametrize("over", ["the same samples", "halves"])
def test_two_backward_calls_in_a_micro_batch(caplog, over):
    model, expected = network(), network()
    engine = Engine(model, sgd(model), [8] * 3, rule="constant")
    for step in engine.steps(dataset(), shuffle=False):
        for inputs, targets in step:
            for rows in (slice(0, 4), slice(4, 8)) if over == "halves" else (slice(0, 8),) * 2:
                engine.backward(summed_loss(model, (inputs[rows], targets[rows])), len(targets[rows]))
        engine.update()
    assert_close(weights(model), plain(expected, sgd(expected), dataset(), [8] * 3))
    assert caplog.text.count("called twice in one micro-batch") == (over != "halves")


@pytest.mark.parametrize(
    ("count", "metrics", "message"),
    [
        (4, {"grad_norm": 1}, "'grad_norm' is already a field"),
        (4, {"each": torch.ones(3)}, r"'each' is of shape \(3,\)"),
        (4, {"name": "text"}, "'name' is a str"),
        (torch.ones(4), {}, "one number"),
        (-0.5, {}, "cannot be -0.5"),
    ],
)
def test_bad_counts_and_metrics_are_refused_before_the_first_step(count, metrics, message):
    def loss(model, batch):
        assert not model.training
        return summed_loss(model, batch), count, metrics

    with pytest.raises(UsageError, match=message):
        fit(loss, clip_norm=1.0)


def test_soft_labels():
    inputs, targets = dataset().tensors
    data, expected = TensorDataset(inputs, 0.1 + 0.7 * torch.eye(3).double()[targets]), network()
    model, summary = fit("cross-entropy", data=data)
    assert_close(weights(model), plain(expected, sgd(expected), data, TRACE))
    assert summary["val_accuracy"] == (model(inputs).argmax(1) == targets).double().mean()
    logits = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    for dim, count in ((1, 8), (2, 6)):
        labels = logits.flip(0).softmax(dim)
        total = -(labels * logits.log_softmax(dim)).sum()
        assert_close(losses.cross_entropy(torch.nn.Identity(), (logits, labels))[:2], (total, torch.tensor(count)))


def test_which_way_a_metric_is_better():
    higher = ["val_accuracy", "val_acc", "val_f1", "val_macro_f1", "val_top5", "val_mAP", "val_roc_auc"]
    lower = ["val_loss", "val_perplexity", "val_top1_error", "val_dice_loss", "val_gap"]
    assert [name for name in higher + lower if CheckpointOptions(best=name).higher_is_better()] == higher
    assert "lowest val_gap. That is a guess" in CheckpointOptions(best="val_gap").describe_best()[1]


def with_another_backward_pass(group):
    def leaves_a_gradient(model, batch):
        model[0].weight.square().sum().backward()
        return summed_loss(model, batch)

    def clears_it(model, batch):
        summed_loss(model, batch).backward()
        model.zero_grad(set_to_none=bool(group.rank))
        return summed_loss(model, batch)

    model, expected = network(), network()
    with Engine(model, sgd(model), [1, 8], group=group.sibling()) as engine:
        with pytest.raises(UsageError, match=r"left a gradient in '0\.weight'.* Add the term to the loss"):
            train(engine, model, dataset(), leaves_a_gradient)
        assert engine.step == 0
    with Engine(model, sgd(model), TRACE, micro=6, rule="constant", group=group.sibling()) as engine:
        train(engine, model, dataset(), clears_it)
    assert_close(weights(model), plain(expected, sgd(expected), dataset(), TRACE))


def test_gradients_from_another_backward_pass_are_refused_unless_they_are_cleared():
    on_ranks(with_another_backward_pass, 2)
