"""`batch_norm: batch`, against plain PyTorch on one big batch in float64."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lab.processes import on_ranks
from tests.support.oracle import batches, dataset, plain, summed_loss, train
from vbtrain import (
    AllReduce,
    Callback,
    Engine,
    Gossip,
    InputError,
    Swarm,
    Trainer,
    TrainingError,
    UsageError,
    whole_batch,
)
from vbtrain.params.blocks import recompute

TRACE = [12, 7, 2, 3, 70, 5, 24]  # on three workers, some steps leave one or two without a sample
CLOSE = {"rtol": 1e-8, "atol": 1e-9}


class NormAndAct(nn.BatchNorm2d):
    """It has its own `forward`, as timm's BatchNormAct2d does."""

    def forward(self, inputs):
        statistics = (self.running_mean, self.running_var)
        return nn.functional.batch_norm(inputs, *statistics, self.weight, self.bias, self.training, 0.2).relu_()


class SyncAndAct(nn.SyncBatchNorm):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


def network(norm=nn.BatchNorm1d, dtype=torch.float64):
    torch.manual_seed(0)
    images = [nn.Linear(5, 48), nn.Unflatten(1, (3, 4, 4)), NormAndAct(3), nn.Flatten()]
    return nn.Sequential(
        nn.Sequential(nn.BatchNorm1d(5, affine=False, momentum=None), *images),
        nn.Sequential(nn.Linear(48, 6, bias=False), norm(6), nn.Tanh()),
        nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6, track_running_stats=False), nn.Linear(6, 3)),
    ).to(dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02, 0.9)


def by_plain_loop(loss=summed_loss, make=network, trace=TRACE):
    model = make()
    plain(model, sgd(model), dataset(next(model.parameters()).dtype), trace, loss)
    return model.state_dict()


def engine_for(model, group=None, trace=TRACE, **options):
    options = {"rule": "constant", "batch_norm": "batch"} | options
    return Engine(model, sgd(model), trace, group=group and group.sibling(), **options)


def whole_state(engine):
    """On the first worker, the model's state with its shards joined."""
    tensors = engine.model.state_dict()
    return {name: engine.state.weights.full_tensor(tensor).clone() for name, tensor in tensors.items()}


def by_engine(group, loss=summed_loss, make=network, trace=TRACE, **options):
    model = make()
    with engine_for(model, group, trace, **options) as engine:
        train(engine, model, dataset(next(model.parameters()).dtype), loss)
        return whole_state(engine)


def twice(model, batch):
    """Two views go through the same layers, as in self-supervised learning."""
    return summed_loss(model, batch) + summed_loss(model, (batch[0].flip(1), batch[1]))


def with_gradient_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    loss = summed_loss(model, (inputs, batch[1]))
    return loss + 1e-4 * torch.autograd.grad(loss, inputs, create_graph=True)[0].tanh().square().sum()


def with_checkpoint(model, batch):
    hidden = checkpoint(model[1], model[0](batch[0]), use_reentrant=True)
    return nn.functional.cross_entropy(model[2](hidden), batch[1], reduction="sum")


def on_some_samples(model, batch):
    """A head sees only the samples of one class, of which a worker or the whole batch may have none."""
    chosen = model[0](batch[0])[batch[1] == 0].unflatten(1, (3, 4, 4))
    return summed_loss(model, batch) + model[0][3](chosen).sum() / 100


def contrast(model, rows):
    rows = model[2](rows)
    return nn.functional.cross_entropy(rows @ rows.T.flip(0), torch.arange(len(rows)), reduction="sum") / 10, len(rows)


def by_whole_batch(group):
    """The function for the whole batch has a BatchNorm of its own."""
    model = network()
    with engine_for(model, group) as engine:
        for step in engine.steps(dataset(), shuffle=False):
            for batch in step:
                engine.backward(whole_batch(partial(contrast, model), model[1](model[0](batch[0]))))
            engine.update()
    assert_close(model.state_dict(), by_plain_loop(lambda m, batch: contrast(m, m[1](m[0](batch[0])))[0]), **CLOSE)


def recomputed():
    model = network()
    recompute(model, ["0", "1"])
    return model


def every_case(group):
    for loss in (summed_loss, twice, with_gradient_penalty, with_checkpoint, on_some_samples):
        assert_close(by_engine(group, loss), by_plain_loop(loss), **CLOSE, msg=lambda m, loss=loss: f"{loss}: {m}")
    by_whole_batch(group)
    expected = by_plain_loop()
    assert_close(by_engine(group, make=recomputed), expected, **CLOSE)
    assert_close(by_engine(group, exact=True, micro=70), expected, **CLOSE)
    if group.size > 1:
        assert_close(by_engine(group, noise_scale=True, backend=AllReduce(overlap=True)), expected, **CLOSE)
    singles = [group.size + 1, max(2, group.size)]
    assert_close(by_engine(group, trace=singles, micro=2), by_plain_loop(trace=singles), **CLOSE)


