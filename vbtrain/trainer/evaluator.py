"""Evaluates a model so that each sample counts once, and the result does not depend on the number of workers."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from vbtrain.data.copies import require_same_dataset
from vbtrain.data.lengths import group_by_length
from vbtrain.devices.base import Device
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.losses import read_count, read_metrics, unpack
from vbtrain.engine.whole_batch import Key, Rows, WholeBatch, join_rows, pack_rows, unpack_rows
from vbtrain.errors import EvaluationStopped, InputError
from vbtrain.modes import evaluation_mode
from vbtrain.schedule.order import Positions, derive_seed
from vbtrain.schedule.plan import even_sizes
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.schedule.tokens import TokenIndex
from vbtrain.sizes import Tokens, sized
from vbtrain.trainer.callbacks.signals import Signals, StepCancelled
from vbtrain.trainer.failure import FAILED, HeldError
from vbtrain.trainer.metrics import Metrics
from vbtrain.trainer.perplexity import is_cross_entropy
from vbtrain.trainer.preflight.trials import trials_of

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

_LARGEST_WHOLE_BATCH = 8192  # samples; a contrastive loss holds the square of this many logits


class Evaluator:
    """Runs a Trainer's evaluations, with the micro-batches divided among the workers."""

    def __init__(self, trainer: "Trainer", held: HeldError) -> None:
        self._held = held
        self._trainer = trainer
        self._engine = trainer.engine
        self.metrics = Metrics(trainer.options.metrics or {})
        self.signals: Signals | None = None  # set only during `Trainer.fit`
        self.must_finish = False  # set while a callback evaluates whose work cannot be left half done
        self._in_consensus = False

    @property
    def _stop_signals(self) -> Signals | None:
        """The source of the signals that may cut this evaluation short, if any may."""
        return None if self.must_finish else self.signals

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        """Enter `Engine.consensus`, unless it is already active because a callback evaluates from within it."""
        nested = self._in_consensus
        self._in_consensus = True
        try:
            with ExitStack() as stack:
                yield {} if nested else stack.enter_context(self._engine.consensus())
        finally:
            self._in_consensus = nested

    def run(self, dataset: Any) -> dict[str, float]:
        """Return the validation metrics on `dataset`. All workers call this. A signal raises EvaluationStopped."""
        engine = self._engine
        group = engine.state.group
        size = len(dataset)
        batches = Batches(dataset, derive_seed("val", engine.options.seed), False, self._trainer.options.collate)
        require_same_dataset(group, batches, "validation")
        self.metrics.reset()
        stats = StepStats.merge(group.gather(self._evaluate_share(batches).pack()))
        if FAILED in stats.votes:
            self._held.raise_on_all_workers()
        if self._stop_signals and self._stop_signals.record_agreed_signal(stats.votes):
            raise EvaluationStopped
        tokens = engine.progress.data_info.tokens_per_sample or counts_tokens(stats, batches, size, range(min(size, 2)))
        first_samples = evaluation_cut(dataset, engine.options.evaluation_micro)[0][:2]
        perplexity = bool(tokens) and is_cross_entropy(trials_of(self._trainer), dataset, first_samples)
        means = validation_metrics(stats, perplexity)
        computed = self.metrics.compute() if group.rank == 0 else {}
        return means | group.gather(computed)[0]

    def _evaluate_share(self, batches: Batches) -> StepStats:
        """Run this worker's micro-batches and return their statistics, whose votes report any signal or error."""
        engine = self._engine
        micro = engine.options.evaluation_micro
        stats = StepStats()
        self._rows: dict[Key, Rows] = {}  # of a loss that returns `whole_batch`
        common_micro = min(engine.state.group.gather(engine.largest_micro_batch or micro))
        spans = evaluation_cut(batches.dataset, sized(common_micro, isinstance(micro, Tokens)))
        with engine.state.replica.preserving(thorough=True), evaluation_mode(engine.model):
            for first in range(0, len(spans), engine.workers):
                arguments = {}
                if engine.state.weights.shards_model:  # a pass is a collective, so a signal must wait for its end
                    votes = self._stop_signals.votes() if self._stop_signals else {}
                    stats.votes = merge_votes(engine.state.group.gather(votes))
                try:
                    if first + engine.rank < len(spans) and not stats.votes:
                        with self._holding_errors(stats), self._cancellable():
                            arguments = self._run_micro_batch(stats, batches, spans[first + engine.rank])
                    elif engine.state.weights.shards_model and not stats.votes:
                        self._run_micro_batch(None, batches, spans[-1][:1])  # only to join the collectives
                except StepCancelled:
                    stats.votes = self.signals.votes() if self.signals else {}
                if self.metrics and not self._feed_metrics(arguments, stopped=bool(stats.votes)):
                    break
            self._evaluate_whole_batch(stats, batches, spans[0])
        return stats

    def _evaluate_whole_batch(self, stats: StepStats, batches: Batches, first_span: Positions) -> None:
        """If the loss returns `whole_batch`, gather all rows, and add its value on them to the first worker's stats."""
        engine = self._engine
        rows = self._rows
        self._rows = {}
        has_rows, has_stopped = zip(*engine.state.group.gather([bool(rows), bool(stats.votes)]), strict=True)
        if not any(has_rows) or any(has_stopped):
            return
        if engine.workers > 1:
            rows = unpack_rows(gather_tensors(self._comm, pack_rows(rows)))
        if engine.rank and not engine.state.weights.shards_model:
            return
        # The function may refer to tensors of its forward pass, so it is taken from a new one.
        with self._holding_errors(stats), self._forward_pass(batches, first_span) as batch:
            function = self._trainer.loss(engine.model, batch).function
            for tensors in evaluation_batches(list(rows.values()), engine.state.device.torch_device):
                add_result(StepStats() if engine.rank else stats, function(*tensors), engine.state.device)

    @contextmanager
    def _holding_errors(self, stats: StepStats) -> Iterator[None]:
        """During `fit`, turn an error in the block into a vote.

        A sharded model's errors are raised at once, because a worker cannot leave its pass in the middle.
        """
        can_hold = self.signals and not self._engine.state.weights.shards_model
        with self._held.catching(hurry=False) if can_hold else nullcontext():
            yield
        if can_hold and self._held.error:
            stats.votes = {FAILED: 1}

    def _cancellable(self) -> AbstractContextManager[None]:
        """Return a context that a signal interrupts at once, but only during `fit` and if the model is not sharded."""
        signals = self._stop_signals
        return signals.cancellable(0) if signals and not self._engine.state.weights.shards_model else nullcontext()

    @contextmanager
    def _forward_pass(self, batches: Batches, span: Positions) -> Iterator[Any]:
        """Yield a micro-batch, for a block that runs it without gradients and leaves the model as it was."""
        state = self._engine.state
        batch = state.device.move(batches[span])
        state.device.seed(derive_seed("val", state.options.seed, span[0]))
        autocast = state.device.autocast(low_precision_dtype(state.options.precision))
        with state.replica.preserving(thorough=False), torch.no_grad(), autocast:
            yield batch

    def _run_micro_batch(self, stats: StepStats | None, batches: Batches, span: Positions) -> dict[str, Any]:
        """Evaluate one micro-batch and add it to `stats`, if given. Return the arguments for the torchmetrics."""
        trainer = self._trainer
        state = self._engine.state
        with self._forward_pass(batches, span) as batch:
            with self.metrics.watching(state.model, batch) as arguments:
                result = trainer.loss(state.model, batch)
            if stats and isinstance(result, WholeBatch):
                on_host = [tensor.to("cpu", copy=True) for tensor in result.tensors]
                self._rows[span[0],] = Rows(torch.tensor(span), on_host)
            elif stats:
                add_result(stats, result, state.device)
        state.membership.heartbeat()
        for callback in trainer.callbacks:
            callback.on_micro_batch_end(trainer)
        return arguments

    @cached_property
    def _comm(self) -> Communicator:
        return self._engine.state.group.communicator("metrics", range(self._engine.workers))

    def _feed_metrics(self, arguments: dict[str, Any], stopped: bool) -> bool:
        """Update the first worker's torchmetrics with a micro-batch from each worker. Return False if any stopped."""
        rank = self._engine.rank
        by_worker: list[Any] = [[arguments, stopped]]
        if self._engine.workers > 1:
            values, tensors = jsonable.split(by_worker[0], str(rank))
            encoded = as_tensor(json.dumps([rank, values]).encode())  # the values that are not tensors
            messages = gather_tensors(self._comm, tensors | {"": encoded})
            by_worker = [jsonable.decode(json.loads(message[""].numpy().tobytes())[1], message) for message in messages]
        if rank == 0:
            for worker_arguments, _ in by_worker:
                self.metrics.update(worker_arguments)
        return not any(worker_stopped for _, worker_stopped in by_worker)


