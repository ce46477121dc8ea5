"""Builds, saves, loads and closes an engine. The step itself is in engine.py."""

import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self

from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import Dataset

from vbtrain.backends import AllReduce, Backend
from vbtrain.buckets.local import local_copy
from vbtrain.buckets.pull import pulled
from vbtrain.checkpoint.local_copy import describe_copy, recreate_copy
from vbtrain.checkpoint.manifest import backup_path, latest_checkpoint, read_verified
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import Retry, StepStats
from vbtrain.data.plan import Planner
from vbtrain.data.sources import Sources, describe_dataset
from vbtrain.data.weights import SampleWeights
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.attempt import Attempt
from vbtrain.engine.batch_norm import OUT_OF_MEMORY, check_one_pass
from vbtrain.engine.gradient_cache import GradientCache
from vbtrain.engine.setup import build_state, read_batches
from vbtrain.engine.snapshot import Snapshot
from vbtrain.engine.step import row_fields
from vbtrain.errors import InputError, TrainingError, UsageError, WarnOnce
from vbtrain.options.engine import EngineOptions
from vbtrain.replica import Replica
from vbtrain.schedule.curriculum import describe_too_late
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.skips import NO_SKIPS, Skips
from vbtrain.schedule.sources import BatchSizeSource
from vbtrain.sizes import Tokens, sized

Schedulers = LRScheduler | Sequence[LRScheduler] | None

_MOST_TRIES = 50
_MANY_REDONE = (
    "More than a tenth of the steps are being done twice. Exact mode does that when a gradient jumps a thousandfold "
    "from step to step, as it does once the loss is nearly 0. The summary counts them."
)


