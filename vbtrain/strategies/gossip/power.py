"""In PowerGossip (Vogels, Karimireddy and Jaggi 2020), each edge runs a power iteration on its replicas' difference."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.errors import InputError
from vbtrain.schedule.order import derive_seed
from vbtrain.strategies.gossip.compressors import matrix_shape
from vbtrain.strategies.gossip.operators import MixingContext, Operator


@dataclass(frozen=True)
class PowerOptions:
    """These are the options of the algorithm `power`. docs/reference/keys.md describes them."""

    rank: int = 1
    iterations: int = 1
    warm_start: bool = True
    shared_randomness: bool = False  # all edges draw the same vectors
    sign_vectors: bool = False

    def __post_init__(self) -> None:
        if self.rank < 1 or self.iterations < 1:
            raise InputError("PowerGossip's `rank` and `iterations` are at least 1.")
        if self.sign_vectors and self.rank > 1:
            raise InputError("Vectors of signs are not orthogonal to each other. Use `sign_vectors` with `rank: 1`.")


class Power(Operator):
    """This operator moves each replica by a low-rank approximation of its difference from each neighbour."""

    def __init__(self, context: MixingContext, options: PowerOptions) -> None:
        super().__init__(context)
        self._options = options
        self._weights = self._neighbours(0).sources
        self._shapes = [matrix_shape(shape) for shape in context.shapes]
        self._ranks = [min(options.rank, *shape) for shape in self._shapes]
        # Both ends of an edge hold the same block of projection vectors. Zeros mean that it has yet to be drawn.
        self.state = {
            f"{peer}/{index}": torch.zeros(max(shape), rank, dtype=context.dtype)
            for peer in self._weights
            for index, (shape, rank) in enumerate(zip(self._shapes, self._ranks, strict=True))
        }

    def message_bytes(self) -> float:
        values = sum(rank * sum(shape) / 2 for shape, rank in zip(self._shapes, self._ranks, strict=True))
        return self._options.iterations * values * self.context.dtype.itemsize

    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        matrices = [part.view(shape) for part, shape in zip(self.context.split(x), self._shapes, strict=True)]
        for iteration in range(round_index * self._options.iterations, (round_index + 1) * self._options.iterations):
            self._iterate([matrix.T if iteration % 2 else matrix for matrix in matrices], comm, iteration)

    def _iterate(self, matrices: list[Tensor], comm: Communicator, iteration: int) -> None:
        """Run one power iteration on every edge: exchange the projections, update the matrices, and keep the result."""
        blocks = {
            peer: [self._block(peer, index, matrix.shape[1], iteration) for index, matrix in enumerate(matrices)]
            for peer in self._weights
        }
        sent = {
            peer: torch.cat([(matrix @ block).view(-1) for matrix, block in zip(matrices, peer_blocks, strict=True)])
            for peer, peer_blocks in blocks.items()
        }
        received = {peer: torch.empty_like(message) for peer, message in sent.items()}
        comm.exchange(sent, received)
        sizes = [len(matrix) * rank for matrix, rank in zip(matrices, self._ranks, strict=True)]
        for peer, weight in self._weights.items():
            for index, towards_peer in enumerate(received[peer].sub_(sent[peer]).split(sizes)):
                projected = towards_peer.view(len(matrices[index]), -1)
                matrices[index].addmm_(projected, blocks[peer][index].T, alpha=self.context.rate * weight)
                next_block = self.state[f"{peer}/{index}"].zero_()
                if self._options.warm_start:
                    next_block[: len(projected)] = projected if self.context.rank < peer else -projected

    def _block(self, peer: int, index: int, length: int, iteration: int) -> Tensor:
        """Return the edge's projection vectors for one tensor, orthonormalized by Gram-Schmidt.

        A zero or linearly dependent column is replaced by a random one, as the iteration would never recover it.
        """
        block = self.state[f"{peer}/{index}"][:length].numpy().astype(np.float64)
        for column in range(block.shape[1]):
            earlier = block[:, :column]
            vector = block[:, column]
            draws = 0
            while True:
                norm_before = math.sqrt(np.square(vector).sum())
                if column:
                    vector = vector - earlier @ (vector @ earlier)
                norm_after = math.sqrt(np.square(vector).sum())
                if norm_after > 1e-4 * norm_before:
                    break
                vector = self.draw(peer, length, index, iteration, column, draws)
                draws += 1
            block[:, column] = vector / norm_after
        if self._options.sign_vectors:
            block = np.where(block < 0, -1, 1) / math.sqrt(length)
        return torch.from_numpy(block).to(self.context.dtype)

    def draw(self, peer: int, length: int, *key: int) -> np.ndarray:
        """Return a random vector that is the same at both ends of the edge to `peer`."""
        edge = () if self._options.shared_randomness else sorted((self.context.rank, peer))
        return np.random.default_rng(derive_seed("power", self.context.seed, *edge, *key)).standard_normal(length)