def evaluation_cut(dataset: Any, micro: int) -> list[Positions]:
    """Return the sample positions of each evaluation micro-batch. They do not depend on the number of workers."""
    positions = range(len(dataset))
    if not isinstance(micro, Tokens):
        return [positions[start : start + micro] for start in positions[::micro]]
    if not TokenIndex.possible(dataset):
        raise InputError("`micro` is in tokens, so the validation data needs `lengths` too.")
    groups = group_by_length(TokenIndex(dataset, SampleOrder(dataset, 0, False)).lengths(positions), micro)
    return [tuple(group.tolist()) for group in groups]


def evaluation_batches(parts: Sequence[Rows], device: torch.device) -> list[Sequence[Tensor]]:
    """Return the arguments for each call of a `whole_batch` function. Rows for very many samples are split evenly."""
    joined = join_rows(parts, device)
    samples = sum(len(part.positions) for part in parts)
    if not all(part.are_per_sample for part in parts):
        return [joined]
    sizes = even_sizes(samples, -(-samples // _LARGEST_WHOLE_BATCH))
    return list(zip(*(tensor.split(sizes) for tensor in joined), strict=True))


def add_result(stats: StepStats, result: Any, device: Device, reserved: Collection[str] = ()) -> None:
    """Add the result of one call of the loss to `stats`."""
    total, count, metrics = unpack(result)
    sums, counts = read_metrics(metrics, reserved)
    sums = {"loss": total, **sums}
    numbers = iter(device.read([read_count(count, leave_on_device=True), *sums.values(), *counts.values()]))
    host_count = next(numbers)
    host_sums = {name: next(numbers) for name in sums}
    host_counts = {name: next(numbers) for name in counts}
    stats.add_micro_batch(host_count, 0.0, host_sums, host_counts)


def counts_tokens(stats: StepStats, batches: Batches, samples: int, span: range) -> bool:
    """Return whether the loss counts tokens, rather than samples or weights.

    A whole count that differs from `samples` is taken for tokens if each sample holds several integers, or if the batch
    has no tensors. `span` is the micro-batch that is inspected for this.
    """
    if getattr(batches.dataset, "tokens_per_sample", None):
        return True
    if stats.fraction or stats.count == samples:
        return False
    tensors = [leaf for leaf in tree_leaves(_mapping_to_dict(batches[span])) if isinstance(leaf, Tensor)]
    return not tensors or any(leaf.dtype in (torch.int32, torch.int64) and leaf.numel() > len(span) for leaf in tensors)


def _mapping_to_dict(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def validation_metrics(stats: StepStats, perplexity: bool) -> dict[str, float]:
    """Return the means in `stats` with the prefix `val_`. `perplexity` adds the exponential of the loss."""
    means = {"loss": math.nan, "accuracy": math.nan} | stats.means()
    if perplexity:
        means.setdefault("perplexity", math.exp(means["loss"]) if means["loss"] < 700 else math.inf)
    return {f"val_{name}": value for name, value in means.items()}
