"""One step and its report, as the user's loop sees them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from vbtrain.errors import UsageError
from vbtrain.options.engine import EngineOptions
from vbtrain.requirements import Requirements

_ROW_FIELDS = {"kind", "step", "batch_size", "samples", "tokens", "loss", "lr", "seconds", "skipped", "gain"}


def row_fields(options: EngineOptions, requirements: Requirements) -> set[str]:
    """Return the fields of this run's train rows, whose names a user's metric cannot have."""
    scales = requirements.fp16 or requirements.gradient_dtype == torch.float16
    optional = {"grad_norm": options.clip_norm, "noise_scale": requirements.noise, "loss_scale": scales}
    return {*_ROW_FIELDS, "members", "fingerprint", "batch_tokens", "lost_samples", *filter(optional.get, optional)}


class Report(dict[str, Any]):
    """The result of a step. It has the fields of a train row of metrics.jsonl, as keys and as attributes.

    `committed` is false for a step that will be yielded again. Its loss and rate are then NaN.
    """

    committed = True

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Step:
    """One step of the loop. Iterating over it yields this worker's micro-batches, of which there may be none.

    `number` counts from 1, and `batch_size` is the number of samples on all workers together.
    """

    def __init__(self, number: int, batch_size: int, sizes: list[int], batches: Iterator[Any]) -> None:
        self.number = number
        self.batch_size = batch_size
        self.micro_batch_sizes = sizes
        self._batches: Iterator[Any] | None = batches
        self.is_cut = False  # the batch is divided among several passes, on this worker or on several
        self.first_samples: Callable[[int], list[Any]] = lambda count: []  # see `Source.first_samples`

    def __len__(self) -> int:
        return len(self.micro_batch_sizes)

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches
        self._batches = None
        if batches is None:
            raise UsageError(
                "A step's micro-batches can be iterated once. Call engine.update() and take the next step."
            )
        return batches
