"""Micro-batches of samples that differ in length: little padding, and equal work for the workers."""

import numpy as np
from numpy.typing import NDArray

from vbtrain.schedule.plan import RankAssignment

_MAX_PADDING = 1 / 12  # of `micro` may be padding; a further micro-batch costs about as much
_MODEL_WIDTH = 1024  # of a typical model. A sample of length L costs about 6 * width * L + L * L.


def group_by_length(lengths: NDArray[np.int64], micro: int) -> list[NDArray[np.intp]]:
    """Indices, the longest first. Padded, a group has at most `micro` tokens, unless it is a single sample."""
    order, groups, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        longest = int(lengths[order[start]])
        fitting = order[start : start + max(1, micro // longest)]
        padding = (longest - lengths[fitting]).cumsum()
        groups.append(fitting[: padding.searchsorted(micro * _MAX_PADDING, "right")])
        start += len(groups[-1])
    return groups


def deal_by_cost(shapes: list[tuple[int, int]], assignment: RankAssignment, turn: int) -> list[int]:
    """The numbers of this worker's micro-batches, given the samples and the length of each.

    The costliest goes first, to the worker that would finish it soonest. `turn` counts those of earlier steps.
    """
    speeds, loads = np.array(assignment.speeds or [1] * assignment.size), np.zeros(assignment.size)
    slot = (assignment.rank - turn) % assignment.size if assignment.rotate else assignment.rank
    costs, assigned = [samples * length * (6 * _MODEL_WIDTH + length) for samples, length in shapes], []
    for number in sorted(range(len(shapes)), key=lambda number: -costs[number]):
        loads[worker := int(((loads + costs[number]) / speeds).argmin())] += costs[number]
        assigned += [number] * (worker == slot)
    return sorted(assigned)
