"""A topology says which workers mix, as doubly stochastic matrices. Row i holds the weights that worker i gives."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError, require_choice

Matrix = NDArray[np.float64]
Edges = Sequence[Sequence[int]]
NAMES = ("ring", "torus", "complete", "exponential", "directed-exponential", "one-peer", "directed-ring")
DIRECTED = ("directed-exponential", "one-peer", "directed-ring")


@dataclass(frozen=True)
class Neighbours:
    """This holds one worker's neighbours and mixing weights in one round."""

    own_weight: float
    sources: dict[int, float]  # the workers that this one receives from, and their weights
    targets: list[int]  # the workers that this one sends to


class Topology:
    """A topology is a named graph or a list of edges. Its matrices are used in turn; only `one-peer` has several."""

    def __init__(self, shape: str | Edges, size: int) -> None:
        self.size = size
        self.directed = shape in DIRECTED
        self.matrices = _named_matrices(shape, size) if isinstance(shape, str) else [_metropolis(shape, size)]

    def neighbours(self, rank: int, round_index: int = 0) -> Neighbours:
        """Return the neighbours of `rank` in the given round."""
        matrix = self.matrices[round_index % len(self.matrices)]
        sources = {int(j): float(matrix[rank, j]) for j in np.flatnonzero(matrix[rank]) if j != rank}
        targets = [int(j) for j in np.flatnonzero(matrix[:, rank]) if j != rank]
        return Neighbours(float(matrix[rank, rank]), sources, targets)

    def gap(self, rate: float = 1.0) -> float:
        """Return the spectral gap at a diffusion rate. With several matrices, it is the gap of one whole cycle."""
        identity = np.eye(self.size)
        cycle = functools.reduce(np.matmul, [identity + rate * (matrix - identity) for matrix in self.matrices])
        return 1 - float(np.linalg.norm(cycle - 1 / self.size, 2))

    def fastest_rate(self) -> float:
        """Return the diffusion rate with the largest spectral gap, or 1 for a directed topology."""
        if self.directed or self.size == 1:
            return 1.0
        eigenvalues = np.linalg.eigvalsh(self.matrices[0])
        return float(2 / (2 - eigenvalues[-2] - eigenvalues[0]))

    def rate_limit(self) -> float:
        """Return the rate at which mixing stops converging. The matrix must be symmetric."""
        return float(2 / (1 - np.linalg.eigvalsh(self.matrices[0])[0])) if self.size > 1 else math.inf

    def require_stable(self, rate: float) -> None:
        """Raise InputError if mixing does not converge at this rate."""
        if self.size > 1 and (rate <= 0 or (rate > 1 and self.gap(rate) < 1e-9)):
            limit = "at most 1" if self.directed else f"below {self.rate_limit():.4g}"
            raise InputError(
                f"The rate {rate} is unstable on this topology of {self.size}. Use `auto`, or one {limit}."
            )


def _named_matrices(name: str, size: int) -> list[Matrix]:
    """Return the matrices of a named topology."""
    require_choice("topology", name, NAMES)
    hops = [1 << power for power in range((size - 1).bit_length())]
    if name == "torus":
        return [_torus(size)]
    offsets: dict[str, Sequence[Iterable[int]]] = {
        "ring": [(-1, 0, 1)],
        "complete": [range(size)],
        "exponential": [{0, *hops, *(-hop % size for hop in hops)}],
        "directed-exponential": [(0, *hops)],
        "one-peer": [(0, hop) for hop in hops or [0]],
        "directed-ring": [(0, 1)],
    }
    return [_uniform([[(i + hop) % size for hop in shifts] for i in range(size)]) for shifts in offsets[name]]


def _torus(size: int) -> Matrix:
    """Return the matrix of the most nearly square torus with `size` workers."""
    width = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
    moves = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
    return _uniform([[(i + dx) % width + (i // width + dy) * width % size for dx, dy in moves] for i in range(size)])


def _uniform(rows: list[list[int]]) -> Matrix:
    """Return a matrix that weights each row's listed workers equally. A worker listed twice gets both weights."""
    return np.array([np.bincount(row, minlength=len(rows)) / len(row) for row in rows])


def _metropolis(edges: Edges, size: int) -> Matrix:
    """Return the Metropolis-Hastings weights of an undirected graph. Raise InputError unless it is connected."""
    linked = np.zeros((size, size), bool)
    for edge in edges:
        if len(edge) != 2 or edge[0] == edge[1] or not all(0 <= end < size for end in edge):
            raise InputError(f"The edge {list(edge)} must join two different workers, numbered 0 to {size - 1}.")
        linked[edge[0], edge[1]] = linked[edge[1], edge[0]] = True
    reached = np.arange(size) == 0
    for _ in range(size):
        reached |= linked[reached].any(axis=0)
    if not reached.all():
        cut_off = np.flatnonzero(~reached)[:8].tolist()
        raise InputError(f"The graph is disconnected: no path leads from worker 0 to {cut_off}. Add edges.")
    degrees = linked.sum(axis=1)
    matrix = linked / (1 + np.maximum.outer(degrees, degrees))
    return matrix + np.diag(1 - matrix.sum(axis=1))
