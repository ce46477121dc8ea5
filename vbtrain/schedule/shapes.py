"""Traces made from a few numbers."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from vbtrain.errors import InputError
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.duration import Duration
from vbtrain.schedule.rules import Schedule
from vbtrain.schedule.tokens import Tokens
from vbtrain.schedule.trace import MAX_ROWS, Trace

Run = tuple[int, int]  # a batch size, and how many steps keep it


class UnknownLength(InputError):
    def __init__(self, length: Duration, needs: str) -> None:
        super().__init__(f"'{length}' needs {needs}. Give the length in steps or samples.")
        self.length = length


def stages(parts: Sequence[tuple[int, Duration]], data_info: DatasetInfo) -> Trace:
    """Each size for its own length."""
    runs = []
    for size, length in parts:
        amount, in_steps = _steps_or_samples(length, data_info)
        if data_info.keep and data_info.size and length.unit == "epochs":
            amount, in_steps = length.amount * math.ceil(data_info.size / size), True
        runs.append((size, math.ceil(amount if in_steps else amount / size)))
    return _trace_from_runs(runs)


def ramp(start: int, end: int, over: Duration, multiple: int, data_info: DatasetInfo) -> Trace:
    """A straight line against steps or samples, whichever `over` counts. The last step has the size `end`."""
    amount, in_steps = _steps_or_samples(over, data_info)
    last = amount - (1 if in_steps else end)

    def size_at(done: float) -> int:
        if done >= last:
            return end
        size = round((start + (end - start) * done / last) / multiple) * multiple
        return min(max(size, min(start, end)), max(start, end)) if done else start

    return _trace_from_runs(_find_runs(size_at, amount, in_steps, max(start, end)))


def doubling(start: int, end: int, every: Duration, data_info: DatasetInfo) -> Trace:
    if end < start:
        raise InputError(f"A doubling batch cannot fall from {start} to {end}. Swap `start` and `end`.")
    sizes = itertools.takewhile(lambda size: size < end, (start << power for power in itertools.count()))
    return stages([(size, every) for size in (*sizes, end)], data_info)


def fit(trace: Trace, length: Duration, data_info: DatasetInfo) -> Trace:
    """Cut an endless trace at a length."""
    amount, in_steps = _steps_or_samples(length, data_info)
    steps = int(amount) if in_steps else trace.steps_to_reach(math.ceil(amount))
    _check_max_rows(steps)
    return Trace(trace.first(steps), in_tokens=trace.in_tokens)


def in_place_of_decay(schedule: Schedule, reference: int, largest: int) -> Trace:
    """The batch `reference / decay`: Smith et al. 2018 under the rule `linear`, and Seesaw under `root`."""

    def size_at(samples: float) -> int:
        return round(reference / max(schedule.decay(samples), reference / largest))

    sizes = _trace_from_runs(_find_runs(size_at, schedule.length, False, largest)).sizes
    return Trace(sizes, in_tokens=isinstance(reference, Tokens))


def _steps_or_samples(length: Duration, data_info: DatasetInfo) -> tuple[float, bool]:
    """The length in steps or in samples, and whether it is steps."""
    if not length:
        raise InputError(f"A length of '{length}' makes no step. Give a positive one.")
    if length.unit == "epochs":
        if not data_info.size:
            raise UnknownLength(length, "data of a known size")
        return length.amount * data_info.size, False
    if length.unit == "tokens":
        if not data_info.tokens_per_sample:
            raise UnknownLength(length, "data with `tokens_per_sample`")
        return length.amount / data_info.tokens_per_sample, False
    return length.amount, length.unit == "steps"


def _find_runs(size_at: Callable[[float], int], amount: float, in_steps: bool, largest: int) -> Iterator[Run]:
    """Runs of a size that only rises or only falls. Each run's end is found by search, not step by step."""
    _check_max_rows(amount if in_steps else amount / largest)
    done = 0
    while done < amount:
        size = size_at(done)
        stride = 1 if in_steps else size
        steps, jump = 1, 1
        while jump:
            probe = done + (steps + jump - 1) * stride
            same = probe < amount and size_at(probe) == size
            steps, jump = (steps + jump, jump * 2) if same else (steps, jump // 2)
        yield size, steps
        done += steps * stride


def _trace_from_runs(runs: Iterable[Run]) -> Trace:
    sizes, steps = zip(*runs, strict=True)
    _check_max_rows(sum(steps))
    return Trace(np.repeat(sizes, steps))


def _check_max_rows(steps: float) -> None:
    if steps > MAX_ROWS:
        raise InputError(f"That makes more than {MAX_ROWS:,} steps. Shorten it, and use `trace_end: hold` or `repeat`.")
