"""Evaluation in which each sample counts once, and whose result does not depend on the workers."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.data.batches import Batches
from vbtrain.devices.base import Device
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.losses import read_count, read_metrics
from vbtrain.engine.step import Report, Step
from vbtrain.modes import evaluation_mode
from vbtrain.schedule.order import derive_seed
from vbtrain.tasks.losses import unpack
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.callbacks.signals import Signals, StepCancelled, agreed_signal
from vbtrain.trainer.interval import Interval

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer


class Evaluation(BuiltinCallback):
    def __init__(
        self,
        run: RunState,
        batches: Batches,
        interval: Interval,
        signals: Signals,
        publish: Callable[[dict[str, float]], None],
    ) -> None:
        self._run, self._batches, self._interval, self._signals = run, batches, interval, signals
        self._publish = publish

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        self._interval.begin_step()

    def votes(self) -> Votes:
        return self._interval.votes()

    def needs_sync(self) -> bool:
        return self._interval.crossed()

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        self._run.eval_due |= bool(steps) and self._interval.take(votes)

    def between_steps(self, trainer: "Trainer") -> None:
        """An evaluation that a signal cuts short stays due, and a resume begins with it."""
        run, engine = self._run, trainer.engine
        if not run.eval_due or run.signal:
            return
        with engine.consensus() as about_replicas:
            stats = StepStats.merge(engine.state.group.gather(self._own_share(trainer).pack()))
            run.signal = agreed_signal(stats.votes)
            if not run.signal:
                run.eval_due = False
                size = len(self._batches.dataset)
                tokens = counts_tokens(stats, self._batches, size, range(min(size, engine.options.micro)))
                tokens |= bool(engine.progress.data_info.tokens_per_sample)
                self._publish(validation_metrics(stats, tokens) | about_replicas)

    def _own_share(self, trainer: "Trainer") -> StepStats:
        engine, model, size, stats = trainer.engine, trainer.engine.model, len(self._batches.dataset), StepStats()
        device, params, options = engine.state.device, engine.state.params, engine.options
        dtype = low_precision_dtype(options.precision)
        micro = min(engine.state.group.gather(engine.largest_micro_batch or options.micro))
        try:
            with params.without_trace(thorough=True), evaluation_mode(model), self._signals.cancellable(0):
                for start in range(engine.rank * micro, size, engine.workers * micro):
                    batch = device.move(self._batches[range(start, min(start + micro, size))])
                    device.seed(derive_seed("val", options.seed, start))
                    with params.without_trace(thorough=False), torch.no_grad(), device.autocast(dtype):
                        add_result(stats, trainer.loss(model, batch), device)
                    engine.state.membership.heartbeat()
                    for callback in trainer.callbacks:
                        callback.on_micro_batch_end(trainer)
        except StepCancelled:
            stats.votes = self._signals.votes()
        return stats


def add_result(stats: StepStats, result: Any, device: Device, reserved: Collection[str] = ()) -> None:
    """Of one call of the loss."""
    total, count, metrics = unpack(result)
    sums, counts = read_metrics(metrics, reserved)
    sums = {"loss": total, **sums}
    numbers = iter(device.read([read_count(count, leave_on_device=True), *sums.values(), *counts.values()]))
    stats.add_micro_batch(next(numbers), 0.0, *({name: next(numbers) for name in each} for each in (sums, counts)))


def counts_tokens(stats: StepStats, batches: Batches, samples: int, span: range) -> bool:
    """A count other than the samples' is of tokens if each holds several whole numbers, and else of weights.

    `span` is a micro-batch to look at.
    """
    if getattr(batches.dataset, "tokens_per_sample", None):
        return True
    if stats.fraction or stats.count == samples:
        return False
    tensors = [leaf for leaf in tree_leaves(_plain(batches[span])) if isinstance(leaf, Tensor)]
    return not tensors or any(each.dtype in (torch.int32, torch.int64) and each.numel() > len(span) for each in tensors)


def _plain(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def validation_metrics(stats: StepStats, tokens: bool) -> dict[str, float]:
    means = {"loss": math.nan, "accuracy": math.nan} | stats.means()
    if tokens:
        means.setdefault("perplexity", math.exp(means["loss"]) if means["loss"] < 700 else math.inf)
    return {f"val_{name}": value for name, value in means.items()}
