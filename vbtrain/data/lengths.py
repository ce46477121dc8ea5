"""Group samples of different lengths into micro-batches with little padding, and balance them across workers."""

import numpy as np
from numpy.typing import NDArray

from vbtrain.schedule.plan import RankAssignment

_MAX_PADDING = 1 / 12  # the fraction of `micro` that may be padding; one more micro-batch costs about as much
_MODEL_WIDTH = 1024  # a typical hidden size; a sample of length L costs about 6 * width * L + L * L


def group_by_length(lengths: NDArray[np.int64], micro: int) -> list[NDArray[np.intp]]:
    """Return groups of indices into `lengths`, longest samples first.

    After padding, a group has at most `micro` tokens, unless it is a single sample.
    """
    order = np.argsort(-lengths, kind="stable")
    groups = []
    start = 0
    while start < len(order):
        longest = int(lengths[order[start]])
        fitting = order[start : start + max(1, micro // longest)]
        padding = (longest - lengths[fitting]).cumsum()
        groups.append(fitting[: padding.searchsorted(micro * _MAX_PADDING, "right")])
        start += len(groups[-1])
    return groups


def deal_by_cost(shapes: list[tuple[int, int]], assignment: RankAssignment, turn: int) -> list[int]:
    """Return the indices of this worker's micro-batches, given each one's sample count and length.

    In order of falling cost, each micro-batch goes to the worker that would finish it soonest. `turn` is the number of
    micro-batches in earlier steps, which rotates the workers if the assignment asks for that.
    """
    speeds = np.array(assignment.speeds or [1] * assignment.size)
    loads = np.zeros(assignment.size)
    slot = (assignment.rank - turn) % assignment.size if assignment.rotate else assignment.rank
    costs = [samples * length * (6 * _MODEL_WIDTH + length) for samples, length in shapes]
    assigned = []
    for number in sorted(range(len(shapes)), key=lambda number: -costs[number]):
        worker = int(((loads + costs[number]) / speeds).argmin())
        loads[worker] += costs[number]
        if worker == slot:
            assigned.append(number)
    return sorted(assigned)
