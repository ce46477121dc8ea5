"""Parameters that a module, a loop or another optimizer moves, replaces or edits."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.logs import warnings_heard
from tests.support.oracle import TRACE, batches, dataset, network, plain, sgd, summed_loss, train, weights
from vbtrain import Engine, Gossip, Trainer, UsageError


def clamp_by_assignment(model, _):
    model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)


def clamp_data(model, _):
    model[0].weight.data.clamp_(-0.3, 0.3)


def decay(model, _):
    with torch.no_grad():
        model[2].weight.mul_(0.9)


def flatten(model, _):
    """As an RNN's `flatten_parameters()` does on a GPU."""
    model[0].weight.data = model[0].weight.data.clone()


def average_into_frozen(model, _):
    model.teacher.data.lerp_(model[2].bias.data, 0.5)


def renormalise_rows(model, inputs):
    """What `max_norm` does: only to the rows that these samples look up."""
    nn.functional.embedding((inputs[:, 0].abs() * 100).long(), model[0].weight, max_norm=0.4)


EDITS = [clamp_by_assignment, clamp_data, decay, flatten, average_into_frozen]
LAYOUTS = [{}, {"shards": 1}, {"exact": True}]


def with_teacher():
    model = network()
    model.teacher = nn.Parameter(torch.zeros(3, dtype=torch.float64), requires_grad=False)
    return model


def editing(edit):
    def loss(model, batch):
        edit(model, batch[0])
        return nn.functional.cross_entropy(model(batch[0]) + model.teacher, batch[1], reduction="sum")

    return loss


def plain_loop(in_forward=lambda *_: None, after_step=lambda *_: None):
    model = with_teacher()
    optimizer = sgd(model)
    for number, batch in enumerate(batches(dataset(), TRACE), 1):
        optimizer.zero_grad()
        (editing(in_forward)(model, batch) / len(batch[0])).backward()
        optimizer.step()
        after_step(model, number)
    return weights(model)


def engine_loop(group, in_forward=lambda *_: None, after_step=lambda *_: None, **options):
    model = with_teacher()
    with (
        warnings_heard() as said,
        Engine(model, sgd(model), TRACE, rule="constant", group=group, **{"micro": 6} | options) as e,
    ):
        for step in e.steps(dataset(), shuffle=False):
            for batch in step:
                e.backward(editing(in_forward)(model, batch), len(batch[0]))
            if e.update().committed:
                after_step(model, step.number)
    return weights(model), said


def every_edit(group):
    for edit in EDITS:
        for options in [*LAYOUTS, {"shards": "all"}]:
            found, said = engine_loop(group.sibling(), edit, **options)
            assert_close(found, plain_loop(edit), msg=lambda m, case=(edit, options): f"{case}: {m}")
            assert not said


@pytest.mark.parametrize("hosts", [1, 3, (1, 1)])
def test_a_forward_pass_that_writes_weights_does_so_once_a_step(hosts):
    on_ranks(every_edit, hosts)


def exact_edits(group):
    return [engine_loop(group.sibling(), edit, exact=True)[0] for edit in (*EDITS, renormalise_rows)]


def test_and_gives_the_same_bits_on_any_workers():
    assert_close(on_ranks(exact_edits, 1)[0], on_ranks(exact_edits, 2)[1], rtol=0, atol=0)


def shrink(model, _):
    model[2].weight.data.mul_(0.9)


def shrink_by_assignment(model, _):
    model[2].weight.data = model[2].weight.data * 0.9


def swap(model, _):
    model.teacher.data, model[2].bias.data = model[2].bias.data, model.teacher.data


def edits_between_steps(group):
    for edit in (swap, shrink, shrink_by_assignment, decay, average_into_frozen):
        for options in [*LAYOUTS, {"shards": "all"}]:
            found, said = engine_loop(group.sibling(), after_step=edit, **options)
            assert_close(found, plain_loop(after_step=edit), msg=lambda m, case=(edit, options): f"{case}: {m}")
            assert not said


@pytest.mark.parametrize("hosts", [1, 2, (1, 1)])
def test_an_edit_between_steps_is_made_once_even_where_workers_share_the_weights(hosts):
    on_ranks(edits_between_steps, hosts)


def late(edit, first_step, clock):
    """Return an edit that begins in the given step. `clock` has an entry for each step that is done."""
    return lambda model, inputs: len(clock) + 1 >= first_step and edit(model, inputs)


