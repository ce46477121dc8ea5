"""The Trainer, which the command line runs too. loop.py takes its steps, and callbacks do everything else."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vbtrain.buckets.local import local_copy
from vbtrain.data.sources import describe_dataset
from vbtrain.engine.engine import Engine
from vbtrain.errors import InputError, Interrupted, UsageError
from vbtrain.tasks.losses import Loss, load_loss
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.callbacks.regroup import Regrouping
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.evaluator import Evaluator
from vbtrain.trainer.failure import HeldError
from vbtrain.trainer.loop import TrainingLoop
from vbtrain.trainer.options import TrainerOptions
from vbtrain.trainer.setup import check_arguments, claiming
from vbtrain.trainer.summary import summarize


class Trainer:
    """A trainer runs an engine's loop, with evaluation, checkpoints, logs and callbacks, as the command line does.

    >>> trainer = Trainer(engine, loss, train, val, output="runs/a", callbacks=[Mine()])
    >>> summary = trainer.fit()

    - `loss` is a function as in a config, or `"cross-entropy"`.
    - `train` and `val` are data sets. `train` may be a stream, and `val` may be left out.
    - `output` is the run folder, or its URL in a bucket. Without it, nothing is written.
    - `callbacks` are called in the order of the list.
    - `shuffle`, `epoch_end`, `collate`, `loaders`, `shared`, `skip` and `weights` are passed to `Engine.steps`.
    - `checkpoint` and `eval` are dictionaries with the keys of those sections of the config.
    - `resume` is True by default, which continues a run in `output`. False refuses to do so. A path names a checkpoint,
      or another run, to continue from.
    - `stop_after` is a step after which to save and return.
    - `metrics` is a dictionary of torchmetrics.
    - `max_loss`, `compile` and `graphs` mean the same as in a config, and `tensorboard`, `wandb` and `mlflow` the same
      as in its section `log`.
    """

    def __init__(
        self,
        engine: Engine,
        loss: Loss | str,
        train: Any,
        val: Any = None,
        output: str | os.PathLike[str] | Claim | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        self.engine = engine
        self.loss = load_loss(loss)
        self.train = train
        self.val = val
        self._claim: Claim | None = None
        self.output: Path | None = None
        if isinstance(output, Claim):  # the command line claims the folder before it builds the Trainer
            self._claim = output
            self.output = output.folder.path
        elif output:
            self.output = local_copy(output)
        self.callbacks = list(callbacks)
        self.options = TrainerOptions(**options)
        if self.options.shared is None:
            self.options.shared = engine.progress.config.is_given
        self.stream_examples: Any = None  # for the preflight: the first items of another copy of a stream
        self.elastic_nodes = False  # for the preflight: the launcher lets further nodes join
        check_arguments(self)
        self._held = HeldError(engine)
        self._evaluator = Evaluator(self, self._held)
        self._loop = TrainingLoop(self, self._held, self._evaluator)

    def fit(self) -> dict[str, Any]:
        """Train, and return the run's summary.

        Training goes on until the run's end, `stop_after`, a request to stop or a signal. It raises `TrainingError` if
        the loss blows up.
        """
        loop = self._loop
        with ExitStack() as cleanup:
            claim = self._claim or cleanup.enter_context(claiming(self))
            if claim and loop.engine_was_restored():  # the snapshot takes precedence over the folder's checkpoint
                claim = replace(claim, checkpoint=None)
            steps = loop.start(claim, cleanup)
            regrouping = next((builtin for builtin in loop.builtins if isinstance(builtin, Regrouping)), None)
            if regrouping:
                cleanup.enter_context(regrouping.holding(self))
            try:
                with closing(steps):
                    loop.take_steps(steps)
                loop.gather_stop_requests()  # this also raises any error that is still held
            except Interrupted as interruption:
                loop.stop_after_interruption(interruption)
            except Exception as error:
                loop.save_after_error(error)
                if self._held.error and self._held.error is not error:  # the first error is the cause
                    raise self._held.error from None
                raise
            if regrouping:
                regrouping.leave_if_others_stay(self)
            return self._end(claim)

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """Return the metrics of the current model on `dataset`, or else on `val`. All workers must call this."""
        dataset = self.val if dataset is None else dataset
        if dataset is None or not describe_dataset(dataset, "carry", split="evaluation").size:
            raise InputError("An evaluation needs a data set with `__len__` and `__getitem__`.")
        with self._evaluator.consensus() as replica_metrics:
            return self._evaluator.run(dataset) | replica_metrics

    def request_stop(self) -> None:
        """Have all workers save and stop after this step. One worker's request is enough."""
        self._loop.stop_requested = True

    def log(self, values: Mapping[str, float | Tensor]) -> None:
        """Add numbers to the row that is written next: this step's, this evaluation's, or at the end the summary."""
        if reserved := values.keys() & self.engine.row_fields:
            raise UsageError(f"'{min(reserved)}' is already a field of the metrics. Give yours another name.")
        try:
            floats = dict(zip(values, self.engine.state.device.read(list(values.values())), strict=True))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError("trainer.log() takes a dictionary of single numbers.") from None
        self._loop.logged |= {name: value if isinstance(value, int) else floats[name] for name, value in values.items()}

    @property
    def signal(self) -> int | None:
        """The number of the signal that stopped the run, or None."""
        return self._loop.run.signal

    @property
    def peak_speed(self) -> float | None:
        """The samples per second that all workers would reach at their devices' peak FLOPS, or None if unknown."""
        per_worker = self._loop.run.peak_speed
        return per_worker and per_worker * self.engine.progress.workers

    @property
    def ending(self) -> bool:
        """Whether no further step will be taken. It is the same on all workers."""
        at_stop_after = self.options.stop_after is not None and self.engine.step >= self.options.stop_after
        return self._loop.run.stop_agreed or at_stop_after or bool(self.signal) or self.finished

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, as opposed to being stopped."""
        return self.engine.progress.finished or self._loop.run.stream_ended

    def _end(self, claim: Claim | None) -> dict[str, Any]:
        """Save the last checkpoint and the model, call `on_end`, and write and return the summary."""
        loop = self._loop
        loop.between_steps()
        if claim and self.engine.rank == 0:
            self.output = claim.folder.current_path or self.output
        for builtin in loop.builtins:
            builtin.on_end(self)
        self._evaluator.signals = None  # the run is saved, so a signal need not interrupt a callback's evaluation
        status = "finished" if self.finished and not self.signal else "stopped"
        summary = summarize(self.engine, status, loop.run, claim.folder if claim else None)
        for callback in self.callbacks:
            callback.on_end(self)
        summary |= {name: value for name, value in loop.take_logged().items() if name not in summary}
        if claim and self.engine.rank == 0:
            claim.folder.write_summary(summary)
            claim.folder.publish(self.engine.state.writer.beat)
        self.engine.state.group.barrier()  # under torchrun, the first worker to exit ends the others
        return summary
