"""Fetch the samples at given stream positions as one batch, seeding each sample separately."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from vbtrain.devices.base import seed_host
from vbtrain.schedule.order import Positions, indices_at, sample_seeds

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Batches:
    """Maps stream positions to a batch. It runs in a worker or in one of the worker's loader processes."""

    dataset: Any
    seed: int
    shuffle: bool
    collate: Collate | None = None

    def __getitem__(self, positions: Positions) -> Any:
        indices = indices_at(self.dataset, positions, self.seed, self.shuffle)
        dataset = self.dataset
        while type(dataset) is Subset:
            indices = np.array([int(dataset.indices[index]) for index in indices.tolist()])
            dataset = dataset.dataset
        if self.collate is None and type(dataset) is TensorDataset:
            rows = torch.from_numpy(indices)
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
        seeds = sample_seeds(positions, self.seed)
        if self.collate is None and hasattr(dataset, "get_batch"):
            return dataset.get_batch(indices, seeds)
        samples = []
        for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
            seed_host(seed)
            samples.append(dataset[index])
        return (self.collate or default_collate)(samples)
