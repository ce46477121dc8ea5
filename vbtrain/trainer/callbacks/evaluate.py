"""Evaluation in which each sample counts once, and whose result does not depend on the workers."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.data.batches import Batches
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.step import Report, Step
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
                self._publish(self._metrics(trainer, stats) | about_replicas)

    def _own_share(self, trainer: "Trainer") -> StepStats:
        engine, model, size, stats = trainer.engine, trainer.engine.model, len(self._batches.dataset), StepStats()
        device, options = engine.state.device, engine.options
        micro = min(engine.state.group.gather(engine.largest_micro_batch or options.micro))
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with self._signals.cancellable(0), torch.no_grad(), device.autocast(low_precision_dtype(options.precision)):
                for start in range(engine.rank * micro, size, engine.workers * micro):
                    batch = device.move(self._batches[range(start, min(start + micro, size))])
                    device.seed(derive_seed("val", options.seed, start))
                    total, count, metrics = unpack(trainer.loss(model, batch))
                    counted, *sums = device.read([count, total, *metrics.values()])
                    stats.add_micro_batch(counted, 0.0, dict(zip(("loss", *metrics), sums, strict=True)))
                    engine.state.membership.heartbeat()
                    for callback in trainer.callbacks:
                        callback.on_micro_batch_end(trainer)
        except StepCancelled:
            stats.votes = self._signals.votes()
        finally:
            for module, training in modes.items():
                module.training = training
        return stats

    def _metrics(self, trainer: "Trainer", stats: StepStats) -> dict[str, float]:
        means = {"loss": math.nan, "accuracy": math.nan} | stats.means()
        if stats.count != len(self._batches.dataset) or trainer.engine.progress.data_info.tokens_per_sample:
            means.setdefault("perplexity", math.exp(means["loss"]) if means["loss"] < 700 else math.inf)
        return {f"val_{name}": value for name, value in means.items()}
