"""Fetch the samples at given stream positions as one batch, seeding each sample separately."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from vbtrain.data.generators import Generator, owned_generators, seed_each
from vbtrain.devices.base import seed_host
from vbtrain.schedule.order import Positions, derive_seed, sample_seeds
from vbtrain.schedule.sampling import SampleOrder

Collate = Callable[[list[Any]], Any]


class Collator:
    """Calls a collate function, after seeding the generators that it owns."""

    def __init__(self, collate: Collate | None) -> None:
        self._collate = collate or default_collate
        self._generators = owned_generators(collate)

    def __call__(self, samples: list[Any], seed: int) -> Any:
        if self._generators:
            seed_each(self._generators, derive_seed("collate", seed))
        return self._collate(samples)


class Batches:
    """Maps stream positions to a batch. It runs in a worker or in one of the worker's loader processes."""

    def __init__(
        self, dataset: Any, seed: int, shuffle: bool, collate: Collate | None = None, order: SampleOrder | None = None
    ) -> None:
        """`order` is that of a run, and takes the place of the one that follows from `seed` and `shuffle`."""
        self.dataset = dataset
        self.seed = seed
        self.order = order or SampleOrder(dataset, seed, shuffle)
        self.collate = collate
        self._collator = Collator(collate)
        self._generators: dict[int, list[Generator]] = {}  # by the id of the data set, or of its part, that owns them

    def __getitem__(self, positions: Positions) -> Any:
        return self.read(positions, self.order(positions))

    def read(self, positions: Positions, indices: NDArray[np.int64]) -> Any:
        """Return the batch of the samples with these indices, which are seeded by their positions."""
        dataset, rows = resolve_subsets(self.dataset, indices)
        if self.collate is None and type(dataset) is TensorDataset:
            index = torch.from_numpy(rows)
            return [tensor.index_select(0, index.to(tensor.device, non_blocking=True)) for tensor in dataset.tensors]
        seeds = sample_seeds(positions, self.seed)
        if self.collate is None and hasattr(dataset, "get_batch"):
            return self._read_seeded(dataset, int(seeds[0]), dataset.get_batch, rows, seeds)
        samples = [self._sample_of(dataset, row, seed) for row, seed in zip(rows.tolist(), seeds.tolist(), strict=True)]
        return self._collator(samples, int(seeds[0]))

    def sample(self, index: int, seed: int) -> Any:
        """Return one sample of the data set, with all its randomness decided by `seed`."""
        return self._sample_of(self.dataset, index, seed)

    def _sample_of(self, dataset: Any, index: int, seed: int) -> Any:
        # Go down to the part that holds the sample, so that the generators of the other parts need no seeding.
        while type(dataset) in (Subset, ConcatDataset):
            if type(dataset) is Subset:
                index = int(dataset.indices[index])
                dataset = dataset.dataset
            else:
                index %= len(dataset)
                part = bisect.bisect_right(dataset.cumulative_sizes, index)
                index -= dataset.cumulative_sizes[part - 1] if part else 0
                dataset = dataset.datasets[part]
        return self._read_seeded(dataset, seed, dataset.__getitem__, index)

    def _read_seeded(self, dataset: Any, seed: int, read: Callable[..., Any], *arguments: Any) -> Any:
        """Return `read(*arguments)`, after seeding the global generators and those that `dataset` owns."""
        generators = self._generators.get(id(dataset))
        if generators is None:
            # Search after a first read, since some data sets make their generators only then.
            seed_host(seed)
            result = read(*arguments)
            generators = self._generators[id(dataset)] = owned_generators(dataset)
            if not generators:
                return result
        seed_host(seed)
        seed_each(generators, seed)
        return read(*arguments)


def resolve_subsets(dataset: Any, indices: NDArray[np.int64]) -> tuple[Any, NDArray[np.int64]]:
    """Return the data set beneath any `Subset`s, and these samples' indices in it."""
    while type(dataset) is Subset:
        indices = np.array([int(dataset.indices[index]) for index in indices.tolist()])
        dataset = dataset.dataset
    return dataset, indices
