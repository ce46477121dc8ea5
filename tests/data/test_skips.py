"""`skip` passes over positions of the sample stream, for every kind of data."""

import itertools
import random

import pytest
import torch

from lab.processes import on_ranks
from vbtrain import Engine
from vbtrain.errors import InputError, UsageError


class Numbers:
    """Sample `i` is the number `i`, and has 1 to 5 tokens."""

    def __init__(self, size):
        self.lengths = [1 + index * 7 % 5 for index in range(size)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return index


def make_engine(trace, **options):
    model = torch.nn.Linear(1, 1)
    return Engine(model, torch.optim.SGD(model.parameters(), lr=0.0), trace, **options)


def train(engine, data, until=None, **options):
    """Return the sorted samples of each step, from all workers."""
    steps = []
    for step in engine.steps(data, **options):
        seen = []
        for batch in step:
            seen += batch.tolist()
            engine.backward(engine.model(batch.float()[:, None]).sum(), count=len(batch))
        if engine.update().committed:
            steps.append(sorted(itertools.chain(*engine.state.group.gather(seen))))
        if engine.step == until:
            break
    return steps


def random_skips(rng, limit):
    starts = [rng.randrange(limit) for _ in range(rng.randint(1, 4))]
    return [[start, start + rng.choice([1, 3, 10, 45])] for start in starts]


def kept(skip, positions):
    return [position for position in positions if not any(start <= position < end for start, end in skip)]


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


@pytest.mark.parametrize("epoch_end", ["carry", "drop", "keep"])
def test_an_epoch_is_one_pass_without_the_skipped_positions(epoch_end):
    rng = random.Random(0)
    for _ in range(25):
        size, batch, skip = rng.randint(20, 40), rng.randint(2, 9), random_skips(rng, 150)
        epochs = [kept(skip, range(epoch * size, (epoch + 1) * size)) for epoch in range(12)]
        if epoch_end == "carry":
            expected = chunks(sum(epochs, []), batch)[: -(-sum(map(len, epochs[:8])) // batch)]  # noqa: RUF017
        else:
            expected = [step for epoch in epochs[:8] for step in chunks(epoch, batch)]
            expected = [step for step in expected if epoch_end == "keep" or len(step) == batch]
        # The skips ahead of the first steps' end are given only once those are taken.
        early = [pair for pair in skip if pair[0] <= expected[2][-1]]
        with make_engine(batch, stop="8 epochs", micro=4) as engine:
            assert engine.count_steps(Numbers(size), epoch_end=epoch_end, skip=skip) == len(expected)
            seen = train(engine, Numbers(size), until=2, shuffle=False, epoch_end=epoch_end, skip=early)
            seen += train(engine, Numbers(size), shuffle=False, epoch_end=epoch_end, skip=skip)
        assert seen == [sorted(position % size for position in step) for step in expected]


@pytest.mark.parametrize("loaders", [0, 2])
def test_a_batch_in_tokens_is_filled_from_beyond_a_skip(loaders):
    data, skip = Numbers(100), [[3, 20], [22, 23], [30, 10**12]]
    expected = [[]]
    for position in [*kept(skip, range(30)), *range(10**12, 10**12 + 200)]:
        if sum(data.lengths[index] for index in [*expected[-1], position % 100]) > 24:
            expected.append([])
        expected[-1].append(position % 100)
    with make_engine("24 tokens", stop="9 steps", micro="10 tokens", schedule="cosine") as engine:
        assert train(engine, data, shuffle=False, skip=skip, loaders=loaders) == list(map(sorted, expected[:9]))
        assert engine.progress.lengths.schedule.length == engine.progress.tokens


class Counting:
    def __init__(self, *arguments):
        self.numbers = range(*arguments)

    def __iter__(self):
        return iter(self.numbers)


def streams_with_skips(group, folder):
    rng = random.Random(1)
    for trial in range(4):
        shared, batch, skip = trial % 2 == 0, rng.randint(3, 9), random_skips(rng, 90)
        stream = Counting(96) if shared else Counting(group.rank, 96, group.size)
        options = {"skip": skip, "shared": shared, "loaders": int(trial < 2)}
        engine = make_engine(batch, group=group)
        seen = train(engine, stream, until=3, **options)
        engine.save(folder / str(trial))
        engine = make_engine(batch, group=group)
        engine.load(folder / str(trial))
        seen += train(engine, stream, **options) if len(seen) == 3 else []
        assert seen == chunks(kept(skip, range(96)), batch), (shared, batch, skip)


def test_streams_shared_and_separate_over_a_resume(tmp_path):
    on_ranks(streams_with_skips, 3, tmp_path)


@pytest.mark.parametrize("data", [Numbers(100), Counting(100)])
def test_a_range_is_skipped_after_going_back_and_stays_in_a_checkpoint(data, tmp_path):
    with make_engine(4, stop=6) as engine:
        train(engine, data, until=1, shuffle=False)
        snapshot, start = engine.snapshot(), engine.position
        train(engine, data, until=4, shuffle=False)
        with pytest.raises(UsageError, match=r"past the positions \[\[8, 14\]\]"):
            engine.skip(8, 14)
        engine.restore(snapshot)
        engine.skip(start + 4, 14)
        engine.save(tmp_path / "saved")
        expected = chunks([4, 5, 6, 7, *range(14, 30)], 4)
        assert train(engine, data, shuffle=False) == expected
    with make_engine(4, stop=6) as engine:
        engine.load(tmp_path / "saved")
        assert train(engine, data, shuffle=False) == expected


@pytest.mark.parametrize("skip", [[4, 6], [[6, 4]], [[-1, 3]], [[1.5, 3]], [[1, 2, 3]], "4:6", [[True, 3]], [[0, 100]]])
def test_bad_ranges_are_refused(skip):
    with make_engine(4, stop="1 epoch") as engine, pytest.raises(InputError, match="skip"):
        engine.steps(Numbers(100), skip=skip)
