"""`Given()`: steps that the caller sizes."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, RandomSampler, Subset

from lab.processes import on_ranks, rows
from tests.data.test_skips import Numbers, make_engine, train
from vbtrain import Engine, Given, Trainer
from vbtrain.errors import InputError, TrainingError

STEPS, PROMPTS, GROUP, LENGTH, VOCABULARY = 12, 6, 3, 2, 4


def make_policy():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Tanh(), nn.Linear(8, VOCABULARY)).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def log_probabilities(model, tokens):
    return model(tokens[:, :-1]).log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]


@torch.no_grad()
def rollout(model, number):
    """Sample a group of answers to each prompt, and drop the groups whose rewards are all equal, as DAPO does."""
    generator = torch.Generator().manual_seed(number)
    samples = []
    for prompt in torch.randint(VOCABULARY, (PROMPTS,), generator=generator):
        tokens = prompt.repeat(GROUP, 1)
        for _ in range(LENGTH):
            following = torch.multinomial(model(tokens[:, -1]).softmax(-1), 1, generator=generator)
            tokens = torch.cat([tokens, following], 1)
        rewards = (tokens[:, -1] == prompt).double()
        if rewards.std() > 0:
            advantages = (rewards - rewards.mean()) / rewards.std()
            samples += zip(tokens, advantages, log_probabilities(model, tokens), strict=True)
    return samples


def grpo_loss(model, batch):
    tokens, advantages, old = batch
    ratio = (log_probabilities(model, tokens) - old).exp()
    gain = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    return -gain.sum(), gain.numel()


def plain_grpo(rule):
    model, optimizer = make_policy()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    sizes = []
    for samples in filter(None, (rollout(model, number) for number in itertools.count())):
        sizes.append(len(samples))
        total, count = grpo_loss(model, torch.utils.data.default_collate(samples))
        optimizer.zero_grad()
        (total / count).backward()
        scheduled = optimizer.param_groups[0]["lr"]
        optimizer.param_groups[0]["lr"] *= math.sqrt(sizes[-1] / sizes[0]) if rule == "root" else 1
        optimizer.step()
        optimizer.param_groups[0]["lr"] = scheduled
        scheduler.step()
        if len(sizes) == STEPS:
            return model.state_dict(), sizes


def grpo(group, folder, form, rule, until):
    """Train up to a step, from the checkpoint if there is one. Return the weights, and the step of each rollout."""
    model, optimizer = make_policy()
    engine = Engine(model, optimizer, Given(), group=group, schedule="cosine", stop=STEPS, rule=rule, micro=4)
    if (folder / "saved").exists():
        engine.load(folder / "saved")
    calls = []

    def function(number):
        calls.append((number, engine.step))
        return rollout(model, number)

    for step in engine.steps(function if form == "function" else map(function, itertools.count())):
        for batch in step:
            engine.backward(grpo_loss(model, batch))
        engine.update()
        if engine.step == until:
            break
    engine.save(folder / "saved")
    return {name: value.clone() for name, value in model.state_dict().items()}, calls


@pytest.mark.parametrize(("form", "rule"), [("function", "root"), ("iterator", "constant")])
def test_grpo_with_dropped_groups_matches_plain_pytorch_under_a_cosine_over_a_resume(tmp_path, form, rule):
    expected, sizes = plain_grpo(rule)
    assert len(set(sizes)) > 2
    _, first_calls = on_ranks(grpo, 2, tmp_path, form, rule, 5)[0]
    assert first_calls == [(number, number) for number in range(5)]  # nothing is read ahead
    weights, later_calls = grpo(None, tmp_path, form, rule, None)
    assert later_calls[0] == ((5, 5) if form == "function" else (0, 5))
    assert_close(weights, expected, rtol=1e-9, atol=1e-9)


class Read(Numbers):
    def __getitem__(self, index):
        self.lengths[index] = 0
        return index


def two_epochs_of_a_batch_sampler(group, folder):
    data = Read(23)

    class Batches:
        def __iter__(self):
            return (Subset(data, indices) for indices in BatchSampler(RandomSampler(data), 6, drop_last=False))

    engine = make_engine(Given(), group=group)
    first = train(engine, Batches())
    read_in_first = data.lengths.count(0)
    second = train(engine, Batches(), until=6)
    engine.save(folder / "saved")
    rest = train(engine, Batches())
    engine = make_engine(Given(), group=group)
    engine.load(folder / "saved")
    assert train(engine, Batches()) == rest
    return first, second + rest, read_in_first


def own_parts_and_copies_that_differ(group):
    parts = [[[0, 1, 2], [], [5], [7, 8]], [[3], [], [6]]][group.rank]
    assert train(make_engine(Given(), group=group), parts, shared=False, skip=[[2, 3]]) == [[0, 1, 3], [5, 6], [7, 8]]
    for items, difference in ((parts, "numbers of samples are 3, 1"), ([[1, 2 + group.rank]], "sample 1 is not")):
        with pytest.raises(InputError, match=f"{difference}.*shared=False"):
            train(make_engine(Given(), group=group), items)


def on_two_workers(group, folder):
    own_parts_and_copies_that_differ(group)
    return two_epochs_of_a_batch_sampler(group, folder)


def test_a_batch_sampler_and_the_parts_of_two_workers(tmp_path):
    (first, second, read), (_, _, read_by_other) = on_ranks(on_two_workers, 2, tmp_path)
    assert first != second and read + read_by_other == 23
    for epoch in (first, second):
        assert list(map(len, epoch)) == [6, 6, 6, 5] and sorted(itertools.chain(*epoch)) == list(range(23))


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_sampler_of_indices_resumes_in_its_second_epoch_or_says_that_it_cannot(tmp_path, caplog, own_generator):
    def make_sampler():
        generator = torch.Generator().manual_seed(0) if own_generator else None
        return BatchSampler(RandomSampler(range(20), generator=generator), 6, drop_last=False)

    with make_engine(Given()) as engine:
        sampler = make_sampler()
        train(engine, sampler)
        seen = train(engine, sampler, until=6)
        engine.save(tmp_path / "saved")
    with make_engine(Given()) as engine:
        engine.load(tmp_path / "saved")
        seen += train(engine, make_sampler())
        assert len(train(engine, make_sampler())) == 4  # the next epoch is whole
    assert (sorted(itertools.chain(*seen)) == list(range(20))) != own_generator
    assert ("Item 1 of the sampler is not" in caplog.text) == own_generator


def test_skips_cut_into_items_and_an_item_is_read_once_for_a_step_that_is_retried():
    items = iter([[0, 1, 2], [3, 4], [], [5, 6, 7], [8]])
    with make_engine(Given()) as engine:
        for _ in engine.steps(items, skip=[[2, 6]]):
            break  # this abandons the step
        assert train(engine, items, skip=[[2, 6]]) == [[0, 1], [6, 7], [8]]
        assert engine.position == 9 and engine.progress.reference == 2


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"warmup": 2, "schedule": "wsd", "decay": 2, "stop": 5}, [0.5, 1, 1, 1, 0.5]),
        ({"schedule": "step", "milestones": [1, 3], "factor": 0.5, "stop": "10 samples"}, [1, 0.5, 0.5, 0.25]),
        ({"schedule": "linear", "stop": "10 samples"}, [1, 0.9, 0.7, 0.4]),
    ],
)
def test_the_trainer_follows_a_schedule_in_steps_or_in_samples(tmp_path, options, factors):
    model = nn.Linear(1, 1)
    engine = Engine(model, torch.optim.SGD(model.parameters(), lr=0.01), Given(), rule="constant", **options)
    items = [[torch.ones(1)] * size for size in range(1, 9)]
    Trainer(engine, lambda model, batch: (model(batch).square().sum(), len(batch)), items, output=tmp_path).fit()
    assert [row["lr"] for row in rows(tmp_path)] == pytest.approx([0.01 * factor for factor in factors])


@pytest.mark.parametrize(
    ("options", "items", "how", "message"),
    [
        ({"schedule": "cosine", "stop": "9 samples", "warmup": 2}, [[1]], {}, "all in steps"),
        ({"stop": "1 epoch"}, [[1]], {}, "no epochs"),
        ({}, [[1]], {"loaders": 1}, "never read ahead"),
        ({}, [{"inputs": [1, 2]}], {}, "is a dict"),
        ({}, iter([1, 2]), {}, "list of one step's samples"),
        ({}, [(torch.ones(4, 2), torch.ones(4))], {}, "looks like inputs and targets"),
        ({}, 3, {}, "neither an iterable"),
    ],
)
def test_refusals(options, items, how, message):
    with make_engine(Given(), **options) as engine, pytest.raises(InputError, match=message):
        train(engine, items, **how)


def test_a_stream_of_empty_steps_does_not_hang():
    with make_engine(Given()) as engine, pytest.raises(TrainingError, match="1,000 steps without a sample"):
        train(engine, lambda number: [])
