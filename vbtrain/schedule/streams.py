"""Track how far a run has read its streams."""

from dataclasses import dataclass, field
from typing import Any

from vbtrain.errors import InputError


@dataclass
class StreamProgress:
    """A run's place in the stream that all workers share, or in each worker's own."""

    read: list[int] = field(default_factory=list)  # the items that are behind the run, for each stream
    passes: int = 0  # how often the streams have been read to their end
    last_item: int = 0  # a checksum of the last item taken from the first stream

    def expect(self, streams: int) -> None:
        """Refuse to go on with another number of streams than the run has begun to read."""
        if not any(self.read):
            self.read = [0] * streams
        if len(self.read) != streams:
            raise InputError(f"This run has read {len(self.read)} stream(s). Resume with as many workers.")

    def end_pass(self) -> None:
        self.read = []
        self.passes += 1

    def state_dict(self) -> dict[str, Any]:
        return {"stream_read": list(self.read), "stream_passes": self.passes, "last_stream_item": self.last_item}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "StreamProgress":
        return cls(list(state["stream_read"]), state["stream_passes"], state["last_stream_item"])
