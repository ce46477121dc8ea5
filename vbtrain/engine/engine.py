"""The public face of the training loop. The command line drives this same class."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from vbtrain.checkpoint.manifest import newest_whole, read_whole
from vbtrain.checkpoint.write import Writer, displaced
from vbtrain.comm.allreduce.reducer import AllReduce
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Backend
from vbtrain.data.batches import Collate
from vbtrain.data.sources import describe_dataset
from vbtrain.engine.options import EngineOptions
from vbtrain.engine.setup import assemble
from vbtrain.engine.step import Report, Step
from vbtrain.engine.stepper import Stepper
from vbtrain.errors import InputError
from vbtrain.schedule.adaptive import Adaptive, Timed
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.duration import Duration
from vbtrain.schedule.trace import Trace
from vbtrain.schedule.tracefile import read_trace

log = logging.getLogger(__name__)

Length = int | str


class Engine:
    """Trains `model` with `optimizer` on the batch sizes of `trace`, on however many workers there are.

    >>> engine = Engine(model, optimizer, trace="ramp.csv", micro=32, rule="root")
    >>> for step in engine.steps(dataset):
    ...     for inputs, targets in step:
    ...         engine.backward(cross_entropy(model(inputs), targets, reduction="sum"), count=len(targets))
    ...     report = engine.update()

    The options mean what the config keys of the same names do; docs/library.md lists them. Move the model to its
    device first, as its parameters become views of one buffer.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        trace: str | os.PathLike[str] | int | Sequence[int] | Adaptive | Timed | Trace,
        *,
        micro: int = 32,
        trace_end: str = "stop",
        stop: Length | None = None,
        rule: str = "root",
        reference_batch: int | None = None,
        schedule: str = "constant",
        warmup: Length = 0,
        milestones: Sequence[Length] = (),
        factor: float = 0.1,
        clock: str = "auto",
        scheduler: LRScheduler | None = None,
        clip_norm: float | None = None,
        noise_scale: bool = False,
        seed: int = 0,
        exact: bool = False,
        threads: int | None = None,
        precision: str = "fp32",
        shards: int | str = "auto",
        state_dtype: str = "fp32",
        gradient_dtype: str = "fp32",
        parameter_dtype: str = "fp32",
        keep_fp32: Sequence[str] = (),
        no_overlap: Sequence[str] = (),
        backend: Backend | None = None,
        group: ProcessGroup | WorkerGroup | None = None,
    ) -> None:
        schedule_config = ScheduleConfig(
            _batches(trace, trace_end),
            rule,
            reference_batch,
            schedule,
            Duration.parse(warmup),
            tuple(map(Duration.parse, milestones)),
            factor,
            clock,
            None if stop is None else Duration.parse(stop),
        )
        settings = EngineOptions(
            micro, clip_norm, noise_scale, seed, exact, threads, precision, shards,
            state_dtype, gradient_dtype, parameter_dtype, keep_fp32, no_overlap,
        )  # fmt: skip
        self._state, accumulator = assemble(model, optimizer, schedule_config, settings, backend or AllReduce(), group)
        self._stepper = Stepper(self._state, accumulator, settings)
        self._writer = Writer(self._state.backend.group)
        self.scheduler = scheduler

    @property
    def scheduler(self) -> LRScheduler | None:
        """Advances once an update and is saved with the rest. Set it here if sizing it needs `count_steps`."""
        return self._state.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: LRScheduler | None) -> None:
        self._state.scheduler = scheduler

    @property
    def rank(self) -> int:
        """This worker's number among those launched together."""
        return self._state.backend.group.rank

    @property
    def workers(self) -> int:
        return self._state.backend.group.size

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._state.step

    def count_steps(self, data: Dataset[Any] | Iterable[Any] | None = None, *, epoch_end: str = "carry") -> int:
        """How many steps the whole run has. `data` is needed where `stop` is in epochs."""
        steps = self._state.progress.config.lengths(describe_dataset(data, epoch_end)).steps
        if steps is None:
            raise InputError("The number of steps is not known beforehand. Give `stop` in steps, or a trace that ends.")
        return steps

    def steps(
        self,
        data: Dataset[Any] | Iterable[Any],
        *,
        shuffle: bool | None = None,
        epoch_end: str = "carry",
        collate: Collate | None = None,
        loaders: int = 0,
        shared: bool = False,
    ) -> Iterator[Step]:
        """Yield steps from where the run stands. One that did not commit is yielded again.

        A data set with a length is shuffled unless told otherwise. Any other iterable of samples is a stream: this
        worker's own, or with `shared` the same on all workers.
        """
        return self._stepper.steps(self._stepper.open(data, shuffle, epoch_end, collate, loaders, shared))

    def backward(
        self,
        loss: Tensor,
        count: int | Tensor,
        *,
        gradient: Tensor | None = None,
        metrics: Mapping[str, float | Tensor] | None = None,
    ) -> None:
        """Back-propagate the SUM of `count` losses; or, with `gradient`, that sum's gradient at the tensor `loss`.

        `metrics` are further sums, which the report holds divided by the step's count.
        """
        self._stepper.backward(loss, count, gradient, metrics or {})

    def reduce(self) -> bool:
        """Optional: put the averaged gradients in each `.grad`, to read or edit. All workers must do the same.

        False means that there are none, as the step will be skipped or redone. Call `update` either way.
        """
        return self._stepper.reduce(whole=True).usable

    def update(self) -> Report:
        """End the step. Every worker calls this, whether or not it had a micro-batch."""
        report = self._stepper.update()
        self._state.backend.wait()
        return report

    def consensus(self) -> AbstractContextManager[dict[str, float]]:
        """Within this block, on all workers, the model is the one to evaluate: under gossip, the replicas' mean."""
        return self._state.backend.consensus()

    def save(self, path: str | os.PathLike[str], *, wait: bool = True) -> None:
        """Write a checkpoint folder, on all workers. Without `wait`, return once the state is copied."""
        self._stepper.require_between_steps("save")
        self._writer.start(Path(path), self._state.part(), {"step": self.step, "run": {}})
        if wait:
            self._writer.wait()
            self._state.backend.group.gather(None)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, or a run folder's newest, whatever workers and shards wrote it."""
        self._stepper.require_between_steps("load")
        folder = Path(path)
        if not folder.exists() and displaced(folder).exists():  # a kill came while it was being replaced
            folder = displaced(folder)
        manifest = newest_whole(folder / "checkpoints") or read_whole(folder)
        self._state.load(manifest, hyperparameters=True)

    def close(self) -> None:
        """Finish any save and leave the other workers. The model keeps its weights."""
        try:
            self._writer.wait()
        finally:
            self._stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _batches(trace: Any, end: str) -> Trace | Adaptive | Timed:
    if isinstance(trace, Trace | Adaptive | Timed):
        return trace
    if isinstance(trace, int):
        return Trace.constant(trace)
    if isinstance(trace, str | os.PathLike):
        read, warnings = read_trace(Path(trace), end)
        for warning in warnings:
            log.warning(warning)
        return read
    return Trace(trace, end)
