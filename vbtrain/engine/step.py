"""One step as the user's loop sees it, and the engine's record of a try at it."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from vbtrain.comm.stats import StepStats
from vbtrain.data.plan import Source, StepPlan
from vbtrain.errors import UsageError
from vbtrain.options.engine import EngineOptions
from vbtrain.replica import MicroBatch, Replicas, ReplicaStep
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment

_ROW_FIELDS = {"kind", "step", "batch_size", "samples", "tokens", "loss", "lr", "seconds", "skipped", "gain"}


def row_fields(options: EngineOptions, requirements: Requirements) -> set[str]:
    """Return the fields of this run's train rows, whose names a user's metric cannot have."""
    scales = requirements.fp16 or requirements.gradient_dtype == torch.float16
    optional = {"grad_norm": options.clip_norm, "noise_scale": requirements.noise, "loss_scale": scales}
    return {*_ROW_FIELDS, "members", "fingerprint", "batch_tokens", "lost_samples", *filter(optional.get, optional)}


class Report(dict[str, Any]):
    """The fields of a train row in metrics.jsonl, as keys and as attributes.

    `committed` is false for a step that will be yielded again; its loss and rate are then NaN.
    """

    committed = True

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Step:
    """Iterating over a step yields this worker's micro-batches. There may be none."""

    def __init__(self, number: int, batch_size: int, sizes: list[int], batches: Iterator[Any]) -> None:
        self.number = number
        self.batch_size = batch_size
        self.micro_batch_sizes = sizes
        self._batches: Iterator[Any] | None = batches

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


@dataclass
class Attempt:
    """One try at a step, on this worker."""

    source: Source
    assignment: RankAssignment  # this worker's place among the members
    plan: StepPlan
    micro_batches: list[MicroBatch]
    replicas: Replicas
    batches: Generator[Any, None, None] = field(init=False)  # what the user's loop iterates over
    is_reduced: bool = False
    micro_batches_begun: int = 0
    backward_calls: int = 0
    # Of the micro-batch that is under way:
    replica: ReplicaStep | None = None
    forward_contexts: ExitStack | None = None
    counts: list[float] = field(default_factory=list)  # one for each call of `backward`

    @property
    def stats(self) -> StepStats:
        return self.replicas.stats

    @property
    def batch_size(self) -> int:
        """The size of the whole batch, in samples or tokens."""
        return self.plan.size

    @property
    def largest_divisible(self) -> int:
        """The size of this worker's largest micro-batch that has several samples, in the unit of `micro`; or 0."""
        divisible = [(key, positions) for key, positions in self.micro_batches if key and len(positions) > 1]
        return max((len(positions) * self.plan.widths.get(key[0], 1) for key, positions in divisible), default=0)

    def add_fillers(self, passes: int) -> None:
        """Add passes that count for nothing, until this worker has as many as a sharded model's other workers.

        A filler has an empty key, and two samples, which are the fewest that BatchNorm takes.
        """
        self.micro_batches += [((), self.plan.span[:2])] * (passes - len(self.micro_batches))

    @property
    def in_filler(self) -> bool:
        key, _ = self.micro_batches[self.micro_batches_begun - 1]
        return not key

    def require_complete(self) -> None:
        """Raise unless the user's loop has taken all micro-batches and called `backward`."""
        if self.micro_batches_begun < len(self.micro_batches) or self.forward_contexts:
            raise UsageError("Go through all of `for batch in step` first; engine.update() comes after that loop.")
        if self.micro_batches and not self.backward_calls:
            raise UsageError("This step has no gradient. Call engine.backward(loss, count), not loss.backward().")
