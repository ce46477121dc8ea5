"""Fetching the samples at given stream positions as one batch, with their own seeds."""

import random
from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from vbtrain.schedule.order import sample_indices, sample_seeds

Collate = Callable[[list[Any]], Any]


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


@dataclass(frozen=True)
class Batches:
    """Maps a range of stream positions to a batch, in a worker or in one of its loaders."""

    dataset: Any
    seed: int
    shuffle: bool
    collate: Collate | None = None

    def __getitem__(self, positions: range) -> Any:
        indices = sample_indices(positions, len(self.dataset), self.seed, self.shuffle)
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
            seed_everything(seed)
            samples.append(dataset[index])
        return (self.collate or default_collate)(samples)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        # Only a copy from pinned memory leaves the host free.
        return (batch.pin_memory() if batch.is_cpu else batch).to(device, non_blocking=True)
    if isinstance(batch, Mapping):
        moved = copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
