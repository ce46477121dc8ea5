"""Generate traces from a few parameters: stages, ramps and doubling."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.rules import Schedule
from vbtrain.schedule.trace import MAX_ROWS, Trace
from vbtrain.sizes import Tokens

Run = tuple[int, int]  # a batch size, and the number of consecutive steps that use it


class UnknownLength(InputError):
    """Raised when a duration cannot be converted without more information about the data."""

    def __init__(self, length: Duration, needs: str) -> None:
        super().__init__(f"'{length}' needs {needs}. Give the length in steps or samples.")
        self.length = length


def stages(parts: Sequence[tuple[int, Duration]], data_info: DatasetInfo) -> Trace:
    """Return a trace that holds each batch size for its duration."""
    runs = []
    for size, length in parts:
        amount, in_steps = _steps_or_samples(length, data_info)
        if data_info.keep and data_info.size and length.unit == "epochs":
            amount = length.amount * math.ceil(data_info.size / size)
            in_steps = True
        runs.append((size, math.ceil(amount if in_steps else amount / size)))
    return _trace_from_runs(runs)


def ramp(start: int, end: int, over: Duration, multiple: int, data_info: DatasetInfo) -> Trace:
    """Return a trace that is linear in steps or in samples, whichever `over` counts. Its last step has size `end`."""
    amount, in_steps = _steps_or_samples(over, data_info)
    last = amount - (1 if in_steps else end)
    if last <= 0 and not in_steps:  # the last batch alone is as long as the ramp
        return _trace_from_runs([(start, 1), (end, 1)])

    def size_at(done: float) -> int:
        if done >= last:
            return end
        size = round((start + (end - start) * done / last) / multiple) * multiple
        return min(max(size, min(start, end)), max(start, end)) if done else start

    return _trace_from_runs(_find_runs(size_at, amount, in_steps, max(start, end)))


def doubling(start: int, end: int, every: Duration, data_info: DatasetInfo) -> Trace:
    """Return a trace whose batch size doubles after each period of `every`, from `start` up to `end`."""
    if end < start:
        raise InputError(f"A doubling batch cannot fall from {start} to {end}. Swap `start` and `end`.")
    sizes = itertools.takewhile(lambda size: size < end, (start << power for power in itertools.count()))
    return stages([(size, every) for size in (*sizes, end)], data_info)


def fit(trace: Trace, length: Duration, data_info: DatasetInfo) -> Trace:
    """Return a finite trace with the steps that `trace` takes within `length`."""
    amount, in_steps = _steps_or_samples(length, data_info)
    steps = int(amount) if in_steps else trace.steps_to_reach(math.ceil(amount))
    _check_max_rows(steps)
    return Trace(trace.first(steps), in_tokens=trace.in_tokens)


def in_place_of_decay(schedule: Schedule, reference: int, largest: int) -> Trace:
    """Return a trace that grows the batch to `reference / decay`, up to `largest`, in place of a decaying rate.

    This is the method of Smith et al. 2018 under the rule `linear`, and Seesaw under `root`.
    """

    def size_at(samples: float) -> int:
        return round(reference / max(schedule.decay(samples), reference / largest))

    sizes = _trace_from_runs(_find_runs(size_at, schedule.length, False, largest)).sizes
    return Trace(sizes, in_tokens=isinstance(reference, Tokens))


def _steps_or_samples(length: Duration, data_info: DatasetInfo) -> tuple[float, bool]:
    """Return the length in steps or in samples, and whether it is in steps."""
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
    """Yield the runs of equal batch size. `size_at` must be monotonic.

    Each run's end is found by exponential search, instead of visiting every step.
    """
    _check_max_rows(amount if in_steps else amount / largest)
    done = 0
    while done < amount:
        size = size_at(done)
        stride = 1 if in_steps else size
        steps = 1
        jump = 1
        while jump:
            probe = done + (steps + jump - 1) * stride
            if probe < amount and size_at(probe) == size:
                steps += jump
                jump *= 2
            else:
                jump //= 2
        yield size, steps
        done += steps * stride


def _trace_from_runs(runs: Iterable[Run]) -> Trace:
    sizes, steps = zip(*runs, strict=True)
    _check_max_rows(sum(steps))
    return Trace(np.repeat(sizes, steps))


def _check_max_rows(steps: float) -> None:
    if steps > MAX_ROWS:
        raise InputError(f"That makes more than {MAX_ROWS:,} steps. Shorten it, and use `trace_end: hold` or `repeat`.")
