"""Evaluation in which each sample counts once, and whose result does not depend on the workers."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vbtrain.checkpoint import jsonable
from vbtrain.comm.communicator import Communicator, as_tensor
from vbtrain.comm.stats import StepStats, merge_votes
from vbtrain.comm.tensors import gather_tensors
from vbtrain.data.batches import Batches
from vbtrain.data.lengths import group_by_length
from vbtrain.devices.base import Device
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.losses import read_count, read_metrics
from vbtrain.errors import EvaluationStopped, InputError
from vbtrain.modes import evaluation_mode
from vbtrain.schedule.order import Positions, derive_seed
from vbtrain.schedule.tokens import TokenIndex
from vbtrain.sizes import Tokens, sized
from vbtrain.tasks.losses import unpack
from vbtrain.trainer.callbacks.signals import Signals, StepCancelled
from vbtrain.trainer.failure import FAILED, HeldError
from vbtrain.trainer.metrics import Metrics

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer


class Evaluator:
    def __init__(self, trainer: "Trainer", held: HeldError) -> None:
        self._held = held
        self._trainer, self._engine, self.metrics = trainer, trainer.engine, Metrics(trainer.options.metrics or {})
        self.signals: Signals | None = None  # while the Trainer fits
        self._in_consensus = False

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        """The engine's, unless a callback evaluates again from within it."""
        outer, self._in_consensus = self._in_consensus, True
        try:
            with ExitStack() as stack:
                yield {} if outer else stack.enter_context(self._engine.consensus())
        finally:
            self._in_consensus = outer

    def run(self, dataset: Any) -> dict[str, float]:
        engine, group, size = self._engine, self._engine.state.group, len(dataset)
        batches = Batches(dataset, derive_seed("val", engine.options.seed), False, self._trainer.options.collate)
        self.metrics.reset()
        stats = StepStats.merge(group.gather(self._own_share(batches).pack()))
        if FAILED in stats.votes:
            self._held.raise_on_all_workers()
        if self.signals and self.signals.heed(stats.votes):
            raise EvaluationStopped
        tokens = counts_tokens(stats, batches, size, range(min(size, 2)))
        tokens |= bool(engine.progress.data_info.tokens_per_sample)
        return validation_metrics(stats, tokens) | group.gather({} if group.rank else self.metrics.compute())[0]

    def _own_share(self, batches: Batches) -> StepStats:
        engine, micro, stats = self._engine, self._engine.options.micro, StepStats()
        least = min(engine.state.group.gather(engine.largest_micro_batch or micro))
        cut = evaluation_cut(batches.dataset, sized(least, isinstance(micro, Tokens)))
        with engine.state.params.without_trace(thorough=True), evaluation_mode(engine.model):
            for first in range(0, len(cut), engine.workers):
                arguments = {}
                if engine.state.params.lockstep:  # a pass is a collective, so a signal must wait for its end
                    stats.votes = merge_votes(engine.state.group.gather(self.signals.votes() if self.signals else {}))
                try:
                    if first + engine.rank < len(cut) and not stats.votes:
                        with self._holding_errors(stats), self._cancellable():
                            arguments = self._add(stats, batches, cut[first + engine.rank])
                    elif engine.state.params.lockstep and not stats.votes:
                        self._add(StepStats(), batches, cut[-1][:1])  # a filler
                except StepCancelled:
                    stats.votes = self.signals.votes() if self.signals else {}
                if self.metrics and not self._feed_metrics(arguments, stopped=bool(stats.votes)):
                    break
        return stats

    @contextmanager
    def _holding_errors(self, stats: StepStats) -> Iterator[None]:
        """While the Trainer fits, an error becomes a vote. A sharded model's pass cannot be left in the middle."""
        holds = self.signals and not self._engine.state.params.lockstep
        with self._held.catching(hurry=False) if holds else nullcontext():
            yield
        if holds and self._held.error:
            stats.votes = {FAILED: 1}

    def _cancellable(self) -> AbstractContextManager[None]:
        return self.signals.cancellable(0) if self.signals and not self._engine.state.params.lockstep else nullcontext()

    def _add(self, stats: StepStats, batches: Batches, span: Positions) -> dict[str, Any]:
        """Returns the arguments of the metrics."""
        trainer, state = self._trainer, self._engine.state
        batch = state.device.move(batches[span])
        state.device.seed(derive_seed("val", state.options.seed, span[0]))
        autocast = state.device.autocast(low_precision_dtype(state.options.precision))
        with state.params.without_trace(thorough=False), torch.no_grad(), autocast:
            with self.metrics.watching(state.model, batch) as arguments:
                result = trainer.loss(state.model, batch)
            add_result(stats, result, state.device)
        state.membership.heartbeat()
        for callback in trainer.callbacks:
            callback.on_micro_batch_end(trainer)
        return arguments

    @cached_property
    def _comm(self) -> Communicator:
        return self._engine.state.group.communicator("metrics", range(self._engine.workers))

    def _feed_metrics(self, arguments: dict[str, Any], stopped: bool) -> bool:
        """With one micro-batch from each worker. False if any has stopped."""
        rounds = [[arguments, stopped]]
        if self._engine.workers > 1:
            values, tensors = jsonable.split(rounds[0], str(self._engine.rank))
            found = gather_tensors(
                self._comm, tensors | {"": as_tensor(json.dumps([self._engine.rank, values]).encode())}
            )
            rounds = [jsonable.decode(json.loads(each[""].numpy().tobytes())[1], each) for each in found]
        for each, _ in rounds if self._engine.rank == 0 else ():
            self.metrics.update(each)  # type: ignore[arg-type]
        return not any(stopped for _, stopped in rounds)


def evaluation_cut(dataset: Any, micro: int) -> list[Positions]:
    """The micro-batches, whatever the workers."""
    everything = range(len(dataset))
    if not isinstance(micro, Tokens):
        return [everything[start : start + micro] for start in everything[::micro]]
    if not TokenIndex.possible(dataset):
        raise InputError("`micro` is in tokens, so the validation data needs `lengths` too.")
    groups = group_by_length(TokenIndex(dataset, 0, False).lengths(everything), micro)
    return [tuple(group.tolist()) for group in groups]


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