def with_late_edit(group, edit, first_step, **options):
    clock = []
    arguments = (late(edit, first_step, clock), lambda *_: clock.append(1))
    expected = plain_loop(*arguments)
    clock.clear()
    found, said = engine_loop(group.sibling(), *arguments, **options)
    assert_close(found, expected)
    assert not said


def normalise(model, _):
    with torch.no_grad():
        model[0].weight.div_(model[0].weight.norm(dim=1, keepdim=True))


def late_edits(group):
    """Step 3 has one sample, and so an idle worker. Step 5 has several passes on every worker."""
    for options in LAYOUTS:
        with_late_edit(group, clamp_data, 3, **options)
        with_late_edit(group, clamp_data, 5, **options)
        with_late_edit(group, decay, 3, **options)
        for edit in (decay, shrink):
            with pytest.raises(UsageError, match=r"'2\.weight' was edited in place .* Assign to `\.data`"):
                with_late_edit(group, edit, 5, **options)
    with_late_edit(group, normalise, 5)
    with_late_edit(group, shrink, 5, micro=70)
    with_late_edit(group, shrink_by_assignment, 5)


def test_an_edit_in_place_that_begins_late_counts_once_or_is_refused():
    on_ranks(late_edits, 2)


def late_edits_outside_passes(group):
    for edit in (shrink, decay):

        def after_step(model, number, edit=edit):
            return number >= 4 and edit(model, None)

        assert_close(engine_loop(group.sibling(), after_step=after_step)[0], plain_loop(after_step=after_step))

    model, expected = network(), network()
    optimizer = sgd(expected)
    steps = itertools.count(1)
    optimizer.register_step_pre_hook(lambda *_: shrink(expected, None) if next(steps) >= 5 else None)
    with Engine(model, sgd(model), TRACE, micro=6, rule="constant", group=group.sibling()) as engine:
        for step in engine.steps(dataset(), shuffle=False):
            for batch in step:
                engine.backward(summed_loss(model, batch), len(batch[0]))
            if step.number >= 5:
                shrink(model, None)
            engine.update()
    assert_close(weights(model), plain(expected, optimizer, dataset(), TRACE))


@pytest.mark.parametrize("hosts", [3, (1, 1)])
def test_a_late_edit_outside_the_passes_is_made_once_too(hosts):
    on_ranks(late_edits_outside_passes, hosts)


def test_a_model_that_is_too_large_to_clone_is_checksummed_in_its_first_steps(monkeypatch):
    monkeypatch.setattr("vbtrain.params.watch.SMALL_BYTES", 0)
    assert_close(engine_loop(None, clamp_data)[0], plain_loop(clamp_data))
    assert_close(engine_loop(None, average_into_frozen, micro=70)[0], plain_loop(average_into_frozen))
    for edit in (shrink, average_into_frozen):
        with pytest.raises(UsageError, match="was edited in place"):
            engine_loop(None, edit)


def test_one_worker_refuses_passes_that_write_other_values_too():
    with pytest.raises(UsageError, match="gives it other values in each micro-batch"):
        engine_loop(None, initialise_from_data)


def rounded(group):
    model = network(torch.float32)
    with Engine(
        model, torch.optim.SGD(model.parameters(), 0), [4] * 6, parameter_dtype="bf16", shards="all", group=group
    ) as e:
        for step in e.steps(dataset(torch.float32)):
            for batch in step:
                e.backward(summed_loss(model, batch), len(batch[0]))
            if e.update().committed and step.number == 4:
                model[2].bias.data.fill_(2)
    return model[2].bias.tolist()


@pytest.mark.parametrize("hosts", [1, 2, (1, 1)])
def test_master_weights_follow_an_edit(hosts):
    assert on_ranks(rounded, hosts)[-1] == [2, 2, 2]


def gossip_clamps(group):
    options = {"backend": Gossip(), "group": group}
    return engine_loop(in_forward=clamp_by_assignment, **options)[0][:1500].abs().max()


def test_gossip_keeps_an_edit_and_its_mixing():
    assert all(0.25 < largest < 0.32 for largest in on_ranks(gossip_clamps, 2))


def initialise_from_data(model, inputs):
    model[2].bias.data.copy_(inputs.mean(0)[:3])


def replace_parameter(model, _):
    model[0].weight = nn.Parameter(model[0].weight.detach())


def replace_module(model, _):
    model[2] = nn.Linear(300, 3).double()


def assign_state(model, _):
    model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)


