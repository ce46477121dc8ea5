"""Build collectives on one primitive, the exchange of tensors with chosen peers."""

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
PIECE_BYTES = 4 << 20
_FRAME_BYTES = 1024  # most steps' statistics fit in one frame, and so need only one round trip


@dataclass
class Traffic:
    """Counts the bytes and messages that a worker has sent."""

    bytes: int = 0
    messages: int = 0

    def count(self, size: int, messages: int = 1) -> None:
        self.bytes += size
        self.messages += messages


class Codec:
    """Encodes floating-point values for transfer. This base class casts them to `dtype`, if one is given."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.dtype or values.dtype)

    def empty_buffer(self, values: Tensor) -> Tensor:
        """Return an uninitialized buffer that can receive the encoding of a tensor like `values`."""
        return torch.empty_like(values, dtype=self.dtype)

    def decode(self, message: Tensor) -> Tensor:
        return message


PLAIN = Codec()


class Communicator(ABC):
    """Connects `size` members. Each sum is computed by one member and copied, so all get the same bits."""

    def __init__(self, rank: int, size: int, traffic: Traffic, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.traffic = traffic
        self.timeout = timeout
        self.others = [peer for peer in range(size) if peer != rank]
        self.reducers: Sequence[int] = range(size)  # the members that sum a slice in `all_reduce`

    @abstractmethod
    def start_exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start sending and receiving contiguous tensors, which are keyed by peer.

        Return a function that waits for the transfers, and raises PeerLost if they fail.
        """

    @abstractmethod
    def close(self) -> None: ...

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Send and receive tensors, and wait until that is done."""
        self.start_exchange(sends, receives)()

    def gather(self, value: Any) -> list[Any]:
        """Return every member's JSON value, in order of rank."""
        values = self.exchange_json(value, self.others, self.others) | {self.rank: json.loads(json.dumps(value))}
        return [values[peer] for peer in range(self.size)]

    def exchange_json(self, value: Any, targets: Sequence[int], sources: Sequence[int]) -> dict[int, Any]:
        """Send a JSON value to `targets`, and return the value received from each of `sources`.

        The first frame has a fixed size and begins with the length. Whatever does not fit follows in a second exchange.
        """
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
        """Sum all members' `slices[owner]` into the owner's. Gloo's built-in reduce-scatter sends twice as much."""
        slices = {owner: values for owner, values in slices.items() if values.numel()}
        local = slices.get(self.rank)
        inbox = {peer: codec.empty_buffer(local) for peer in self.others} if local is not None else {}
        self.exchange({peer: codec.encode(values) for peer, values in slices.items() if peer != self.rank}, inbox)
        for message in inbox.values():
            slices[self.rank].add_(codec.decode(message))

    def all_gather(self, slices: Mapping[int, Tensor], codec: Codec = PLAIN) -> None:
        """Copy each owner's slice to all members. The owner also takes the decoded values, so that all are equal."""
        if codec is PLAIN:
            self.start_all_gather(slices)()
            return
        slices = {owner: values for owner, values in slices.items() if values.numel()}
        messages = {
            owner: codec.encode(values) if owner == self.rank else codec.empty_buffer(values)
            for owner, values in slices.items()
        }
        self.start_all_gather(messages)()
        for owner, message in messages.items():
            slices[owner].copy_(codec.decode(message))

    def start_all_gather(self, slices: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start copying each owner's slice to all members, in place. Return a function that waits for that."""
        slices = {owner: values for owner, values in slices.items() if values.numel()}
        sends = dict.fromkeys(self.others, slices[self.rank]) if self.rank in slices else {}
        return self.start_exchange(sends, {owner: values for owner, values in slices.items() if owner != self.rank})

    def all_reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        """Sum a flat tensor over all members, in place."""
        if self.others:
            spans = [part(range(len(values)), len(self.reducers), index) for index in range(len(self.reducers))]
            slices = {owner: values[span.start : span.stop] for owner, span in zip(self.reducers, spans, strict=True)}
            self.reduce_scatter(slices, codec)
            self.all_gather(slices, codec)

    def reduce(self, values: Tensor, codec: Codec = PLAIN) -> None:
        """Sum `values` over all members into member 0's tensor."""
        self.reduce_scatter({0: values}, codec)

    def broadcast(self, values: Tensor, codec: Codec = PLAIN) -> None:
        """Copy `values` from member 0 to all members."""
        self.all_gather({0: values}, codec)


def as_tensor(data: bytes) -> Tensor:
    """Return a copy of the bytes as a uint8 tensor."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def byte_pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of `raw_bytes(tensor)` a few megabytes at a time, so a large tensor is never copied whole."""
    for piece in tensor_pieces(tensor):
        yield raw_bytes(piece).numpy().data


def tensor_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield views of at most `PIECE_BYTES` each, which together have the tensor's values in logical order."""
    if tensor.device.type == "xla":  # slicing on the device would compile a graph for each piece
        tensor = tensor.detach().cpu()
    if tensor.numel() * tensor.itemsize <= PIECE_BYTES:
        yield tensor.detach()
        return
    rows = tensor.detach().reshape(-1) if tensor.is_contiguous() else tensor.detach()
    for piece in rows.split(max(1, PIECE_BYTES // (rows[0].numel() * rows.itemsize))):
        yield from tensor_pieces(piece[0] if len(piece) == 1 else piece)


def raw_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's values in logical order, as a uint8 tensor on the CPU.

    It is always a copy, because a tensor whose memory NumPy has viewed can no longer be resized.
    """
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.flatten().as_strided([tensor.numel()], [1]).view(torch.uint8)
