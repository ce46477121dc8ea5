"""Read token caches as data sets: a single cache, or several that are concatenated or mixed by weight."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vbtrain.schedule.mixture import MixedSource, Weight, WeightSchedule
from vbtrain.tasks.lm.encode import FIRST, LEARNT
from vbtrain.tasks.losses import IGNORED

Sample = dict[str, NDArray[np.int64]]


class Corpus:
    """Reads the samples of one token cache through memory maps."""

    def __init__(self, folder: Path) -> None:
        meta = json.loads((folder / "meta.json").read_bytes())
        self._tokens, self._flags, self._ends, self.lengths, self.counts = (
            np.memmap(folder / name, dtype, "r") if meta["bytes"][name] else np.zeros(0, dtype)
            for name, dtype in meta["types"].items()
        )
        self.notes: dict[str, int] = meta["notes"]
        self.first_places: dict[str, str] = meta["first_places"]
        self.digest: str = meta["digest"]
        self.longest: int = meta["longest"]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Sample:
        span = slice(self._ends[index - 1] if index else 0, self._ends[index])
        tokens = self._tokens[span].astype(np.int64)
        flags = np.asarray(self._flags[span])
        is_first = flags == FIRST
        is_input = ~np.roll(is_first, -1)  # the last token of each document is only a target
        places = np.arange(len(tokens))
        return {
            "input_ids": tokens[is_input],
            "targets": np.where(flags == LEARNT, tokens, IGNORED)[~is_first],
            "position_ids": (places - np.maximum.accumulate(places * is_first))[is_input],
        }


class _Concatenated:
    """Indexes several arrays as if they were concatenated, without copying them."""

    def __init__(self, arrays: Sequence[Any], starts: NDArray[np.int64]) -> None:
        self._arrays = arrays
        self._starts = starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        values = np.empty(len(indices), np.int64)
        sources = self._starts.searchsorted(indices, "right") - 1
        for source, array in enumerate(self._arrays):
            values[sources == source] = array[indices[sources == source] - self._starts[source]]
        return values


class Corpora:
    """Concatenates named sources. With `label_sources`, a batch also says which source each sample is from."""

    def __init__(self, sources: Mapping[str, Corpus], vocabulary: int, packed: bool, label_sources: bool) -> None:
        parts = list(sources.values())
        self._parts = parts
        self._names = list(sources)
        self._label_sources = label_sources
        self.classes = vocabulary
        self.packed = packed
        self.finish_batch: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # set for the built-in loss
        self._starts = np.cumsum([0, *map(len, parts)])
        self.lengths = _Concatenated([part.lengths for part in parts], self._starts)
        self.counts = _Concatenated([part.counts for part in parts], self._starts)
        self.digest = "+".join(part.digest for part in parts)
        self.longest = max(part.longest for part in parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _source(self, index: int) -> int:
        return int(self._starts.searchsorted(index, "right")) - 1

    def source_name(self, index: int) -> str:
        return self._names[self._source(index)]

    def __getitem__(self, index: int) -> Sample:
        source = self._source(index)
        return self._parts[source][index - self._starts[source]]

    def get_batch(self, indices: NDArray[np.int64], seeds: Any) -> dict[str, Any]:
        """Return the samples as a batch. They are padded on the right, so a causal model needs no mask."""
        samples = [self[index] for index in indices]
        width = int(self.lengths.take(indices).max())
        paddings = {"input_ids": np.full(width, 0), "targets": np.full(width, IGNORED)}
        if self.packed:
            paddings["position_ids"] = np.arange(width)
        batch: dict[str, Any] = {}
        for key, padding in paddings.items():
            batch[key] = torch.from_numpy(np.stack([np.concatenate([each[key], padding])[:width] for each in samples]))
        if self._label_sources:
            sources = torch.tensor([self._source(index) for index in indices])
            batch["sources"] = {name: sources == number for number, name in enumerate(self._names)}
        return self.finish_batch(batch) if self.finish_batch else batch


class Mixture(Corpora):
    """The sources to train on, each with the weight by which a run draws from it. There may be only one."""

    def __init__(self, sources: Mapping[str, Corpus], weights: Sequence[Weight], vocabulary: int, packed: bool) -> None:
        super().__init__(sources, vocabulary, packed, label_sources=False)
        WeightSchedule(weights)  # raises if they cannot be drawn by
        self.mixed_sources = [
            MixedSource(name, part.digest, len(part), weight)
            for (name, part), weight in zip(sources.items(), weights, strict=True)
        ]
