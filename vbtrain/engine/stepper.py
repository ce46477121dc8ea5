"""The life of a step: begin, micro-batches, reduce, update, and the rules about their order."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from vbtrain.comm.stats import REDO, StepStats
from vbtrain.data.batches import Batches, Collate, seed_everything, to_device
from vbtrain.data.sources import DatasetSource, PrefetchingSource, Source, describe_dataset
from vbtrain.data.stream import StreamSource
from vbtrain.engine.options import EngineOptions, low_precision_dtype
from vbtrain.engine.state import State
from vbtrain.engine.step import Report, Step
from vbtrain.engine.updater import Reduced
from vbtrain.errors import InputError, TrainingError, UsageError
from vbtrain.params.accumulator import GradAccumulator, Number
from vbtrain.params.arrival import AwaitWeights
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.plan import count_micro_batches

log = logging.getLogger(__name__)

_MOST_TRIES = 50
_ROW_FIELDS = {"kind", "step", "batch_size", "samples", "tokens", "loss", "lr", "seconds", "skipped", "gain"}


class Stepper:
    def __init__(self, state: State, accumulator: GradAccumulator, settings: EngineOptions) -> None:
        self._state, self._accumulator, self._settings = state, accumulator, settings
        self._backend, self._progress, self._watch = state.backend, state.progress, state.stopwatch
        self._device, self._autocast = state.backend.requirements.device, low_precision_dtype(settings.precision)
        layout = state.sums.layout
        self._buckets = {id(p): layout.buckets[s.bucket] for p, s in zip(state.parameters, layout.slots, strict=False)}
        self._addresses = [parameter.data_ptr() for parameter in state.parameters]
        self._step: Step | None = None
        self._stream: StreamSource | None = None
        self._reduced: Reduced | None = None
        self._in_micro_batch = False
        self._tries = 0
        self._busy_mark = self._overhead_mark = 0.0
        self.largest: int | None = None  # below `micro`, once this worker has run out of memory
        self.trusts_loss = False  # to be zero where it counts nothing, so that a GPU's count can be read later
        self.votes: list[str] = []  # go out with the next tally
        self.stats = StepStats()  # of the last step

    def open(
        self, data: Any, shuffle: bool | None, epoch_end: str, collate: Collate | None, loaders: int, shared: bool
    ) -> Source:
        self.require_between_steps("steps")
        progress, group, data_info = self._progress, self._backend.group, describe_dataset(data, epoch_end)
        progress.bind(data_info)
        if progress.lengths.in_tokens and not self._backend.replicas_equal:
            raise InputError("Gossip workers do not know each other's token counts. Give durations in samples.")
        for warning in progress.config.warnings(
            progress.lengths, self._cut if self._backend.requirements.noise else None
        ):
            log.warning(warning)
        self._state.facts.add(**{"data size": data_info.size, "shuffle": shuffle is not False, "epoch_end": epoch_end})
        self._backend.ready()
        if data_info.size:
            batches = Batches(data, self._settings.seed, shuffle is not False, collate)
            if loaders:
                return PrefetchingSource(batches, progress, self._cut, loaders, group.timeout)
            return DatasetSource(batches, progress, self._cut)
        if shuffle or loaders:
            raise InputError("A stream is read in order by the worker itself. Drop `shuffle` and `loaders`.")
        if not shared and (self._backend.elastic or (self._settings.exact and group.size > 1)):
            raise InputError("Exact mode and swarms need every worker to read the same stream. Pass shared=True.")
        if not (self._stream and self._stream.items is data and progress.stream_read):
            self._stream = StreamSource(
                data, collate, progress, self._cut, None if shared or group.size == 1 else group
            )
        return self._stream

    def _cut(self, batch: int, workers: int | None = None) -> int:
        requirements, workers = self._backend.requirements, workers or self._backend.group.size
        return count_micro_batches(
            batch, self._settings.micro, workers, exact=requirements.exact, noise=requirements.noise
        )

    def steps(self, source: Source) -> Iterator[Step]:
        progress, self._source = self._progress, source
        if self._addresses != [parameter.data_ptr() for parameter in self._state.parameters]:
            raise UsageError("The model was moved or cast after the engine was made. Do that before.")
        self._watch.restart()
        self._busy_mark, self._overhead_mark = self._watch.busy, self._watch.overhead
        try:
            while not progress.finished:
                self._watch.lap(None)
                assignment = self._backend.begin()
                self._watch.lap("sync")
                if progress.finished:  # a swarm may have brought this peer to the end
                    break
                plan = source.plan(
                    progress.next_batch(sum(assignment.speeds), self._settings.micro * assignment.size), assignment
                )
                if plan is None:
                    return
                self._accumulator.begin(plan.micro_batches)
                self._step, self._backwards = Step(progress.position.step + 1, plan, self.largest, self._micro_batch), 0
                yield self._step
                if self._step is not None:
                    raise UsageError("Call engine.update() once in every step, also when it had no micro-batch.")
            if progress.config.own_clock and progress.config.stop and progress.completion < 1:
                log.warning(progress.config.short_trace_warning())
        finally:
            if self._step is not None and not self._reduced:  # the loop was left between two updates
                self.abandon()
                self._step, self.votes = None, []
            source.close()

    @contextmanager
    def _micro_batch(self, key: tuple[int, ...], positions: range) -> Iterator[Any]:
        batch = to_device(self._source.fetch(positions), self._device)
        seed_everything(derive_seed("model", self._settings.seed, self._progress.position.step, *key), self._device)
        self._watch.lap("data")
        with ExitStack() as self._forward:
            if self._autocast:
                self._forward.enter_context(torch.autocast(self._device.type, self._autocast))
            if self._backend.pending():
                for bucket in self._accumulator.waiting_buckets:
                    self._backend.wait(bucket)
                self._forward.enter_context(AwaitWeights(self._backend, self._buckets))
            self._in_micro_batch = True
            try:
                yield batch
            finally:
                self._in_micro_batch = False
        self._accumulator.end_micro_batch(len(positions))
        self._backend.pulse()
        self._watch.lap("compute")

    def backward(self, loss: Tensor, count: Number, gradient: Tensor | None, metrics: Mapping[str, Number]) -> None:
        step = self._step
        if step is None or not self._in_micro_batch:
            raise UsageError("Call engine.backward() inside `for batch in step`, once for each micro-batch.")
        if not isinstance(loss, Tensor) or (gradient is None and loss.numel() != 1):
            raise UsageError("The loss must be a tensor with one value: the SUM over the micro-batch.")
        unread = self.trusts_loss and isinstance(count, Tensor) and count.is_cuda
        if not unread and not ((count := float(count)) >= 0 and count.is_integer()):
            raise UsageError(f"The count says how many losses were summed, so it cannot be {count}.")
        if reserved := metrics.keys() & _ROW_FIELDS:
            raise UsageError(f"'{min(reserved)}' is already a field of the metrics. Give yours another name.")
        self._forward.close()
        self._backend.wait()
        self._backwards += 1
        if not unread and count == 0:
            return  # a mean over nothing is NaN, and must not reach the sums
        sums = {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        if gradient is None:
            sums["loss"] = loss.detach()
        if (scale := self._state.updater.backward_scale(step.batch_size)) != 1:
            loss, gradient = (loss.float() * scale, None) if gradient is None else (loss, gradient * scale)
        self._accumulator.backward(loss, gradient, count, sums, last=step._yielded == len(step))

    def abandon(self) -> None:
        """Give up this try at the step, on all workers. `update` must still be called."""
        if self._step is not None:
            self._step._iterator.close()
        self._accumulator.abandon()
        self.votes.append(REDO)

    def reduce(self, whole: bool) -> Reduced:
        step, watch = self._step, self._watch
        if step is None:
            raise UsageError("There is no step to end. Call engine.update() once inside `for step in engine.steps()`.")
        if self._reduced:
            return self._reduced
        if REDO not in self.votes:
            if step._yielded < len(step) or self._in_micro_batch:
                raise UsageError("Go through all of `for batch in step` first; engine.update() comes after that loop.")
            if len(step) and not self._backwards:
                raise UsageError("This step has no gradient. Call engine.backward(loss, count), not loss.backward().")
        stats = self._accumulator.finish()
        watch.lap("compute")
        stats.votes, self.votes = self.votes, []
        stats.busy, self._busy_mark = watch.busy - self._busy_mark, watch.busy
        stats.overhead, self._overhead_mark = watch.overhead - self._overhead_mark, watch.overhead
        self.stats = self._backend.reduce(stats)
        watch.lap("sync")
        self._reduced = self._state.updater.average(self.stats, step.batch_size, whole)
        if whole and self._reduced.usable:
            self._state.lend_gradients(self._reduced.used)
        return self._reduced

    def update(self) -> Report:
        """Weights may still be arriving when this returns; the next micro-batch waits for those it needs."""
        reduced = self.reduce(whole=False)
        assert self._step is not None
        plan, progress, stats = self._step._plan, self._progress, reduced.stats
        self._step = self._reduced = None
        report = Report(kind="train", step=progress.position.step + 1, batch_size=reduced.batch)
        report.update(samples=progress.position.samples, loss=math.nan, lr=math.nan)
        if REDO in stats.votes:
            self._try_again(stats)
            report.committed = False
        else:
            if reduced.whole and reduced.usable:
                reduced.used = self._state.take_back_gradients()
            report.update(self._state.updater.update(reduced), **stats.means())
            # Gossip replicas keep one schedule, even where one of them skips its update.
            updated = reduced.usable or not self._backend.replicas_equal
            progress.advance(plan.span, plan.micro_batches, stats.count, updated)
            progress.pace.observe(stats.busy / reduced.batch, stats.overhead)
            self._source.commit()
            if updated and (scheduler := self._state.scheduler):
                scheduler.step(*[report["loss"]] if isinstance(scheduler, ReduceLROnPlateau) else [])
            self._watch.lap("update")
            self._backend.mix()
            self._tries, report["samples"] = 0, progress.position.samples
            if progress.counts_tokens(self._backend.replicas_equal):
                report["tokens"] = progress.tokens
            if not reduced.usable:
                report["skipped"] = True
        self._watch.lap("sync")
        report.update(self._backend.report(), seconds=round(self._watch.seconds, 6))
        return report

    def _try_again(self, stats: StepStats) -> None:
        self._accumulator.hold_back(stats.late)
        self._tries += 1
        if self._tries == _MOST_TRIES:
            raise TrainingError(f"Step {self._state.step + 1} did not commit in {_MOST_TRIES} tries.")

    def require_between_steps(self, action: str) -> None:
        if self._step is not None:
            raise UsageError(f"Call engine.{action}() between steps, after engine.update().")

    def close(self) -> None:
        self._accumulator.close()
        self._state.optimizer.close()
        self._backend.close()