class EngineBase:
    """The part of `Engine` that runs between steps."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        trace: str | os.PathLike[str] | int | Sequence[int] | BatchSizeSource,
        *,
        rule: str | Sequence[str] = EngineOptions.rule,
        scheduler: Schedulers = None,
        backend: Backend | None = None,
        group: ProcessGroup | WorkerGroup | None = None,
        **options: Any,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        rules: list[Any] = list(rule) if isinstance(rule, list | tuple) else [rule] * len(optimizers)
        self.options = EngineOptions(**options, rule=rules[0] if rules else EngineOptions.rule)
        self.model = model
        self._backend = backend or AllReduce()
        batches = read_batches(trace, self.options.trace_end or "stop")
        self.state = build_state(model, optimizers, rules, batches, self.options, self._backend, group)
        self.progress = self.state.progress
        self.scheduler = scheduler
        self.largest_micro_batch: int | None = None  # below `micro`, once this worker has run out of memory
        self.last_stats = StepStats()  # of the last try at a step
        self.last_extremes: list[list[tuple[int, float]]] = []  # of this worker's own gradients in it, by replica
        self.row_fields = row_fields(self.options, self.state.requirements)
        self.warn = WarnOnce()
        self._autocast = low_precision_dtype(self.options.precision)
        planner = Planner(self.progress, self.options, lambda: self.state.requirements.noise)
        self.sources = Sources(self.progress, self.state.group, self.state.device, self.options.seed, planner)
        self._attempt: Attempt | None = None
        self._failed_tries = 0
        self._in_consensus = False

    def _bind(self, data: Any, shuffle: bool | None, epoch_end: str, shared: bool, weights: SampleWeights) -> None:
        """Measure the run on its data, check what depends on that, and join the other members."""
        state = self.state
        progress = self.progress
        info = describe_dataset(
            data, epoch_end, self.options.seed, shuffle is not False, weights=weights, given=progress.config.is_given
        )
        weights_digest = info.order.digest if info.order else None
        if weights_digest and len(set(state.group.gather(weights_digest))) > 1:
            raise InputError("The workers have different `weights`. Each must give those of the whole data set.")
        if isinstance(self.options.micro, Tokens) or progress.config.in_tokens:
            info.tokens.take(0, 1)  # raises now if the data set has no `lengths`
        state.weights.check()
        curriculum = progress.curriculum
        if late := curriculum.too_late(curriculum.configured_skips or NO_SKIPS, self.position):
            self.warn(describe_too_late(late))
        progress.bind(info)
        own_streams = info.size is None and not shared
        weights_need_counts = state.steering.weights_need_token_counts and not progress.config.in_tokens
        token_counts = progress.lengths.needs_token_counts or weights_need_counts
        requirements = replace(state.requirements, token_counts=token_counts, own_streams=own_streams)
        self._backend.check(requirements, self.workers)
        micro_in_batch_unit = self.options.micro_has_unit_of(progress.config.batches)
        noise_cut = self._count_micro_batches if requirements.noise and micro_in_batch_unit else None
        for warning in progress.config.warnings(progress.lengths, noise_cut):
            self.warn(warning)
        check_one_pass(self.options, progress.config, progress.lengths, state.strategy, self.workers)
        state.run_settings.add(**{"data size": info.size, "shuffle": shuffle is not False, "epoch_end": epoch_end})
        state.run_settings.add(**{"the samples' weights": weights_digest})
        if isinstance(digest := getattr(data, "digest", None), str):
            state.run_settings.add(**{"the data's content": digest})
        if state.run_settings.moves_rate:
            state.run_settings.moves_rate = False
            for warning in state.steering.rate_jump("That"):
                self.warn(warning)
        state.membership.join(state)

    def cut(self, batch: int, workers: int | None = None) -> list[int]:
        """Return the sizes of the micro-batches into which a batch of this size is cut."""
        return self.options.cut(batch, workers or self.workers, self.state.requirements.noise)

    def _samples_in_micro(self) -> int:
        micro = self.options.micro
        return max(1, int(micro / self.progress.data_info.tokens.mean)) if isinstance(micro, Tokens) else micro

    def prefetch(self) -> None:
        """Plan the next step and fetch its first micro-batch, while a GPU still works on this step's passes.

        Call it before `update`, and only if your loop does not change the data set between steps.
        """
        if self._attempt is None:
            raise UsageError("Call engine.prefetch() in a step, after its micro-batches and before engine.update().")
        self.state.stopwatch.lap("compute")
        self._attempt.source.prefetch()
        self.state.stopwatch.lap("data")

    def halve_micro_batches(self) -> int:
        """Lower this worker's limit after it has run out of memory. Return the limit, or 0 if none is lower.

        The Trainer calls this between `abandon` and `update`. The engine itself catches no such error.
        """
        if self.options.batch_norm == "batch":
            raise TrainingError(OUT_OF_MEMORY)
        smaller = (self._attempt.largest_divisible + 1) // 2 if self._attempt else 0
        self.largest_micro_batch = sized(smaller, isinstance(self.options.micro, Tokens)) or None
        return self.largest_micro_batch or 0

    def _make_gradient_cache(self, replica: Replica) -> GradientCache:
        state = self.state

        def loss_context() -> AbstractContextManager[Any]:
            state.device.seed(derive_seed("whole batch", self.options.seed, self.step))
            return state.device.autocast(self._autocast)

        return GradientCache(replica, state.membership, state.stopwatch, loss_context, self.row_fields)

    def _count_retry(self, stats: StepStats) -> None:
        """Count an attempt that did not commit, and give up after too many in a row."""
        self._failed_tries += 1
        if Retry.SCALE in stats.retry_reasons and self.state.stopwatch.redone > 10 + self.step / 10:
            self.warn(_MANY_REDONE)
        if self._failed_tries == _MOST_TRIES:
            reasons = "; ".join(stats.retry_reasons)
            raise TrainingError(f"Step {self.step + 1} did not commit in {_MOST_TRIES} tries: {reasons}.")

    def _count_micro_batches(self, batch: int) -> int:
        return len(self.cut(batch))

    def _require_between_steps(self, action: str) -> None:
        if self._attempt:
            raise UsageError(f"Call engine.{action}() between steps, after engine.update().")

    def _require_own_weights(self, action: str) -> None:
        self._require_between_steps(action)
        if self._in_consensus and self.state.strategy.replica_count > 1:
            raise UsageError(
                f"During an evaluation the model holds the replicas' mean, and engine.{action}() needs this worker's "
                "own weights. Call it after the next step."
            )

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.progress.step

    @property
    def position(self) -> int:
        """The position in the stream of samples at which the next step begins."""
        return self.progress.position.offset

    @property
    def rank(self) -> int:
        """This worker's number among those launched together."""
        return self.state.group.rank

    @property
    def workers(self) -> int:
        """The number of workers that were launched together."""
        return self.state.group.size

    @property
    def scheduler(self) -> Schedulers:
        """The torch scheduler, which advances once for each update and is saved with the run.

        Assign it here if its length comes from `count_steps`. `ReduceLROnPlateau` is given the whole batch's loss.
        """
        return self.state.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Schedulers) -> None:
        self.state.scheduler = scheduler
        self.state.steering.has_scheduler = bool(self.state.schedulers)
        for each in self.state.schedulers:
            needed = [
                key
                for key, p in inspect.signature(each.step).parameters.items()
                if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
            ]
            if needed and not isinstance(each, ReduceLROnPlateau):
                raise UsageError(
                    f"The engine cannot give `{needed[0]}` to {type(each).__name__}.step(). Step it yourself, after "
                    "each update, and leave `scheduler` out."
                )

    def count_steps(
        self,
        data: Dataset[Any] | Iterable[Any] | None = None,
        *,
        epoch_end: str = "carry",
        skip: Sequence[Sequence[int]] | None = None,
    ) -> int:
        """Return the number of steps in the whole run. Pass `data` if `stop` is in epochs."""
        info = describe_dataset(data, epoch_end, self.options.seed, given=self.progress.config.is_given)
        steps = self.progress.measure(self.progress.config, info, None if skip is None else Skips.parse(skip)).steps
        if steps is None:
            raise InputError("The number of steps is not known beforehand. Give `stop` in steps, or a trace that ends.")
        return steps

    @contextmanager
    def consensus(self) -> Iterator[dict[str, float]]:
        """Return a context in which the model is the one to evaluate. All workers must enter it.

        Under gossip that is the replicas' mean, and with a schedule-free optimizer its average.
        """
        self.state.weights.reducer.wait()
        with self.state.optimizers.evaluating(), self.state.strategy.eval_model() as metrics:
            was_in_consensus = self._in_consensus
            self._in_consensus = True
            try:
                yield metrics
            finally:
                self._in_consensus = was_in_consensus

    def save(self, path: str | os.PathLike[str], *, wait: bool = True) -> None:
        """Write a checkpoint folder. All workers call this, between steps.

        With `wait=False`, it returns once the state is copied. The next `save`, `load` or `close` waits for the write,
        and raises its error if it has failed. Within `consensus`, as in `on_eval_end`, every gossip replica is saved
        with the mean that is being evaluated.
        """
        self._require_between_steps("save")
        self.state.save(local_copy(path), run={}, copy=not wait)
        if wait:
            self.state.writer.wait()
            self.state.group.barrier()

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a checkpoint, or from a run folder's newest one. All workers call this, between steps.

        The checkpoint may come from any number of workers and shards.
        """
        self._require_own_weights("load")
        self.state.writer.wait()  # it may be this checkpoint that is still being written
        self.state.group.barrier()
        folder = pulled(path)
        if not folder.exists() and backup_path(folder).exists():  # a kill came while it was being replaced
            folder = backup_path(folder)
        manifest = latest_checkpoint(folder / "checkpoints") or read_verified(folder)
        if copy := describe_copy(manifest):  # a live run may have moved on while the workers looked
            manifest = recreate_copy(self.state.group.gather(copy)[0])
        self.state.load(manifest, hyperparameters=True)
        self.state.weights.end_step()

    def snapshot(self) -> Snapshot:
        """Return a copy of the training state in the host's memory. All workers call this, between steps."""
        self._require_own_weights("snapshot")
        return self.state.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot, on all workers. `steps` then goes on from there, and the snapshot stays usable."""
        self._require_own_weights("restore")
        self.state.restore(snapshot)
        self.state.weights.end_step()

    def skip(self, start: int, end: int) -> None:
        """Pass over the positions from `start` up to `end`, besides those of the option `skip`.

        All workers call this, between steps. The range becomes part of the state that checkpoints and snapshots hold.
        """
        self._require_between_steps("skip")
        progress = self.progress
        added = Skips.parse([[int(start), int(end)]])
        if any(other != ["skip", added.plain()] for other in self.state.group.gather(["skip", added.plain()])):
            raise UsageError("All workers must call engine.skip() together, with the same positions.")
        if late := added.within(0, self.position) - progress.curriculum.skips:
            raise UsageError(f"The run is past the positions {late.plain()}. Restore an earlier snapshot to skip them.")
        progress.curriculum.added_skips |= added
        progress.set_config(progress.config)

    def close(self) -> None:
        """Finish any save, and leave the other workers. The model and the optimizer are then ordinary ones again.

        An engine is also a context manager, which closes it at the end of the block.
        """
        self.state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
