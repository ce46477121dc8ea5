"""Check that the workers' copies of a data set or a stream hold the same samples."""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from vbtrain.comm.group import WorkerGroup
from vbtrain.data.batches import Batches, resolve_subsets
from vbtrain.data.generators import reachable
from vbtrain.errors import InputError

# A sample in brief, by the path of each of its fields: a few of its floats, or a checksum of anything else.
Sketch = dict[str, list[float] | int]

_MAX_STREAM_ITEMS = 16  # compared in each step
_MAX_DATASET_SAMPLES = 8  # compared once
_MAX_ATTRIBUTES = 2000
_MAX_VALUES = 32  # taken from each array or list

_DIFFERENT_DATASETS = (
    "The workers' copies of the {split} set differ: {difference}. Some samples would be seen twice, and others never. "
    "Every worker must build the whole data set, in the same order. Seed any shuffle or `random_split`, sort any set "
    "or folder listing, and do not split it by rank."
)
_DIFFERENT_STREAMS = (
    "The workers' copies of the stream differ: {difference}. Some samples would be seen twice, and others never. "
    "Draw random numbers from torch, NumPy or `random`, or from a generator that exists before the stream starts, and "
    "take no seed from the time or the process. Sort any set or folder listing. If the stream splits itself by rank, "
    "remove the split, or declare it: in a config, let the data function take `rank` and `workers`; in a script, pass "
    "`shared=False`. A run that began on one stream cannot go on with one for each worker."
)


def sketch(sample: Any, path: str = "", depth: int = 6) -> Sketch:
    """Return a short summary of a sample. Keys like webdataset's `__url__` are left out, as they may name a host."""
    if dataclasses.is_dataclass(sample):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, str | int | PurePath | range | None):
        return {path: zlib.crc32(ascii(sample).encode())}
    if isinstance(sample, bytes):
        return {path: zlib.crc32(sample)}
    if isinstance(sample, Mapping) and depth:
        fields = [(key, value) for key, value in sample.items() if not str(key).startswith("__")]
    elif isinstance(sample, list | tuple) and depth:
        fields = [(index, sample[index]) for index in spread(len(sample), _MAX_VALUES)]
    else:
        return _sketch_array(sample, path)
    parts = [sketch(value, f"{path}[{key!r}]", depth - 1) for key, value in fields]
    return {name: brief for part in parts for name, brief in part.items()}


