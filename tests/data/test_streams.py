"""Each item of a stream is seen once, on any workers and over a resume, or the stream is refused."""

import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from lab.processes import on_ranks
from vbtrain import Engine, InputError, TrainingError

COUNT = 512


def shuffled(items, below):
    """Shuffle through a buffer. `below(n)` draws a number."""
    buffer = []
    for item in items:
        buffer.append(item)
        if len(buffer) > 100:
            yield buffer.pop(int(below(len(buffer))))
    while buffer:
        yield buffer.pop(int(below(len(buffer))))


class Shuffled(IterableDataset):
    def __init__(self, below):
        self.below = below

    def __iter__(self):
        return shuffled(range(COUNT), self.below)


STREAMS = {
    "random": lambda: Shuffled(random.randrange),
    "numpy": lambda: Shuffled(np.random.randint),
    "torch": lambda: Shuffled(lambda count: torch.randint(count, ())),
    "own Random": lambda: Shuffled(random.Random().randrange),
    "own Generator": lambda: Shuffled(np.random.default_rng().integers),
    "own RandomState": lambda: Shuffled(np.random.RandomState().randint),
    "generator function": lambda: shuffled(range(COUNT), random.Random().randrange),
}


def make_engine(group=None, batch=48, **options):
    model = torch.nn.Linear(1, 1)
    return Engine(model, torch.optim.SGD(model.parameters()), batch, group=group, **{"micro": 8} | options)


def read(engine, stream, steps=None, shared=True, **how):
    """Return the items that this worker gets, while the model draws from all global generators."""
    items = []
    for step in itertools.islice(engine.steps(stream, shared=shared, collate=list, **how), steps):
        for batch in step:
            for _ in range(engine.rank + 1):
                random.random(), np.random.rand(), torch.rand(1)
            engine.backward(engine.model.bias.sum(), len(batch))
            items += batch
        engine.update()
    return items


def seen(stream, group=None, batch=48, **how):
    with make_engine(group and group.sibling(), batch) as engine:
        try:
            return read(engine, stream, **how)
        except InputError as error:
            return str(error)


def all_kinds(group):
    random.seed(group.rank), np.random.seed(group.rank), torch.manual_seed(group.rank)
    return {name: seen(build(), group, loaders=group.rank) for name, build in STREAMS.items()}


def test_a_shuffled_stream_is_seen_once_on_two_workers():
    first, second = on_ranks(all_kinds, 2)
    for name in STREAMS:
        assert sorted(first[name] + second[name]) == list(range(COUNT)), name


@pytest.mark.parametrize("loaders", [0, 2])
@pytest.mark.parametrize("name", STREAMS)
def test_the_order_survives_other_batch_sizes_a_resume_and_a_second_pass(tmp_path, caplog, name, loaders):
    stream = STREAMS[name]()
    with make_engine(batch=37) as engine:
        passes = [read(engine, stream), read(engine, stream if isinstance(stream, Shuffled) else STREAMS[name]())]
    assert passes[0] != passes[1] != sorted(passes[1])
    for expected in passes:
        with make_engine() as engine:
            if expected is passes[1]:
                read(engine, STREAMS[name]())
            stream = STREAMS[name]()
            items = read(engine, stream, 2, loaders=loaders) + read(engine, stream, 1, loaders=loaders)
            engine.save(tmp_path / "checkpoint")
        with make_engine() as engine:
            engine.load(tmp_path / "checkpoint")
            assert items + read(engine, STREAMS[name](), loaders=loaders) == expected
    assert "is not the one" not in caplog.text


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_seeded_stream_keeps_its_order_and_goes_back_with_the_run(loaders):
    expected = list(Shuffled(random.Random(3).randrange))
    stream = Shuffled(random.Random(3).randrange)
    with make_engine() as engine:
        assert read(engine, stream, 1, loaders=loaders) == expected[:48]
        snapshot = engine.snapshot()
        read(engine, stream, 3, loaders=loaders)
        engine.restore(snapshot)
        assert read(engine, stream, loaders=loaders) == expected[48:]


def test_a_resume_tells_of_a_stream_that_does_not_repeat_itself(tmp_path, caplog):
    with make_engine() as engine:
        read(engine, iter(range(COUNT)), 2)
        engine.save(tmp_path / "checkpoint")
    with make_engine() as engine:
        engine.load(tmp_path / "checkpoint")
        read(engine, reversed(range(COUNT)), 1)
    assert "Item 95 of the stream is not the one" in caplog.text


def test_an_error_in_a_loader_is_raised_with_its_cause():
    with make_engine() as engine, pytest.raises(TrainingError, match="ZeroDivisionError"):
        read(engine, (1 / (100 - number) for number in range(COUNT)), loaders=1)


