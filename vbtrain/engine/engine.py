"""The training step. From `steps` down to `_apply_update`, this file reads in the order in which a step runs."""

import logging
import math
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import Dataset

from vbtrain.backends import AllReduce, Backend
from vbtrain.checkpoint.manifest import displaced, newest_whole, read_whole
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats, from_fixed
from vbtrain.data.batches import Collate
from vbtrain.data.plan import Source
from vbtrain.data.sources import Sources, describe_dataset
from vbtrain.devices.base import Number
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.options import EngineOptions
from vbtrain.engine.setup import build_state, read_batches
from vbtrain.engine.step import ROW_FIELDS, Attempt, Report, Step
from vbtrain.errors import InputError, TrainingError, UsageError
from vbtrain.schedule.adaptive import Adaptive, Timed
from vbtrain.schedule.noise import estimate
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.plan import count_micro_batches
from vbtrain.schedule.trace import Trace

log = logging.getLogger(__name__)

_MOST_TRIES = 50


class Engine:
    """Trains `model` with `optimizer` on the batch sizes of `trace`, on however many workers there are.

    >>> engine = Engine(model, optimizer, trace="ramp.csv", micro=32, rule="root")
    >>> for step in engine.steps(dataset):
    ...     for inputs, targets in step:
    ...         engine.backward(cross_entropy(model(inputs), targets, reduction="sum"), count=len(targets))
    ...     report = engine.update()

    `options` are the fields of `EngineOptions`, and mean what the config keys of the same names do. Move the model to
    its device first, as its parameters become views of one buffer. What docs/library.md lists is public; `state`
    holds the engine's parts for the Trainer, and may change with any release.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        trace: str | os.PathLike[str] | int | Sequence[int] | Adaptive | Timed | Trace,
        *,
        scheduler: LRScheduler | None = None,
        backend: Backend | None = None,
        group: ProcessGroup | WorkerGroup | None = None,
        **options: Any,
    ) -> None:
        self.model, self.options, self._backend = model, EngineOptions(**options), backend or AllReduce()
        batches = read_batches(trace, self.options.trace_end or "stop")
        self.state = build_state(model, optimizer, batches, self.options, self._backend, group)
        self.progress, self.scheduler = self.state.progress, scheduler
        self.largest_micro_batch: int | None = None  # below `micro`, once this worker has run out of memory
        self.last_stats = StepStats()  # of the last try at a step
        self._autocast = low_precision_dtype(self.options.precision)
        self._sources = Sources(self.progress, self.state.group, self.options.seed, self._count_micro_batches)
        self._attempt: Attempt | None = None
        self._failed_tries = 0

    def steps(
        self,
        data: Dataset[Any] | Iterable[Any],
        *,
        shuffle: bool | None = None,
        epoch_end: str = "carry",
        collate: Collate | None = None,
        loaders: int = 0,
        shared: bool = False,
    ) -> Generator[Step, None, None]:
        """Yield steps from where the run stands. One that did not commit is yielded again.

        A data set with a length is shuffled unless told otherwise. Any other iterable of samples is a stream: this
        worker's own, or with `shared` the same on all workers.
        """
        self._require_between_steps("steps")
        state, progress, info = self.state, self.progress, describe_dataset(data, epoch_end)
        progress.bind(info)
        own_streams = info.size is None and not shared
        requirements = replace(state.requirements, token_counts=progress.lengths.in_tokens, own_streams=own_streams)
        self._backend.check(requirements, self.workers)
        noise_cut = self._count_micro_batches if requirements.noise else None
        for warning in progress.config.warnings(progress.lengths, noise_cut):
            log.warning(warning)
        state.fingerprint.add(**{"data size": info.size, "shuffle": shuffle is not False, "epoch_end": epoch_end})
        state.membership.join(state)
        return self._steps(self._sources.open(data, shuffle, collate, loaders, shared))

    def _steps(self, source: Source) -> Generator[Step, None, None]:
        """1. Learn who takes part, and plan this worker's share of the next batch."""
        state, progress = self.state, self.progress
        state.stopwatch.restart()
        try:
            while not progress.finished:
                state.stopwatch.lap(None)
                assignment = state.membership.assign()
                if progress.finished:  # a swarm has brought this peer to the end
                    break
                assignment = state.strategy.begin_step(progress.step, assignment)
                state.stopwatch.lap("sync")
                batch_size = progress.next_batch(sum(assignment.speeds), self.options.micro * assignment.size)
                if (plan := source.plan(batch_size, assignment)) is None:
                    return
                state.params.begin_step(plan.micro_batches)
                self._attempt = attempt = Attempt(source, plan, plan.split(self.largest_micro_batch))
                attempt.batches = self._micro_batches(attempt)
                sizes = [len(positions) for _, positions in attempt.micro_batches]
                yield Step(progress.step + 1, attempt.batch_size, sizes, attempt.batches)
                if self._attempt:
                    raise UsageError("Call engine.update() once in every step, also when it had no micro-batch.")
            if progress.config.own_clock and progress.config.stop and progress.completion < 1:
                log.warning(progress.config.short_trace_warning())
        finally:
            if self._attempt and not self._attempt.reduced:  # the loop was left between two updates
                self.abandon()
                self._attempt = None
            source.close()

    def _micro_batches(self, attempt: Attempt) -> Generator[Any, None, None]:
        """2. Hand each micro-batch to the user's forward pass, seeded by its place and never by the worker."""
        state = self.state
        for key, positions in attempt.micro_batches:
            batch = state.device.move(attempt.source.fetch(positions))
            state.device.seed(derive_seed("model", self.options.seed, self.step, *key))
            state.stopwatch.lap("data")
            attempt.begun += 1
            try:
                with ExitStack() as attempt.forward:
                    attempt.forward.enter_context(state.device.autocast(self._autocast))
                    attempt.forward.enter_context(state.params.forward_pass())
                    yield batch
            finally:
                attempt.forward = None
            attempt.stats.samples += len(positions)
            state.params.end_micro_batch(len(positions))
            state.membership.heartbeat()
            state.stopwatch.lap("compute")

    def backward(
        self,
        loss: Tensor,
        count: int | Tensor,
        *,
        gradient: Tensor | None = None,
        metrics: Mapping[str, float | Tensor] | None = None,
        zero_if_empty: bool = False,
    ) -> None:
        """Back-propagate the SUM of `count` losses; or, with `gradient`, that sum's gradient at the tensor `loss`.

        `metrics` are further sums, which the report holds divided by the step's count. `zero_if_empty` promises a
        gradient of zero where the count is 0, so that a count on a GPU need not be read before the backward pass.
        """
        # 3. Add this micro-batch's gradient to the worker's sums.
        attempt, metrics = self._attempt, metrics or {}
        if attempt is None or attempt.forward is None:
            raise UsageError("Call engine.backward() inside `for batch in step`, once for each micro-batch.")
        if not isinstance(loss, Tensor) or (gradient is None and loss.numel() != 1):
            raise UsageError("The loss must be a tensor with one value: the SUM over the micro-batch.")
        if reserved := metrics.keys() & ROW_FIELDS:
            raise UsageError(f"'{min(reserved)}' is already a field of the metrics. Give yours another name.")
        unread = zero_if_empty and isinstance(count, Tensor) and not count.is_cpu
        counted: Number = count if unread else float(count)
        if isinstance(counted, float) and not (counted >= 0 and counted.is_integer()):
            raise UsageError(f"The count says how many losses were summed, so it cannot be {counted}.")
        attempt.forward.close()
        attempt.backward_calls += 1
        if not unread and counted == 0:
            return  # a mean over nothing is NaN, and must not reach the sums
        sums = {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        if gradient is None:
            sums["loss"] = loss.detach()
        if (scale := self._loss_scale(attempt)) != 1:
            loss, gradient = (loss.float() * scale, None) if gradient is None else (loss, gradient * scale)
        square_norm = self.state.params.backward(loss, gradient, last=attempt.begun == len(attempt.micro_batches))
        attempt.record(counted, square_norm, sums)

    def reduce(self) -> bool:
        """Optional: put the averaged gradients in each `.grad`, to read or edit. All workers must do the same.

        False means that there are none, as the step will be skipped or redone. Call `update` either way.
        """
        return self._reduce(expose=True).usable

    @torch.no_grad()
    def _reduce(self, expose: bool) -> Attempt:
        """4. Sum the gradients and statistics over the workers, and divide once."""
        state, params, attempt = self.state, self.state.params, self._current_attempt()
        if attempt.reduced:
            return attempt
        if not attempt.stats.redo:
            attempt.require_complete()
        params.end_backward(attempt.stats)
        attempt.read_records(state.device)
        state.stopwatch.lap("compute")
        attempt.stats.busy, attempt.stats.overhead = state.stopwatch.split()
        attempt.stats = stats = state.strategy.reduce(attempt.stats)
        attempt.reduced = True
        state.stopwatch.lap("sync")
        stats.redo = not params.accept(stats)
        weight = None if stats.redo else state.strategy.gradient_weight(stats, attempt.batch_size)
        if weight is None:
            return attempt
        attempt.usable = params.average(stats, 1 / (max(stats.count, 1) * self._loss_scale(attempt)) * weight, expose)
        # Exact sums have been checked for NaN already, so they need a norm only for its own sake.
        if attempt.usable and (not self.options.exact or state.requirements.noise or self.options.clip_norm):
            attempt.square_norm = params.square_norm()
            attempt.usable = math.isfinite(attempt.square_norm)
        stats.not_finite = not attempt.usable
        if expose and attempt.usable:
            params.expose_gradients(stats.used)
            attempt.exposed = True
        return attempt

    def update(self, *, wait: bool = True) -> Report:
        """End the step. Every worker calls this, whether or not it had a micro-batch.

        Without `wait`, other shards' weights may arrive during the next forward pass, and nothing else may read them.
        """
        # 5. Commit the step, or leave everything as it was for another try.
        state, progress, attempt = self.state, self.progress, self._reduce(expose=False)
        self._attempt, self.last_stats = None, attempt.stats
        stats, plan = attempt.stats, attempt.plan
        report = Report(kind="train", step=progress.step + 1, batch_size=attempt.batch_size)
        report.update(samples=progress.samples, loss=math.nan, lr=math.nan)
        if stats.redo:
            report.committed, self._failed_tries = False, self._failed_tries + 1
            if self._failed_tries == _MOST_TRIES:
                raise TrainingError(f"Step {progress.step + 1} did not commit in {_MOST_TRIES} tries.")
        else:
            report.update(self._apply_update(attempt), **stats.means())
            state.stopwatch.lap("update")
            state.params.all_gather()
            outcome = state.strategy.end_step(stats, attempt.usable)
            progress.advance(plan.span, plan.micro_batches, outcome.count, outcome.updated)
            progress.pace.observe(stats.busy / attempt.batch_size, stats.overhead)
            attempt.source.commit()
            if outcome.updated and (scheduler := state.scheduler):
                scheduler.step(*[report["loss"]] if isinstance(scheduler, ReduceLROnPlateau) else [])
            self._failed_tries, report["samples"] = 0, progress.samples
            report.update({"tokens": progress.tokens} if progress.counts_tokens else {})
            report.update({} if attempt.usable else {"skipped": True})
        if wait:
            state.params.wait()
        state.stopwatch.lap("sync")
        report.update(state.membership.report(), seconds=round(state.stopwatch.seconds, 6))
        return report

    @torch.no_grad()
    def _apply_update(self, attempt: Attempt) -> dict[str, Any]:
        """6. Measure the noise, clip, and step the optimizer at the rule's rate. Returns fields for the report."""
        state, params, progress = self.state, self.state.params, self.progress
        stats, batch_size, clip_norm = attempt.stats, attempt.batch_size, self.options.clip_norm
        if attempt.usable and state.requirements.noise and stats.micro_batches > 1:
            squares = from_fixed(stats.squares) / self._loss_scale(attempt) ** 2
            variance, signal = estimate(squares, attempt.square_norm, stats.count, stats.micro_batches)
            progress.observe_noise(variance, signal, batch_size, stats.count)
        scaling = progress.scaling(batch_size, stats.count)
        fields: dict[str, Any] = {"lr": state.optimizer.lr * scaling.effective_rate}
        if self.options.rule == "adascale":
            fields["gain"] = progress.gain(batch_size, stats.count)
        if state.requirements.noise:
            fields["noise_scale"] = progress.noise_scale
        if attempt.usable:
            used, factor = params.take_back_gradients() if attempt.exposed else stats.used, scaling.gradient
            if clip_norm:
                fields["grad_norm"] = math.sqrt(params.square_norm() if attempt.exposed else attempt.square_norm)
                factor *= min(1.0, clip_norm / (fields["grad_norm"] + 1e-6))
            params.scale_gradients(factor)
            state.optimizer.step(used, scaling)
            params.publish(used, stats.samples)
        if state.loss_scale:
            fields["loss_scale"] = state.loss_scale.value
            if stats.count:
                state.loss_scale.update(attempt.usable)
        return fields

    def abandon(self) -> None:
        """Give up this try at the step. `update` must still be called, and then no worker commits it."""
        attempt = self._current_attempt()
        attempt.batches.close()
        self.state.params.abandon()
        attempt.stats.redo = True

    def vote(self, votes: Mapping[str, int]) -> None:
        """Send requests to the other workers with this step's statistics, at no cost of their own."""
        self._current_attempt().stats.votes |= votes

    def _current_attempt(self) -> Attempt:
        if self._attempt is None:
            raise UsageError("There is no step to end. Call engine.update() once inside `for step in engine.steps()`.")
        return self._attempt

    def _loss_scale(self, attempt: Attempt) -> float:
        return self.state.loss_scale.factor(attempt.batch_size) if self.state.loss_scale else 1.0

    def _count_micro_batches(self, batch: int, workers: int | None = None) -> int:
        exact, noise = self.options.exact, self.state.requirements.noise
        return count_micro_batches(batch, self.options.micro, workers or self.workers, exact=exact, noise=noise)

    def _require_between_steps(self, action: str) -> None:
        if self._attempt:
            raise UsageError(f"Call engine.{action}() between steps, after engine.update().")

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.progress.step

    @property
    def rank(self) -> int:
        """This worker's number among those launched together."""
        return self.state.group.rank

    @property
    def workers(self) -> int:
        return self.state.group.size

    @property
    def scheduler(self) -> LRScheduler | None:
        """Advances once an update and is saved with the rest. Set it here if sizing it needs `count_steps`."""
        return self.state.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: LRScheduler | None) -> None:
        self.state.scheduler = scheduler

    def count_steps(self, data: Dataset[Any] | Iterable[Any] | None = None, *, epoch_end: str = "carry") -> int:
        """How many steps the whole run has. `data` is needed where `stop` is in epochs."""
        steps = self.progress.config.lengths(describe_dataset(data, epoch_end)).steps
        if steps is None:
            raise InputError("The number of steps is not known beforehand. Give `stop` in steps, or a trace that ends.")
        return steps

    def consensus(self) -> AbstractContextManager[dict[str, float]]:
        """Within this block, on all workers, the model is the one to evaluate: under gossip, the replicas' mean."""
        self.state.params.wait()
        return self.state.strategy.consensus()

    def save(self, path: str | os.PathLike[str], *, wait: bool = True) -> None:
        """Write a checkpoint folder, on all workers. Without `wait`, return once the state is copied."""
        self._require_between_steps("save")
        self.state.save(Path(path), run={})
        if wait:
            self.state.writer.wait()
            self.state.group.barrier()

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, or a run folder's newest, whatever workers and shards wrote it."""
        self._require_between_steps("load")
        folder = Path(path)
        if not folder.exists() and displaced(folder).exists():  # a kill came while it was being replaced
            folder = displaced(folder)
        self.state.load(newest_whole(folder / "checkpoints") or read_whole(folder), hyperparameters=True)

    def close(self) -> None:
        """Finish any save and leave the other workers. The model keeps its weights."""
        self.state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
