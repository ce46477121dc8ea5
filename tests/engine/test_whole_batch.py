"""A loss across samples trains as on one big batch, however the batch is cut."""

import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import vbtrain
from lab.processes import on_ranks, summary
from tests.support import oracle
from tests.support import whole_batch_losses as losses
from tests.support.whole_batch_losses import LOSSES, Towers, contrastive
from vbtrain import Engine, Trainer, UsageError, whole_batch

TRACE = [2, 12, 7, 1, 13, 31, 3]


def data(split="train"):
    return losses.data(split, torch.float64)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.3, 0.9)


def on_one_batch(loss, model, batch):
    result = loss(model, batch)
    return result if isinstance(result, tuple) else result.function(*result.tensors)


def plain(loss, model=None, trace=TRACE):
    model = model or Towers().double()
    optimizer = sgd(model)
    means = []
    for batch in oracle.batches(data(), trace):
        total, count, *_ = on_one_batch(loss, model, batch)
        if count:
            optimizer.zero_grad()
            (total / count).backward()
            optimizer.step()
            means.append(total.item() / float(count))
    return means, oracle.weights(model)


def train(group, loss, model=None, trace=TRACE, dataset=None, **options):
    """A user's own loop, which must never see a step twice outside exact mode."""
    model = model or Towers().double()
    options = {"micro": 4, "rule": "constant"} | options
    with Engine(model, sgd(model), trace, group=group and group.sibling(), **options) as engine:
        reports = []
        for step in engine.steps(dataset or data(), shuffle=False):
            for batch in step:
                engine.backward(loss(model, batch))
            reports.append(engine.update())
        assert options.get("exact") or all(report.committed for report in reports)
        tensors = [engine.state.weights.full_tensor(parameter) for parameter in model.parameters()]
        means = [report.loss for report in reports if report.committed and not report.get("skipped")]
        return means, None if engine.rank else torch.cat([tensor.detach().flatten() for tensor in tensors])


def every_loss(group, variants):
    return [train(group, loss, **options) for loss in LOSSES for options in variants]


@pytest.mark.parametrize("hosts", [1, 2, [2, 1]])
def test_contrastive_dice_and_cox_losses_match_plain_pytorch(hosts):
    variants = [{}, {"micro": 100}, {"noise_scale": True}, {"model_shards": "all"}]
    expected = [plain(loss) for loss in LOSSES for _ in variants]
    assert_close(on_ranks(every_loss, hosts, variants)[0], expected, rtol=1e-9, atol=1e-10)


def exact_runs(group):
    variants = [{}, {"model_shards": "all"}, {"precision": "bf16"}, {"precision": "fp16"}, {"rule": "adascale"}]
    return [
        train(group, loss, Towers(dropout=0.3, norm=True), dataset=losses.data(), exact=True, **options)[1]
        for loss in LOSSES
        for options in variants
    ]


def test_exact_mode_has_the_same_bits_on_any_workers():
    alone, spread = (on_ranks(exact_runs, workers)[0] for workers in (1, 3))
    assert_close(spread, alone, rtol=0, atol=0)


def test_dropout_has_the_same_masks_in_both_passes_and_buffers_move_once():
    """The oracle is one graph over all micro-batches, each with the mask that it drew."""
    model = Towers(dropout=0.5, norm=True).double()
    masks = []
    model.dropout.register_forward_hook(lambda _, inputs, output: masks.append(output != 0))
    found = train(None, contrastive, model, trace=[12])[1]
    assert len(masks) == 5 and int(model.norm.num_batches_tracked) == 1  # the last of three makes a single pass

    reference = Towers(norm=True).double()
    remaining = iter(masks)
    reference.dropout.register_forward_hook(lambda _, inputs, output: output * next(remaining) * 2)
    parts = [reference(*data()[start : start + 4][:2]) for start in (0, 4, 8)]
    queries, passages, scales = map(torch.cat, zip(*parts, strict=True))
    (losses.contrast(scales[0], queries, passages)[0] / 12).backward()
    sgd(reference).step()
    assert_close(found, oracle.weights(reference))


def test_any_trace_and_micro_give_the_result_of_one_big_batch():
    chance = random.Random(0)
    for loss in LOSSES * 3:
        trace = [chance.randint(1, 40) for _ in range(4)]
        assert_close(train(None, loss, trace=trace, micro=chance.randint(1, 20)), plain(loss, trace=trace))


