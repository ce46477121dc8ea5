"""A loss that does not add up is refused wherever its batch would be cut, and one that does add up never is."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import TensorDataset, default_collate

from lab.processes import on_ranks, rows, wait_until
from tests.support import losses
from tests.support.oracle import dataset, network, plain, sgd, train, weights
from tests.support.sweeps import sweep
from vbtrain import Adaptive, AllReduce, Engine, Gossip, InputError, Swarm, Trainer, whole_batch
from vbtrain.devices.base import Device
from vbtrain.options.engine import EngineOptions
from vbtrain.trainer.preflight import trials
from vbtrain.trainer.preflight.additivity import Outcome, check_additivity
from vbtrain.trainer.preflight.trials import Trials

NOT_A_SUM = "not the sum of the losses of its parts"


def small(dtype=torch.float32):
    return network(dtype, width=16)


def fit(loss, trace=(16, 16), model=None, data=None, collate=None, **options):
    model = model or small()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    with Engine(model, optimizer, trace, **{"micro": 8, "rule": "constant"} | options) as engine:
        train_set = dataset(torch.float32) if data is None else data
        return Trainer(engine, loss, train_set, shuffle=False, collate=collate, max_loss=False).fit()


def outcome(loss, seed, samples=8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))
    data = TensorDataset(torch.randn(40, 5), torch.randint(3, (40,)))
    return check_additivity(Trials(model, loss, data, None, EngineOptions(seed=seed), Device()), samples)


def name(loss):
    return loss.__name__


@pytest.mark.parametrize("loss", losses.ADDITIVE, ids=name)
def test_a_loss_that_adds_up_draws_no_complaint(caplog, loss):
    assert fit(loss)["status"] == "finished" and not caplog.messages
    assert {outcome(loss, seed, samples) for seed, samples in enumerate([2, 4])} == {Outcome.ADDS_UP}


@pytest.mark.parametrize("loss", losses.ACROSS_SAMPLES, ids=name)
def test_a_loss_across_samples_is_refused_only_if_the_batch_is_cut(loss):
    with pytest.raises(InputError, match=rf"(?s){NOT_A_SUM}, and `micro` splits.*sum.*whole_batch.*loss_per_micro"):
        fit(loss)
    assert fit(loss, micro=16)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("seed", sweep(range(10, 15), in_ci=[10]))
def test_the_outcome_does_not_depend_on_the_samples_or_the_weights(seed):
    found = {loss: outcome(loss, seed) for loss in [*losses.ADDITIVE, *losses.ACROSS_SAMPLES, *losses.MEANS]}
    assert [loss for loss in found if found[loss] is Outcome.DOES_NOT_ADD_UP] == losses.ACROSS_SAMPLES
    assert [loss for loss in found if found[loss] is Outcome.MEAN_FOR_SUM] == losses.MEANS


@pytest.mark.parametrize("loss", losses.MEANS, ids=name)
@pytest.mark.parametrize("options", [{"micro": 16}, {"loss_per_micro": True}], ids=["uncut", "per micro-batch"])
def test_a_mean_returned_for_a_sum_is_always_refused(loss, options):
    with pytest.raises(InputError, match="The loss is a mean"):
        fit(loss, **options)


@pytest.mark.parametrize(
    ("loss", "refused"),
    [
        (lambda model, batch: losses.mean(model, batch)[0], True),
        (lambda model, batch: model[:2](batch[0]).square().sum(1).mean(), True),
        (lambda model, batch: losses.contrastive_mean(model, batch)[0], True),
        (lambda model, batch: losses.mean(model, batch)[0] * len(batch[1]), False),
        (lambda model, batch: losses.summed(model, batch)[0] + 0 * model[0].weight.square().mean(), False),
        # These have as many heads as a micro-batch has samples.
        (lambda model, batch: model(batch[0]).square().sum(0).mean(), False),
        (lambda model, batch: model(batch[0]).T.square().sum(-1).mean(), False),
        (lambda model, batch: torch.stack([head.square().sum() for head in model(batch[0]).T]).mean(), False),
    ],
)
def test_in_the_users_own_loop_a_mean_is_refused_where_the_graph_shows_it(caplog, loss, refused):
    model, expected = small(torch.float64), small(torch.float64)
    engine = Engine(model, sgd(model), [6, 9], micro=3, rule="constant")
    if refused:
        with pytest.raises(InputError, match="The loss is a mean"):
            train(engine, model, dataset(), loss)
    else:
        train(engine, model, dataset(), loss)
        assert_close(weights(model), plain(expected, sgd(expected), dataset(), [6, 9], loss))
        assert not caplog.messages


def test_in_batch_negatives_see_the_whole_batch_or_as_asked_a_micro_batch():
    def per_micro(model, batch):
        return sum(losses.contrastive(model, part)[0] for part in zip(*(each.split(32) for each in batch), strict=True))

    oracles = [({"micro": 256}, lambda *args: losses.contrastive(*args)[0]), ({"loss_per_micro": True}, per_micro)]
    for options, oracle in oracles:
        model, expected = small(torch.float64), small(torch.float64)
        fit(losses.contrastive, [256] * 3, model, dataset(), **{"micro": 32} | options)
        assert_close(
            weights(model), plain(expected, torch.optim.SGD(expected.parameters(), 0.1), dataset(), [256] * 3, oracle)
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise_scale": True}, "gradient noise"),
        ({"trace": Adaptive(8, 16), "stop": "2 steps"}, "gradient noise"),
        ({"trace": [4, 4, 300]}, "into 2 passes"),
        ({"backend": AllReduce(diloco={"replicas": 2, "every": 2})}, "replicas"),
    ],
)
def test_each_reason_for_a_cut_is_named(options, cause):
    with pytest.raises(InputError, match=f"{NOT_A_SUM}, and .*{cause}"):
        fit(losses.contrastive, **{"micro": 256} | options)


def test_a_swarm_is_refused_before_it_is_joined():
    pytest.importorskip("hivemind")
    with pytest.raises(InputError, match="as soon as another joins"):
        fit(losses.contrastive, micro=256, backend=Swarm("refused"))


def on_two_workers(group):
    said = []
    for loss, options in [
        (losses.contrastive, {}),
        (losses.contrastive, {"backend": Gossip()}),
        (losses.contrastive, {"model_shards": "all"}),
        (losses.contrastive, {"exact": True}),  # which leaves the batch whole, on one of the workers
        (losses.denoising, {"model_shards": "all"}),
        (losses.masked, {"model_shards": "all", "precision": "bf16"}),
    ]:
        try:
            said.append(fit(loss, micro=256, group=group.sibling(), **options)["status"])
        except InputError as error:
            said.append("refused" if "divided among 2 workers" in str(error) else str(error))
    return said


@pytest.mark.slow
def test_all_workers_refuse_together():
    assert on_ranks(on_two_workers, 2) == [["refused"] * 3 + ["finished"] * 3] * 2


def test_running_out_of_memory_does_not_cut_such_a_batch():
    def hungry(loss):
        def limited(model, batch):
            if len(batch[0]) > 8:
                raise torch.OutOfMemoryError
            return loss(model, batch)

        return limited

    with pytest.raises(InputError, match="step 2 does not fit in memory without being split"):
        fit(hungry(losses.contrastive), [8, 16], micro=16)
    assert fit(hungry(losses.summed), [8, 16], micro=16)["steps"] == 2


@pytest.mark.parametrize("trace", [[16] * 3, [1, 2, 16]])
def test_a_stream_is_tested_on_the_items_that_its_steps_read(trace):
    model, expected = small(torch.float64), small(torch.float64)
    items = (dataset()[index] for index in range(50))
    fit(losses.summed, trace, model, items)
    assert_close(weights(model), plain(expected, torch.optim.SGD(expected.parameters(), 0.1), dataset(), trace))
    assert next(items)[0].equal(dataset()[sum(trace)][0])
    with pytest.raises(InputError, match=NOT_A_SUM):
        fit(losses.contrastive, trace, data=iter(list(dataset(torch.float32))))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("loss", [losses.summed, losses.denoising], ids=name)
def test_tiny_data_sets(size, loss):
    assert fit(loss, data=TensorDataset(*dataset(torch.float32)[:size]))["status"] == "finished"


class Sentences(list):
    def __init__(self):
        draw = random.Random(0)
        self.lengths = [draw.randint(2, 9) for _ in range(40)]
        super().__init__(torch.tensor([draw.randint(1, 6) for _ in range(length)]) for length in self.lengths)


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def pad_and_mask(samples):
    tokens = pad(samples)
    return tokens * (torch.rand(tokens.shape) < 0.7)


def over_tokens(ignored, by_samples=False):
    def loss(model, tokens):
        total = cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), ignore_index=ignored, reduction="sum")
        count = (tokens != ignored).sum()
        return (total / count * len(tokens), len(tokens)) if by_samples else (total, count)

    return loss


@pytest.mark.parametrize(
    ("loss", "collate", "options", "adds_up"),
    [
        (over_tokens(0), pad, {}, True),
        (over_tokens(0), pad_and_mask, {}, True),
        (over_tokens(0), pad, {"trace": "60 tokens", "micro": "30 tokens", "stop": "2 steps"}, True),
        (over_tokens(-100), pad, {}, False),  # it learns the padding
        (over_tokens(0, by_samples=True), pad, {}, False),
        (over_tokens(0, by_samples=True), pad_and_mask, {}, False),
        # Only the padding makes this batch too large for one pass.
        (over_tokens(0, by_samples=True), pad, {"trace": "60 tokens", "micro": "60 tokens", "stop": "2 steps"}, False),
    ],
)
def test_losses_over_tokens(loss, collate, options, adds_up):
    torch.manual_seed(0)
    arguments = {"model": nn.Embedding(7, 7), "data": Sentences(), "collate": collate} | options
    if adds_up:
        assert fit(loss, **arguments)["status"] == "finished"
    else:
        with pytest.raises(InputError, match=NOT_A_SUM):
            fit(loss, **arguments)


def mixup(samples):
    inputs, labels = default_collate(samples)
    order, share = torch.randperm(len(inputs)), random.random()
    return inputs.lerp(inputs[order], share), one_hot(labels, 3).float().lerp(one_hot(labels[order], 3).float(), share)


def with_frozen_bf16():
    model = small()
    model[0].requires_grad_(False).bfloat16()
    return model


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"collate": mixup},
        lambda: {"model": small().insert(1, nn.BatchNorm1d(16))},
        lambda: {"model": small().insert(1, nn.BatchNorm1d(16, track_running_stats=False))},
        lambda: {"model": with_frozen_bf16(), "precision": "bf16"},
    ],
    ids=["mixup in collate", "BatchNorm", "BatchNorm without statistics", "bf16 weights"],
)
def test_what_is_documented_to_see_a_micro_batch_is_not_held_against_the_loss(options):
    assert fit("cross-entropy", **options())["status"] == "finished"
    with pytest.raises(InputError, match=NOT_A_SUM):
        fit(losses.contrastive, **options())


def test_a_model_that_mixes_its_samples_is_refused_under_the_built_in_loss():
    with pytest.raises(InputError, match=NOT_A_SUM):
        fit("cross-entropy", model=small().insert(1, nn.Softmax(dim=0)))


def contrast(queries, passages, labels=None, reduction="sum"):
    labels = torch.arange(len(queries)) if labels is None else labels
    return cross_entropy(queries @ passages.T, labels, reduction=reduction), len(queries)


def from_sums(rows, counts):
    return (rows.sum(0) / counts.sum()).square().sum(), 1


def noisy(rows):
    return rows + torch.randn_like(rows)


@pytest.mark.parametrize(
    ("hand_over", "refusal"),
    [
        (lambda rows: whole_batch(contrast, rows, rows.sin()), None),
        (lambda rows: whole_batch(contrast, noisy(rows), rows), None),
        (lambda rows: whole_batch(from_sums, rows.sum(0, keepdim=True), torch.tensor([len(rows)])), None),
        (lambda rows: whole_batch(from_sums, noisy(rows).sum(0, keepdim=True), torch.tensor([len(rows)])), None),
        (lambda rows: whole_batch(contrast, rows - rows.mean(0), rows), "gives another result"),
        (
            lambda rows: whole_batch(contrast, noisy(rows - rows.mean(0)), rows),
            "gives another result",
        ),
        (lambda rows: whole_batch(contrast, rows, rows, torch.arange(len(rows))), "labels that number the rows"),
        (lambda rows: whole_batch(from_sums, rows.mean(0, keepdim=True), torch.ones(1)), "depends on the other"),
        (lambda rows: whole_batch(partial(contrast, reduction="mean"), rows, rows), "The loss is a mean"),
        (lambda rows: whole_batch(lambda rows: rows.sum(), rows), "A loss returns"),
    ],
)
def test_a_whole_batch_loss_must_not_depend_on_the_cut_either(hand_over, refusal):
    if refusal is None:
        for micro in (2, 8):
            assert fit(lambda model, batch: hand_over(model(batch[0])), micro=micro)["status"] == "finished"
    else:
        with pytest.raises(InputError, match=refusal):
            fit(lambda model, batch: hand_over(model(batch[0])))


class Restless(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.teacher = nn.Parameter(torch.zeros(3, 5), requires_grad=False)
        self.register_buffer("cache", torch.zeros(()), persistent=False)
        self.generator = torch.Generator().manual_seed(0)
        self.calls, self.seen = 0, []

    def forward(self, inputs):
        self.teacher.data.lerp_(self.weight.detach(), 0.5)
        self.cache += 1
        self.calls += 1
        self.seen.append(len(inputs))
        return super().forward(inputs) + torch.rand(len(inputs), 3, generator=self.generator)


def test_the_test_leaves_no_trace(monkeypatch):
    def state():
        tensors = [*model.parameters(), *model.buffers(), model.generator.get_state(), torch.get_rng_state()]
        plain_values = [model.calls, list(model.seen), model.training, random.getstate(), np.random.get_state()[2]]
        return [each.tolist() for each in (*tensors, *data.tensors)], plain_values, model.weight.grad

    monkeypatch.setattr(trials, "SMALL_BYTES", 0)
    model, data = Restless(), dataset(torch.float32)
    before = state()
    tried = Trials(model, losses.contrastive_with_noise, data, None, EngineOptions(), Device())
    assert check_additivity(tried, 8) is Outcome.DOES_NOT_ADD_UP
    assert state() == before


TASK = """
import time

