"""Read the samples of one step from a stream, as a run would get them, without training."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from vbtrain.data.batches import Collate
from vbtrain.data.given import GivenItems, GivenStep, batch_of, locate_item
from vbtrain.data.reader import StreamReader
from vbtrain.data.stream import StreamStep, locate_step
from vbtrain.data.window import Window
from vbtrain.devices.base import Device
from vbtrain.errors import InputError
from vbtrain.run.check_config import local_workers
from vbtrain.run.job import Job
from vbtrain.run.task import own_streams, training_split
from vbtrain.schedule.skips import Skips

_ENDED = "The stream ends with step {:,}. Choose an earlier --step."


@dataclass
class StreamedSample:
    position: int
    index: int  # in its stream, or under `batch.given` in its item
    rank: int | None  # of the worker, if each has its own stream
    batch: Any  # of this sample alone


def _streams(job: Job, stream: Any) -> dict[int | None, Any]:
    """Return each worker's own stream by its rank, or the one that all share under None."""
    workers = local_workers(job.config) if own_streams(job.config) else 1
    if workers == 1:
        return {None: stream}
    return {rank: training_split(job.config, job.locations, (rank, workers)) for rank in range(workers)}


def streamed_samples(
    job: Job, stream: Any, collate: Collate | None, batches: Iterable[int], skips: Skips
) -> Iterator[StreamedSample]:
    """Take steps of these sizes, and yield the samples of the last."""
    streams = _streams(job, stream)
    windows = [Window(StreamReader(each, job.config.seed, 0, rank)) for rank, each in streams.items()]

    def count(indices: list[range], is_taken: bool) -> list[int]:
        read = Window.hold if is_taken else Window.pass_over
        return [read(window, each) for window, each in zip(windows, indices, strict=True)]

    step = StreamStep([], [], [0] * len(windows), 0)
    for done, batch in enumerate(batches):
        for window, read in zip(windows, step.read, strict=True):
            window.release_before(read)
        step = locate_step(step.end, batch, skips, step.read, count)
        if not step.runs:
            raise InputError(_ENDED.format(done))
    for position in itertools.chain(*step.runs):
        turns = (turn % len(windows) for turn in itertools.count(position))
        number = next(turn for turn in turns if step.indices[turn])
        index = step.indices[number].pop(0)
        sample = (collate or default_collate)([windows[number].items[index]])
        yield StreamedSample(position, index, list(streams)[number], sample)


def given_samples(
    job: Job, stream: Any, collate: Collate | None, number: int, skips: Skips
) -> Iterator[StreamedSample]:
    """Yield the samples of a step under `batch.given`."""
    seed = job.config.seed
    streams = _streams(job, stream)
    readers = [GivenItems(each, seed, Device(), rank=rank) for rank, each in streams.items()]
    items: list[Any] = []

    def sizes(index: int) -> list[int] | None:
        items[:] = [reader.get(index) for reader in readers]
        return None if all(item is None for item in items) else [0 if item is None else len(item) for item in items]

    step = GivenStep(-1, [range(0)])
    for done in range(number):
        step = locate_item(step.index + 1, step.parts[-1].stop, skips, sizes)
        if not step.parts:
            raise InputError(_ENDED.format(done))
    for rank, item, part in zip(streams, items, step.parts, strict=True):
        for position in itertools.chain(*skips.kept(part.start, part.stop)):
            batch = batch_of(item, part.start, (position,), seed, collate)
            yield StreamedSample(position, position - part.start, rank, batch)