class Ragged(torch.utils.data.Dataset):
    lengths = [1 + index * 7 % 9 for index in range(50)]  # noqa: RUF012

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return *data()[index], index


def in_order(model, batch):
    def check(indices, *tensors):
        assert indices.diff().remainder(50).eq(1).all()
        return result.function(*tensors)

    result = contrastive(model, batch)
    return whole_batch(check, batch[3], *result.tensors)


def by_tokens(group):
    return train(group, in_order, dataset=Ragged(), micro="20 tokens")


def test_micro_batches_that_are_grouped_by_length_give_rows_in_the_order_of_the_batch():
    assert_close(on_ranks(by_tokens, 2)[0], plain(contrastive))


def with_replicas(group):
    gossip = vbtrain.Gossip(topology="complete", overlap=False)
    diloco = vbtrain.AllReduce(diloco={"every": 1, "after": 0, "outer_lr": 1, "outer_momentum": 0})
    return [train(group, contrastive, trace=[16], micro=8, backend=backend)[1] for backend in (gossip, diloco)]


def test_under_gossip_and_diloco_the_whole_batch_is_a_replicas():
    model = Towers().double()
    halves = [on_one_batch(contrastive, model, data()[start : start + 8])[0] for start in (0, 8)]
    (sum(halves) / 16).backward()
    sgd(model).step()
    assert_close(on_ranks(with_replicas, 2)[0], [oracle.weights(model)] * 2)


def fit(group, options, compiled=False):
    model = Towers().double()
    passes = 0

    def short_of_memory(model, batch):
        nonlocal passes
        passes += model.training and engine.step == 1
        if passes == 1 and engine.rank == 1:
            passes += 1
            raise torch.OutOfMemoryError
        return contrastive(model, batch)

    with Engine(
        model, sgd(model), TRACE, micro=4, rule="constant", group=group and group.sibling(), **options
    ) as engine:
        loss = contrastive if compiled else short_of_memory
        return Trainer(engine, loss, data(), data("val"), shuffle=False, compile=compiled).fit()


def expected_evaluation():
    plain(contrastive, model := Towers().double())
    total, count, metrics = on_one_batch(contrastive, model.eval(), data("val")[:])
    return pytest.approx([total.item() / count, int(metrics["accuracy"]) / count])


@pytest.mark.parametrize("options", [{}, {"model_shards": "all"}])
def test_a_trainer_evaluates_on_all_rows_and_survives_running_out_of_memory(options):
    found = on_ranks(fit, 3, options)[0]
    assert [found["val_loss"], found["val_accuracy"]] == expected_evaluation() and found["redone_steps"] == 1


@pytest.mark.slow
def test_compile():
    found = fit(None, {}, compiled=True)
    assert [found["val_loss"], found["val_accuracy"]] == expected_evaluation()


def config(loss):
    return {
        "exact": True,
        "loss": f"{losses.__file__}:{loss}",
        "model": {"name": f"{losses.__file__}:Towers", "args": {"dropout": 0.2}},
        "data": {"name": f"{losses.__file__}:data"},
        "batch": {"steps": [[size, 2] for size in TRACE], "micro": 4},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "checkpoint": {"every": 3},
    }


def test_one_hash_over_a_kill_and_in_a_swarm(project):
    project.write(config("contrastive"))
    project.run("alone")
    (project / "kill").touch()
    project.run("killed", "workers=3", "data.loaders=1")
    assert not (project / "kill").exists()
    project.run("swarm", "workers=2", "sync={backend: dht, min_peers: 2}")
    expected = summary(project / "alone")
    for run in ("killed", "swarm"):
        found = summary(project / run)
        assert (found["weights_sha256"], found["val_loss"]) == (expected["weights_sha256"], expected["val_loss"])


def own_generator(model, batch, generator=torch.Generator()):  # noqa: B008
    return contrastive(model, [batch[0] + torch.randn(batch[0].shape, generator=generator), batch[1]])


