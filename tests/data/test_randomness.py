"""Each sample of a data set has its own randomness, whichever generator it comes from."""

import functools
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split

from lab.processes import on_ranks
from vbtrain import Engine, InputError
from vbtrain.data.batches import Batches
from vbtrain.data.generators import owned_generators, seed_unseeded

MODULE_RNG = np.random.default_rng(0)
helpers = sys.modules.setdefault("users_helpers", types.ModuleType("users_helpers"))
helpers.rng = random.Random(0)


class Noisy(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, float(self.draw())


class Lazy:
    __slots__ = ("rng",)

    def __call__(self):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(0)
        return self.rng.random()


class OnClass:
    rng = random.Random(0)

    def __call__(self):
        return self.rng.gauss(0, 1)


class Installed:
    __module__ = "torch.nn"
    shared = np.random.RandomState(0)


class FromPackage(Installed):
    """MONAI's transforms inherit their generator in this way."""

    __module__ = "torch.nn"

    def __call__(self):
        return self.shared.rand()


def closure():
    rng = np.random.default_rng()
    return lambda: rng.random()


DRAWS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "Philox": lambda: np.random.Generator(np.random.Philox()).random,
    "RandomState": lambda: np.random.RandomState(0).randn,
    "RandomState on PCG64": lambda: np.random.RandomState(np.random.PCG64()).randn,
    "Random": lambda: random.Random().random,
    "torch": lambda: functools.partial(torch.rand, (), generator=torch.Generator(), dtype=torch.float64),
    "closure": closure,
    "global variable": lambda: lambda: MODULE_RNG.random(),
    "another module's": lambda: lambda: helpers.rng.random(),
    "class attribute": OnClass,
    "inherited from a package": FromPackage,
    "made on first use": Lazy,
}


def seen(data, group=None, micro=8, **how):
    """Return this worker's samples of two epochs, as pairs."""
    model = torch.nn.Linear(1, 1)
    pairs = []
    with Engine(model, torch.optim.SGD(model.parameters()), 32, stop=4, micro=micro, group=group) as engine:
        for step in engine.steps(data, **how):
            for indices, values in step:
                engine.backward(model.bias.sum(), len(indices))
                pairs += zip(indices.tolist(), values.tolist(), strict=True)
            engine.update()
    return pairs


@pytest.mark.parametrize("kind", DRAWS)
def test_owned_generators_give_distinct_draws_that_depend_only_on_the_position(kind):
    with_loaders = seen(Noisy(DRAWS[kind]()), loaders=2)
    assert len({value for _, value in with_loaders}) == 128
    assert with_loaders == seen(Noisy(DRAWS[kind]()), micro=5)


def test_generators_differ_from_each_other_and_the_global_ones_are_left_alone():
    first, second = random.Random(0), random.Random(0)
    assert all(value == 3 for _, value in seen(Noisy(lambda: len({first.random(), second.random(), random.random()}))))
    assert owned_generators([random.random, np.random.rand, torch.default_generator, random.SystemRandom()]) == []


def test_parts_of_a_concatenation_are_read_and_seeded():
    def build():
        return Subset(ConcatDataset([Noisy(closure()), Subset(Noisy(closure()), [5, 3])]), [65, 0, -2, 63])

    indices, values = Batches(build(), 0, False)[range(8)]
    assert indices.tolist() == [3, 0, 5, 63] * 2 and len(set(values.tolist())) == 8
    assert Batches(build(), 0, False)[range(2, 4)][1].equal(values[2:4])


def test_a_collate_function_and_get_batch_are_seeded():
    def collator():
        rng = np.random.default_rng(0)
        return lambda samples: (torch.tensor(samples), torch.tensor(rng.random(len(samples))))

    class Batched(Noisy):
        def get_batch(self, indices, seeds):
            return torch.tensor(indices), torch.tensor([self.draw() + random.random() for _ in indices]).double()

    for build in (lambda: {"data": range(64), "collate": collator()}, lambda: {"data": Batched(closure())}):
        pairs = seen(**build(), loaders=2)
        assert len({value for _, value in pairs}) == 128 and pairs == seen(**build())


def test_a_long_list_of_samples_is_not_searched():
    data = Noisy(closure())
    data.samples = [[random.Random()]] * 100_000
    assert len(owned_generators(data)) == 1


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_only_generators_without_a_seed_get_one_for_a_stream(make):
    def draw(generator):
        seed_unseeded(owned_generators(generator), 7)
        return generator.random()

    seeds = [0, 1, 42, 2**32 - 1, *([2**62, "text", 0.5] if make is random.Random else [])]
    assert [draw(make(seed)) for seed in seeds] == [make(seed).random() for seed in seeds]
    assert len({draw(make()) for _ in range(50)}) == 1


class Augmented(Dataset):
    def __init__(self):
        import albumentations as A

        self.transform = A.Compose(
            [A.RandomCrop(12, 12), A.OneOf([A.GaussNoise(), A.Rotate()], p=1), A.GaussNoise(p=1)]
        )

    def __len__(self):
        return 64

    def __getitem__(self, index):
        image = np.linspace(0, 1, 768, dtype=np.float32).reshape(16, 16, 3)
        return index, self.transform(image=image)["image"].sum(dtype=np.float64)


def augmented(group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # it would ask PyPI on import
        return seen(Augmented(), group, loaders=2 if group else 0)


@pytest.mark.slow
def test_albumentations_on_two_workers_with_loaders():
    pytest.importorskip("albumentations")
    pairs = [pair for worker in on_ranks(augmented, 2) for pair in worker]
    assert len({value for _, value in pairs}) == 128
    assert sorted(pairs) == sorted(augmented(None))


class Listed(Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return int(self.files[index].stem), 0.0


def differing_copies(group):
    rank = group.rank
    rows = [(index, index / 2) for index in range(64)]
    copies = {
        "order": rows[::-1] if rank else rows,
        "split by rank": rows[rank::2],
        "length": rows[rank:],
        "random_split": random_split(
            torch.utils.data.TensorDataset(*torch.ones(2, 80)), [64, 16], torch.manual_seed(rank)
        )[0],
        "listing": Listed([Path(f"{index}.png") for index in range(2000)][:: -1 if rank else 1]),
        "rounding": [(index, value * (1 + 1e-7 * rank)) for index, value in rows],
        "tagged with the rank": [(index, rank) for index, _ in rows],
        "randomness that cannot be seeded": Noisy(lambda: np.random.default_rng().random()),
    }
    outcomes = {}
    for name, data in copies.items():
        try:
            outcomes[name] = len(seen(data, group.sibling()))
        except InputError as error:
            outcomes[name] = str(error)
    return outcomes


def test_copies_of_a_data_set_that_hold_other_samples_are_refused():
    first, second = on_ranks(differing_copies, 2)
    assert first == second
    assert "sample 0 is not the same on workers 0 and 1 in its field [0]" in first.pop("order")
    assert "63 samples on one worker and 64 on another" in first.pop("length")
    assert "do not split it by rank" in first.pop("split by rank") and "random_split" in first.pop("random_split")
    assert "folder listing" in first.pop("listing")
    assert set(first.values()) == {64}
