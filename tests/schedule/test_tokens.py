"""Test batches in tokens, on samples of unequal length."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import vbtrain
from lab.processes import last_step, on_ranks, rows, summary, wait_until
from tests.support.oracle import weights
from vbtrain.data.lengths import deal_by_cost, group_by_length
from vbtrain.schedule.plan import RankAssignment

BUDGETS = [60, 5, 200, 61, 1, 130, 90]


class Texts(list):
    def __init__(self, size=40):
        rng = random.Random(size)
        super().__init__([rng.randrange(7) for _ in range(rng.choice([2, 3, 5, 9, 31]))] for _ in range(size))
        self.lengths = [len(text) - 1 for text in self]


def data(split):
    return Texts(40 if split == "train" else 13)


def collate(texts):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=-100)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 8), nn.Tanh(), nn.Linear(8, 7)).double()


def loss(model, batch):
    logits, targets = model(batch[:, :-1].clamp(min=0)), batch[:, 1:]
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"), (targets >= 0).sum()


def by_hand(decay):
    net, texts, at, steps = model(), Texts(), 0, []
    for budget in BUDGETS:
        steps.append([texts[at % 40]])
        while sum(len(each) - 1 for each in (*steps[-1], texts[(at + len(steps[-1])) % 40])) <= budget:
            steps[-1].append(texts[(at + len(steps[-1])) % 40])
        at += len(steps[-1])
    taken, seen = [sum(len(each) - 1 for each in step) for step in steps], 0
    for step, tokens in zip(steps, taken, strict=True):
        net.zero_grad()
        (loss(net, collate(step))[0] / tokens).backward()
        scale, seen = tokens / 60, seen + tokens
        rate = 0.1 * math.sqrt(scale) * (1 - (seen - tokens) / sum(taken))
        torch.optim.SGD(net.parameters(), rate, weight_decay=0.1 * math.sqrt(scale) ** decay).step()
    return taken, weights(net)


def with_engine(group, micro, options, loaders=0):
    net, trace = model(), [f"{budget} tokens" for budget in BUDGETS]
    optimizer, reports = torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1), []
    with vbtrain.Engine(net, optimizer, trace, micro=micro, schedule="linear", group=group, **options) as engine:
        for step in engine.steps(Texts(), shuffle=False, collate=collate, loaders=loaders):
            for batch in step:
                assert len(batch) == 1 or (batch[:, 1:].numel() <= 40 if micro == "40 tokens" else len(batch) <= micro)
                engine.backward(*loss(net, batch))
            reports.append(engine.update())
        with engine.consensus():
            return [each.batch_tokens for each in reports if each.committed], weights(net).clone()


@pytest.mark.parametrize(
    ("workers", "micro", "options", "loaders"),
    [
        (1, 3, {}, 0),
        (3, "40 tokens", {"scale_decay": True}, 1),
        (2, "40 tokens", {"exact": True}, 0),
    ],
)
def test_plain_pytorch_on_whole_samples_with_the_rule_on_the_tokens_taken(workers, micro, options, loaders):
    assert_close(on_ranks(with_engine, workers, micro, options, loaders)[0], by_hand("scale_decay" in options))


def test_little_padding_and_equal_work():
    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths = np.minimum(rng.lognormal(4.5, 1, 400).astype(int) + 1, 2048)
        groups = group_by_length(lengths, 2048)
        shapes = [(len(group), int(lengths[group].max())) for group in groups]
        assert sorted(np.concatenate(groups)) == list(range(400)) and max(map(math.prod, shapes)) <= 2048
        assert sum(map(math.prod, shapes)) < 1.1 * lengths.sum()
        shares = [deal_by_cost(shapes, RankAssignment(rank, 4), 0) for rank in range(4)]
        work = [sum(math.prod(shapes[number]) for number in share) for share in shares]
        assert sorted(sum(shares, [])) == list(range(len(groups))) and max(work) < 1.15 * np.mean(work)  # noqa: RUF017


CONFIG = {"model": f"{__file__}:model", "data": {"name": f"{__file__}:data", "collate": f"{__file__}:collate"}}
CONFIG |= {"loss": f"{__file__}:loss", "exact": True, "stop": "3000 tokens", "optimizer": {"lr": 0.1}}
CONFIG |= {"batch": {"size": "100 tokens", "micro": "40 tokens"}, "lr": {"schedule": "cosine", "warmup": "2 steps"}}


@pytest.mark.parametrize(
    "batch",
    [
        "batch.ramp={start: 50 tokens, end: 200 tokens, over: 2 epochs}",
        "batch.adaptive={min: 100 tokens, max: 400 tokens}",
    ],
)
def test_one_hash_over_workers_and_a_resume_and_the_trace_replays(project, batch):
    project.write(CONFIG)
    settings = [batch, "lr.warmup=200 tokens", "lr.rule=adascale", "lr.clock=samples"]
    assert "tokens" in project.run("one", *settings, "--dry-run").stdout
    project.run("one", *settings)
    project.run("three", *settings, "workers=3", "--stop-after", 11)
    project.vbtrain("resume", "three", "workers=2")
    project.vbtrain("run", "one/config.yaml", "output=again", "batch.trace=one/trace.csv", "--stop-after", 3)
    project.vbtrain("resume", "again")
    assert len({summary(project / name)["weights_sha256"] for name in ("one", "three", "again")}) == 1
    assert (project / "one/trace.csv").read_text().startswith("step,tokens\n")
    assert rows(project / "one")[-2]["tokens"] < 3000 <= summary(project / "one")["tokens"]
    project.vbtrain("audit", "three")


def test_steering_and_one_unit_for_a_whole_run(project):
    project.write(CONFIG | {"stop": "1B tokens"})
    run, command = project / "run", project.start("run", "config.yaml", "output=run", "workers=2")
    wait_until(lambda: last_step(run) > 2, "a step")
    assert "one unit" in project.vbtrain("set", "run", "batch.size=8", status=2).stderr
    project.vbtrain("set", "run", "batch.per_worker=150 tokens")
    wait_until(lambda: rows(run)[-1]["batch_tokens"] > 270, "the new batch")
    assert " tokens, in " in project.vbtrain("status", "run").stdout
    project.vbtrain("stop", "run")
    command.wait()
    project.vbtrain("resume", "run", "workers=1", "--stop-after", last_step(run) + 2)
    assert (
        120 < rows(run)[-1]["batch_tokens"] <= 150
        and "one unit" in project.vbtrain("resume", "run", "batch.size=8", status=2).stderr
    )


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_loss_that_counts_other_tokens_than_the_batch_gets_a_warning(caplog, forgotten):
    texts, network = data("train"), model()
    if forgotten:
        texts.lengths = list(map(len, texts))
    with vbtrain.Engine(network, torch.optim.SGD(network.parameters(), 0.1), ["100 tokens"] * 2) as engine:
        vbtrain.Trainer(engine, loss, texts, collate=collate).fit()
    assert caplog.text.count("give the data set `counts`") == forgotten


@pytest.mark.parametrize("sync", ["gossip", "dht"])
def test_other_backends(project, sync):
    project.write(CONFIG | {"exact": False, "workers": 2, "stop": "2 epochs"})
    project.run("all-reduce")
    project.run("other", f"sync={sync}")
    ours, theirs = summary(project / "other"), summary(project / "all-reduce")
    assert ours["tokens"] == theirs["tokens"] and ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data=digits", "model=mlp", "loss=cross-entropy"], "`lengths`"),
        (["batch.ramp={start: 8, end: 90 tokens, over: 5}"], "Some of these sizes"),
        (["lr.reference_batch=8"], "one unit"),
        (["data.epoch_end=drop"], "`epoch_end: carry`"),
    ],
)
def test_refusals(project, settings, message):
    project.write(CONFIG)
    assert message in project.run("run", *settings, status=2).stderr
