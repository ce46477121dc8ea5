"""Read a stream under a random state of its own, in the worker or ahead of it in a loader process."""

import itertools
import os
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from vbtrain.data.generators import (
    GLOBAL_GENERATORS,
    get_states,
    is_unseeded,
    owned_generators,
    reachable,
    seed_unseeded,
    set_states,
)
from vbtrain.data.loaders import Loader
from vbtrain.devices.base import Device, seed_host
from vbtrain.errors import InputError, TrainingError
from vbtrain.schedule.order import derive_seed

_CHUNK = 32  # items that a loader sends at once


class StreamReader:
    """Reads one pass over a stream. The items depend neither on other code's random draws, nor on how they are taken.

    `start` is the position at which this pass begins. `rank` is given if the stream is this
    worker's own, and None if all workers read the same.
    `before_item` is called with each item's index before that item is made.
    """

    def __init__(
        self,
        stream: Iterable[Any],
        seed: int,
        start: int = 0,
        rank: int | None = None,
        before_item: Callable[[int], None] | None = None,
    ) -> None:
        self._stream = stream
        self._before_item = before_item
        self._rank = rank
        self._common_seed = derive_seed("stream", seed, start)
        if rank is not None:
            _refuse_unseeded_split(stream)
        _make_webdataset_repeatable(stream)
        self._generators = owned_generators(stream)
        seed_unseeded(self._generators, self._common_seed)
        self._first_states = get_states(self._generators)
        self._global_states: list[Any] = []
        self._common_states: list[Any] = []  # of all generators, before they became this worker's own
        self._iterator: Iterator[Any] | None = None

    def take(self, count: int) -> list[Any]:
        """Return the next `count` items, or fewer if the stream ends."""
        with self._isolated():
            return list(self._next(count))

    def __iter__(self) -> Iterator[Any]:
        while items := self.take(_CHUNK):
            yield from items

    def skip(self, count: int) -> None:
        with self._isolated():
            deque(self._next(count), maxlen=0)

    def _next(self, count: int) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = self._read()
        return itertools.islice(self._iterator, count)

    def _read(self) -> Iterator[Any]:
        # A worker's own stream often begins by shuffling all files and keeping its part, which needs a common seed.
        # From its second item on it has a seed of its own, so that the workers' augmentations differ.
        seed_host(self._common_seed)
        iterator = _announced(self._stream, self._before_item) if self._before_item else iter(self._stream)
        yield from itertools.islice(iterator, 1)
        if self._rank is not None:
            self._common_states = get_states([*GLOBAL_GENERATORS, *self._generators])
            own_seed = derive_seed(self._common_seed, self._rank)
            seed_host(own_seed)
            seed_unseeded(self._generators, own_seed)
        for item in iterator:  # noqa: UP028  (`yield from` would close the user's generator along with this one)
            yield item

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Within the block, the global generators are in the stream's state."""
        outer_states = get_states(GLOBAL_GENERATORS)
        if self._global_states:
            set_states(GLOBAL_GENERATORS, self._global_states)
        try:
            with _as_only_process() if self._rank is None else nullcontext():
                yield
        finally:
            self._global_states = get_states(GLOBAL_GENERATORS)
            set_states(GLOBAL_GENERATORS, outer_states)

    def share(self) -> None:
        """Go on as a stream that all workers read alike."""
        self._rank = None
        if self._common_states:
            with self._isolated():
                set_states([*GLOBAL_GENERATORS, *self._generators], self._common_states)

    def rewind(self) -> None:
        """Go back to the beginning of the stream."""
        if self._iterator is not None and isinstance(self._stream, Iterator):
            raise InputError(
                "An iterator cannot go back. Call engine.steps() again with a fresh one, or give an iterable whose "
                "`__iter__` starts anew, such as an IterableDataset."
            )
        set_states(self._generators, self._first_states)
        self._iterator = None

    def read_for_loader(self, indices: range) -> list[Any] | str:
        """Return the items at these indices to a loader, or the text of an error. Only the first call may skip some."""
        try:
            self.skip(indices[0] if self._iterator is None else 0)
            return self.take(len(indices))
        except Exception:
            return traceback.format_exc()


