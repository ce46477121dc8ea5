"""The preflight, which finds before the first step what would otherwise fail late or in silence.

`vbtrain run`, `--dry-run` and `Trainer.fit` all call `preflight`.
"""

import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vbtrain.comm.stats import StepStats
from vbtrain.data.sources import describe_dataset
from vbtrain.devices.base import is_out_of_memory
from vbtrain.engine.batch_norm import check_one_pass
from vbtrain.engine.step import row_fields
from vbtrain.errors import Abandoned, InputError, OptionError, UsageError
from vbtrain.requirements import Requirements
from vbtrain.schedule.adaptive import Adaptive, PerWorker
from vbtrain.schedule.order import Positions
from vbtrain.sizes import Tokens
from vbtrain.tasks.losses import is_built_in
from vbtrain.trainer.callback import Callback, overrides
from vbtrain.trainer.callbacks.early_stop import EarlyStop
from vbtrain.trainer.callbacks.ema import EMA, PREFIX
from vbtrain.trainer.evaluator import add_result, counts_tokens, evaluation_cut, validation_metrics
from vbtrain.trainer.metrics import Metrics
from vbtrain.trainer.options import TrainerOptions, check_metric
from vbtrain.trainer.perplexity import is_cross_entropy
from vbtrain.trainer.preflight.cutting import examine_cutting
from vbtrain.trainer.preflight.findings import Findings
from vbtrain.trainer.preflight.planned import PlannedRun
from vbtrain.trainer.preflight.saving import check_tensors_can_be_saved
from vbtrain.trainer.summary import model_tensors

_GOSSIP_METRICS = ("consensus_distance", "neighbour_gap")  # gossip adds these to an evaluation
_STEPS_AHEAD = 100_000  # how many steps are searched for an epoch's short last batch
_WEIGHTED_ACCURACY = (
    "The loss counts weights and not samples, and its metric `accuracy` is divided by that count too. "
    'Give the metric a count of its own, as in {"accuracy": (correct, len(targets))}.'
)


def preflight(run: PlannedRun, call_loss: bool = True) -> Findings:
    """Raise InputError or UsageError if the run cannot train as it should, and otherwise return what was found.

    Without `call_loss`, the checks that run the model are left out.
    """
    trials = run.trials
    check_options(run.options, run.requirements, run.val)
    _check_backend(run)
    check_one_pass(trials.options, run.schedule, run.lengths, run.backend.strategy, run.workers)
    check_tensors_can_be_saved(model_tensors(trials.model))
    if not call_loss:
        return Findings()
    check_single_samples(run)
    found = []
    if trials.examples is not None:
        if trials.options.exact and torch.are_deterministic_algorithms_enabled() and not trials.sharded:
            trials.forward_and_backward(min(2, trials.options.micro))
        found = _check_loss_result(run)
    if run.val is not None:
        _check_validation(run)
    return replace(examine_cutting(run), warnings=found)


def check_options(options: TrainerOptions, requirements: Requirements, val: Any) -> None:
    """Refuse the Trainer's options that do not fit the engine or the validation data."""
    if options.graphs and requirements.model_shards != 1:
        raise OptionError(
            "graphs",
            "a sharded model's passes have collectives, which are not captured in CUDA graphs. Turn `graphs` off.",
        )
    if options.graphs and requirements.whole_batch_norm:
        raise OptionError(
            "graphs", "`batch_norm: batch` has collectives, which are not captured in CUDA graphs. Turn `graphs` off."
        )
    if options.compile and requirements.xla:
        raise OptionError("compile", "XLA compiles every step itself. Remove this.")
    if options.metrics and val is None:
        raise OptionError("metrics", "there is no validation data to compute them on. Remove this key.")
    if options.checkpoint.best and val is None:
        raise OptionError("checkpoint.best", "there is no validation data to judge by. Remove this key.")
    if val is not None and not describe_dataset(val, "carry", split="validation").size:
        raise InputError("The validation set needs `__len__` and `__getitem__`, so that each sample counts once.")


def _check_backend(run: PlannedRun) -> None:
    """Check the requirements that are known only once the data is."""
    intervals_in_tokens = "tokens" in (run.options.eval.every.unit, *run.options.checkpoint.units())
    tokens_known = run.schedule.in_tokens or run.data_info.tokens_per_sample
    token_counts = run.lengths.needs_token_counts or (intervals_in_tokens and not tokens_known)
    own_streams = run.data_info.size is None and not run.options.shared
    run.backend.check(replace(run.requirements, token_counts=token_counts, own_streams=own_streams), run.workers)


def check_single_samples(run: PlannedRun) -> None:
    """Refuse a micro-batch of one sample, if that leaves a BatchNorm with one value for each channel."""
    trials = run.trials
    norms = [module for module in trials.model.modules() if isinstance(module, _BatchNorm) and module.training]
    in_tokens = run.schedule.in_tokens or isinstance(trials.options.micro, Tokens)
    if not norms or in_tokens or trials.examples is None or trials.sharded:
        return
    is_summed = run.requirements.whole_batch_norm and run.backend.strategy.reduces_gradients
    causes = (
        (where, fix)
        for size, where, fix in _small_batches(run)
        if size == 1 or (not is_summed and 1 in run.cut(size, run.workers))
    )
    where, fix = next(causes, ("", ""))

    def refuse(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].dim() > 1 and inputs[0].numel() == inputs[0].shape[1]:
            raise InputError(
                f"{where} puts a single sample in a forward pass, which this model's BatchNorm cannot take. "
                f"Use {fix}, or another normalisation."
            )

    if where:
        with ExitStack() as hooks, trials.isolated():
            for module in norms:
                hooks.enter_context(module.register_forward_pre_hook(refuse))
            trials.try_loss(trials.first_batch(1))


