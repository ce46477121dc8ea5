"""The loop that the command line runs. All that it does beside taking steps is done by callbacks."""

import json
import os
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from vbtrain.comm.stats import StepStats, Votes, merge_votes
from vbtrain.data.sources import describe_dataset
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report, Step
from vbtrain.errors import EvaluationStopped, FolderGone, InputError, Interrupted, TrainingError, UsageError
from vbtrain.files import local_path
from vbtrain.tasks.losses import Loss, is_built_in, load_loss, unpack
from vbtrain.trainer.callback import BuiltinCallback, Callback, RunState, overrides
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.evaluator import Evaluator
from vbtrain.trainer.failure import FAILED, HeldError
from vbtrain.trainer.logs import strict_json
from vbtrain.trainer.options import TrainerOptions
from vbtrain.trainer.rehearsal import try_saving
from vbtrain.trainer.restore import present_config, restore, rewind
from vbtrain.trainer.setup import builtin_callbacks, check_arguments, claiming, rehearse, training_loss
from vbtrain.trainer.summary import summarize


class Trainer:
    """Trains with `engine` on `train`, and keeps a run folder in `output` as the command line does.

    >>> trainer = Trainer(engine, loss, train, val, output="runs/a", callbacks=[Mine()])
    >>> summary = trainer.fit()

    `options` are the fields of `TrainerOptions`. docs/library.md describes them.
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
        self.engine, self.loss, self.train, self.val = engine, load_loss(loss), train, val
        self._claim = output if isinstance(output, Claim) else None  # the command line claims the folder earlier
        self.output = output.folder.path if isinstance(output, Claim) else local_path(output) if output else None
        self.callbacks, self.options = list(callbacks), TrainerOptions(**options)
        self._run, self._stop_wanted, self._ending = RunState(), False, False
        self._logged: dict[str, float] = {}
        self._rewinds: int | None = None  # the engine's count of them that the run folder has followed
        check_arguments(self)
        self._held = HeldError(engine)
        self._evaluator = Evaluator(self, self._held)

    def fit(self) -> dict[str, Any]:
        """Train until the end, `stop_after`, a request to stop or a signal. Returns the summary."""
        with ExitStack() as cleanup:
            claim = self._claim or cleanup.enter_context(claiming(self))
            restored = self._rewinds not in (None, self.engine.state.rewinds) and not self.engine.state.loaded
            if claim and restored:  # since the last call, and that outranks the folder's checkpoint
                claim = replace(claim, checkpoint=None)
            steps = self._start(claim, cleanup)
            try:
                with closing(steps):
                    self._take_steps(steps)
                self._hear_stop_requests()  # and of any error that is still held
            except Interrupted as interruption:
                self._stop_alone(interruption)
            except Exception as error:
                self._save_after(error)
                if self._held.error and self._held.error is not error:  # the first error is the cause
                    raise self._held.error from None
                raise
            return self._end(claim)

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """The metrics of the model as it is now, on `dataset` or else on `val`. All workers must call this."""
        dataset = self.val if dataset is None else dataset
        if dataset is None or not describe_dataset(dataset, "carry", split="evaluation").size:
            raise InputError("An evaluation needs a data set with `__len__` and `__getitem__`.")
        with self._evaluator.consensus() as about_replicas:
            return self._evaluator.run(dataset) | about_replicas

    def request_stop(self) -> None:
        """Have all workers save and stop after this step. One worker's request is enough."""
        self._stop_wanted = True

    def log(self, values: Mapping[str, float | Tensor]) -> None:
        """Add numbers to the row that is written next: this step's, this evaluation's, or at the end the summary."""
        if reserved := values.keys() & self.engine.row_fields:
            raise UsageError(f"'{min(reserved)}' is already a field of the metrics. Give yours another name.")
        try:
            self._logged |= {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
        except (TypeError, ValueError, RuntimeError):
            raise UsageError("trainer.log() takes a dictionary of single numbers.") from None

    @property
    def signal(self) -> int | None:
        """The signal that stopped the run, if one did."""
        return self._run.signal

    @property
    def peak_speed(self) -> float | None:
        """The samples a second that the workers would train at their devices' peak FLOPS, where that is known."""
        return self._run.peak_speed and self._run.peak_speed * self.engine.progress.workers

    @property
    def ending(self) -> bool:
        """Whether no further step will be taken. It is the same on all workers."""
        at_stop_after = self.options.stop_after is not None and self.engine.step >= self.options.stop_after
        return self._ending or at_stop_after or bool(self.signal) or self.finished

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, as opposed to being stopped."""
        return self.engine.progress.finished or self._run.stream_ended

    def _start(self, claim: Claim | None, cleanup: ExitStack) -> Generator[Step, None, None]:
        engine, stateful = self.engine, by_name([each for each in self.callbacks if overrides(each, "state_dict")])
        engine.state.untrack()
        self._held.clear()
        self._mid_update = False
        engine.state.fingerprint.add(callbacks=sorted(stateful))
        self._run, self._stop_wanted, self._ending = restore(self, claim), False, False
        self._run.save_due |= self._rewinds not in (None, engine.state.rewinds) and not engine.state.loaded
        self._rewinds = engine.state.rewinds
        rehearse(self)
        steps = engine.steps(self.train, **self.options.for_steps())
        self._training_loss = training_loss(self)
        self._builtins: list[BuiltinCallback] = builtin_callbacks(
            self, self._run, claim, self._evaluator, self._publish_evaluation
        )
        cleanup.callback(setattr, self._evaluator, "signals", None)
        self._all = [*self._builtins, *self.callbacks]
        self._last_change = engine.state.steering.log[-1:]
        self._unagreed: list[tuple[Report, StepStats]] = []
        self._watched = any(overrides(callback, "on_step_end") for callback in self.callbacks)
        for callback in self._all:
            cleanup.callback(callback.close)
        for callback in self._builtins:
            callback.on_start(self)
        engine.state.group.barrier()  # the folder is ready, before any worker says that the run has started
        engine.state.track(stateful)
        for callback in self.callbacks:
            callback.on_start(self)
        self._follow_rewind()
        if claim:
            try_saving(engine.state, claim.folder)
        else:
            engine.state.callback_states()  # a swarm may hand them over
        self._save_tried = claim is None
        self._hear_stop_requests()
        return steps

    def _take_steps(self, steps: Iterator[Step]) -> None:
        self._between_steps()
        while not self.ending:
            if (step := next(steps, None)) is not None:
                self._take_step(step)
            else:  # a swarm has brought this peer to the end, or else the data has run out
                self._run.stream_ended = not self.engine.progress.finished
                if self._run.stream_ended and (stop := self.engine.progress.config.stop):
                    self.engine.warn(
                        f"The stream has ended after step {self.engine.step:,}, before `stop` ({stop}), and so does "
                        "the run. For several passes, make the stream itself repeat."
                    )
                self._synchronize(now=True)

    def _take_step(self, step: Step) -> None:
        engine, held = self.engine, self._held
        held.begin_step()
        for builtin in self._builtins:
            builtin.on_step_start(self, step)
        if not held.error:
            with held.catching():
                self._run_micro_batches(step)
        if held.error and engine.workers == 1:
            held.raise_on_all_workers()
        votes = merge_votes(each.votes() for each in self._builtins) | ({"stop": 1} if self._stop_wanted else {})
        if held.error:
            engine.abandon()
            votes[FAILED] = 1
        engine.vote(votes, {key: change for each in self._builtins for key, change in each.orders().items()})
        self._mid_update = True
        report = engine.update(
            wait=self._watched or not (self.options.overlap_forward and self._training_loss is self.loss)
        )
        self._mid_update = False
        if FAILED in engine.last_stats.votes:
            held.raise_on_all_workers()
        if not report.committed:
            for builtin in self._builtins:
                builtin.on_sync(self, [], engine.last_stats.votes)
            return
        if not self._save_tried and not report.get("skipped"):  # the optimizer has a state now
            self._save_tried = True
            try_saving(engine.state, None)
        self._unagreed.append((report, engine.last_stats))
        for callback in self.callbacks:
            with held.catching(), suppress(EvaluationStopped):  # one of its own; the run is about to stop
                callback.on_step_end(self, report)
        report.update(self._take_logged())
        self._follow_rewind(engine.last_stats.votes)
        self._synchronize(now=self.ending or any(callback.needs_sync() for callback in self._builtins))

    def _run_micro_batches(self, step: Step) -> None:
        for callback in self.callbacks:
            callback.on_step_start(self, step)
        with ExitStack() as guards:
            for builtin in self._builtins:
                guards.enter_context(builtin.around_step(self, step))
            for batch in step:
                self._forward_and_backward(batch)
                for callback in self.callbacks:
                    callback.on_micro_batch_end(self)

    def _forward_and_backward(self, batch: Any) -> None:
        total, count, metrics = unpack(self._training_loss(self.engine.model, batch))
        self.engine.backward(total, count, metrics=metrics, zero_if_empty=is_built_in(self.loss))

    def _synchronize(self, now: bool) -> None:
        """Log the steps that the workers have agreed on, and act on their votes. Gossip agrees only now and then."""
        own = [stats for _, stats in self._unagreed]
        if not (agreed := own and self.engine.state.strategy.agree(own, now)):
            return
        steps = [(report, stats) for (report, _), stats in zip(self._unagreed, agreed, strict=True)]
        for report, stats in steps:
            report.update(stats.means(), **({"skipped": True} if stats.not_finite else {}))
            self._log_row(report)
        self._unagreed = []
        self._ending |= "stop" in agreed[-1].votes
        if self._follow_rewind(agreed[-1].votes):
            return
        for callback in self._builtins:
            callback.on_sync(self, steps, agreed[-1].votes)
        self.engine.state.steering.take(agreed[-1].orders)
        if self._watched:
            self._hear_stop_requests()
        self._between_steps()

    def _between_steps(self) -> None:
        steering = self.engine.state.steering
        if steering.log[-1:] != self._last_change:
            self._last_change, self._run.save_due = steering.log[-1:], True
            self._run.config = present_config(self)
        if self.val is not None and self.finished:
            self._run.eval_due = self._run.last_eval.get("step") != self.engine.step
        for callback in self._builtins:
            callback.between_steps(self)

    def _follow_rewind(self, votes: Votes | None = None) -> bool:
        """If a callback has just taken the engine to another step, bring the run there too, and return True.

        `votes` are those of the step that is now void. A request to stop among them still holds.
        """
        state = self.engine.state
        if self._rewinds == state.rewinds:
            return False
        self._rewinds = state.rewinds
        self._unagreed = [(report, stats) for report, stats in self._unagreed if report["step"] <= state.step]
        rewind(self._run, state.step)
        self._run.config = present_config(self)
        self._last_change = state.steering.log[-1:]
        for builtin in self._builtins:
            builtin.on_rewind(self)
            builtin.on_sync(self, [], votes or {})
        self._hear_stop_requests()
        return True

    def _hear_stop_requests(self) -> None:
        """A request made since the step's votes were cast should not cost another step."""
        answers = self.engine.state.group.gather(FAILED if self._held.error else self._stop_wanted)
        if FAILED in answers:
            self._held.raise_on_all_workers()
        self._ending |= any(answers)

    def _publish_evaluation(self, metrics: dict[str, float]) -> None:
        for callback in self.callbacks:
            with self._held.catching():
                callback.on_eval_end(self, metrics)
        self._hear_stop_requests()  # after an error the metrics are incomplete, and the evaluation stays due
        if self._follow_rewind():
            return
        progress = self.engine.progress
        row = {"kind": "eval", "step": progress.step, "samples": progress.samples, **metrics, **self._take_logged()}
        self._run.last_eval = json.loads(strict_json(row))
        self._run.eval_due = False
        self._log_row(row)
        self._hear_stop_requests()
        self._follow_rewind()

    def _log_row(self, row: dict[str, Any]) -> None:
        for builtin in self._builtins:
            builtin.on_log(self, row)
        for callback in self.callbacks:
            with self._held.catching():
                callback.on_log(self, row)

    def _take_logged(self) -> dict[str, float]:
        logged, self._logged = self._logged, {}
        return logged

    def _stop_alone(self, interruption: Interrupted) -> None:
        """A worker on its own, such as a swarm's peer, has a whole state between steps. Others can only give up."""
        if self.engine.workers > 1 or self._unagreed:
            raise interruption
        self._run.signal, self._ending = interruption.signal or None, True

    def _save_after(self, error: Exception) -> None:
        """Save the last committed step, if its state is whole and all workers have stopped there."""
        is_whole = not self._unagreed and (isinstance(error, TrainingError) or not self._mid_update)
        if is_whole and not isinstance(error, FolderGone) and (self.engine.workers == 1 or self._held.can_save):
            for builtin in self._builtins:
                with suppress(Exception):  # the first error is the one to report
                    builtin.on_failure(self)

    def _end(self, claim: Claim | None) -> dict[str, Any]:
        self._between_steps()
        if claim and self.engine.rank == 0:
            self.output = claim.folder.place or self.output
        for builtin in self._builtins:
            builtin.on_end(self)
        self._evaluator.signals = None  # the run is saved, so what a callback evaluates now may finish
        status = "finished" if self.finished and not self.signal else "stopped"
        summary = summarize(self.engine, status, self._run, claim.folder if claim else None)
        for callback in self.callbacks:
            callback.on_end(self)
        summary |= {name: value for name, value in self._take_logged().items() if name not in summary}
        if claim and self.engine.rank == 0:
            claim.folder.write_summary(summary)
        self.engine.state.group.barrier()  # under torchrun, the first worker to exit ends the others
        return summary


def by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """A state is saved under its class's name, and numbered from the second of a class on."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named
