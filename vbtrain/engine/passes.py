"""One pass over a micro-batch, and its backward half for a loss that adds up over samples."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vbtrain.devices.base import Number
from vbtrain.engine.losses import MEAN_FOR_SUM, TWO_CALLS, is_mean_over_samples
from vbtrain.errors import InputError, UsageError
from vbtrain.replica import LossRecord, Replica
from vbtrain.schedule.order import Positions

FILLER: tuple[int, ...] = ()  # the key of a pass that counts for nothing, and only keeps workers in lockstep


@dataclass
class Pass:
    """One forward and backward pass over a micro-batch."""

    replica: Replica
    key: tuple[int, ...]
    positions: Positions
    is_last: bool  # no other first pass follows for this replica on this worker; for a repeat, no other repeat
    is_repeat: bool = False  # a `whole_batch` loss runs this micro-batch for the second time
    batch: Any = None  # a copy of the micro-batch, if it is kept for such a repeat
    contexts: ExitStack = field(default_factory=ExitStack)  # those of the forward pass, such as autocast
    counts: list[Number | None] = field(default_factory=list)  # for each call of `backward`; None for `whole_batch`

    @property
    def is_filler(self) -> bool:
        return self.key == FILLER

    @property
    def samples(self) -> int:
        """The number of samples that this pass adds to the step."""
        return 0 if self.is_filler or self.is_repeat else len(self.positions)

    def add_call(self, count: Number | None) -> None:
        """Record a call of `Engine.backward`. One with `whole_batch`, which has no count, must be the only one."""
        self.counts.append(count)
        has_whole_batch = any(each is None for each in self.counts)
        is_only_whole_batch = has_whole_batch and len(self.counts) == 1
        if (has_whole_batch or self.is_repeat) and not is_only_whole_batch:
            raise UsageError(
                "With whole_batch, call engine.backward() once in every pass, and always with whole_batch(...). Hand "
                "any other term to its function as one more tensor."
            )

    def check_sum(self, loss: Tensor, count: float, warn: Callable[[str], None]) -> None:
        """Refuse a mean in the place of a sum, and warn of samples that several calls have counted twice."""
        counts = [each for each in self.counts if isinstance(each, float)]
        if len(counts) > 1 and sum(counts) > self.samples:
            warn(TWO_CALLS)
        if is_mean_over_samples(loss, count, self.samples):
            raise InputError(MEAN_FOR_SUM)

    def backward(
        self,
        loss: Tensor,
        gradient: Tensor | None,
        count: Number,
        metrics: tuple[Mapping[str, Number], Mapping[str, Number]],
        may_send: bool,
    ) -> None:
        """Add the gradient of a sum over `count` losses to the replica's sums, and record the metrics' sums and counts.

        With `may_send`, the sums of a last pass may begin to travel while it runs.
        """
        replica = self.replica
        sums, counts = metrics
        if self.is_filler or (isinstance(count, float) and count == 0):  # a mean over nothing would be NaN
            replica.weights.backward(loss, gradient, last=False, discard=True)
            if not self.is_filler:
                replica.records.append(LossRecord(count, 0.0, sums, counts))
            return
        scale = replica.settings.loss_scale
        if gradient is None:
            sums = {**sums, "loss": loss.detach()}
            loss = loss if scale == 1 else loss.float() * scale
        elif scale != 1:
            gradient = gradient * scale
        square_norm = replica.weights.backward(loss, gradient, last=self.is_last and may_send, discard=False)
        replica.records.append(LossRecord(count, square_norm, sums, counts))