def _sketch_array(value: Any, path: str) -> Sketch:
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
        flat: Any = value.reshape(-1)
    elif isinstance(value, float) or hasattr(value, "__array_interface__"):  # NumPy's arrays and PIL's images
        flat = np.asarray(value).reshape(-1)
    else:
        return {}
    values = flat[:: (len(flat) // _MAX_VALUES) | 1].tolist()  # an odd stride does not stay in one column of an image
    if values and all(isinstance(number, float) for number in values):
        return {path: values}
    return {path: zlib.crc32(repr([number for number in values if isinstance(number, int | str)]).encode())}


def spread(count: int, most: int) -> Sequence[int]:
    """Return at most `most` evenly spaced indices below `count`, including the first and the last."""
    return range(count) if count <= most else [(count - 1) * number // (most - 1) for number in range(most)]


def checksum(sketches: Any) -> int:
    return zlib.crc32(json.dumps(sketches, sort_keys=True).encode())


def _same_field(first: Any, second: Any) -> bool:
    """Compare one field of two sketches. Floats may differ by rounding, as they do between kinds of processor."""
    if not (isinstance(first, list) and isinstance(second, list) and len(first) == len(second)):
        return first == second
    largest = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max()
    return np.allclose(first, second, rtol=0, atol=2e-6 * largest, equal_nan=True)


def _first_difference(copies: list[list[Sketch]], name: Callable[[int], str], ignored: Sequence[str] = ()) -> str:
    """Describe the first sample in which a worker differs from worker 0, or return an empty string.

    A field that has one value throughout each of the two copies, such as a worker's rank, says nothing about the order.
    """
    for rank, copy in enumerate(copies[1:], 1):
        for number, (first, other) in enumerate(zip(copies[0], copy, strict=True)):
            for path in sorted({*first, *other}.difference(ignored)):
                if _same_field(first.get(path), other.get(path)):
                    continue
                if len(copy) == 1 or _varies(copies[0], path) or _varies(copy, path):
                    field = f" in its field {path}" if path else ""
                    return f"{name(number)} is not the same on workers 0 and {rank}{field}"
    return ""


def _varies(sketches: list[Sketch], path: str) -> bool:
    return any(brief.get(path) != sketches[0].get(path) for brief in sketches)


def require_same_stream(group: WorkerGroup, items: Sequence[Any] | None, first_index: int) -> None:
    """Raise InputError on all workers unless they have read the same `items`. A worker whose read failed gives None."""
    if difference := describe_difference(group, items, first_index, "item"):
        raise InputError(_DIFFERENT_STREAMS.format(difference=difference))


def describe_difference(group: WorkerGroup, items: Sequence[Any] | None, first_index: int, noun: str) -> str:
    """Return how the workers' `items` differ, or an empty string if they do not."""
    indices = spread(len(items or ()), _MAX_STREAM_ITEMS)
    sketches = [sketch(items[index]) for index in indices] if items else []
    summaries = group.gather(None if items is None else [len(items), checksum(sketches)])
    if None in summaries or all(summary == summaries[0] for summary in summaries):
        return ""
    counts = [count for count, _ in summaries]
    if min(counts) != max(counts):
        return f"it ends after {first_index + min(counts):,} items on worker {counts.index(min(counts))} only"
    return _first_difference(group.gather(sketches), lambda number: f"{noun} {first_index + indices[number]:,}")


def begin_alike(group: WorkerGroup, items: Sequence[Any]) -> bool:
    """Return whether all workers' streams begin with the same varied items, which shows that they are copies of one."""
    checksums = [checksum(sketch(item)) for item in items[:_MAX_STREAM_ITEMS]]
    copies = group.gather(checksums)
    common = min(map(len, copies))
    return len(set(checksums[:common])) > 1 and all(copy[:common] == checksums[:common] for copy in copies)


def require_same_dataset(group: WorkerGroup, batches: Batches, split: str) -> None:
    """Raise InputError on all workers if their copies of a data set differ in length or in one of a few samples.

    Samples are read only if the copies' attributes differ, which they may also do in harmless ways.
    """
    if group.size == 1 or len(set(group.gather(_checksum_of_attributes(batches.dataset)))) == 1:
        return
    indices = np.array(spread(len(batches.dataset), _MAX_DATASET_SAMPLES))
    sketches = _sketch_dataset(batches, indices)
    summaries = group.gather([len(batches.dataset), sketches and checksum(sketches)])
    lengths = [length for length, _ in summaries]
    difference = ""
    if len(set(lengths)) > 1:
        difference = f"it has {min(lengths):,} samples on one worker and {max(lengths):,} on another"
    elif all(summary[1] is not None for summary in summaries) and any(each != summaries[0] for each in summaries):
        # A field that also differs between two reads on one worker has randomness that cannot be seeded.
        pairs = zip(sketches or [], _sketch_dataset(batches, indices) or [], strict=False)
        unrepeatable = [path for first, second in pairs for path in first if first[path] != second.get(path)]
        ignored = [path for paths in group.gather(unrepeatable) for path in paths]
        difference = _first_difference(group.gather(sketches), lambda number: f"sample {indices[number]:,}", ignored)
    if difference:
        raise InputError(_DIFFERENT_DATASETS.format(split=split, difference=difference))


def _checksum_of_attributes(dataset: Any) -> int:
    """Return a checksum of the values that a data set refers to, such as its lists of files and of indices."""
    sketches = []
    for part in itertools.islice(reachable(dataset, with_values=True), _MAX_ATTRIBUTES):
        with suppress(Exception):  # such as a tensor on the meta device
            if isinstance(part, dict):
                sketches.append(sketch(list(itertools.islice(part.items(), _MAX_VALUES)), depth=3))
            elif not isinstance(part, Mapping):
                sketches.append(sketch(part, depth=2))
    return checksum([len(dataset), sketches])


def _sketch_dataset(batches: Batches, indices: Any) -> list[Sketch] | None:
    """Return the sketches of these samples, or None if one cannot be read. Training reports that error in its turn."""
    dataset, rows = resolve_subsets(batches.dataset, indices)
    if type(dataset) is TensorDataset:  # its rows may be random numbers that each worker has drawn for itself
        return [{"": row} for row in rows.tolist()]
    try:
        return [sketch(batches.sample(index, seed=index)) for index in indices.tolist()]
    except Exception:
        return None
