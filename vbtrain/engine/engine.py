"""The training step. From `steps` down to `update`, this file reads in the order in which a step runs."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from vbtrain.comm.stats import Retry
from vbtrain.data.batches import Collate
from vbtrain.data.plan import Source
from vbtrain.data.weights import SampleWeights
from vbtrain.engine.attempt import Attempt
from vbtrain.engine.base import EngineBase
from vbtrain.engine.losses import (
    OTHER_TOKENS,
    counts_other_tokens,
    read_count,
    read_metrics,
    unpack,
)
from vbtrain.engine.passes import Pass
from vbtrain.engine.planning import plan_passes
from vbtrain.engine.step import Report, Step
from vbtrain.engine.update import apply_update
from vbtrain.engine.whole_batch import WholeBatch
from vbtrain.errors import UsageError
from vbtrain.nested import map_tensors
from vbtrain.schedule.order import derive_seed
from vbtrain.strategies.base import Reduction

_LONG_SAMPLE = "A sample has more tokens than the batch. Its step takes it whole, at the rate for its size."


class Engine(EngineBase):
    """An engine takes the training steps of `model`, on however many workers there are.

    >>> engine = Engine(model, optimizer, trace="ramp.csv", micro=32, rule="root")
    >>> for step in engine.steps(dataset):
    ...     for inputs, targets in step:
    ...         engine.backward(cross_entropy(model(inputs), targets, reduction="sum"), count=len(targets))
    ...     report = engine.update()

    Move the model to its device first, since its parameters become views of one buffer. Attributes that the reference
    does not list, such as `state`, are internal and may change with any release.

    - `optimizer` is an optimizer, or a list of them. With a list, `rule` and `scheduler` may be lists too.
    - `trace` gives the batch sizes. It is a CSV file's path, a list of sizes, or one size, which repeats until `stop`.
      It may also be a `PerWorker`, `Adaptive`, `Timed` or `Given`.
    - `scheduler` is any torch scheduler. The rule multiplies its rate.
    - `backend` is an `AllReduce`, which is the default, a `Gossip` or a `Swarm`.
    - `group` is a process group, if only its members should train.
    - The `options` mean the same as the config's keys of those names. From the top level come `seed`, `threads`,
      `precision`, `exact`, `triton` and `stop`.
    - From `batch` come `micro`, `shapes`, `loss_per_micro` and `trace_end`, and from `log` comes `noise_scale`.
    - From `lr` come `rule`, `reference_batch`, `schedule`, `warmup`, `milestones`, `factor`, `decay`, `floor`,
      `scale_decay` and `clock`.
    - From `optimizer` come `clip_norm`, `shards`, `state_dtype`, `gradient_dtype`, `parameter_dtype`, `keep_fp32` and
      `no_overlap`.
    - From `model` come `buffers`, `batch_norm` and `save_frozen`. `model_shards` and `model_units` are that section's
      `shards` and `units`. With them, `device` says where the shards go, and `frozen_dtype` in which type the frozen
      ones are kept.
    """

    def steps(
        self,
        data: Dataset[Any] | Iterable[Any] | Callable[[int], Any],
        *,
        shuffle: bool | None = None,
        epoch_end: str = "carry",
        collate: Collate | None = None,
        loaders: int = 0,
        shared: bool | None = None,
        skip: Sequence[Sequence[int]] | None = None,
        weights: SampleWeights = None,
    ) -> Generator[Step, None, None]:
        """Yield the run's remaining steps. A step that did not commit is yielded again.

        `data` is a data set with a length, which is shuffled unless `shuffle` is false. Any other iterable of samples
        is a stream: this worker's own, or with `shared` the same on all workers. Under `Given()`, each item of `data`
        is one step's samples, and `shared` is the default. The other arguments mean the same as the keys of the
        config's `data` section. Batches arrive on the model's device.
        """
        self._require_between_steps("steps")
        shared = self.progress.config.is_given if shared is None else shared
        self.state.steering.set_data(data, skip)
        self._bind(data, shuffle, epoch_end, shared, weights)
        return self._steps(self.sources.open(data, shuffle, collate, loaders, shared))

    def _steps(self, source: Source) -> Generator[Step, None, None]:
        progress = self.progress
        self.state.stopwatch.restart()
        try:
            while not progress.finished and (attempt := self._plan(source)):
                self._attempt = attempt
                sizes = [len(positions) for _, positions in attempt.micro_batches]
                step = Step(progress.step + 1, len(attempt.plan.span), sizes, attempt.batches)
                step.is_cut = attempt.plan.micro_batches > 1 or len(sizes) > 1
                step.first_samples = source.first_samples
                yield step
                if self._attempt:
                    raise UsageError("Call engine.update() once in every step, also when it had no micro-batch.")
            self.state.strategy.after_update(last=True)
            config = progress.config
            if progress.finished and config.uses_adascale_clock and config.stop and progress.completion < 1:
                self.warn(config.short_trace_warning())
        finally:
            if self._attempt and not self._attempt.reduction:  # the user has left the loop in the middle of a step
                self.abandon()
                self._attempt = None
            source.close()

    def _plan(self, source: Source) -> Attempt | None:
        """1. Learn who takes part, and plan this worker's share of the next batch. Return None if there is none."""
        state = self.state
        progress = self.progress
        state.stopwatch.lap(None)
        place = state.membership.assign()
        if progress.finished:  # a swarm has brought this peer to the end
            return None
        if progress.set_workers(place.size) and progress.step:
            state.log_new_batch_size()
        assignment = state.strategy.begin_step(place)
        state.stopwatch.lap("sync")

        batch_size = progress.next_batch(sum(assignment.speeds), self._samples_in_micro() * assignment.size)
        if progress.config.is_given:  # the stream may read the model
            state.weights.end_step()
        plan = source.plan(batch_size, assignment)
        if plan is None:  # the stream has ended
            return None
        if plan.tokens and plan.size > batch_size:
            self.warn(_LONG_SAMPLE)
        micro_batches = plan_passes(state, plan, place.size, self.largest_micro_batch)
        settings = state.step_settings(plan.size)
        attempt = Attempt(state.strategy, source, place, plan, micro_batches, settings, self._make_gradient_cache)
        attempt.batches = self._micro_batches(attempt)
        return attempt

    def _micro_batches(self, attempt: Attempt) -> Generator[Any, None, None]:
        """2. Hand each micro-batch to the user's forward pass.

        The step begins only here, since the user's loop may change the model between `for step` and `for batch`.
        """
        while True:
            attempt.begin(self.state.whole_batch)
            self.state.trained.report_unfrozen(attempt.stats)
            for current in attempt.passes():
                yield from self._forward(attempt, current)
            if not attempt.stats.redo or not self._retry_at_once(attempt):
                return

    def _forward(self, attempt: Attempt, current: Pass) -> Iterator[Any]:
        """Yield one micro-batch. Its random seed depends on its place in the batch, and never on the worker."""
        state = self.state
        batch = attempt.source.fetch(current.positions) if current.batch is None else current.batch
        if attempt.caches and not (current.is_last or current.is_repeat):
            current.batch = map_tensors(batch, Tensor.clone)  # the loss may change the one that it gets
        batch = state.device.move(batch)
        state.device.seed(derive_seed("model", self.options.seed, self.step, *current.key))
        state.stopwatch.lap("data")
        try:
            with current.contexts:
                attempt.current = current
                current.contexts.enter_context(state.device.autocast(self._autocast))
                current.contexts.enter_context(current.replica.weights.forward())
                yield batch
        finally:
            attempt.current = None
        current.replica.end_micro_batch(current.key, current.samples)
        state.membership.heartbeat()
        state.stopwatch.lap("compute")

    def backward(
        self,
        loss: Tensor | WholeBatch | tuple[Any, ...],
        count: float | Tensor | None = None,
        *,
        gradient: Tensor | None = None,
        metrics: Mapping[str, Any] | None = None,
        zero_if_empty: bool = False,
    ) -> None:
        """Back-propagate `loss`, which is the sum of `count` losses. Call this once for each micro-batch.

        `loss` may also be all that a loss function returns: `(sum, count)`, `(sum, count, metrics)` or
        `whole_batch(...)`.

        - With `gradient`, `loss` may be any tensor, and `gradient` is the sum's gradient with respect to it.
        - `metrics` is a dictionary of further sums. The report has each divided by the step's count, or by its own
          count if it is given as `(sum, count)`.
        - `zero_if_empty` promises that a count of 0 comes with a gradient of 0. A count on a GPU then need not be read
          before the backward pass.
        """
        # 3. Add this micro-batch's gradient to the worker's sums.
        attempt = self._attempt
        if attempt is None or attempt.current is None:
            raise UsageError("Call engine.backward() inside `for batch in step`, once for each micro-batch.")
        current = attempt.current
        current.contexts.close()
        attempt.backward_calls += 1
        if not isinstance(loss, Tensor) and (count is not None or gradient is not None or metrics):
            raise UsageError("Give engine.backward() either a tensor with its count, or only what the loss returned.")
        if isinstance(loss, WholeBatch):
            attempt.backward_whole_batch(current, loss)
            return
        if not isinstance(loss, Tensor):
            loss, count, metrics = unpack(loss)
        if gradient is None and loss.numel() != 1:
            raise UsageError("The loss must be a tensor with one value: the SUM over the micro-batch.")
        counted = read_count(count, zero_if_empty)
        current.add_call(counted)
        if isinstance(counted, float) and counted and not current.is_filler:
            current.check_sum(loss, counted, self.warn)
        current.backward(loss, gradient, counted, read_metrics(metrics or {}, self.row_fields), not attempt.caches)

    def reduce(self) -> bool:
        """Put the step's averaged gradient in each parameter's `.grad`, so that you can read or edit it.

        This is optional, but if one worker calls it, all must. It returns False if there is no gradient, because the
        step will be skipped or retried. Call `update` either way.
        """
        attempt = self._current_attempt()
        if attempt.plan.replicas:
            raise UsageError("Replicas that step on their own have no common gradient. Use `clip_norm`, not reduce().")
        has_update = self._reduce_with_others(attempt).has_update
        if has_update and not attempt.gradient_is_exposed:
            attempt.gradient_is_exposed = True
            with torch.no_grad():
                self.state.weights.sums.copy_to_grad(attempt.stats.used)
        return has_update

    def _reduce_with_others(self, attempt: Attempt) -> Reduction:
        """Reduce the attempt. A worker without micro-batches follows the others if they have retried at once."""
        reduction = self._reduce(attempt)
        if not attempt.micro_batches and Retry.WHOLE_BATCH in attempt.stats.retry_reasons:
            self._retry_at_once(attempt)
            return self._reduce(attempt)
        return reduction

    @torch.no_grad()
    def _reduce(self, attempt: Attempt) -> Reduction:
        """4. Sum the statistics and then the gradients over the workers, and divide once."""
        if attempt.reduction:
            return attempt.reduction
        state = self.state
        attempt.begin(state.whole_batch)  # a worker without a micro-batch may never have iterated over the step
        attempt.end_backward()
        state.trained.report_unfrozen(attempt.stats)
        attempt.stats.tokens = attempt.plan.tokens[1] if attempt.plan.tokens else 0
        state.stopwatch.lap("compute")
        attempt.stats.busy, attempt.stats.overhead = state.stopwatch.split()

        attempt.reduction = state.strategy.reduce(attempt.stats, attempt.replicas)
        attempt.stats = attempt.reduction.stats
        state.stopwatch.lap("sync")
        state.is_consistent = False
        state.trained.apply_findings(attempt.stats)
        state.is_consistent = True
        state.whole_batch |= bool(attempt.caches) or Retry.WHOLE_BATCH in attempt.stats.retry_reasons
        return attempt.reduction

    def _retry_at_once(self, attempt: Attempt) -> bool:
        """End an attempt that cannot commit, and prepare the next. Return False if the step must be yielded again.

        This keeps the user's loop from seeing a step twice only because it has changed the model or the kind of loss.
        """
        step = self.step
        if Retry.ABANDONED in self._reduce(attempt).stats.retry_reasons:
            return False
        if self.state.membership.assign() != attempt.assignment or self.step != step:
            return False
        self._count_retry(attempt.stats)
        self.state.strategy.begin_step(attempt.assignment)
        attempt.reset()
        return True

    def update(self, *, wait: bool = True) -> Report:
        """Update the weights, end the step, and return its `Report`.

        Every worker calls this, even if it had no micro-batch. With `wait=False`, other shards' weights may arrive
        during the next forward pass, and nothing else may read them.
        """
        state = self.state
        attempt = self._current_attempt()
        reduction = self._reduce_with_others(attempt)
        self._attempt = None
        self.last_stats = attempt.stats
        self.last_extremes = [replica.weights.sums.buffer.extremes for replica in attempt.replicas]
        report = Report(kind="train", step=self.step + 1, batch_size=len(attempt.plan.span))
        if attempt.plan.tokens:
            report["batch_tokens"] = attempt.plan.size
        report.update(samples=self.progress.samples, loss=math.nan, lr=math.nan)
        # 5. Commit the step, or leave everything as it was for another attempt.
        if attempt.stats.redo:
            report.committed = False
            self._count_retry(attempt.stats)
        else:
            self._failed_tries = 0
            state.is_consistent = False
            self._commit(attempt, reduction, report)
            state.is_consistent = not state.group.has_aborted_nccl
        if wait:
            state.weights.end_step()
        state.stopwatch.lap("sync")
        state.stopwatch.end_try(report.committed)
        report.update(state.membership.metrics, **state.strategy.metrics, seconds=round(state.stopwatch.seconds, 6))
        return report

    def _commit(self, attempt: Attempt, reduction: Reduction, report: Report) -> None:
        """6. Update the weights, advance the run's clocks, and fill in the report."""
        state = self.state
        progress = self.progress
        stats = reduction.stats
        plan = attempt.plan
        report.update(apply_update(attempt, reduction, progress, self.options, state.device, state.optimizers.lr))
        if state.loss_scale:
            report["loss_scale"] = state.loss_scale.value
            if stats.total_count:
                state.loss_scale.update(reduction.has_update)
        report.update(stats.means())
        if self.options.exact:
            report["fingerprint"] = state.extend_fingerprint(plan.size)
        state.stopwatch.lap("update")
        state.weights.all_gather()

        # The clocks must stay the same on all workers, so one that knows only its own part ignores it for them.
        count = stats.total_count if reduction.covers_batch else None
        advances_clocks = reduction.has_update or not reduction.covers_batch
        if plan.tokens and count and not attempt.caches and counts_other_tokens(count, plan.size, len(plan.span)):
            self.warn(OTHER_TOKENS)
        progress.advance(plan.span, plan.micro_batches, count, advances_clocks, report.get("batch_tokens", 0))
        progress.pace.observe(stats.busy / plan.size, stats.overhead)
        attempt.source.commit()
        state.strategy.after_update(last=progress.finished)
        if advances_clocks:
            state.step_schedulers(reduction)

        report["samples"] = progress.samples
        if progress.counts_tokens:
            report["tokens"] = progress.tokens
        if not reduction.has_update:
            report["skipped"] = True
        progress.last_rate = report["lr"] if math.isfinite(report["lr"]) else None
        state.steering.take(stats.orders)

    def abandon(self) -> None:
        """Give up this attempt at the step, before any `reduce`. Call `update` next, in which no worker commits it."""
        self._current_attempt().abandon()

    def vote(self, votes: Mapping[str, int], orders: Mapping[str, Any]) -> None:
        """Send `votes`, of which the largest wins, and live changes of settings with this step's statistics."""
        self._current_attempt().votes |= votes
        self._current_attempt().orders |= orders

    def _current_attempt(self) -> Attempt:
        if self._attempt is None:
            raise UsageError("There is no step to end. Call engine.update() once inside `for step in engine.steps()`.")
        return self._attempt
