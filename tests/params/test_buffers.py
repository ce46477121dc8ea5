"""Buffers that are not a normalisation's statistics."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.logs import warnings_heard
from tests.support.oracle import TRACE, dataset, network, plain, sgd, train
from vbtrain import Engine, Gossip, InputError, UsageError
from vbtrain.params.merging import BufferSample, merge

RULES = {"lowest": "min", "highest": "max", "seen": "sum", "sample": "first", "columns": "max", "late": "sum"}


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("lowest", torch.tensor(torch.inf))
        self.register_buffer("highest", torch.tensor(-torch.inf))
        self.register_buffer("seen", torch.tensor(2**40))
        self.register_buffer("sample", torch.zeros(5))
        self.register_buffer("columns", torch.empty(0))
        self.register_buffer("late", None)
        self.register_buffer("mask", torch.tensor([-torch.inf, torch.nan, 1]))

    def forward(self, inputs):
        self.lowest = torch.minimum(self.lowest, inputs.min())
        self.highest.copy_(torch.maximum(self.highest, inputs.max()))
        self.seen += len(inputs)
        self.sample.data = inputs[0].clone()
        if not self.columns.numel():
            self.columns.resize_(5).fill_(-torch.inf)
        self.columns.copy_(torch.maximum(self.columns, inputs.amax(0)))
        self.late = inputs.sum(0) + (0 if self.late is None else self.late)
        return inputs


def observed():
    model = network()
    return model.append(nn.Identity()).insert(0, Observer().double()), sgd(model[1:])


def observe(group, path, **options):
    with warnings_heard() as said:
        for resumed in (False, True):
            model, optimizer = observed()
            with Engine(model, optimizer, TRACE, micro=6, rule="constant", group=group.sibling(), **options) as engine:
                if resumed:
                    engine.load(path)
                train(engine, model, dataset(), until=None if resumed else 2)
                engine.save(path)
    return dict(model.state_dict()), said


def by_rules(group, path):
    return [observe(group, path, buffers=RULES, exact=exact) for exact in (False, True)]


def test_rules_give_the_buffers_of_one_big_batch_and_the_same_bits_on_any_workers(tmp_path):
    model, optimizer = observed()
    plain(model, optimizer, dataset(), TRACE)
    results = [each for hosts in (1, 3, (1, 1)) for each in on_ranks(by_rules, hosts, tmp_path / "saved")]
    for (loose, said), (exact, _) in results:
        assert_close(loose, dict(model.state_dict()), equal_nan=True)
        assert_close(exact, results[0][1][0], rtol=0, atol=0, equal_nan=True)
        assert not said and loose["0.seen"] == 2**40 + sum(TRACE)


class Tracker(nn.Module):
    def __init__(self, update, start=0.0):
        super().__init__()
        self.update = update
        self.register_buffer("value", torch.full((300,), start, dtype=torch.float64))

    def forward(self, inputs):
        self.value = self.update(self.value, inputs.detach())
        return inputs


def tracking(update, start=0.0, before=nn.Identity):
    return network().insert(2, before()).insert(3, Tracker(update, start))


def without_rules(group):
    def run(model, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"micro": 6, "rule": "constant", "group": group.sibling()} | options
        with warnings_heard() as said, Engine(model, optimizer, options.pop("trace", TRACE), **options) as engine:
            train(engine, model, dataset())
        return said

    def average(value, rows):
        return value.lerp(rows.mean(0), 0.1)

    for update in (average, lambda value, _: value + 1):
        model, expected = tracking(update), tracking(update)
        assert not run(model)
        plain(expected, torch.optim.SGD(expected.parameters(), 0.1), dataset(), TRACE)
        assert_close(model.state_dict(), expected.state_dict())
    with_dropout = tracking(average, before=nn.Dropout)
    can_shard = torch.__version__ >= "2.14"
    assert not run(with_dropout, model_shards="all" if can_shard else 1) and with_dropout[2].training
    with_norm = tracking(average, before=lambda: nn.BatchNorm1d(300).double())
    assert not run(with_norm, batch_norm="batch", micro=12, trace=[12, 2, 7])

    wrong = [
        (lambda value, rows: value + len(rows), 0.0),
        (lambda value, rows: value.minimum(rows.amin(0)), torch.inf),
        (lambda value, rows: value.lerp(rows.sum(0), 0.1), 0.0),
        (lambda value, rows: torch.cat([rows[:, 0], value])[:300], 0.0),
    ]
    for update, start in wrong:
        model = tracking(update, start)
        with pytest.raises(
            UsageError, match=r"'3\.value' changes in training, the batch is split.* `sum` for a counter"
        ):
            run(model)
        assert (model[3].value == start).all()
    (said,) = run(tracking(lambda value, rows: average(value, rows + 9 * torch.randn_like(rows))))
    assert "moves by the mean of the micro-batches' changes" in said  # random passes cannot be compared


@pytest.mark.parametrize("workers", [1, 2])
def test_without_a_rule_the_mean_is_tried_and_refused_if_it_is_wrong(workers):
    on_ranks(without_rules, workers)


def test_a_batch_that_is_not_cut_needs_no_rule():
    model, optimizer = observed()
    expected, plain_optimizer = observed()
    train(Engine(model, optimizer, TRACE, micro=70, rule="constant"), model, dataset())
    plain(expected, plain_optimizer, dataset(), TRACE)
    assert_close(model.state_dict(), expected.state_dict(), equal_nan=True)


@pytest.mark.parametrize("seed", range(20))
def test_merging_is_its_formula_in_any_order(seed):
    draw = random.Random(seed)
    before = torch.tensor([draw.choice([0.5, -3.0, torch.inf]) for _ in range(6)], dtype=torch.float64)
    samples = [
        BufferSample(
            (key,),
            draw.randint(1, 9),
            before.new_tensor([draw.choice([old, draw.random()]) for old in before.tolist()]),
        )
        for key in range(draw.randint(2, 5))
    ]
    total = sum(sample.weight for sample in samples) + draw.randint(0, 3)
    found = merge("b", "mean", before, samples, total)
    assert found.equal(merge("b", "mean", before, draw.sample(samples, len(samples)), total))
    for index, old in enumerate(before.tolist()):
        new = [(each.weight, float(each.values[index])) for each in samples if each.values[index] != old]
        if old == torch.inf and new:
            assert found[index] == pytest.approx(sum(w * v for w, v in new) / sum(w for w, _ in new))
        else:
            assert found[index] == pytest.approx(old + sum(w * (v - old) for w, v in new) / total)


class Cache(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1), persistent=persistent)

    def forward(self, inputs):
        self.cache = torch.zeros(len(inputs))
        return inputs


def test_a_buffer_that_is_not_saved_and_one_that_cannot_be_merged(caplog):
    model = network().append(Cache(persistent=False))
    train(Engine(model, sgd(model), TRACE, micro=6, exact=True), model, dataset())
    assert caplog.text.count("'3.cache' changes in training, but is not persistent") == 1
    model = network().append(Cache(persistent=True))
    with pytest.raises(UsageError, match=r"'3\.cache' different shapes"):
        train(Engine(model, sgd(model), TRACE, micro=6, buffers={"3.cache": "mean"}), model, dataset())


def test_a_buffer_that_the_loop_resets_at_its_top_is_no_change_of_the_forward_pass():
    model, optimizer = observed()
    engine = Engine(model, optimizer, TRACE, micro=6, buffers=RULES)
    for step in engine.steps(dataset()):
        model[0].seen.zero_()
        for inputs, _ in step:
            engine.backward(model(inputs).sum(), len(inputs))
        engine.update()
        assert model[0].seen == step.batch_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buffers": {"seen": "total"}}, "Unknown rule for buffers"),
        ({"buffers": {"sen": "sum"}}, "matches no buffer"),
        ({"buffers": ["seen"]}, "maps patterns to rules"),
        ({"buffers": RULES, "backend": Gossip()}, "Gossip cannot have `buffers`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        Engine(*observed(), 8, **options)
