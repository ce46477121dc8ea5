"""Mixing operators. Each changes one worker's flat CPU vector in place, and keeps the sum over workers."""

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
class Place:
    """What an operator knows of its worker and of the tensors that lie one after another in the vector."""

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
        parts = flat.split([math.prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Operator(ABC):
    def __init__(self, place: Place) -> None:
        self.place = place
        self.state: dict[str, Tensor] = {}

    @abstractmethod
    def mix(self, x: Tensor, comm: Communicator, turn: int) -> None:
        """`turn` counts the rounds before this one."""

    def message_bytes(self) -> float:
        """What one neighbour is sent in a round."""
        return self.place.length * self.place.dtype.itemsize

    def bytes_per_round(self) -> float:
        return self.message_bytes() * len(self._neighbours(0).targets)

    def _neighbours(self, turn: int) -> Neighbours:
        return self.place.topology.neighbours(self.place.rank, turn)

    @staticmethod
    def _swap(message: Tensor, neighbours: Neighbours, comm: Communicator) -> dict[int, Tensor]:
        received = {source: torch.empty_like(message) for source in neighbours.sources}
        comm.exchange(dict.fromkeys(neighbours.targets, message), received)
        return received


class Simple(Operator):
    def mix(self, x: Tensor, comm: Communicator, turn: int) -> None:
        neighbours = self._neighbours(turn)
        differences = {source: theirs.sub_(x) for source, theirs in self._swap(x, neighbours, comm).items()}
        for source, difference in differences.items():
            x.add_(difference, alpha=self.place.rate * neighbours.sources[source])


class Average(Operator):
    def mix(self, x: Tensor, comm: Communicator, turn: int) -> None:
        total = x.clone()
        comm.all_reduce(total)
        x.lerp_(total.div_(comm.size), self.place.rate)

    def bytes_per_round(self) -> float:
        return 2 * self.message_bytes() * (1 - 1 / self.place.topology.size)


class _Compressed(Operator):
    def __init__(self, place: Place, compressor: Compressor, *state: str) -> None:
        super().__init__(place)
        self._compressor = compressor
        self.state = {name: torch.zeros(place.length, dtype=place.dtype) for name in state}
        self._edges = np.cumsum([compressor.size(part) for part in self._parts(self.state[state[0]])])

    def message_bytes(self) -> float:
        return float(self._edges[-1])

    def _parts(self, flat: Tensor) -> list[Array]:
        return [part.numpy() for part in self.place.split(flat)]

    def _key(self, turn: int, sender: int, tensor: int) -> int:
        return derive_seed("compress", self.place.seed, turn, sender, tensor)

    def _encode(self, values: Tensor, turn: int) -> Tensor:
        parts = enumerate(self._parts(values))
        encoded = [self._compressor.encode(part, self._key(turn, self.place.rank, index)) for index, part in parts]
        return torch.from_numpy(np.concatenate(encoded))

    def _add_decoded(self, out: Tensor, message: Tensor, sender: int, turn: int, weight: float) -> None:
        pieces = np.split(message.numpy(), self._edges[:-1])
        for index, (piece, part) in enumerate(zip(pieces, self._parts(out), strict=True)):
            self._compressor.add_decoded(piece, self._key(turn, sender, index), weight, part)


class Choco(_Compressed):
    """Koloskova et al. 2019: neighbours track a public copy of each replica through compressed corrections."""

    def __init__(self, place: Place, compressor: Compressor) -> None:
        super().__init__(place, compressor, "public", "neighbourhood")

    def mix(self, x: Tensor, comm: Communicator, turn: int) -> None:
        neighbours, rank = self._neighbours(turn), self.place.rank
        public, neighbourhood = self.state["public"], self.state["neighbourhood"]
        message = self._encode(x - public, turn)
        received = self._swap(message, neighbours, comm)
        self._add_decoded(public, message, rank, turn, 1.0)
        self._add_decoded(neighbourhood, message, rank, turn, neighbours.own_weight)
        for source, theirs in received.items():
            self._add_decoded(neighbourhood, theirs, source, turn, neighbours.sources[source])
        x.add_(neighbourhood - public, alpha=self.place.rate)


class DeepSqueeze(_Compressed):
    """Tang et al. 2019: the compressed replica, with what compression lost carried into the next round."""

    def __init__(self, place: Place, compressor: Compressor) -> None:
        super().__init__(place, compressor, "error")

    def mix(self, x: Tensor, comm: Communicator, turn: int) -> None:
        neighbours, rank, rate = self._neighbours(turn), self.place.rank, self.place.rate
        message = self._encode(self.state["error"].add_(x), turn)
        received = self._swap(message, neighbours, comm)
        self._add_decoded(self.state["error"], message, rank, turn, -1.0)
        self._add_decoded(x, message, rank, turn, rate * (neighbours.own_weight - 1))
        for source, theirs in received.items():
            self._add_decoded(x, theirs, source, turn, rate * neighbours.sources[source])


class Moniqua(Operator):
    """Lu and De Sa 2020: two bits a value, modulo a range within which neighbours are assumed to stay."""

    _CODES = (np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3).astype(np.float32)

    def __init__(self, place: Place, theta: float) -> None:
        super().__init__(place)
        self.theta = theta

    def message_bytes(self) -> float:
        return -(-self.place.length // 4)

    def dither(self, turn: int) -> Tensor:
        """The same on all workers, so that equal values get equal codes."""
        generator = np.random.default_rng(derive_seed("dither", self.place.seed, turn))
        return torch.from_numpy(generator.random(self.place.length, np.float32))

    def mix(self, x: Tensor, comm: Communicator, turn: int) -> None:
        # In units of a third of the range, a code is the position plus 1.5, rounded at random, modulo 3.
        neighbours, unit = self._neighbours(turn), 2 * self.theta
        position = _wrap(x / unit).add_(1.5)
        codes = (position + self.dither(turn)).floor_().clamp_(0, 3)
        received = self._swap(_pack_codes(codes), neighbours, comm)
        own = codes.sub_(position)
        for source, message in received.items():
            theirs = torch.from_numpy(self._CODES.take(message.numpy(), axis=0)).view(-1)[: len(x)]
            difference = _wrap(theirs - position).sub_(own)
            x.add_(difference, alpha=self.place.rate * neighbours.sources[source] * unit)


def _wrap(values: Tensor) -> Tensor:
    """Into [-1.5, 1.5), in place."""
    return values.sub_((values / 3).add_(0.5).floor_(), alpha=3)


def _pack_codes(codes: Tensor) -> Tensor:
    padded = np.zeros(-(-len(codes) // 4) * 4, np.uint8)
    padded[: len(codes)] = codes.numpy()
    fours = padded.view("<u4")
    return torch.from_numpy((fours | fours >> 6 | fours >> 12 | fours >> 18).astype(np.uint8))
