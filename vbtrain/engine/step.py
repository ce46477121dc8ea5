"""One step as the user's loop sees it, and what the engine notes of it meanwhile."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from vbtrain.comm.stats import StepStats
from vbtrain.data.plan import Source, StepPlan
from vbtrain.devices.base import Device, Number
from vbtrain.errors import UsageError
from vbtrain.options.engine import EngineOptions
from vbtrain.params.base import Parameters
from vbtrain.requirements import Requirements
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.base import Learner

_ROW_FIELDS = {"kind", "step", "batch_size", "samples", "tokens", "loss", "lr", "seconds", "skipped", "gain"}


def row_fields(options: EngineOptions, requirements: Requirements) -> set[str]:
    """The names that a user's metric cannot have in this run."""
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
        self.number, self.batch_size, self.micro_batch_sizes = number, batch_size, sizes
        self._batches: Iterator[Any] | None = batches

    def __len__(self) -> int:
        return len(self.micro_batch_sizes)

    def __iter__(self) -> Iterator[Any]:
        batches, self._batches = self._batches, None
        if batches is None:
            raise UsageError(
                "A step's micro-batches can be iterated once. Call engine.update() and take the next step."
            )
        return batches


@dataclass
class Share:
    """What goes into one mean gradient. A step has one, unless its replicas each step on their own."""

    replica: int | None
    learner: Learner
    stats: StepStats  # this worker's, and after the reduction those of all who have added to it
    usable: bool = False  # there is a finite mean gradient
    exposed: bool = False  # that gradient is in `.grad`, where the user may edit it
    square_norm: float = 0.0
    _unread: list[tuple[Number, Number, Mapping[str, Number], Mapping[str, Number]]] = field(default_factory=list)

    @property
    def params(self) -> Parameters:
        return self.learner.params

    def record(
        self, count: Number, square_norm: Number, sums: Mapping[str, Number], counts: Mapping[str, Number]
    ) -> None:
        """Tensors are kept as they are, so that a GPU never waits for the host within a step."""
        self._unread.append((count, square_norm, sums, counts))

    def read_records(self, device: Device) -> None:
        unread = [
            n for count, norm, *named in self._unread for n in (count, norm, *named[0].values(), *named[1].values())
        ]
        numbers = iter(device.read(unread))
        for _, _, *named in self._unread:
            count, norm = next(numbers), next(numbers)
            self.stats.add_micro_batch(count, norm, *({name: next(numbers) for name in each} for each in named))


@dataclass
class Attempt:
    """One try at a step, on this worker."""

    source: Source
    assignment: RankAssignment  # the membership's
    plan: StepPlan
    micro_batches: list[tuple[tuple[int, ...], Positions]]  # the key of each one's seed, and its positions
    batches: Generator[Any, None, None] = field(init=False)
    shares: list[Share] = field(default_factory=list)  # those that have begun
    begun: int = 0  # micro-batches handed to the user's loop
    forward: ExitStack | None = None  # the contexts of the forward pass, within a micro-batch
    backward_calls: int = 0
    counted: list[float] = field(default_factory=list)  # by the backward calls of the micro-batch in hand
    stats: StepStats = field(default_factory=StepStats)  # this worker's, and after the reduction its replica's
    reduced: bool = False

    @property
    def usable(self) -> bool:
        """Whether there is an update."""
        return bool(self.stats.replicas) if self.plan.replicas else any(share.usable for share in self.shares)

    def by_replica(self) -> dict[int | None, list[tuple[tuple[int, ...], Positions]]]:
        """This worker's micro-batches, for each share."""
        if not (replicas := self.plan.replicas):
            return {None: self.micro_batches}
        groups = itertools.groupby(self.micro_batches, lambda each: each[0][0] % replicas)
        return {replica: list(own) for replica, own in groups}

    def own_stats(self) -> StepStats:
        """What the others must know. Replicas keep the facts about their own gradients."""
        if not self.plan.replicas:
            return self.stats
        own = (replace(share.stats, used=0, peaks=[]).pack() for share in self.shares)
        return replace(StepStats.merge([self.stats.pack(), *own]), overhead=self.stats.overhead)

    @property
    def batch_size(self) -> int:
        """In its own unit."""
        return self.plan.size

    @property
    def largest(self) -> int:
        """Of this worker's micro-batches that could be cut further, in the unit of `micro`; or 0."""
        sizes = [len(each) * self.plan.widths.get(key[0], 1) for key, each in self.micro_batches if key and each[1:]]
        return max(sizes, default=0)

    def add_fillers(self, rounds: int) -> None:
        """Passes that this worker runs only because the others do. Two samples are the fewest that BatchNorm takes."""
        self.micro_batches += [((), self.plan.span[:2])] * (rounds - len(self.micro_batches))

    @property
    def filling(self) -> bool:
        return not self.micro_batches[self.begun - 1][0]

    def require_complete(self) -> None:
        if self.begun < len(self.micro_batches) or self.forward:
            raise UsageError("Go through all of `for batch in step` first; engine.update() comes after that loop.")
        if self.micro_batches and not self.backward_calls:
            raise UsageError("This step has no gradient. Call engine.backward(loss, count), not loss.backward().")
