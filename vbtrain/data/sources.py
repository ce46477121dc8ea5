"""Tell what kind of data the user has given, and open the source of micro-batches for it."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Batches, Collate
from vbtrain.data.copies import require_same_dataset
from vbtrain.data.dataset import DatasetSource, PrefetchingSource
from vbtrain.data.given import GivenSource
from vbtrain.data.loaders import refuse_connections
from vbtrain.data.plan import Planner, Source
from vbtrain.data.stream import StreamSource
from vbtrain.data.weights import SampleWeights, sample_weights
from vbtrain.devices.base import Device
from vbtrain.errors import InputError, UsageError, require_choice
from vbtrain.schedule.config import EPOCH_ENDS, DatasetInfo
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.schedule.tokens import TokenIndex


def describe_dataset(
    data: Any,
    epoch_end: str,
    seed: int = 0,
    shuffle: bool = True,
    split: str = "training",
    weights: SampleWeights = None,
    given: bool = False,
) -> DatasetInfo:
    """Return the `DatasetInfo` of `data`. Anything with a length and an index is a data set; the rest are streams.

    With `given`, its items are steps, and it counts as a stream in any case.
    """
    require_choice("epoch_end", epoch_end, EPOCH_ENDS)
    if isinstance(data, DataLoader):
        raise UsageError("The engine makes the batches. Pass the DataLoader's `dataset`, and `collate` if it has one.")
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    indexed &= not given
    if indexed and not len(data):
        raise InputError(f"The {split} set is empty.")
    info = DatasetInfo.of(len(data) if indexed else None, epoch_end, getattr(data, "tokens_per_sample", None))
    if not indexed:
        if weights is not None:
            raise InputError("`weights` needs a data set with a length and an index. A stream has its own order.")
        return info
    order = SampleOrder(data, seed, shuffle, None if weights is None else sample_weights(data, weights, seed, shuffle))
    return replace(info, order=order, index=TokenIndex(data, order) if TokenIndex.possible(data) else None)


class Sources:
    """Opens the source for each call of `Engine.steps`. A partly read stream continues where it stopped."""

    def __init__(self, progress: Progress, group: WorkerGroup, device: Device, seed: int, planner: Planner) -> None:
        self._progress = progress
        self._group = group
        self._device = device
        self._seed = seed
        self._planner = planner
        self._stream: StreamSource | None = None
        self._given: GivenSource | None = None

    def open(self, data: Any, shuffle: bool | None, collate: Collate | None, loaders: int, shared: bool) -> Source:
        """Return a source for `data`. `shared` means that every worker's stream yields the same items."""
        progress = self._progress
        group = self._group
        if progress.data_info.size:
            batches = Batches(data, self._seed, shuffle is not False, collate, progress.data_info.order)
            require_same_dataset(group, batches, "training")
            if loaders:
                refuse_connections(data)
                return PrefetchingSource(batches, progress, self._planner, self._device, loaders, group.timeout)
            return DatasetSource(batches, progress, self._planner, self._device)
        if shuffle:
            raise InputError("A stream is read in its own order. Drop `shuffle`, and shuffle within the stream.")
        if not progress.config.is_given:
            return self.stream(data, collate, loaders, shared)
        if loaders:
            raise InputError(
                "Given batches (`batch.given`) are never read ahead, so they have no use for `loaders`. Remove "
                "`loaders`."
            )
        if not (self._given and self._given.items is data and self._given.passes == progress.streams.passes):
            self._given = GivenSource(
                data, collate, progress, self._planner, group, self._device, seed=self._seed, shared=shared
            )
        return self._given

    def stream(self, data: Any, collate: Collate | None, loaders: int, shared: bool) -> StreamSource:
        """Return the source of a stream, which is the last one if that has not ended."""
        progress = self._progress
        group = self._group
        if loaders:
            refuse_connections(data)
        if not (self._stream and self._stream.items is data and progress.streams.read):
            self._stream = StreamSource(
                data, collate, progress, self._planner, group, seed=self._seed, shared=shared, prefetch=loaders > 0
            )
        return self._stream