class PrefetchingReader:
    """Runs a `StreamReader` in a loader process, which stays about one step ahead."""

    def __init__(self, reader: StreamReader, timeout: float) -> None:
        self._reader = reader
        self._timeout = timeout
        self._loader: Loader | None = None
        self._items: Iterator[Any] = iter(())
        self._taken = 0
        self._lookahead = 0

    def take(self, count: int) -> list[Any]:
        if self._loader is None:
            self._loader = Loader(self._reader.read_for_loader, Device(), self._timeout)
            self._items = self._receive(self._loader, self._taken)
        self._lookahead = count
        items = list(itertools.islice(self._items, count))
        self._taken += len(items)
        return items

    def _receive(self, loader: Loader, start: int) -> Iterator[Any]:
        requests = (loader.request(range(first, first + _CHUNK)) for first in itertools.count(start, _CHUNK))
        pending = deque([next(requests)])
        while True:
            pending += itertools.islice(requests, max(0, self._lookahead // _CHUNK + 2 - len(pending)))
            reply = pending.popleft().result()
            if not reply:
                raise InputError("The stream's items cannot be pickled, so no loader can send them. Use no `loaders`.")
            if isinstance(reply[0], str):
                raise TrainingError(f"The stream raised an error in its loader:\n{reply[0]}")
            yield from reply[0]
            if len(reply[0]) < _CHUNK:
                return

    def skip(self, count: int) -> None:
        if count:
            self.close()
            self._taken += count

    def share(self) -> None:
        self.close()
        self._reader.share()

    def rewind(self) -> None:
        self.close()
        self._taken = 0

    def close(self) -> None:
        """End the loader. The worker's copy of the stream is unread, so a later `take` can start a new one from it."""
        if self._loader:
            self._loader.close()
        self._loader = None


def _announced(stream: Iterable[Any], before_item: Callable[[int], None]) -> Iterator[Any]:
    before_item(0)
    for index, item in enumerate(stream):
        yield item
        before_item(index + 1)


@contextmanager
def _as_only_process() -> Iterator[None]:
    """Set RANK and WORLD_SIZE to those of a single process, so that a stream that splits itself by them stays whole."""
    if not (os.environ.get("WORLD_SIZE", "1") != "1" or dist.is_initialized()):
        yield
        return
    before = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE")}
    os.environ.update(RANK="0", WORLD_SIZE="1")
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _refuse_unseeded_split(stream: Iterable[Any]) -> None:
    """Refuse `split_dataset_by_node` after a `shuffle` without a seed, which has already ordered the shards."""
    for part in reachable(stream):
        is_split = type(part).__module__ == "datasets.iterable_dataset" and getattr(part, "_distributed", None)
        if is_split and any(map(is_unseeded, owned_generators(part))):
            raise InputError(
                "The stream is shuffled without a seed and then split by node, so each worker has its own order of "
                "the shards, and some would be read twice and others never. Give `shuffle` a `seed`."
            )


def _make_webdataset_repeatable(stream: Iterable[Any]) -> None:
    """Keep webdataset's shuffling and resampling from seeding themselves by the time and the process id."""
    for stage in reachable(stream):
        kind = f"{type(stage).__module__}.{type(stage).__name__}"
        if kind == "webdataset.shardlists.ResampledShards":
            stage.deterministic = True
        elif kind == "webdataset.filters.FilterFunction" and getattr(stage.f, "__name__", "") == "_shuffle":
            has_seed = len(stage.args) > 2 or stage.kw.get("rng") or stage.kw.get("seed") is not None
            if not has_seed:
                stage.kw["rng"] = random.Random()
