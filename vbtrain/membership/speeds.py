"""Measure the speeds of an elastic run's members, by which a batch is shared among them."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from vbtrain.comm.stats import StepStats

_STRAGGLER = 0.5  # a member is named if each of its workers has less than this share of the others' median speed


class Speed:
    """One worker's samples per second, from a moving average of its seconds per sample. It is 0 until measured."""

    def __init__(self) -> None:
        self.value = 0.0

    def observe(self, stats: StepStats) -> None:
        if not stats.samples:
            self.value *= 1.05  # so that one slow step does not leave a worker idle for good
        elif self.value:
            self.value = 1 / (0.7 / self.value + 0.3 * stats.busy / stats.samples)
        else:
            self.value = stats.samples / stats.busy
        self.value = min(self.value, 1e12)


def with_guesses(speeds: Sequence[float]) -> tuple[float, ...]:
    """Return the speeds with the mean in place of each that is not measured yet, or nothing if none is."""
    known = [speed for speed in speeds if speed]
    return tuple(speed or statistics.fmean(known) for speed in speeds) if known else ()


def describe_members(speeds: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
    """Return what `vbtrain status` shows of each member, given the speeds of its workers."""
    means = {name: statistics.fmean(workers) for name, workers in speeds.items() if all(workers)}
    members = []
    for name, workers in speeds.items():
        others = [mean for other, mean in means.items() if other != name]
        members.append(
            {
                "name": name,
                "workers": len(workers),
                "samples_per_second": float(f"{sum(workers):.4g}") if name in means else None,
                "straggler": bool(name in means and others and means[name] < _STRAGGLER * statistics.median(others)),
            }
        )
    return members