def of_two_kinds(model, batch):
    return contrastive(model, batch) if len(batch[0]) == 4 else (model(*batch[:2])[0].sum(), len(batch[0]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (own_generator, "second pass gave other tensors"),
        (of_two_kinds, "Return the same kind from all"),
        (lambda model, batch: whole_batch(sum, model(*batch[:2])[0].sum()), r"value\[None\]"),
        (lambda model, batch: whole_batch(sum, ["text"]), "is a list"),
        (lambda model, batch: contrastive(model, batch) + torch.ones(()), "return it by itself"),
        (lambda model, batch: whole_batch(sum, model(*batch[:2])[0].T), "only in their first dimension"),
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused(loss, message):
    with pytest.raises(UsageError, match=message):
        train(None, loss, trace=[7])


def staged(model, batch):
    """It changes its batch in place. Once the temperature has moved, it is an ordinary sum."""
    doubled = [batch[0].mul_(2), batch[1]]
    return contrastive(model, doubled) if model.log_scale.item() == 1 else (model(*doubled)[0].sum(), len(batch[0]))


def train_staged(group):
    return train(group, staged, trace=[13, 9], backend=vbtrain.AllReduce(overlap=True))


def test_a_loss_may_change_its_batch_and_may_stop_being_across_samples():
    assert_close(on_ranks(train_staged, 2)[0], plain(staged, trace=[13, 9]))


def recomputing(group):
    model = Towers().double()
    block = model.blocks[1].forward
    model.blocks[1].forward = lambda hidden: checkpoint(block, hidden, use_reentrant=True)
    return train(group, contrastive, model, backend=vbtrain.AllReduce(overlap=True))


def test_reentrant_checkpointing_with_gradients_that_leave_during_the_backward_pass():
    assert_close(on_ranks(recomputing, [1, 1])[0], plain(contrastive))


def with_state_in_the_loss():
    model = Towers().double()
    model.head_norm = torch.nn.BatchNorm1d(4, affine=False).double()
    model.register_buffer("centre", torch.zeros(4, dtype=torch.float64))
    model.register_buffer("queue", torch.zeros(0, 4, dtype=torch.float64))
    return model


def centred(model, batch):
    """Its function has BatchNorm as in Barlow Twins, a centre as in DINO, and a queue as in MoCo."""

    def function(queries, passages):
        result = losses.contrast(1, model.head_norm(queries), passages - model.centre - model.queue.sum(0) / 10)
        model.centre = 0.9 * model.centre + 0.1 * passages.detach().mean(0)
        model.queue = torch.cat([passages.detach(), model.queue])[:10]
        return result

    return whole_batch(function, *model(*batch[:2])[:2])


def train_centred(group):
    model = with_state_in_the_loss()
    train(group, centred, model, trace=[2, 13, 3, 20])
    return model.state_dict()


@pytest.mark.parametrize("workers", [1, 3])
def test_what_the_function_does_to_a_buffer_counts_once_and_in_full(workers):
    plain(centred, model := with_state_in_the_loss(), trace=[2, 13, 3, 20])
    assert_close(on_ranks(train_centred, workers), [model.state_dict()] * workers)


def test_a_mean_in_the_function_is_refused():
    def mean(model, batch):
        return whole_batch(lambda rows: (rows.square().mean(), len(rows)), model(*batch[:2])[0])

    with pytest.raises(vbtrain.InputError, match="mean"):
        train(None, mean, trace=[7])


@pytest.mark.parametrize("seed", range(3))
def test_a_triplet_term_among_a_thousand_classes_is_found_not_to_add_up(seed):
    def with_triplets(model, batch):
        distances = torch.cdist(*[model(batch[0], batch[0])[0]] * 2)
        same = batch[1][:, None] == batch[1]
        triplets = (same & ~torch.eye(len(same), dtype=torch.bool))[:, :, None] & ~same[:, None]
        margins = (distances[:, :, None] - distances[:, None] + 1).relu()
        return model(batch[0], batch[0])[1].square().sum() + margins[triplets].sum(), len(same)

    generator = torch.Generator().manual_seed(seed)
    labelled = TensorDataset(
        torch.randn(4000, 5, generator=generator), torch.randint(1000, (4000,), generator=generator)
    )
    model = Towers()
    with (
        Engine(model, sgd(model), [128], micro=16, seed=seed) as engine,
        pytest.raises(vbtrain.InputError, match="not the sum of the losses of its parts"),
    ):
        Trainer(engine, with_triplets, labelled).fit()