from tests.support import losses, oracle


def model():
    return oracle.network(width=16)


def data(split):
    return oracle.dataset()


def loss(model, batch):
    time.sleep(0.01)
    return losses.contrastive(model, batch)
"""
CONFIG = {"model": "task.py:model", "data": "task.py:data", "loss": "task.py:loss", "batch": {"size": 16, "micro": 32}}


@pytest.mark.slow
def test_a_live_change_and_elastic_nodes(project):
    project.write(TASK, "task.py")
    project.write(CONFIG | {"stop": "100k steps"})
    nodes = ["--nodes", "1:2", "--rendezvous", "./meet"]
    assert "as soon as another joins" in " ".join(project.run("nodes", *nodes, status=2).stderr.split())
    live = project.start("run", "config.yaml", "output=run")
    wait_until(lambda: rows(project / "run"), "the first step")
    assert NOT_A_SUM in " ".join(project.vbtrain("set", "run", "batch.size=64", status=2).stderr.split())
    project.vbtrain("set", "run", "batch.size=32")
    project.vbtrain("stop", "run")
    live.wait(0)
    assert {row["batch_size"] for row in rows(project / "run")} <= {16, 32}
    last = rows(project / "run")[-1]["step"]
    project.vbtrain("resume", "run", "batch.size=64", "batch.loss_per_micro=true", "--stop-after", last + 1)
    assert rows(project / "run")[-1]["batch_size"] == 64


@pytest.mark.slow
def test_a_diffusers_loss_is_accepted_and_trains_and_its_mean_is_refused(caplog):
    diffusers = pytest.importorskip("diffusers")
    scheduler = diffusers.DDPMScheduler(100)

    def loss(model, batch, reduction="sum"):
        noise = torch.randn_like(batch[0])
        timesteps = torch.randint(0, 100, (len(noise),))
        predicted = model(scheduler.add_noise(batch[0], noise, timesteps), timesteps).sample
        return mse_loss(predicted, noise, reduction=reduction), noise.numel()

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    model = diffusers.UNet2DModel(8, 1, 1, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    data = TensorDataset(torch.randn(64, 1, 1, 1).sign().expand(64, 1, 8, 8) / 2)
    assert check_additivity(Trials(model, loss, data, None, EngineOptions(), Device()), 8) is Outcome.ADDS_UP
    with Engine(model, torch.optim.AdamW(model.parameters(), 3e-3), 16, micro=8, stop="40 steps") as engine:
        with pytest.raises(InputError, match="The loss is a mean"):
            Trainer(engine, lambda *args: loss(*args, "mean"), data).fit()
        trainer = Trainer(engine, loss, data, data)
        before = trainer.evaluate()["val_loss"]
        assert trainer.fit()["val_loss"] < before / 2
    assert not caplog.messages