@pytest.mark.parametrize("hosts", [1, pytest.param(3, marks=pytest.mark.slow), (1, 1)])
def test_gradients_and_running_statistics_are_those_of_one_big_batch(hosts):
    on_ranks(every_case, hosts)


def labelled_loss(model, batch):
    """Only some samples have labels, and the mean over a share without any is NaN."""
    has_label = batch[0][:, 0] > -0.3
    mean = (
        nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none") * has_label
    ).sum() / has_label.sum()
    return mean * has_label.sum(), int(has_label.sum())


def few_labels(group, options):
    expected = network()
    optimizer = sgd(expected)
    for batch in batches(dataset(), [6] * 6):
        optimizer.zero_grad()
        total, count = labelled_loss(expected, batch)
        (total / count).backward()
        optimizer.step()
    model = network()
    counts = []
    with engine_for(model, group, [6] * 6, **options) as engine:
        for step in engine.steps(dataset(), shuffle=False):
            for batch in step:
                total, count = labelled_loss(model, batch)
                engine.backward(total, count)
                counts.append(count)
            engine.update()
        return whole_state(engine), expected.state_dict(), counts


def test_a_share_without_labels_still_adds_its_part_of_the_gradient():
    results = on_ranks(few_labels, 3, {})
    assert any(0 in counts for _, _, counts in results)
    assert_close(*results[0][:2], **CLOSE)


def sharded(group):
    found = [by_engine(group, make=make, model_shards="all") for make in (network, recomputed)]
    with_few_labels = few_labels(group, {"model_shards": "all"})
    if group.rank == 0:
        assert_close(found, [by_plain_loop()] * 2, **CLOSE)
        assert_close(*with_few_labels[:2], **CLOSE)


@pytest.mark.slow
def test_a_sharded_model_leaves_its_fillers_out():
    on_ranks(sharded, 3)


def sync_layers(group):
    """torch's own SyncBatchNorm fails on a CPU once there is a default process group."""
    expected = {norm: by_plain_loop(make=lambda norm=norm: network(norm)) for norm in (nn.SyncBatchNorm, SyncAndAct)}
    dist.init_process_group("gloo", store=dist.PrefixStore("own", group.store), rank=group.rank, world_size=group.size)
    for norm in expected:
        model = network(norm)
        classes = list(map(type, model.modules()))
        with Engine(model, sgd(model), TRACE, rule="constant", group=group.sibling()) as engine:
            Trainer(engine, "cross-entropy", dataset(), dataset(), shuffle=False).fit()
            assert list(map(type, pickle.loads(pickle.dumps(copy.deepcopy(model))).modules())) == classes
        assert_close(model.state_dict(), expected[norm], **CLOSE)
        assert list(map(type, model.modules())) == classes


def test_sync_batch_norm_turns_it_on_and_the_model_stays_an_ordinary_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    on_ranks(sync_layers, 2)


def own_streams(group):
    data = dataset()
    sizes = [4, 2, 6, 2]
    model = network()
    with engine_for(model, group, sizes) as engine:
        seen = []
        for step in engine.steps(iter([data[index] for index in range(group.rank, 50, 2)])):
            seen.append([])
            for batch in step:
                engine.backward(summed_loss(model, batch), len(batch[0]))
                seen[-1].append(batch)
            engine.update()
    return model.state_dict(), seen


def test_workers_may_read_streams_of_their_own():
    (found, first), (_, second) = on_ranks(own_streams, 2)
    model = network()
    optimizer = sgd(model)
    for parts in map(list.__add__, first, second):
        batch = [torch.cat(column) for column in zip(*parts, strict=True)]
        optimizer.zero_grad()
        (summed_loss(model, batch) / len(batch[0])).backward()
        optimizer.step()
    assert_close(found, model.state_dict(), **CLOSE)


def in_low_precision(group):
    def make():
        return network(dtype=torch.float32)

    options = {"make": make, "trace": [24, 40, 30], "loss": lambda *both: summed_loss(*both) / 16}
    assert_close(by_engine(group, **options), by_plain_loop(**options))
    for precision, tolerance in [("bf16", 0.01), ("fp16", 0.002)]:  # one worker runs torch's own layers
        found, expected = (by_engine(workers, precision=precision, **options) for workers in (group, None))
        assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_mixed_precision():
    on_ranks(in_low_precision, 2)


def compiled(group, backend):
    assert_close(by_engine(group, torch.compile(summed_loss, backend=backend)), by_plain_loop(), **CLOSE)


