"""The training step. From `steps` down to `update`, this file reads in the order in which a step runs."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset

from vbtrain.comm.stats import StepStats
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
from vbtrain.engine.step import Attempt, Report, Share, Step
from vbtrain.engine.update import apply_update, average, average_alone
from vbtrain.errors import TrainingError, UsageError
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
        """1. Learn who takes part, and plan this worker's share of the next batch."""
        state, progress = self.state, self.progress
        state.stopwatch.restart()
        try:
            while not progress.finished:
                state.stopwatch.lap(None)
                place = state.membership.assign()
                if progress.finished:  # a swarm has brought this peer to the end
                    break
                if progress.meet(place.size) and progress.step:
                    state.tell_of_workers()
                assignment = state.strategy.begin_step(progress.step, place)
                state.stopwatch.lap("sync")
                batch_size = progress.next_batch(sum(assignment.speeds), self._samples_in_micro() * assignment.size)
                if (plan := source.plan(batch_size, assignment)) is None:
                    return state.strategy.after_step(last=True)
                if plan.tokens and plan.size > batch_size:
                    self.warn(_LONG_SAMPLE)
                self._attempt = attempt = Attempt(source, place, plan, plan.split(self.largest_micro_batch))
                attempt.add_fillers(state.params.rounds(len(attempt.micro_batches)))
                attempt.batches = self._micro_batches(attempt)
                sizes = [len(positions) for _, positions in attempt.micro_batches]
                yield Step(progress.step + 1, len(plan.span), sizes, attempt.batches)
                if self._attempt:
                    raise UsageError("Call engine.update() once in every step, also when it had no micro-batch.")
            state.strategy.after_step(last=True)
            if progress.config.own_clock and progress.config.stop and progress.completion < 1:
                self.warn(progress.config.short_trace_warning())
        finally:
            if self._attempt and not self._attempt.reduced:  # the loop was left between two updates
                self.abandon()
                self._attempt = None
            source.close()

    def _micro_batches(self, attempt: Attempt) -> Generator[Any, None, None]:
        """2. Hand each micro-batch to the user's forward pass, seeded by its place and never by the worker."""
        if not attempt.plan.replicas:
            self._begin_share(attempt, None, 0)
        if self.state.trained.outdated:
            self._lay_out_anew(attempt)
        for replica, micro_batches in attempt.by_replica().items() if not attempt.reduced else ():
            share = self._begin_share(attempt, replica, len(micro_batches))
            for key, positions in micro_batches:
                yield from self._forward(attempt, share, key, positions)
            if replica is not None:  # its gradient is whole, and the next replica needs the model
                self._end_share(attempt, share)

    def _begin_share(self, attempt: Attempt, replica: int | None, micro_batches: int) -> Share:
        """As late as can be, since the user's loop may change the model at its top."""
        if replica is not None:
            share = Share(replica, self.state.strategy.turn_to(replica), StepStats())
        elif attempt.shares:
            return attempt.shares[0]
        else:
            share, micro_batches = Share(None, self.state, attempt.stats), attempt.plan.micro_batches
        attempt.shares.append(share)
        self.state.optimizers.train()
        share.params.begin_step(micro_batches)
        return share

    def _forward(self, attempt: Attempt, share: Share, key: tuple[int, ...], positions: Positions) -> Iterator[Any]:
        state = self.state
        batch = state.device.move(attempt.source.fetch(positions))
        state.device.seed(derive_seed("model", self.options.seed, self.step, *key))
        state.stopwatch.lap("data")
        attempt.begun, attempt.counted = attempt.begun + 1, []
        try:
            with ExitStack() as attempt.forward:
                attempt.forward.enter_context(state.device.autocast(self._autocast))
                attempt.forward.enter_context(share.params.forward_pass())
                yield batch
        finally:
            attempt.forward = None
        share.stats.samples += (samples := 0 if attempt.filling else len(positions))
        share.params.end_micro_batch(key, samples)
        state.membership.heartbeat()
        state.stopwatch.lap("compute")

    def _lay_out_anew(self, attempt: Attempt) -> None:
        """A parameter has been unfrozen, say. An empty try tells all workers, and the user's loop need not see it."""
        state, step = self.state, self.step
        attempt.stats.redo = True
        self._reduce(expose=False)
        if state.membership.assign() == attempt.assignment and self.step == step and not state.trained.outdated:
            state.strategy.begin_step(step, attempt.assignment)
            attempt.stats, attempt.shares, attempt.reduced = StepStats(), [], False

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
        if attempt is None or attempt.forward is None:
            raise UsageError("Call engine.backward() inside `for batch in step`, once for each micro-batch.")
        if not isinstance(loss, Tensor) or (gradient is None and loss.numel() != 1):
            raise UsageError("The loss must be a tensor with one value: the SUM over the micro-batch.")
        counted, (sums, counts) = read_count(count, zero_if_empty), read_metrics(metrics or {}, self.row_fields)
        share = attempt.shares[-1]
        attempt.forward.close()
        attempt.backward_calls += 1
        if attempt.filling or (isinstance(counted, float) and counted == 0):  # a mean over nothing is NaN
            share.params.skip_backward(loss, gradient)
            return None if attempt.filling else share.record(counted, 0.0, sums, counts)
        if isinstance(counted, float):
            self._check_loss(attempt, loss, counted)
        if gradient is None:
            sums["loss"] = loss.detach()
        if (scale := self._loss_scale(attempt)) != 1:
            loss, gradient = (loss.float() * scale, None) if gradient is None else (loss, gradient * scale)
        square_norm = share.params.backward(loss, gradient, last=attempt.begun == len(attempt.micro_batches))
        share.record(counted, square_norm, sums, counts)

    def _check_loss(self, attempt: Attempt, loss: Tensor, count: float) -> None:
        attempt.counted.append(count)
        if len(attempt.counted) > 1 and sum(attempt.counted) > len(attempt.micro_batches[attempt.begun - 1][1]):
            self.warn(TWO_CALLS)
        if count > 1 and loss.dim() == 0 and is_mean(loss):
            self.warn(MEAN_FOR_SUM)

    def reduce(self) -> bool:
        """Optional: put the averaged gradients in each `.grad`, to read or edit. All workers must do the same.

        False means that there are none, as the step will be skipped or redone. Call `update` either way.
        """
        if self._current_attempt().plan.replicas:
            raise UsageError("Replicas that step on their own have no common gradient. Use `clip_norm`, not reduce().")
        return self._reduce(expose=True).usable

    @torch.no_grad()
    def _reduce(self, expose: bool) -> Attempt:
        """4. Sum the gradients and statistics over the workers, and divide once."""
        state, attempt = self.state, self._current_attempt()
        if attempt.reduced:
            return attempt
        if not attempt.stats.redo:
            attempt.require_complete()
        shared = None if attempt.plan.replicas else self._begin_share(attempt, None, 0)
        if shared:
            self._end_share(attempt, shared)
        state.trained.note(attempt.stats)
        attempt.stats.tokens = attempt.plan.tokens[1] if attempt.plan.tokens else 0
        state.stopwatch.lap("compute")
        attempt.stats.busy, attempt.stats.overhead = state.stopwatch.split()
        # This is the all-reduce: the statistics go first, and then the flat buffer of gradient sums, in place.
        attempt.stats = stats = state.strategy.reduce(attempt.own_stats())
        attempt.reduced = True
        state.stopwatch.lap("sync")
        if shared:
            shared.stats, stats.redo = stats, not shared.params.accept(stats)  # one gave up, or the sums did not fit
        elif not stats.redo:
            for share in attempt.shares:
                share.params.accept(share.stats)
            stats.redo = stats.misfit
        state.trained.follow(stats)  # with a new layout, if a worker has seen a parameter unfrozen
        if shared and not stats.redo:
            average(
                state,
                shared,
                state.strategy.gradient_weight(stats, attempt.batch_size),
                self._loss_scale(attempt),
                expose,
            )
        return attempt

    @torch.no_grad()
    def _end_share(self, attempt: Attempt, share: Share) -> None:
        share.params.end_backward(share.stats)
        share.read_records(self.state.device)
        share.params.after_reading(share.stats)
        if share.replica is not None:
            average_alone(self.state, share)
            self.state.strategy.turn_to(None)

    def update(self, *, wait: bool = True) -> Report:
        """End the step. Every worker calls this, whether or not it had a micro-batch.

        Without `wait`, other shards' weights may arrive during the next forward pass, and nothing else may read them.
        """
        # 5. Commit the step, or leave everything as it was for another try.
        state, progress, attempt = self.state, self.progress, self._reduce(expose=False)
        self._attempt, self.last_stats = None, attempt.stats
        stats, plan = attempt.stats, attempt.plan
        report = Report(kind="train", step=progress.step + 1, batch_size=len(plan.span))
        report.update({"batch_tokens": plan.size} if plan.tokens else {})
        report.update(samples=progress.samples, loss=math.nan, lr=math.nan)
        if stats.redo:
            report.committed, self._failed_tries = False, self._failed_tries + 1
            if (
                self.options.exact
                and not (stats.late or stats.findings)
                and state.stopwatch.redone > 10 + progress.step / 10
            ):
                self.warn(_MANY_REDONE)
            if self._failed_tries == _MOST_TRIES:
                raise TrainingError(f"Step {progress.step + 1} did not commit in {_MOST_TRIES} tries.")
        else:
            report.update(apply_update(state, attempt, self._loss_scale(attempt)), **stats.means())
            if self.options.exact:
                report["fingerprint"] = state.extend_chain(attempt.batch_size)
            state.stopwatch.lap("update")
            state.params.all_gather()
            outcome = state.strategy.end_step(stats, attempt.usable)
            if plan.tokens and outcome.count and counts_other_tokens(outcome.count, plan.size, len(plan.span)):
                self.warn(OTHER_TOKENS)
            progress.advance(
                plan.span, plan.micro_batches, outcome.count, outcome.updated, report.get("batch_tokens", 0)
            )
            progress.pace.observe(stats.busy / attempt.batch_size, stats.overhead)
            attempt.source.commit()
            state.strategy.after_step(last=progress.finished)
            for scheduler in state.schedulers if outcome.updated else ():
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(state.strategy.batch_loss(stats))
                else:
                    scheduler.step()
            self._failed_tries, report["samples"] = 0, progress.samples
            report.update({"tokens": progress.tokens} if progress.counts_tokens else {})
            report.update({} if attempt.usable else {"skipped": True})
            progress.last_rate = report["lr"] if math.isfinite(report["lr"]) else None
            state.steering.take(stats.orders)
        if wait:
            state.params.hand_over()
        state.stopwatch.lap("sync")
        state.stopwatch.end_try(report.committed)
        report.update(state.membership.report() | state.strategy.report(), seconds=round(state.stopwatch.seconds, 6))
        return report

    def abandon(self) -> None:
        """Give up this try at the step. `update` must still be called, and then no worker commits it."""
        attempt = self._current_attempt()
        attempt.batches.close()
        for share in attempt.shares[-1:] if not attempt.reduced else ():
            if share.replica is not None:
                self.state.strategy.turn_to(share.replica)
            share.params.abandon()
            if share.replica is not None:
                self.state.strategy.turn_to(None)
        attempt.stats.redo = True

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
