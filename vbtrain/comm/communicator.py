"""Collectives built on one primitive, the exchange of tensors with chosen peers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.errors import PeerLost
from vbtrain.schedule.plan import part

_MAX_JSON_BYTES = 256 << 20
_PIECE_BYTES = 4 << 20
_FRAME_BYTES = 1024  # most steps' statistics fit one frame, and so one round trip


@dataclass
class Traffic:
    bytes: int = 0
    messages: int = 0

    def count(self, size: int, messages: int = 1) -> None:
        self.bytes += size
        self.messages += messages


class Codec:
    """The form in which floating-point values travel. This one changes their type, if given one."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.dtype or values.dtype)

    def blank(self, values: Tensor) -> Tensor:
        """Room for the encoding of a tensor like `values`."""
        return torch.empty_like(values, dtype=self.dtype)

    def decode(self, message: Tensor) -> Tensor:
        return message


PLAIN = Codec()


class Communicator(ABC):
    """Connections among `size` members. A sum is made by one member and copied, so all get the same bits."""

    def __init__(self, rank: int, size: int, traffic: Traffic, timeout: float) -> None:
        self.rank, self.size, self.traffic, self.timeout = rank, size, traffic, timeout
        self.others = [peer for peer in range(size) if peer != rank]
        self.reducers: Sequence[int] = range(size)  # the members that sum a slice in `all_reduce`

    @abstractmethod
    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start moving contiguous tensors. The result waits for them, and raises PeerLost if that fails."""

    @abstractmethod
    def close(self) -> None: ...

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        self.start_exchange(sends, receives)()

    def gather(self, value: Any) -> list[Any]:
        """Every member's JSON value, by rank."""
        values = self.swap(value, self.others, self.others) | {self.rank: json.loads(json.dumps(value))}
        return [values[peer] for peer in range(self.size)]

    def swap(self, value: Any, targets: Sequence[int], sources: Sequence[int]) -> dict[int, Any]:
        """Send a JSON value to some members, and receive one from each of some."""
        payload = json.dumps(value, separators=(",", ":")).encode()
        message = len(payload).to_bytes(8, "little") + payload
        frames = {peer: torch.empty(_FRAME_BYTES, dtype=torch.uint8) for peer in sources}
        self.exchange(dict.fromkeys(targets, as_tensor(message[:_FRAME_BYTES].ljust(_FRAME_BYTES))), frames)
        texts = {peer: frame.numpy().tobytes() for peer, frame in frames.items()}
        missing = {peer: 8 + int.from_bytes(text[:8], "little") - _FRAME_BYTES for peer, text in texts.items()}
        if max(missing.values(), default=0) > _MAX_JSON_BYTES:
            raise PeerLost("A member announced an oversized message.")
        tails = {peer: torch.empty(size, dtype=torch.uint8) for peer, size in missing.items() if size > 0}
        if tails or len(message) > _FRAME_BYTES:
            self.exchange(
                dict.fromkeys(targets, as_tensor(message[_FRAME_BYTES:])) if message[_FRAME_BYTES:] else {}, tails
            )
            texts |= {peer: texts[peer] + tail.numpy().tobytes() for peer, tail in tails.items()}
        try:
            return {peer: json.loads(text[8:]) for peer, text in texts.items()}
        except (ValueError, RecursionError):
            raise PeerLost("A member sent a malformed message.") from None

    def reduce_scatter(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        """Add everyone's `slices[owner]` into the owner's. Gloo's own reduce-scatter sends twice as much."""
        slices = {owner: values for owner, values in slices.items() if values.numel()}
        local = slices.get(self.rank)
        inbox = {peer: codec.blank(local) for peer in self.others} if local is not None else {}
        self.exchange({peer: codec.encode(values) for peer, values in slices.items() if peer != self.rank}, inbox)
        for message in inbox.values():
            slices[self.rank].add_(codec.decode(message))

    def all_gather(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        """Copy each owner's slice to everyone. The owner keeps what the others decode."""
        slices = {owner: values for owner, values in slices.items() if values.numel()}
        messages = {
            owner: values if codec is PLAIN else codec.encode(values) if owner == self.rank else codec.blank(values)
            for owner, values in slices.items()
        }
        sends = dict.fromkeys(self.others, messages[self.rank]) if self.rank in messages else {}
        self.exchange(sends, {owner: message for owner, message in messages.items() if owner != self.rank})
        if codec is not PLAIN:
            for owner, message in messages.items():
                slices[owner].copy_(codec.decode(message))

    def all_reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        if self.others:
            spans = [part(range(len(values)), len(self.reducers), index) for index in range(len(self.reducers))]
            slices = {owner: values[span.start : span.stop] for owner, span in zip(self.reducers, spans, strict=True)}
            self.reduce_scatter(slices, codec)
            self.all_gather(slices, codec)

    def reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        """Sum onto member 0."""
        self.reduce_scatter({0: values}, codec)

    def broadcast(self, values: Tensor, codec: Codec = PLAIN) -> None:
        """Copy from member 0."""
        self.all_gather({0: values}, codec)


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def byte_pieces(tensor: Tensor) -> Iterator[memoryview]:
    """`raw_bytes`, a few megabytes at a time, so that no large tensor is ever copied whole."""
    if tensor.device.type == "xla":  # each piece would be compiled
        tensor = tensor.detach().cpu()
    if tensor.numel() * tensor.itemsize <= _PIECE_BYTES:
        yield raw_bytes(tensor).numpy().data
        return
    rows = tensor.detach().reshape(-1) if tensor.is_contiguous() else tensor.detach()
    for piece in rows.split(max(1, _PIECE_BYTES // (rows[0].numel() * rows.itemsize))):
        yield from byte_pieces(piece[0] if len(piece) == 1 else piece)


def raw_bytes(tensor: Tensor) -> Tensor:
    """A copy of the values in logical order, on the CPU. NumPy would keep the tensor itself from resizing."""
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.flatten().as_strided([tensor.numel()], [1]).view(torch.uint8)
