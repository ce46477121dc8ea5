"""The step against plain PyTorch on one big batch."""

import itertools

import pytest
import torch
from pytest import approx
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from lab.processes import on_ranks
from tests.support import oracle
from tests.support.oracle import dataset, network, plain, train, weights
from vbtrain import AllReduce, Engine


class Vector(nn.Module):
    def __init__(self, *values, dtype=torch.float64):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(values, dtype=dtype))


def every_rule(group):
    for rule in oracle.RULES:
        assert_close(
            oracle.with_engine(group.sibling(), rule), oracle.by_formula(rule, group.size), rtol=1e-9, atol=1e-10
        )


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, (2, 1), (2, 2)])
def test_every_rule_matches_its_formula(hosts):
    on_ranks(every_rule, hosts)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("constant", [0.899, 0.717301, 0.481324499]),
        ("linear", [0.899, 0.172204, 0.081743148]),
        ("root", [0.899, 0.535602, 0.381717956041]),
        ("linear-momentum", [0.899, 0.444904, 0.013749948]),
    ],
)
def test_golden_trajectories(rule, expected):
    model, found = Vector(1.0), []
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01), [64, 256, 32], rule=rule)
    for step in engine.steps(range(10)):
        for batch in step:
            engine.backward(len(batch) * model.x**2 / 2, count=len(batch))
        engine.update()
        found.append(model.x.item())
    assert found == approx(expected, rel=1e-10)


def adamw_steps(group):
    model, found = Vector(1.0, -2.0, 3.0), []
    engine = Engine(
        model, torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.01), [4, 4], shards="all", group=group
    )
    for step, gradient in zip(
        engine.steps(range(4)), torch.tensor([[0.1, -0.2, 0.3], [0.3, 0.1, 0]], dtype=torch.float64), strict=True
    ):
        for batch in step:
            engine.backward(model.x, count=len(batch), gradient=gradient * len(batch))
        engine.update()
        found += model.x.tolist()
    return found


def test_golden_adamw():
    expected = [0.89900001, -1.898000005, 2.89700000333, 0.806322902196, -1.86946830271, 2.82709718108]
    assert on_ranks(adamw_steps, 2) == [approx(expected, rel=1e-10)] * 2


def weighted_step(group, pairs, exact):
    """Each micro-batch is one (count, mean gradient). Returns the step's gradient and its report."""
    model = Vector(0.0)
    engine = Engine(
        model, torch.optim.SGD(model.parameters(), 1.0), [len(pairs)], micro=1, exact=exact, group=group.sibling()
    )
    for step in engine.steps(pairs, shuffle=False, collate=lambda items: items[0]):
        for count, mean in step:
            engine.backward(model.x * mean * count, count=count)
        report = engine.update()
    return -model.x.item(), report.get("skipped", False)


def weighted_cases(group):
    for exact in (False, True):
        assert (
            weighted_step(group, [(2, 1.0), (6, 3.0)], exact)
            == weighted_step(group, [(6, 3.0), (2, 1.0)], exact)
            == (2.5, False)
        )
        assert weighted_step(group, [(1, 100.0), (99, 0.0)], exact) == (1, False)
        assert weighted_step(group, [(4, 2.0), (0, torch.nan)], exact) == (2, False)
        assert weighted_step(group, [(0, torch.nan), (0, torch.nan)], exact) == (0, True)
        assert weighted_step(group, [(4, 2.0), (4, torch.nan)], exact) == (0, True)
        assert weighted_step(group, [(4, torch.inf), (4, 2.0)], exact) == (0, True)


@pytest.mark.parametrize("workers", [1, 3])
def test_gradients_are_weighted_by_count(workers):
    on_ranks(weighted_cases, workers)


def batch_norm_statistics(group):
    model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
    model.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))
    train(Engine(model, torch.optim.SGD(model.parameters(), 0.1), [5], micro=3, group=group), model, dataset())
    return model.state_dict()


def test_buffers_move_once_by_the_weighted_mean_and_idle_workers_leave_them_alone():
    inputs = dataset().tensors[0]
    for state in on_ranks(batch_norm_statistics, 4):
        assert_close(state["0.running_mean"], 0.1 * inputs[:5].mean(0))
        assert_close(state["0.running_var"], 0.9 + 0.1 * (3 * inputs[:3].var(0) + 2 * inputs[3:5].var(0)) / 5)
        assert state["0.num_batches_tracked"] == 1 and state["mask"].equal(torch.tensor([-torch.inf, 0.1]))


