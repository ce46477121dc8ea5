"""What a user's own loop can do, and what it is told when it goes wrong."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.oracle import TRACE, adamw, batches, dataset, network, plain, sgd, summed_loss, train, weights
from vbtrain import Engine, InputError, UsageError

SCHEDULERS = {
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps),
    "milestones": lambda optimizer, _: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    "lambda": lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "sequence": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, steps)], [4]
    ),
}


def scheduled(group, name, path):
    for resumed in (False, True):
        model = network()
        optimizer = sgd(model)
        with Engine(model, optimizer, TRACE, rule="constant", group=group.sibling()) as engine:
            engine.scheduler = SCHEDULERS[name](optimizer, engine.count_steps(dataset()))
            if resumed:
                engine.load(path)
            train(engine, model, dataset(), until=None if resumed else 3)
            engine.save(path)
    return weights(model)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_advances_once_an_update_and_is_saved(tmp_path, name):
    model = network()
    optimizer = sgd(model)
    scheduler = SCHEDULERS[name](optimizer, len(TRACE))
    for batch in batches(dataset(), TRACE):
        optimizer.zero_grad()
        (summed_loss(model, batch) / len(batch[0])).backward()
        optimizer.step()
        scheduler.step()
    assert_close(on_ranks(scheduled, 2, name, tmp_path / "saved")[1], weights(model))


def edited(group):
    model = network()
    engine = Engine(model, sgd(model), TRACE, rule="constant", group=group)
    samples = [{"x": x, "y": y} for x, y in dataset()]
    for step in engine.steps(samples, shuffle=False):
        for batch in step:
            engine.backward(
                summed_loss(model, (batch["x"], batch["y"])), len(batch["y"]), metrics={"ones": len(batch["y"])}
            )
        assert engine.reduce()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        model[0].bias.grad = model[0].bias.grad.clone()
        assert engine.update()["ones"] == 1
    return weights(model)


@pytest.mark.parametrize("hosts", [1, 3, (2, 1)])
def test_gradients_can_be_edited_before_the_update(hosts):
    model = network()
    assert_close(on_ranks(edited, hosts)[-1], plain(model, sgd(model), dataset(), TRACE, clip=0.3))


def in_a_process_group(group):
    dist.init_process_group("gloo", store=dist.PrefixStore("own", group.store), rank=group.rank, world_size=group.size)
    process_group, model = dist.new_group([0, 2]), network()
    if group.rank == 1:
        with pytest.raises(UsageError, match="DDP"):
            wrapped = torch.nn.parallel.DistributedDataParallel(
                model, process_group=dist.new_group([1], use_local_synchronization=True)
            )
            Engine(wrapped, sgd(model), 8)
        return None
    with torch.no_grad():
        model[0].weight += group.rank  # the first worker's weights must win
    engine = Engine(model, sgd(model), TRACE, rule="constant", group=process_group)
    train(engine, model, dataset())
    return engine.workers, weights(model)


def test_a_process_group(monkeypatch):
    model = network()
    assert_close(on_ranks(in_a_process_group, 3)[2], (2, plain(model, sgd(model), dataset(), TRACE)))


def streamed(group, streams, shared, path):
    """Stops after step 2 and resumes in a new engine. Returns the items of each step."""
    steps = []
    for resumed in (False, True):
        model = torch.nn.Linear(1, 1)
        with Engine(
            model, torch.optim.SGD(model.parameters()), [4, 8, 5], trace_end="hold", micro=3, group=group.sibling()
        ) as engine:
            if resumed:
                engine.load(path)
            for step in itertools.islice(
                engine.steps(iter(streams[group.rank]), shared=shared), None if resumed else 2
            ):
                steps.append([])
                for batch in step:
                    steps[-1] += batch.tolist()
                    engine.backward(model(batch[:, None].float()).sum(), len(batch))
                engine.update()
            engine.save(path)
    return steps


@pytest.mark.parametrize(
    ("streams", "shared"),
    [([range(24)], False), ([range(24)] * 3, True), ([range(3), range(3, 24), range(0)], False)],
)
def test_streams_follow_the_trace_and_lose_nothing(tmp_path, streams, shared):
    by_worker = on_ranks(streamed, len(streams), streams, shared, tmp_path / "saved")
    steps = [list(itertools.chain(*parts)) for parts in zip(*by_worker, strict=True)]
    assert list(map(len, steps)) == [4, 8, 5, 5, 2]
    assert sorted(itertools.chain(*steps)) == list(range(24))


def test_a_stream_can_be_left_and_taken_up_and_followed_by_another():
    model, seen = torch.nn.Linear(1, 1), []
    engine, stream = Engine(model, torch.optim.SGD(model.parameters()), 4), iter(range(10))
    for items, limit in ((stream, 1), (stream, None), (iter(range(10, 13)), None)):
        for step in itertools.islice(engine.steps(items), limit):
            for batch in step:
                seen.append(batch.tolist())
                engine.backward(model.bias * 1, len(batch))
            engine.update()
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [10, 11, 12]]


@pytest.mark.parametrize(
    ("inside", "after", "message"),
    [
        (lambda e, loss, o: e.backward(loss, 4), lambda e: None, r"engine.update\(\) once in every step"),
        (lambda e, loss, o: loss.backward(), lambda e: e.update(), r"not loss.backward"),
        (lambda e, loss, o: e.update(), None, "after that loop"),
        (lambda e, loss, o: o.step(), None, r"Remove the call to optimizer.step"),
        (lambda e, loss, o: e.backward(loss.repeat(2), 4), None, "one value"),
        (lambda e, loss, o: e.backward(loss, 4, metrics={"lr": 1}), None, "another name"),
        (lambda e, loss, o: e.backward(loss, 4), lambda e: e.save("unused"), "between steps"),
        (lambda e, loss, o: e.backward(loss, 4), lambda e: [e.update(), e.update()], "no step to end"),
        (lambda e, loss, o: e.backward(loss, 4), lambda e: e.backward(torch.ones(()), 4), "inside `for batch"),
    ],
)
def test_misuse_says_what_to_do(inside, after, message):
    model = network()
    optimizer = adamw(model)
    engine = Engine(model, optimizer, [8, 8], micro=4)
    with pytest.raises(UsageError, match=message):
        for step in engine.steps(dataset()):
            for batch in step:
                inside(engine, summed_loss(model, batch), optimizer)
            after(engine)


def test_more_misuse(tmp_path):
    model = network()
    engine = Engine(model, adamw(model), 8)
    with pytest.raises(UsageError, match="dataset"):
        engine.steps(torch.utils.data.DataLoader(dataset()))
    with pytest.raises(InputError, match="not known beforehand"):
        engine.count_steps(dataset())
    (tmp_path / "notes.txt").touch()
    (tmp_path / "manifest.json").touch()
    with pytest.raises(InputError, match="not a checkpoint"):
        engine.save(tmp_path)
    engine.save(tmp_path / "saved")
    other = network(width=7)
    with pytest.raises(InputError, match="another model"):
        Engine(other, adamw(other), 8).load(tmp_path / "saved")
    model.float()
    with pytest.raises(UsageError, match="moved or cast"):
        next(engine.steps(dataset()))
