"""What `micro: auto` stands for in a run. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_MICRO = 32  # in exact mode, and wherever `auto` needs a number and no trial pass gives one

_REASONS = {
    "fits": "auto: each worker's share fits its memory",
    "memory": "auto: the most that fit the memory",
    "speed": "auto: chosen for speed, with the same result",
    "default": "auto: the default, as memory was not measured for all workers",
    "batch norm": "auto: each worker's share, for `batch_norm: batch`",
    "earlier version": "as when the run began",
}


@dataclass(frozen=True)
class MicroChoice:
    """The sizes that were chosen for a run, as a config would give them. Checkpoints keep them."""

    size: int | str
    evaluation: int | str
    reason: Literal["fits", "memory", "speed", "default", "batch norm", "earlier version"]

    def __str__(self) -> str:
        return f"micro-batches of at most {self.size} ({_REASONS[self.reason]})"
