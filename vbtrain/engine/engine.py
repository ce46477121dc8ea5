"""The training step. From `steps` down to `update`, this file reads in the order in which a step runs."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from vbtrain.comm.stats import Retry, StepStats
from vbtrain.data.batches import Collate
from vbtrain.data.plan import Source
from vbtrain.engine.base import EngineBase
from vbtrain.engine.losses import (
    MEAN_FOR_SUM,
    OTHER_TOKENS,
    TWO_CALLS,
    counts_other_tokens,
    is_mean,
    read_count,
    read_metrics,
)
from vbtrain.engine.step import Attempt, Report, Step
from vbtrain.engine.update import apply_update
from vbtrain.errors import TrainingError, UsageError
from vbtrain.replica import LossRecord, ReplicaStep
from vbtrain.schedule.order import Positions, derive_seed

_MOST_TRIES = 50
_LONG_SAMPLE = "A sample has more tokens than the batch. Its step takes it whole, at the rate for its size."
_MANY_REDONE = (
    "More than a tenth of the steps are being done twice. Exact mode does that when a gradient jumps a thousandfold "
    "from step to step, as it does once the loss is nearly 0. The summary counts them."
)


class Engine(EngineBase):
    """Trains `model` with `optimizer` on the batch sizes of `trace`, on however many workers there are.

    >>> engine = Engine(model, optimizer, trace="ramp.csv", micro=32, rule="root")
    >>> for step in engine.steps(dataset):
    ...     for inputs, targets in step:
    ...         engine.backward(cross_entropy(model(inputs), targets, reduction="sum"), count=len(targets))
    ...     report = engine.update()

    `optimizer` may be a list, and `rule` and `scheduler` too. `options` are the fields of `EngineOptions`, and
    mean what the config keys of the same names do. Move the model to its device first, as its parameters become views
    of one buffer. What docs/library.md lists is public; `state` holds the engine's parts for the Trainer, and may
    change with any release.
    """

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
        self._bind(data, shuffle, epoch_end, shared)
        return self._steps(self._sources.open(data, shuffle, collate, loaders, shared))

    def _steps(self, source: Source) -> Generator[Step, None, None]:
        progress = self.progress
        self.state.stopwatch.restart()
        try:
            while not progress.finished and (attempt := self._plan(source)):
                self._attempt = attempt
                sizes = [len(positions) for _, positions in attempt.micro_batches]
                yield Step(progress.step + 1, len(attempt.plan.span), sizes, attempt.batches)
                if self._attempt:
                    raise UsageError("Call engine.update() once in every step, also when it had no micro-batch.")
            self.state.strategy.after_step(last=True)
            if (
                progress.finished
                and progress.config.uses_adascale_clock
                and progress.config.stop
                and progress.completion < 1
            ):
                self.warn(progress.config.short_trace_warning())
        finally:
            if self._attempt and not self._attempt.is_reduced:  # the user has left the loop in the middle of a step
                self.abandon()
                self._attempt = None
            source.close()

    def _plan(self, source: Source) -> Attempt | None:
        """1. Learn who takes part, and plan this worker's share of the next batch. Returns None if there is none."""
        state = self.state
        progress = self.progress
        state.stopwatch.lap(None)
        place = state.membership.assign()
        if progress.finished:  # a swarm has brought this peer to the end
            return None
        if progress.set_workers(place.size) and progress.step:
            state.log_new_batch_size()
        assignment = state.strategy.begin_step(progress.step, place)
        state.stopwatch.lap("sync")

        batch_size = progress.next_batch(sum(assignment.speeds), self._samples_in_micro() * assignment.size)
        plan = source.plan(batch_size, assignment)
        if plan is None:  # the stream has ended
            return None
        if plan.tokens and plan.size > batch_size:
            self.warn(_LONG_SAMPLE)
        attempt = Attempt(source, place, plan, plan.split(self.largest_micro_batch), state.replicas_for(plan))
        attempt.add_fillers(state.weights.rounds(len(attempt.micro_batches)))
        attempt.batches = self._micro_batches(attempt)
        return attempt

    def _micro_batches(self, attempt: Attempt) -> Generator[Any, None, None]:
        """2. Hand each micro-batch to the user's forward pass.

        The step begins only here, since the user's loop may change the model between `for step` and `for batch`.
        """
        attempt.replicas.begin()
        if self.state.trained.outdated:
            self._update_layout(attempt)
        if attempt.is_reduced:  # the workers could not go on with this try
            return
        for replica, (key, positions) in attempt.replicas.assign(attempt.micro_batches):
            yield from self._forward(attempt, replica, key, positions)

    def _forward(
        self, attempt: Attempt, replica: ReplicaStep, key: tuple[int, ...], positions: Positions
    ) -> Iterator[Any]:
        """Yield one micro-batch. Its random seed depends on its place in the batch, and never on the worker."""
        state = self.state
        batch = state.device.move(attempt.source.fetch(positions))
        state.device.seed(derive_seed("model", self.options.seed, self.step, *key))
        state.stopwatch.lap("data")
        attempt.micro_batches_begun += 1
        attempt.replica = replica
        attempt.counts = []
        try:
            with ExitStack() as contexts:
                attempt.forward_contexts = contexts
                contexts.enter_context(state.device.autocast(self._autocast))
                contexts.enter_context(replica.weights.forward_pass())
                yield batch
        finally:
            attempt.forward_contexts = None
        samples = 0 if attempt.in_filler else len(positions)
        replica.stats.samples += samples
        replica.weights.end_micro_batch(key, samples)
        state.membership.heartbeat()
        state.stopwatch.lap("compute")

    def _update_layout(self, attempt: Attempt) -> None:
        """Tell all workers that the trained parameters have changed, in an empty try that the user does not see."""
        state = self.state
        step = self.step
        attempt.stats.retry(Retry.LAYOUT)
        self._reduce(expose=False)
        if state.membership.assign() == attempt.assignment and self.step == step and not state.trained.outdated:
            state.strategy.begin_step(step, attempt.assignment)
            attempt.replicas = state.replicas_for(attempt.plan)
            attempt.is_reduced = False

    def backward(
        self,
        loss: Tensor,
        count: float | Tensor,
        *,
        gradient: Tensor | None = None,
        metrics: Mapping[str, Any] | None = None,
        zero_if_empty: bool = False,
    ) -> None:
        """Back-propagate the SUM of `count` losses; or, with `gradient`, that sum's gradient at the tensor `loss`.

        `metrics` are further sums, which the report holds divided by the step's count, or as `(sum, count)` by their
        own. `zero_if_empty` promises a gradient of zero where the count is 0, so that a count on a GPU need not be
        read before the backward pass.
        """
        # 3. Add this micro-batch's gradient to the worker's sums.
        attempt = self._attempt
        if attempt is None or attempt.replica is None or attempt.forward_contexts is None:
            raise UsageError("Call engine.backward() inside `for batch in step`, once for each micro-batch.")
        if not isinstance(loss, Tensor) or (gradient is None and loss.numel() != 1):
            raise UsageError("The loss must be a tensor with one value: the SUM over the micro-batch.")
        counted = read_count(count, zero_if_empty)
        sums, counts = read_metrics(metrics or {}, self.row_fields)
        replica = attempt.replica
        attempt.forward_contexts.close()
        attempt.backward_calls += 1

        if attempt.in_filler or (isinstance(counted, float) and counted == 0):  # a mean over nothing would be NaN
            replica.weights.skip_backward(loss, gradient)
            if not attempt.in_filler:
                replica.records.append(LossRecord(counted, 0.0, sums, counts))
            return
        if isinstance(counted, float):
            self._check_loss(attempt, loss, counted)
        scale = self._loss_scale(attempt)
        if gradient is None:
            sums["loss"] = loss.detach()
            loss = loss if scale == 1 else loss.float() * scale
        elif scale != 1:
            gradient = gradient * scale
        is_last = attempt.micro_batches_begun == len(attempt.micro_batches)
        square_norm = replica.weights.backward(loss, gradient, last=is_last)
        replica.records.append(LossRecord(counted, square_norm, sums, counts))

    def _check_loss(self, attempt: Attempt, loss: Tensor, count: float) -> None:
        attempt.counts.append(count)
        _, positions = attempt.micro_batches[attempt.micro_batches_begun - 1]
        if len(attempt.counts) > 1 and sum(attempt.counts) > len(positions):
            self.warn(TWO_CALLS)
        if count > 1 and loss.dim() == 0 and is_mean(loss):
            self.warn(MEAN_FOR_SUM)

    def reduce(self) -> bool:
        """Put the averaged gradients in each `.grad`, to read or edit. It is optional, but all workers must agree.

        Returns False if there are none, since the step will be skipped or retried. Call `update` either way.
        """
        if not self._current_attempt().replicas.has_common_gradient:
            raise UsageError("Replicas that step on their own have no common gradient. Use `clip_norm`, not reduce().")
        return self._reduce(expose=True).replicas.has_update

    @torch.no_grad()
    def _reduce(self, expose: bool) -> Attempt:
        """4. Sum the statistics and then the gradients over the workers, and divide once."""
        state = self.state
        attempt = self._current_attempt()
        if attempt.is_reduced:
            return attempt
        if not attempt.stats.redo:
            attempt.require_complete()
        attempt.replicas.end_backward()
        state.trained.report_unfrozen(attempt.stats)
        attempt.stats.tokens = attempt.plan.tokens[1] if attempt.plan.tokens else 0
        state.stopwatch.lap("compute")
        attempt.stats.busy, attempt.stats.overhead = state.stopwatch.split()

        attempt.replicas.reduce()
        attempt.is_reduced = True
        state.stopwatch.lap("sync")
        state.trained.apply_findings(attempt.stats)
        if not attempt.stats.redo:
            attempt.replicas.average(attempt.batch_size, self._loss_scale(attempt), expose)
        return attempt

    def update(self, *, wait: bool = True) -> Report:
        """End the step. Every worker calls this, whether or not it had a micro-batch.

        Without `wait`, other shards' weights may arrive during the next forward pass, and nothing else may read them.
        """
        state = self.state
        attempt = self._reduce(expose=False)
        self._attempt = None
        self.last_stats = attempt.stats
        report = Report(kind="train", step=self.step + 1, batch_size=len(attempt.plan.span))
        if attempt.plan.tokens:
            report["batch_tokens"] = attempt.plan.size
        report.update(samples=self.progress.samples, loss=math.nan, lr=math.nan)
        # 5. Commit the step, or leave everything as it was for another try.
        if attempt.stats.redo:
            report.committed = False
            self._count_retry(attempt.stats)
        else:
            self._failed_tries = 0
            self._commit(attempt, report)
        if wait:
            state.weights.hand_over()
        state.stopwatch.lap("sync")
        state.stopwatch.end_try(report.committed)
        report.update(state.membership.report() | state.strategy.report(), seconds=round(state.stopwatch.seconds, 6))
        return report

    def _count_retry(self, stats: StepStats) -> None:
        self._failed_tries += 1
        is_frequent = self.state.stopwatch.redone > 10 + self.step / 10
        if is_frequent and self.options.exact and not (stats.late or stats.findings):
            self.warn(_MANY_REDONE)
        if self._failed_tries == _MOST_TRIES:
            reasons = "; ".join(stats.retry_reasons)
            raise TrainingError(f"Step {self.step + 1} did not commit in {_MOST_TRIES} tries: {reasons}.")

    def _commit(self, attempt: Attempt, report: Report) -> None:
        """6. Update the weights, advance the run's clocks, and fill in the report."""
        state = self.state
        progress = self.progress
        stats = attempt.stats
        plan = attempt.plan
        report.update(apply_update(state, attempt.replicas, plan.size, self._loss_scale(attempt)), **stats.means())
        if self.options.exact:
            report["fingerprint"] = state.extend_fingerprint(plan.size)
        state.stopwatch.lap("update")
        state.weights.all_gather()

        outcome = state.strategy.end_step(stats, attempt.replicas.has_update)
        if plan.tokens and outcome.count and counts_other_tokens(outcome.count, plan.size, len(plan.span)):
            self.warn(OTHER_TOKENS)
        progress.advance(plan.span, plan.micro_batches, outcome.count, outcome.updated, report.get("batch_tokens", 0))
        progress.pace.observe(stats.busy / plan.size, stats.overhead)
        attempt.source.commit()
        state.strategy.after_step(last=progress.finished)
        if outcome.updated:
            state.step_schedulers(stats)

        report["samples"] = progress.samples
        if progress.counts_tokens:
            report["tokens"] = progress.tokens
        if not attempt.replicas.has_update:
            report["skipped"] = True
        progress.last_rate = report["lr"] if math.isfinite(report["lr"]) else None
        state.steering.take(stats.orders)

    def abandon(self) -> None:
        """Give up this try at the step. `update` must still be called, and then no worker commits it."""
        attempt = self._current_attempt()
        attempt.batches.close()
        if not attempt.is_reduced:
            attempt.replicas.abandon()
        attempt.stats.retry(Retry.ABANDONED)

    def vote(self, votes: Mapping[str, int], orders: Mapping[str, Any]) -> None:
        """Send requests to the other workers with this step's statistics, at no cost of their own."""
        self._current_attempt().stats.votes |= votes
        self._current_attempt().stats.orders |= orders

    def _current_attempt(self) -> Attempt:
        if self._attempt is None:
            raise UsageError("There is no step to end. Call engine.update() once inside `for step in engine.steps()`.")
        return self._attempt

    def _loss_scale(self, attempt: Attempt) -> float:
        return self.state.loss_scale.factor(attempt.batch_size) if self.state.loss_scale else 1.0