def differing(group):
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    def seeded_by_time():
        yield from shuffled(range(COUNT), random.Random(time.time_ns() + os.getpid()).randrange)

    rank = group.rank
    table = Dataset.from_dict({"id": range(COUNT)}).to_iterable_dataset(4)
    streams = {
        "time": seeded_by_time(),
        "listing": (f"file {number}" for number in [*range(100), *range(100, COUNT)[:: -1 if rank else 1]]),
        "shorter": iter(range(COUNT - rank)),
        "images": (torch.full((3, 8, 8), 1000.0 + number) for number in range(rank, COUNT, 2)),
        "by node": split_dataset_by_node(table, rank, 2),
        "rounding": ({"x": torch.tensor([number * (1 + 2e-7 * rank)]), "__url__": rank} for number in range(COUNT)),
        "datasets": table.shuffle(seed=5, buffer_size=50).skip(100),
    }
    outcomes = {name: seen(stream, group) for name, stream in streams.items()}
    outcomes["held out"] = list(table.shuffle(seed=5, buffer_size=50).take(100))
    outcomes["declared"] = seen(split_dataset_by_node(table, rank, 2), group, shared=False)
    unseeded = split_dataset_by_node(table.shuffle(buffer_size=50), rank, 2)
    outcomes["unseeded"] = seen(unseeded, group, shared=False)
    return outcomes


def test_copies_that_differ_are_refused_with_the_cause():
    pytest.importorskip("datasets")
    first, second = on_ranks(differing, 2)
    causes = {
        "time": "is not the same on workers 0 and 1",
        "listing": "item 102 is not the same",
        "shorter": "it ends after 511 items on worker 1 only",
        "images": "item 0 is not the same",
        "by node": "in its field ['id']",
        "unseeded": "Give `shuffle` a `seed`",
    }
    for name, cause in causes.items():
        assert first[name] == second[name] and cause in first[name]
    assert len(first["rounding"] + second["rounding"]) == COUNT
    second["datasets"] += first["held out"]
    for rows in (first[name] + second[name] for name in ("datasets", "declared")):
        assert sorted(row["id"] for row in rows) == list(range(COUNT))


def own_part(group):
    def stream():
        numbers = list(range(COUNT))
        random.shuffle(numbers)
        for number in numbers[group.rank :: 2]:
            yield number, random.random()

    return seen(stream(), group, shared=False), seen(stream(), group, 10, shared=False)


def test_own_streams_shuffle_alike_and_then_draw_differently():
    (first, first_again), (second, _) = on_ranks(own_part, 2)
    assert sorted(number for number, _ in first + second) == list(range(COUNT)) and first == first_again
    assert len({draw for _, draw in first[1:] + second}) == COUNT - 1


def not_split(group, folder):
    def stream():
        numbers = list(range(COUNT // 2))
        for _ in range(2):
            random.shuffle(numbers)
            yield from numbers

    with make_engine(group.sibling()) as engine:
        resumed = read(engine, stream(), 2, shared=False)
        engine.save(folder)
    with make_engine(group.sibling()) as engine:
        engine.load(folder)
        resumed += read(engine, stream(), shared=False)
    return resumed, seen(stream(), group), *(seen(stream(), group, shared=False, loaders=count) for count in (0, 1))


def test_own_streams_that_are_copies_of_one_are_shared(tmp_path):
    first, second = on_ranks(not_split, 2, tmp_path / "checkpoint")
    assert sorted(first[0] + second[0]) == sorted(2 * list(range(COUNT // 2)))
    assert all(items == first[0] for items in first)


def web_streams(group, pattern):
    import webdataset as wds

    def build(**options):
        return wds.WebDataset(pattern, **{"shardshuffle": 4, "seed": 1} | options).shuffle(100).decode().to_tuple("cls")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(group.rank))  # as under torchrun
        patch.setenv("WORLD_SIZE", str(group.size))
        loader = wds.WebLoader(build(), batch_size=None, num_workers=2)
        return {
            "default": seen(build(), group, loaders=2),
            "split": seen(build(nodesplitter=wds.split_by_node), group),
            "own": seen(build(nodesplitter=wds.split_by_node), group, shared=False, loaders=2),
            "WebLoader": seen(loader, group, loaders=1),
            "resampled": seen(build(resampled=True, shardshuffle=False), group, steps=4),
        }


@pytest.mark.slow
def test_webdataset_on_two_workers_with_loaders(tmp_path):
    wds = pytest.importorskip("webdataset")

    with wds.ShardWriter(str(tmp_path / "%d.tar"), maxcount=COUNT // 8, verbose=0) as writer:
        for number in range(COUNT):
            writer.write({"__key__": f"sample{number}", "cls": number})
    (alone,) = on_ranks(web_streams, 1, str(tmp_path / "{0..7}.tar"))
    first, second = on_ranks(web_streams, 2, str(tmp_path / "{0..7}.tar"))
    assert sorted(first.pop("resampled") + second["resampled"]) == sorted(alone["resampled"])
    for name in first:
        assert sorted(number for (number,) in first[name] + second[name]) == list(range(COUNT)), name
    assert first["default"][:8] == alone["default"][:8] != sorted(alone["default"][:8])