class Awkward(nn.Module):
    """Frozen, unused, rarely used and tied parameters, one of them inside and outside reentrant checkpoints."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen, self.unused, self.rare = (nn.Linear(5, 300) for _ in range(4))
        self.middle, self.tied, self.last = nn.Linear(300, 300), nn.Linear(300, 300), nn.Linear(300, 300)
        self.tied.weight = self.middle.weight
        self.frozen.requires_grad_(False)
        self.double()

    def forward(self, x):
        hidden = self.first(x) + self.frozen(x)
        if (chosen := x[:, :1] > 1.3).any():
            hidden = hidden + chosen * self.rare(x)
        for layer in (self.last, self.middle, self.tied):
            hidden = checkpoint(layer, hidden.tanh(), use_reentrant=True)
        return nn.functional.linear(hidden, self.last.weight)[:, :3]


def awkward(group, options, overlap):
    model = Awkward()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1)
    engine = Engine(
        model,
        optimizer,
        [1, 7, 13, 2, 20],
        micro=4,
        rule="constant",
        backend=AllReduce(overlap=overlap),
        group=group,
        **options,
    )
    train(engine, model, dataset())
    return weights(model)


@pytest.mark.parametrize(
    ("hosts", "options", "overlap"),
    [
        (3, {}, None),
        (2, {"exact": True}, True),
        ((1, 1), {"shards": 2}, True),
        ((2, 1), {"no_overlap": ["last"]}, True),
    ],
)
def test_awkward_parameters(hosts, options, overlap):
    model = Awkward()
    expected = plain(
        model, torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1), dataset(), [1, 7, 13, 2, 20]
    )
    first, *others = on_ranks(awkward, hosts, options, overlap)
    assert_close(first, expected, rtol=1e-8, atol=1e-9)
    assert all(first.equal(other) for other in others)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1.0, 1e12, 1e30])
def test_exact_sums_keep_float32_accuracy_at_any_scale(scale):
    """The gradients also jump by a million between steps, up and down."""
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(4, 40, 300, generator=generator) * torch.logspace(0, -4, 300)
    terms *= scale * torch.tensor([1, 1e6, 1e-3, 1]).view(4, 1, 1)
    model = Vector(*[0.0] * 300, dtype=torch.float32)
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.0), [40] * 4, micro=1, exact=True, clip_norm=1.0)
    for step in engine.steps(TensorDataset(terms.view(-1, 300)), shuffle=False):
        for (term,) in step:
            engine.backward(model.x, count=1, gradient=term[0])
        expected = terms[step.number - 1].double().mean(0)
        if engine.reduce():
            assert_close(model.x.grad.double(), expected, rtol=3e-7, atol=1e-11 * float(expected.abs().max()))
        report = engine.update()
        assert not report.committed or report.grad_norm == approx(float(expected.norm()), rel=1e-6, abs=0)
    assert engine.step == 4


class Recorded(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 100

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write(f"{index}\n")
        return index


def prefetched(group, path):
    model, steps = Vector(0.0), []
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1), [4, 8, 3], micro=3, group=group)
    for step in engine.steps(Recorded(path), loaders=2):
        steps.append([])
        for batch in step:
            steps[-1] += batch.tolist()
            engine.backward(model.x * 1, count=len(batch))
        engine.update()
    return steps


def test_prefetching_takes_exactly_the_samples_of_the_trace(tmp_path):
    steps = [first + second for first, second in zip(*on_ranks(prefetched, 2, tmp_path / "read"), strict=True)]
    assert list(map(len, steps)) == [4, 8, 3]
    assert sorted(map(int, (tmp_path / "read").read_text().split())) == sorted(set(itertools.chain(*steps)))


@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "NAdam", "ASGD", "Adafactor"])
def test_other_optimizers(name):
    kind, model = getattr(torch.optim, name), network()
    assert_close(on_ranks(with_optimizer, 2, kind)[1], plain(model, kind(model.parameters()), dataset(), oracle.TRACE))


def with_optimizer(group, kind):
    model = network()
    train(Engine(model, kind(model.parameters()), oracle.TRACE, rule="constant", group=group), model, dataset())
    return weights(model)


def test_exact_mode_with_two_parameters_that_get_one_gradient_tensor():
    model = nn.ModuleList([Vector(1.0, 1.0), Vector(1.0, 1.0)])
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1), [1], exact=True)
    train(engine, model, dataset(), lambda model, _: ((model[0].x[None] + model[1].x[None]) * torch.ones(1, 2)).sum())
    assert weights(model).tolist() == approx([0.9] * 4)
