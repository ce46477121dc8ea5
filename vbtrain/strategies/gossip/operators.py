"""A mixing operator changes one worker's flat CPU vector in place, and preserves the sum over all workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.schedule.order import derive_seed
from vbtrain.strategies.gossip.compressors import Array, Compressor
from vbtrain.strategies.gossip.topology import Neighbours, Topology


@dataclass(frozen=True)
class MixingContext:
    """This describes an operator's worker, and the tensors that are concatenated in its vector."""

    rank: int
    topology: Topology
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype
    rate: float
    seed: int

    @property
    def length(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return views of the flat vector, one in the shape of each tensor."""
        parts = flat.split([math.prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Operator(ABC):
    """An operator runs one algorithm's rounds on one flat vector of one worker.

    With `only_large`, a worker has a second operator for its small tensors. `state` holds the tensors that an operator
    keeps between rounds.
    """

    def __init__(self, context: MixingContext) -> None:
        self.context = context
        self.state: dict[str, Tensor] = {}

    @abstractmethod
    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        """Run one round on `x`. `round_index` is the number of earlier rounds."""

    def message_bytes(self) -> float:
        """Return the bytes that one neighbour is sent in a round."""
        return self.context.length * self.context.dtype.itemsize

    def bytes_per_round(self) -> float:
        return self.message_bytes() * len(self._neighbours(0).targets)

    def _neighbours(self, round_index: int) -> Neighbours:
        return self.context.topology.neighbours(self.context.rank, round_index)

    @staticmethod
    def _swap(message: Tensor, neighbours: Neighbours, comm: Communicator) -> dict[int, Tensor]:
        """Send `message` to the neighbours, and return their messages by rank."""
        received = {source: torch.empty_like(message) for source in neighbours.sources}
        comm.exchange(dict.fromkeys(neighbours.targets, message), received)
        return received


class Simple(Operator):
    """Simple gossip moves each replica towards its neighbours' uncompressed values."""

    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        neighbours = self._neighbours(round_index)
        differences = {source: remote.sub_(x) for source, remote in self._swap(x, neighbours, comm).items()}
        for source, difference in differences.items():
            x.add_(difference, alpha=self.context.rate * neighbours.sources[source])


class Average(Operator):
    """This operator moves each replica towards the mean of all replicas, which an all-reduce computes."""

    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        total = x.clone()
        comm.all_reduce(total)
        x.lerp_(total.div_(comm.size), self.context.rate)

    def bytes_per_round(self) -> float:
        return 2 * self.message_bytes() * (1 - 1 / self.context.topology.size)


class _Compressed(Operator):
    """This is the base of operators that compress each tensor separately. `state` names the vectors they keep."""

    def __init__(self, context: MixingContext, compressor: Compressor, *state: str) -> None:
        super().__init__(context)
        self._compressor = compressor
        self.state = {name: torch.zeros(context.length, dtype=context.dtype) for name in state}
        self._message_ends = np.cumsum([compressor.size(part) for part in self._parts(self.state[state[0]])])

    def message_bytes(self) -> float:
        return float(self._message_ends[-1])

    def _parts(self, flat: Tensor) -> list[Array]:
        return [part.numpy() for part in self.context.split(flat)]

    def _key(self, round_index: int, sender: int, tensor: int) -> int:
        """Return the compressor's seed, which the sender and its neighbours derive alike."""
        return derive_seed("compress", self.context.seed, round_index, sender, tensor)

    def _encode(self, values: Tensor, round_index: int) -> Tensor:
        parts = enumerate(self._parts(values))
        encoded = [
            self._compressor.encode(part, self._key(round_index, self.context.rank, index)) for index, part in parts
        ]
        return torch.from_numpy(np.concatenate(encoded))

    def _add_decoded(self, out: Tensor, message: Tensor, sender: int, round_index: int, weight: float) -> None:
        pieces = np.split(message.numpy(), self._message_ends[:-1])
        for index, (piece, part) in enumerate(zip(pieces, self._parts(out), strict=True)):
            self._compressor.add_decoded(piece, self._key(round_index, sender, index), weight, part)


class Choco(_Compressed):
    """In Choco (Koloskova et al. 2019), neighbours track a public copy of each replica through compressed updates.

    `public` is this worker's copy, and `neighbourhood` is the weighted sum of that and its neighbours' copies.
    """

    def __init__(self, context: MixingContext, compressor: Compressor) -> None:
        super().__init__(context, compressor, "public", "neighbourhood")

    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        neighbours = self._neighbours(round_index)
        rank = self.context.rank
        public = self.state["public"]
        neighbourhood = self.state["neighbourhood"]
        message = self._encode(x - public, round_index)
        received = self._swap(message, neighbours, comm)
        self._add_decoded(public, message, rank, round_index, 1.0)
        self._add_decoded(neighbourhood, message, rank, round_index, neighbours.own_weight)
        for source, remote in received.items():
            self._add_decoded(neighbourhood, remote, source, round_index, neighbours.sources[source])
        x.add_(neighbourhood - public, alpha=self.context.rate)


class DeepSqueeze(_Compressed):
    """DeepSqueeze (Tang et al. 2019) sends the compressed replica, and adds the compression error to the next round."""

    def __init__(self, context: MixingContext, compressor: Compressor) -> None:
        super().__init__(context, compressor, "error")

    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        neighbours = self._neighbours(round_index)
        rank = self.context.rank
        rate = self.context.rate
        message = self._encode(self.state["error"].add_(x), round_index)
        received = self._swap(message, neighbours, comm)
        self._add_decoded(self.state["error"], message, rank, round_index, -1.0)
        self._add_decoded(x, message, rank, round_index, rate * (neighbours.own_weight - 1))
        for source, remote in received.items():
            self._add_decoded(x, remote, source, round_index, rate * neighbours.sources[source])


class Moniqua(Operator):
    """Moniqua (Lu and De Sa 2020) sends two bits a value, modulo a range within which neighbours must stay."""

    _CODES = (np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3).astype(np.float32)

    def __init__(self, context: MixingContext, theta: float) -> None:
        super().__init__(context)
        self.theta = theta

    def message_bytes(self) -> float:
        return -(-self.context.length // 4)

    def dither(self, round_index: int) -> Tensor:
        """Return the noise for stochastic rounding. It is the same on all workers, so equal values get equal codes."""
        generator = np.random.default_rng(derive_seed("dither", self.context.seed, round_index))
        return torch.from_numpy(generator.random(self.context.length, np.float32))

    def mix(self, x: Tensor, comm: Communicator, round_index: int) -> None:
        # In units of a third of the range, a code is the position plus 1.5, rounded at random, modulo 3.
        neighbours = self._neighbours(round_index)
        unit = 2 * self.theta
        position = _wrap(x / unit).add_(1.5)
        codes = (position + self.dither(round_index)).floor_().clamp_(0, 3)
        received = self._swap(_pack_codes(codes), neighbours, comm)
        rounding_error = codes.sub_(position)
        for source, message in received.items():
            remote = torch.from_numpy(self._CODES.take(message.numpy(), axis=0)).view(-1)[: len(x)]
            difference = _wrap(remote - position).sub_(rounding_error)
            x.add_(difference, alpha=self.context.rate * neighbours.sources[source] * unit)


def _wrap(values: Tensor) -> Tensor:
    """Wrap the values into [-1.5, 1.5), in place."""
    return values.sub_((values / 3).add_(0.5).floor_(), alpha=3)


def _pack_codes(codes: Tensor) -> Tensor:
    """Pack four 2-bit codes into each byte."""
    padded = np.zeros(-(-len(codes) // 4) * 4, np.uint8)
    padded[: len(codes)] = codes.numpy()
    fours = padded.view("<u4")
    return torch.from_numpy((fours | fours >> 6 | fours >> 12 | fours >> 18).astype(np.uint8))
