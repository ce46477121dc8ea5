"""Several optimizers, wrappers, matrix optimizers, and what is left after `close`."""

import copy
import itertools
from collections import defaultdict

import pytest
import torch
from safetensors.torch import save
from torch import optim
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.logs import warnings_heard
from tests.support.oracle import TRACE, adamw, batches, dataset, network, plain, sgd, summed_loss, train, weights
from vbtrain import Callback, Engine, Gossip, InputError, Trainer, UsageError


def muon_and_adamw(model):
    return [optim.Muon([model[0].weight, model[2].weight], 0.02), optim.AdamW([model[0].bias, model[2].bias], 0.01)]


class Holder:
    """It is no subclass of torch's, and has no state of its own."""

    def __init__(self, model):
        self.optimizers = muon_and_adamw(model)

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Inert(optim.Optimizer):
    """Its own groups and `state_dict` are not those that do the work."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.02})
        self.matrices, self.vectors = muon_and_adamw(model)

    def step(self):
        self.matrices.step()
        self.vectors.step()


def plain_with_rules(factors):
    model = network()
    optimizers = muon_and_adamw(model)
    for batch in batches(dataset(), TRACE):
        model.zero_grad()
        (summed_loss(model, batch) / len(batch[0])).backward()
        for optimizer, rate, factor in zip(optimizers, (0.02, 0.01), factors, strict=True):
            optimizer.param_groups[0]["lr"] = rate * (len(batch[0]) / TRACE[0]) ** factor
            optimizer.step()
    return weights(model)


def resumed(group, make, path, **options):
    for again in (False, True):
        model = network()
        with Engine(model, make(model), TRACE, micro=6, group=group.sibling(), **options) as engine:
            if again:
                engine.load(path)
            train(engine, model, dataset(), until=None if again else 3)
            engine.save(path)
    return weights(model)


def several(group, path):
    for make in (muon_and_adamw, Holder, Inert):
        assert_close(resumed(group, make, path, rule="linear"), plain_with_rules([1, 1]))
    for shards in (1, "all"):
        found = resumed(group, muon_and_adamw, path, rule=["root", "constant"], shards=shards)
        assert_close(found, plain_with_rules([0.5, 0]))
    return resumed(group, muon_and_adamw, path, rule=["root", "adam"], shards="all", exact=True, clip_norm=0.5)


def test_each_gets_its_rules_rate_and_is_saved_whole_in_any_layout(tmp_path):
    first, *others = (on_ranks(several, hosts, tmp_path / "saved")[-1] for hosts in (1, 3, (1, 1)))
    assert all(first.equal(other) for other in others)


def muon_state(group):
    model = network()
    with Engine(model, muon_and_adamw(model), TRACE, shards="all", group=group) as engine:
        train(engine, model, dataset())
        return [tuple(each["momentum_buffer"].shape) for each in engine.state.optimizers.parts[0].state.values()]


def test_muon_is_sharded_by_whole_tensors():
    assert on_ranks(muon_state, 3) == [[(300, 5)], [(3, 300)], []]


def test_a_rule_that_scales_the_gradient_reaches_only_its_own_optimizer():
    def final(rules, order):
        model = network()
        optimizers = [optim.SGD(model[index].parameters(), 0.01, 0.9) for index in (0, 2)]
        train(Engine(model, optimizers[::order], TRACE, rule=rules[::order]), model, dataset())
        return weights(model)

    assert_close(*(final(["linear-momentum", "root"], order) for order in (1, -1)))


def test_a_scheduler_for_each(tmp_path):
    for again in (False, True):
        model = network()
        optimizers = muon_and_adamw(model)
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        engine = Engine(model, optimizers, TRACE, scheduler=schedulers)
        if again:
            engine.load(tmp_path / "saved")
        train(engine, model, dataset(), until=None if again else 3)
        engine.save(tmp_path / "saved")
    assert [each.get_last_lr() for each in schedulers] == [[0.02 / 2**7], [0.01 / 2**7]]


def closed(group, options):
    model, expected = network(), network()
    optimizer, reference = adamw(model), adamw(expected)
    with Engine(model, optimizer, TRACE, rule="constant", group=group, **options) as engine:
        train(engine, model, dataset())
    plain(expected, reference, dataset(), TRACE)
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    save(model.state_dict())  # safetensors refuses tensors that share memory
    for each in (model, expected):
        each[2].bias.data.add_(group.rank)
    assert_close(plain(copy.deepcopy(model), sgd(model), dataset(), []), weights(expected))
    assert_close(plain(model, optimizer, dataset(), TRACE), plain(expected, reference, dataset(), TRACE))


@pytest.mark.parametrize(("hosts", "options"), [(1, {}), (2, {}), ((2, 1), {"shards": "all"})])
def test_after_close_the_model_and_the_optimizer_are_ordinary_ones(hosts, options):
    on_ranks(closed, hosts, options)


def closed_by_one(group):
    model = network()
    optimizer = adamw(model)
    engine = Engine(model, optimizer, TRACE, group=group)
    train(engine, model, dataset())
    group.timeout = 0.2
    with warnings_heard() as said:
        if group.rank == 0:
            engine.close()
    with pytest.raises(UsageError, match="in shards"):
        optimizer.state_dict()
    return said


def test_a_worker_that_closes_alone_does_not_wait_for_long():
    assert "Not all workers called engine.close()" in on_ranks(closed_by_one, 2)[0][0]


def test_step_hooks_fire_once_a_step_with_a_narrow_state():
    model, calls = network(torch.float32), []
    optimizer = adamw(model)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with Engine(model, optimizer, TRACE, state_dtype="bf16") as engine:
        train(engine, model, dataset(torch.float32))
    assert calls == ["before", "after"] * len(TRACE)
    assert {each["exp_avg"].dtype for each in optimizer.state.values()} == {torch.float32}


class Noisy(optim.Optimizer):
    """It draws random numbers, assigns to `.data`, and has no rate."""

    def __init__(self, parameters):
        super().__init__(parameters, {"size": lambda: 0.01})

    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.data = each.data - group["size"]() * each.grad * torch.rand_like(each)


def noisy(group, path):
    with warnings_heard() as said:
        return resumed(group, lambda model: Noisy(model.parameters()), path, exact=True), said[0]


def test_an_optimizer_that_draws_random_numbers_is_exact(tmp_path):
    (first, said), *others = itertools.chain(*(on_ranks(noisy, workers, tmp_path / "saved") for workers in (1, 2)))
    assert all(first.equal(other) for other, _ in others) and "Noisy has no `lr`" in said


@pytest.mark.parametrize(("rule", "warnings"), [("constant", 0), ("root", 1)])
def test_rprop_says_that_it_ignores_a_change_of_rate(caplog, rule, warnings):
    model = network()
    train(Engine(model, optim.Rprop(model.parameters()), TRACE, rule=rule), model, dataset())
    assert caplog.text.count("Rprop takes only its first step size") == warnings


def plateau(group):
    model = network()
    optimizer = sgd(model)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
    with Engine(model, optimizer, [4, 1] * 10, micro=2, scheduler=scheduler, backend=Gossip(), group=group) as engine:
        return [report.lr for report in train(engine, model, dataset())], scheduler.get_last_lr()[0]


def test_under_gossip_a_plateau_is_judged_by_the_whole_batch():
    first, second = on_ranks(plateau, 2)
    assert first == second and first[1] < 0.01


class Halve(Callback):
    def on_step_end(self, trainer, report):
        trainer.engine.state.optimizers.given[0].param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(("rate", "last"), [(0.5, 0.5 / 2**7), (0.1, 0.1 / 2**4)])
def test_a_resume_restores_a_groups_values_unless_the_user_has_changed_them(tmp_path, rate, last):
    for lr, stop_after in ((0.5, 3), (rate, None)):
        model = network()
        optimizer = optim.SGD(model.parameters(), lr)
        with Engine(model, optimizer, TRACE) as engine:
            Trainer(
                engine, "cross-entropy", dataset(), output=tmp_path, stop_after=stop_after, callbacks=[Halve()]
            ).fit()
    assert optimizer.param_groups[0]["lr"] == last


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (muon_and_adamw, {"rule": ["root"]}, InputError, "1 rules for 2"),
        (muon_and_adamw, {"rule": "adam"}, InputError, "not Muon"),
        (muon_and_adamw, {"rule": ["root", "adascale"]}, InputError, "all optimizers must use it"),
        (muon_and_adamw, {"rule": ["root", "adm"]}, InputError, "Did you mean 'adam'"),
        (Holder, {"shards": "all"}, InputError, "tensorwise = True"),
        (lambda model: [sgd(model), adamw(model)], {}, UsageError, "is in two optimizers"),
        (lambda model: model.parameters(), {}, UsageError, "not a generator"),
    ],
)
def test_refusals(make, options, error, message):
    model = network()
    with pytest.raises(error, match=message):
        Engine(model, make(model), 8, **options)


def test_an_optimizers_state_that_cannot_be_saved_ends_the_first_step(tmp_path):
    class Keeps(optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["thing"] = object()

    model = network()
    with Engine(model, Keeps(model.parameters()), TRACE) as engine, pytest.raises(InputError, match="state of Keeps"):
        Trainer(engine, "cross-entropy", dataset(), output=tmp_path).fit()
    assert engine.step == 1


def hooked(group, early, **options):
    model, expected = network(), network()
    optimizer = sgd(model)

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    if early:
        optimizer.register_step_pre_hook(clip)
    with Engine(model, optimizer, TRACE, rule="constant", group=group.sibling(), **options) as engine:
        if not early:
            optimizer.register_step_pre_hook(clip)
        train(engine, model, dataset())
    assert_close(weights(model), plain(expected, sgd(expected), dataset(), TRACE, clip=0.3))


def reset(optimizer, _):
    optimizer.state.clear()


def replace_state(optimizer, _):
    optimizer.state = defaultdict(dict)


def halve_a_moment(optimizer, model):
    optimizer.state[model[0].weight]["exp_avg"].mul_(0.5)


def set_rate_by_state(optimizer, _):
    optimizer.param_groups[0]["lr"] = sum(float(each["exp_avg"].norm()) for each in optimizer.state.values()) / 50


def with_state_used(group, use, **options):
    """It is used between steps 2 and 3, and then in step 5 just before the update."""
    expected = network()
    optimizer = adamw(expected)
    for number, batch in enumerate(batches(dataset(), TRACE), 1):
        optimizer.zero_grad()
        (summed_loss(expected, batch) / len(batch[0])).backward()
        if number in (3, 5):
            use(optimizer, expected)
        optimizer.step()
    model = network()
    optimizer = adamw(model)
    with Engine(model, optimizer, TRACE, rule="constant", group=group.sibling(), **options) as engine:
        for step in engine.steps(dataset(), shuffle=False):
            for batch in step:
                engine.backward(summed_loss(model, batch), len(batch[0]))
            if step.number == 5:
                use(optimizer, model)
            if engine.update().committed and step.number == 2:
                use(optimizer, model)
    assert_close(weights(model), weights(expected))


def hooks_and_state(group):
    for options in ({}, {"shards": "all"}):
        hooked(group, True, **options)
        hooked(group, False, **options)
        for use in (reset, replace_state, halve_a_moment, set_rate_by_state):
            with_state_used(group, use, **options)


@pytest.mark.parametrize("hosts", [2, pytest.param((1, 1), marks=pytest.mark.slow)])
def test_step_hooks_and_the_state_of_a_sharded_optimizer_work_as_in_a_plain_loop(hosts):
    on_ranks(hooks_and_state, hosts)


def state_used_by_one(group):
    model = network()
    optimizer = adamw(model)
    engine = Engine(model, optimizer, TRACE, group=group)
    train(engine, model, dataset(), until=1)
    if group.rank == 0:
        group.timeout = 0.1
        with pytest.raises(UsageError, match=r"not all of them have come to use it.* shards=1"):
            len(optimizer.state)
    group.barrier()


def test_a_sharded_state_that_only_one_worker_uses_is_refused():
    on_ranks(state_used_by_one, 2)


def saved_by_one(group, path):
    model = network()
    engine = Engine(model, sgd(model), TRACE, group=group)
    if group.rank:
        return group.gather(None)
    with pytest.raises(UsageError, match=r"all must call engine\.save"):
        engine.save(path)


def test_saving_on_one_worker_alone_says_what_is_wrong(tmp_path):
    on_ranks(saved_by_one, 2, tmp_path / "saved")


def test_a_scheduler_that_needs_an_argument_is_refused():
    from timm.scheduler import CosineLRScheduler

    model = network()
    with pytest.raises(UsageError, match="cannot give `epoch` to CosineLRScheduler"):
        Engine(model, optimizer := sgd(model), TRACE, scheduler=CosineLRScheduler(optimizer, 5))
