"""`weights` draws samples in proportion to their weights."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, WeightedRandomSampler

from tests.data.test_skips import Numbers, make_engine, train
from vbtrain.data.weights import sample_weights
from vbtrain.errors import InputError
from vbtrain.schedule.sampling import SampleOrder

DRAWS = 200_000


def test_single_draws_and_pairs_are_as_frequent_as_with_torchs_sampler():
    weights = np.array([0, 1, 2, 0, 5, 0.1, 0])
    ours = SampleOrder(range(7), 3, True, weights)(range(10**12, 10**12 + DRAWS))
    torchs = np.array(list(WeightedRandomSampler(weights, DRAWS, generator=torch.Generator().manual_seed(0))))
    ours, torchs = (np.bincount(7 * drawn[::2] + drawn[1::2], minlength=49) for drawn in (ours, torchs))
    assert ((ours == 0) == (torchs == 0)).all()
    assert (abs(ours - torchs) <= 4 * np.sqrt(ours + torchs)).all()


def test_a_draw_depends_on_its_position_and_not_on_batches_loaders_or_a_resume(tmp_path):
    data, options = Numbers(9), {"weights": lambda data: [index % 3 for index in range(len(data))]}
    with make_engine(1, stop=60) as engine:
        stream = list(itertools.chain(*train(engine, data, **options)))
    assert set(stream) == {1, 2, 4, 5, 7, 8}
    with make_engine(10, stop=5, micro=3) as engine:
        seen = train(engine, data, until=2, loaders=1, **options)
        engine.save(tmp_path / "saved")
    with make_engine(10, stop=5) as engine:
        engine.load(tmp_path / "saved")
        seen += train(engine, data, skip=[[20, 30]], **options)
    assert seen == [sorted(stream[start : start + 10]) for start in (0, 10, 30, 40, 50)]


LABELS = [0, 0, 0, 0, 7, 7, 3]
TENSORS = TensorDataset(torch.zeros(7), torch.tensor(LABELS))


class Listed(Numbers):
    targets = (0, 1, 0, 1, 7, 7, 3)

    def target_transform(self, target):
        return target * (target > 1)


@pytest.mark.parametrize(
    "data",
    [
        TENSORS,
        Listed(7),
        ConcatDataset([Subset(TENSORS, [3, 2, 1]), Subset(TENSORS, range(3, 7))]),
        [("an input", torch.tensor([float(label)])) for label in LABELS],
        [{"text": "", "label": f"class {label}"} for label in LABELS],
    ],
)
def test_balanced_gives_each_class_the_same_total(data):
    assert sample_weights(data, "balanced", 0, True).tolist() == [0.25] * 4 + [0.5] * 2 + [1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Numbers(3), {"weights": [1, 2]}, "each of the 3 samples"),
        (Numbers(3), {"weights": [1, -2, 1]}, "sample 1 is -2"),
        (Numbers(3), {"weights": torch.tensor([1, 1, torch.nan])}, "sample 2 is nan"),
        (Numbers(3), {"weights": [0, 0, 0]}, "are 0"),
        (Numbers(3), {"weights": ["a", "b", "c"]}, "must be numbers"),
        (Numbers(3), {"weights": "even"}, "`balanced` or file.py"),
        (Numbers(3), {"weights": [1, 1, 1], "shuffle": False}, "shuffle"),
        (Numbers(3), {"weights": "balanced"}, "pairs of an input and a class"),
        (TensorDataset(torch.zeros(3), torch.rand(3)), {"weights": "balanced"}, "one class for each"),
        (iter([1]), {"weights": [1]}, "A stream"),
    ],
)
def test_refusals(data, options, message):
    with make_engine(2, stop=1) as engine, pytest.raises(InputError, match=message):
        engine.steps(data, **options)