def grow(model, _):
    model[2].bias.data = torch.zeros(1, 3, dtype=torch.float64)


def refusals(group):
    def by_rank(name):
        return lambda model, number: number == 3 and model.get_parameter(name).data.add_(group.rank)

    cases = [
        ({"in_forward": initialise_from_data}, "'2.bias', and gives it other values in each micro-batch"),
        ({"in_forward": replace_parameter}, "'0.weight' was replaced"),
        ({"after_step": replace_module}, "'2.weight' .also '2.bias'. was replaced"),
        ({"after_step": assign_state}, "'0.weight' .* was replaced"),
        ({"after_step": grow}, "'2.bias' was moved or cast, or resized"),
        ({"after_step": by_rank("2.bias"), "shards": 1}, "same values in the parameter '2.bias'"),
        ({"after_step": by_rank("teacher")}, "same values in the parameter 'teacher'"),
    ]
    for case, message in cases:
        with pytest.raises(UsageError, match=message):
            engine_loop(group.sibling(), **case)


def test_what_cannot_be_followed_stops_every_worker_and_is_named():
    on_ranks(refusals, 2)


def off_by_rounding(group):
    def nudge(model, number):
        model[2].bias.data.mul_(1 + 1e-9 * group.rank)

    return engine_loop(group, after_step=nudge, shards=1)[1]


def test_replicas_that_differ_by_rounding_are_told_of_once():
    for (message,) in on_ranks(off_by_rounding, 2):
        assert "'2.bias' differ by rounding" in message


def second_optimizer(group, has_own_pass):
    model = network()
    head = torch.optim.SGD(model[2].parameters(), 0.1)
    with Engine(model, torch.optim.SGD(model[0].parameters(), 0.1), TRACE, group=group) as engine:
        try:
            for step in engine.steps(dataset()):
                for batch in step:
                    engine.backward(summed_loss(model, batch), len(batch[0]))
                engine.update()
                if has_own_pass:
                    head.zero_grad()
                    summed_loss(model, dataset()[:1]).backward()
                head.step()
                head.zero_grad()
        except UsageError as error:
            return engine.step, str(error)
    return engine.step, None


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_optimizer_that_steps_on_the_engines_sums_is_refused(workers):
    for done, message in on_ranks(second_optimizer, workers, False):
        assert done == 1 and "needs a gradient" in message and "[first, second]" in message


def test_on_one_worker_it_may_have_backward_passes_of_its_own():
    assert second_optimizer(None, True) == (len(TRACE), None)


def test_tensors_that_share_a_parameters_memory(caplog):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[0].transposed = model[0].weight.t()
    Engine(model, torch.optim.SGD(model.parameters()), 4)
    assert "'0.transposed' shares memory with the parameter '0.weight'" in caplog.text
    model[1].weight.data = model[0].weight.data
    with pytest.raises(UsageError, match="shares memory"):
        Engine(model, torch.optim.SGD(model.parameters()), 4)


def test_weights_that_hooks_compute_are_no_such_case(caplog):
    def make():
        model = network()
        torch.nn.utils.spectral_norm(model[0], n_power_iterations=1)
        torch.nn.utils.parametrizations.weight_norm(model[2])
        return model, torch.optim.SGD(model.parameters(), 0.1)

    model, optimizer = make()
    train(
        Engine(model, optimizer, TRACE, micro=100, rule="constant", buffers={"weight_[uv]": "first"}), model, dataset()
    )
    assert_close(weights(model), plain(*make(), dataset(), TRACE))
    assert not caplog.text


class Folding(nn.Linear):
    """It folds its adapter into its weight for evaluation, as loralib's layers do."""

    def __init__(self):
        super().__init__(5, 3)
        self.adapter, self.folded = nn.Parameter(torch.zeros(3, 5)), False
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if mode == self.folded:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.folded = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.folded else inputs @ self.adapter.T)


def test_a_layer_that_acts_on_its_mode_goes_on_learning_and_evaluations_leave_no_trace():
    def fit(every):
        torch.manual_seed(0)
        model, data = nn.Sequential(Folding(), nn.Dropout(0.5).eval()), dataset(torch.float32)
        with Engine(model, torch.optim.SGD(model.parameters(), 0.1), TRACE, exact=True) as engine:
            Trainer(engine, "cross-entropy", data, data, eval={"every": every}).fit()
        assert [module.training for module in model.modules()] == [True, True, False]
        return weights(model)

    assert fit(1).equal(fit(100))
