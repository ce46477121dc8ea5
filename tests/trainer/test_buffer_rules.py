"""The Trainer finds the rule by which a buffer's changes merge, and refuses to cut a batch where none fits."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.logs import warnings_heard
from tests.support.losses import summed
from tests.support.oracle import TRACE, dataset, network, plain, sgd
from vbtrain import AllReduce, Engine, Gossip, InputError, Trainer
from vbtrain.checkpoint.manifest import latest_checkpoint


class Tracker(nn.Module):
    """Passes its inputs on, and in training sets each buffer to `update(buffer, inputs)`."""

    def __init__(self, **buffers):
        super().__init__()
        self.updates = {name: update for name, (_, update) in buffers.items()}
        for name, (start, _) in buffers.items():
            self.register_buffer(name, None if start is None else torch.tensor(start))

    def forward(self, inputs):
        for name, update in self.updates.items():
            if self.training:
                setattr(self, name, update(getattr(self, name), inputs.detach()))
        return inputs


MERGEABLE = {
    "seen": (2**40, lambda old, x: old + len(x)),
    "histogram": ([0] * 16, lambda old, x: old + x.argmax(1).bincount(minlength=16)),
    "total": (None, lambda old, x: x.sum(0) + (0 if old is None else old)),
    "calls": (0, lambda old, x: old + 1),
    "lowest": (torch.inf, lambda old, x: torch.minimum(old, x.min())),
    "highest": (0.0, lambda old, x: torch.maximum(old, x.max())),
    "capped": (0.0, lambda old, x: torch.maximum(old, x.max().clamp(max=0.3))),  # all parts agree on it
    "average": ([0.0] * 16, lambda old, x: 0.99 * old + 0.01 * x.mean(0)),
    "average_peak": (0.0, lambda old, x: 0.9 * old + 0.1 * x.max()),
    "example": ([0.0] * 16, lambda old, x: x[0].clone()),
    "constant": ([-torch.inf, torch.nan], lambda old, x: old),
}
RULES = {"seen": "sum", "histogram": "sum", "total": "sum", "calls": "mean", "lowest": "min", "highest": "max"}
RULES |= {"capped": "max", "average": "mean", "average_peak": "max", "example": "first"}
UNMERGEABLE = {
    "queue": ([0.0] * 100, lambda old, x: torch.cat([x[:, 0], old])[:100]),
    "average_of_sums": ([0.0] * 16, lambda old, x: 0.99 * old + 0.01 * x.sum(0)),  # as in vector quantisers
    "variance": ([1.0] * 16, lambda old, x: 0.9 * old + 0.1 * x.var(0, correction=0)),
    "growing": ([0.0], lambda old, x: torch.cat([old, x[:, 0]])),
}


def tracked(buffers):
    model = network(width=16)
    optimizer = sgd(model)
    return model.insert(2, Tracker(**buffers).double()), optimizer


def fit(buffers, /, output=None, stop_after=None, **options):
    model, optimizer = tracked(buffers)
    with Engine(model, optimizer, TRACE, **{"micro": 6, "rule": "constant"} | options) as engine:
        Trainer(engine, summed, dataset(), output=output, shuffle=False, stop_after=stop_after).fit()
    return dict(model.state_dict())


def one_big_batch(buffers):
    model, optimizer = tracked(buffers)
    plain(model, optimizer, dataset(), TRACE)
    return dict(model.state_dict())


def resumed(group, output):
    with warnings_heard() as said:
        fit(MERGEABLE, output, stop_after=2, exact=True, group=group.sibling())
        return fit(MERGEABLE, output, exact=True, group=group.sibling()), said


def test_the_rules_give_the_buffers_of_one_big_batch_on_any_workers_and_over_a_resume(tmp_path):
    results = [each for workers in (1, 3) for each in on_ranks(resumed, workers, tmp_path / str(workers))]
    for state, said in results:
        assert_close(state, one_big_batch(MERGEABLE), equal_nan=True)
        assert_close(state, results[0][0], rtol=0, atol=0, equal_nan=True)
        assert not said
    recorded = latest_checkpoint(tmp_path / "3/checkpoints").run["buffer_rules"]
    assert recorded == {f"2.{name}": rule for name, rule in RULES.items()}


def test_a_resume_keeps_a_rule_that_it_could_no_longer_find(tmp_path):
    buffers = {"rare": (0, lambda old, x: old + len(x) * (old < 15))}
    fit(buffers, tmp_path, stop_after=2)
    fit(buffers, tmp_path, stop_after=3)
    assert latest_checkpoint(tmp_path / "checkpoints").run["buffer_rules"] == {"2.rare": "sum"}


@pytest.mark.parametrize("name", UNMERGEABLE)
def test_a_buffer_that_no_rule_fits_is_refused_only_if_the_batch_is_cut(caplog, name):
    buffers = {name: UNMERGEABLE[name]}
    with pytest.raises(
        InputError, match=f"The buffer '2.{name}' changes in training, and `micro` splits.*model.buffers"
    ):
        fit(buffers)
    assert_close(fit(buffers, micro=100), one_big_batch(buffers))
    assert not caplog.messages


def test_the_users_rule_comes_first():
    state = fit({"seen": MERGEABLE["seen"], "queue": UNMERGEABLE["queue"]}, buffers={"seen": "max", "queue": "first"})
    assert state["2.seen"] == 2**40 + sum(-(-size // -(-size // 6)) for size in TRACE)


def test_a_rule_is_found_behind_dropout_and_batch_norm(tmp_path):
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Dropout(), Tracker(**MERGEABLE)).double()
    model[1].register_forward_hook(lambda _, __, output: nn.functional.dropout(output) + torch.randn_like(output))
    with Engine(model, torch.optim.SGD(model.parameters(), 0.1), [12], micro=6) as engine:
        Trainer(engine, summed, dataset(), output=tmp_path).fit()
    recorded = latest_checkpoint(tmp_path / "checkpoints").run["buffer_rules"]
    assert recorded == {f"3.{name}": rule for name, rule in RULES.items()}


@pytest.mark.parametrize("backend", [Gossip, lambda: AllReduce(diloco={"replicas": 2, "every": 2, "after": 0})])
def test_backends_whose_replicas_keep_their_own_buffers_have_only_the_mean(caplog, backend):
    with pytest.raises(InputError, match=r"The buffer '2\.seen' needs the rule `sum`.*cannot have `buffers`"):
        fit({"seen": MERGEABLE["seen"]}, backend=backend())
    fit({name: MERGEABLE[name] for name in ("seen", "calls", "average")}, backend=backend(), buffers={"seen": "mean"})
    assert "buffer" not in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_needs_no_rules(tmp_path):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))
    model.qconfig = quantization.get_default_qat_qconfig()
    quantization.prepare_qat(model, inplace=True)
    with Engine(model, torch.optim.SGD(model.parameters(), 0.1), [12], micro=4) as engine:
        Trainer(engine, "cross-entropy", dataset(torch.float32), output=tmp_path, shuffle=False).fit()
    observer, inputs = model[0].activation_post_process.activation_post_process, dataset(torch.float32)[:12][0]
    assert (observer.min_val, observer.max_val) == (inputs.min(), inputs.max())