def _small_batches(run: PlannedRun) -> Iterator[tuple[int, str, str]]:
    """Yield the run's smallest batch sizes, each with a description and with what to use in its place."""
    fix = "batches of at least 2 with a `micro` of at least 3"
    source = run.schedule.batches
    trace = run.schedule.trace
    if trace is None:
        smallest = source.size if isinstance(source, PerWorker) else source.min if isinstance(source, Adaptive) else 2
        yield from ((size, f"A batch of {size}", fix) for size in (smallest, smallest + 1))
        return
    sizes, rows = np.unique(trace.sizes[: run.lengths.steps], return_index=True)
    for size, row in itertools.islice(zip(sizes.tolist(), rows.tolist(), strict=True), 100):
        yield size, f"{trace.locate(row)}: a batch of {size}", fix
    if run.data_info.keep and run.lengths.timeline and run.lengths.steps:
        steps = range(run.steps_done, min(run.lengths.steps, run.steps_done + _STEPS_AHEAD))
        first_steps = {run.lengths.timeline.size(step) or 0: step for step in reversed(steps)}
        for size, step in sorted(first_steps.items()):
            where = f"With `epoch_end: keep`, step {step + 1} has a batch of {size} and"
            yield size, where, "`drop`, `carry` or another batch size"


def _evaluate(run: PlannedRun, dataset: Any, micro_batches: Collection[Positions]) -> StepStats:
    """Return the loss's results on these micro-batches, after checking their form."""
    trials = run.trials
    stats = StepStats()
    with trials.isolated(), trials.autocast():
        for positions in micro_batches:
            result = trials.call_loss(dataset, positions)
            add_result(stats, result, trials.device, row_fields(trials.options, run.requirements))
    return stats


def _check_loss_result(run: PlannedRun) -> list[str]:
    """Check the form of what the user's loss returns, and return warnings about it."""
    trials = run.trials
    if is_built_in(trials.loss):
        return []
    positions = range(min(4, max(2, trials.options.micro)))
    try:
        stats = _evaluate(run, trials.examples, [positions])
    except UsageError:
        raise
    except InputError:  # the result has another form, which it may have only in evaluation mode
        if not trials.sharded:
            trials.forward_and_backward(min(2, trials.options.micro))
        return []
    except Exception:  # it may need gradients or training mode, and a real error recurs in the first step
        return []
    if "accuracy" not in stats.sums.keys() - stats.counts.keys() or stats.total_count == len(positions):
        return []
    with trials.isolated():
        counts_weights = not counts_tokens(stats, trials.batches(trials.examples), len(positions), positions)
    return [_WEIGHTED_ACCURACY] if counts_weights else []


def _check_validation(run: PlannedRun) -> None:
    """Evaluate the first and the last micro-batch, and check that the metrics which the run watches exist."""
    micro_batches = evaluation_cut(run.val, run.trials.options.evaluation_micro)
    ends = {micro_batches[0], micro_batches[-1]}
    try:
        stats = _evaluate(run, run.val, ends)
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_memory(error) or isinstance(error, Abandoned)):
            raise
        stats = None
    if stats is None:  # the first step will find out how large a micro-batch may be
        stats = _evaluate(run, run.val, [positions[:1] for positions in ends])
    torchmetrics = _torchmetrics_names(run, micro_batches[0][:2])
    is_watched = run.options.checkpoint.best or any(isinstance(each, EarlyStop) for each in run.callbacks)
    if is_watched and torchmetrics is not None:
        perplexity = is_cross_entropy(run.trials, run.val, micro_batches[0][:2])
        names = set(validation_metrics(stats, perplexity))
        if "accuracy" not in stats.sums:  # every row has the field, but it would always be null
            names.remove("val_accuracy")
        names |= {*_GOSSIP_METRICS, *torchmetrics}
        _check_watched_metrics(names, run.options.checkpoint.best, run.callbacks)


def _torchmetrics_names(run: PlannedRun, positions: Positions) -> set[str] | None:
    """Return the names of the torchmetrics' values, or None if they cannot be computed from so few samples."""
    trials = run.trials
    metrics = Metrics(run.options.metrics or {})
    if not metrics:
        return set()
    with trials.isolated(), trials.autocast():
        batch = trials.device.move(trials.batches(run.val)[positions])
        with metrics.watching(trials.model, batch) as arguments:
            trials.loss(trials.model, batch)
    metrics.update(arguments)
    with suppress(ValueError, RuntimeError), warnings.catch_warnings(action="ignore"):
        return set(metrics.compute())
    return None


def _check_watched_metrics(names: set[str], best: str | None, callbacks: Sequence[Callback]) -> None:
    """Refuse a best checkpoint or an early stop by a metric that is not among `names`."""
    if any(overrides(each, "on_eval_end") and not isinstance(each, EMA) for each in callbacks):
        return  # the user's callback may add any metric
    if any(isinstance(each, EMA) for each in callbacks):
        names = names | {PREFIX + name.removeprefix("val_") for name in names}
    watched = [("callbacks", each.metric) for each in callbacks if isinstance(each, EarlyStop)]
    for key, metric in [("checkpoint.best", best), *watched]:
        if metric:
            check_metric(key, metric, names)
