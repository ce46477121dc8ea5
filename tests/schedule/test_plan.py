import itertools
import random

import numpy as np
import pytest

from vbtrain.errors import InputError
from vbtrain.schedule.order import derive_seed, permute, sample_indices
from vbtrain.schedule.plan import (
    Position,
    RankAssignment,
    count_micro_batches,
    micro_batch_sizes,
    part,
    shares_by_speed,
)
from vbtrain.schedule.trace import Trace


def test_golden_epochs_and_shares():
    trace = Trace([32, 16, 40, 24, 8, 64, 48])
    assert list(trace.epoch_ends(100)) == [3, 6, 7]
    position, starts = Position(), []
    for size in trace.sizes.tolist():
        span = position.span(size, 100)
        starts.append(span.start)
        position = position.after(span, 1)
    assert starts == [0, 32, 48, 100, 124, 132, 200]
    counts = [count_micro_batches(size, 8, 3, exact=True, noise=False) for size in (32, 16, 40)]
    assert [[len(RankAssignment(rank, 3).share(k, position)) for rank in range(3)] for k in counts] == [
        [2, 1, 1],
        [1, 1, 0],
        [2, 2, 1],
    ]


def test_a_trace_may_end_with_an_epoch_but_not_exceed_one():
    assert list(Trace([60, 40]).epoch_ends(100)) == [2]
    with pytest.raises(InputError, match="step 2"):
        list(Trace([60, 101]).epoch_ends(100))


def test_any_batch_is_cut_and_dealt_whole():
    chance = random.Random(0)
    for _ in range(500):
        batch, micro, workers = chance.randint(1, 200), chance.randint(1, 40), chance.randint(1, 9)
        count = count_micro_batches(batch, micro, workers, exact=chance.random() < 0.5, noise=chance.random() < 0.5)
        pieces = [part(range(7, 7 + batch), count, index) for index in range(count)]
        sizes = list(map(len, pieces))
        assert list(itertools.chain(*pieces)) == list(range(7, 7 + batch))
        assert (
            sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1 and 1 <= sizes[-1] <= sizes[0] <= micro
        )
        assert sizes[-1] >= 2 or count == -(-batch // micro)
        how = chance.choice([{}, {"rotate": True}, {"speeds": tuple(chance.uniform(1, 9) for _ in range(workers))}])
        shares = [
            RankAssignment(rank, workers, **how).share(count, Position(micro_batches=batch)) for rank in range(workers)
        ]
        assert sorted(itertools.chain(*shares)) == list(range(count))


def test_shares_follow_speed_and_rotation_starves_nobody():
    assert shares_by_speed(32, (300.0, 100.0)) == [24, 8]
    assert [list(RankAssignment(1, 3, rotate=True).share(1, Position(micro_batches=done))) for done in range(3)] == [
        [],
        [0],
        [],
    ]


@pytest.mark.parametrize("end", ["stop", "hold", "repeat"])
def test_prefix_sums_agree_with_counting(end):
    trace = Trace([3, 9, 1, 4], end)
    sizes = [size for step in range(40) if (size := trace.size(step))]
    for samples in range(60):
        within = sum(total <= samples for total in itertools.accumulate(sizes))
        assert trace.steps_within(samples) == within
        assert trace.samples_before(within) == sum(sizes[:within])


@pytest.mark.parametrize("size", [1, 2, 3, 17, 100, 4097])
def test_each_epoch_is_a_permutation(size):
    epochs = sample_indices(range(3 * size), size, 5, True).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 17 or (epochs[0] != epochs[1]).any()
    assert (sample_indices(range(size - 1, size + 1), size, 5, True) == epochs.reshape(-1)[size - 1 : size + 1]).all()


def test_seed_and_epoch_are_hashed_and_not_added():
    assert (permute(np.arange(50), 50, 1, 0) != permute(np.arange(50), 50, 0, 1)).any()


def test_a_trillion_samples_need_no_table():
    indices = sample_indices(range(7 * 10**12 - 500, 7 * 10**12), 10**12, 0, True)
    assert len(set(indices.tolist())) == 500 and 0.4e12 < indices.mean() < 0.6e12


def test_the_order_never_changes():
    """Old checkpoints depend on these values."""
    assert (permute(np.arange(10), 10, 0, 0).tolist(), derive_seed("model", 0, 1, 2)) == (
        [1, 3, 9, 7, 5, 6, 4, 2, 0, 8],
        9009305938932542881,
    )


@pytest.mark.parametrize(("micro", "most"), [(1, 1), (3, 3), (7, 6), (32, 14), (100, 26), (256, 46)])
def test_few_shapes(micro, most):
    shapes = set()
    for batch in range(1, 2000):
        sizes = micro_batch_sizes(batch, micro, 1 + batch % 5, exact=batch % 2 == 0, noise=False, few=True)
        assert sum(sizes) == batch and max(sizes) <= micro and (min(sizes) > 1 or batch == 1 or micro < 4)
        shapes.update(sizes)
    assert len(shapes) <= most