@pytest.mark.slow
def test_a_compiled_model():
    on_ranks(compiled, 2, "aot_eager")


def until_step_three(group, folder):
    model = network()
    with engine_for(model, group) as engine:
        train(engine, model, dataset(), until=3)
        engine.save(folder)


def test_a_resume_on_other_workers(tmp_path):
    on_ranks(until_step_three, 2, tmp_path / "saved")
    model = network()
    with engine_for(model) as engine:
        engine.load(tmp_path / "saved")
        train(engine, model, dataset())
    assert_close(model.state_dict(), by_plain_loop(), **CLOSE)


def replicas(group):
    """Each replica takes one step on its half, and the two are then averaged."""
    halves = []
    for half in batches(dataset(), [6, 6]):
        model = network()
        (summed_loss(model, half) / 6).backward()
        sgd(model).step()
        halves.append(model.state_dict())
    diloco = {"every": 1, "after": "0 steps", "outer_momentum": 0}
    for backend in (Gossip(topology="complete", overlap=False), AllReduce(diloco=diloco)):
        model = network()
        with engine_for(model, group, [12], backend=backend) as engine:
            train(engine, model, dataset())
            with engine.consensus():
                for name, tensor in model.state_dict().items():
                    assert_close(tensor.double(), (halves[0][name] + halves[1][name]).double() / 2)
    assert_close(by_engine(group, backend=AllReduce(diloco={"after": "9 steps"})), by_plain_loop(), **CLOSE)


def test_under_gossip_and_diloco_the_batch_is_a_replicas():
    on_ranks(replicas, 2)


def failing_once(model, where, error):
    """Raise `error` in the third step's forward or backward pass."""
    calls = []

    def fail(*_):
        calls.append(1)
        if len(calls) == 2:
            raise error

    def before(module, inputs):
        if module.training and inputs[0].requires_grad:
            fail() if where == "forward" else inputs[0].register_hook(fail)

    model[1].register_forward_pre_hook(before)


def giving_up(group):
    for where in ("forward", "backward"):
        model = network()
        if group.rank == 1:
            failing_once(model, where, KeyError())
        committed = []
        with engine_for(model, group) as engine:
            for step in engine.steps(dataset(), shuffle=False):
                try:
                    for batch in step:
                        engine.backward(summed_loss(model, batch), len(batch[0]))
                except KeyError:
                    engine.abandon()
                committed.append(engine.update().committed)
        assert committed.count(False) == 1
        assert_close(model.state_dict(), by_plain_loop(), **CLOSE)

    class RunsOut(Callback):
        def on_start(self, trainer):
            if group.rank == 1:
                failing_once(trainer.engine.model, "backward", torch.OutOfMemoryError())

    with engine_for(network(), group) as engine, pytest.raises(TrainingError, match=r"Out of memory.* in one pass"):
        Trainer(engine, "cross-entropy", dataset(), callbacks=[RunsOut()]).fit()
    assert engine.step == 1


def test_a_worker_that_gives_up_a_pass_hangs_no_other():
    on_ranks(giving_up, 3)


class OwnStatistics(nn.BatchNorm1d):
    def forward(self, inputs):
        self.running_mean.lerp_(inputs.detach().mean(0), 0.1)
        return inputs - inputs.mean(0)


def unlike_passes(group):
    def skips_a_layer(model, batch):
        hidden = model[0](batch[0])
        return model[2](model[1](hidden) if group.rank else hidden[:, :6]).sum()

    with pytest.raises(UsageError, match=r"One worker has come to the BatchNorm layer .* empty tensor"):
        by_engine(group, skips_a_layer)
    with pytest.raises(UsageError, match=r"'1.1' computes its statistics itself"):
        by_engine(group, make=lambda: network(OwnStatistics))


def test_passes_that_cannot_be_matched_stop_every_worker():
    on_ranks(unlike_passes, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro": 69}, r"splits a share of the batch of 70. Set `micro` to at least 70"),
        ({"exact": True}, r"`exact` has the same bits .* at least 70"),
        ({"noise_scale": True}, "measuring the gradient noise takes two"),
        ({"shapes": "few"}, "`shapes: few` splits"),
        ({"backend": Swarm()}, "A swarm cannot have `batch_norm: batch`"),
        ({"make": lambda: nn.Linear(5, 3)}, "has no BatchNorm layer"),
        ({"batch_norm": "sync"}, "Unknown `batch_norm`"),
    ],
)
def test_what_would_cut_a_share_is_refused_before_training(options, message):
    with pytest.raises(InputError, match=message):
        by_engine(None, lambda *_: pytest.fail("a pass was made"), **options)
