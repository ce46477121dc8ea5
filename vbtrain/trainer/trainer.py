"""The command line's loop around the engine: evaluation, checkpoints, signals, and memory that runs out."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vbtrain.comm.stats import StepStats
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report, Step
from vbtrain.engine.updater import NOT_FINITE
from vbtrain.errors import Interrupted, TrainingError
from vbtrain.run.job import Emit, Job
from vbtrain.run.task import Task
from vbtrain.schedule.duration import Duration
from vbtrain.schedule.progress import Progress
from vbtrain.tasks.losses import cross_entropy, unpack
from vbtrain.trainer.callbacks.evaluate import evaluate
from vbtrain.trainer.callbacks.logger import Records
from vbtrain.trainer.callbacks.signals import StepCancelled, Stopper

MOST_SKIPS = 20


class Timer:
    """Says when an interval has passed. Clocks differ among workers, so time is put to a vote."""

    def __init__(self, name: str, every: Duration, progress: Progress) -> None:
        self._name, self._every, self._progress = name, every, progress
        self._since, self._passed = time.monotonic(), self._intervals()

    def _intervals(self) -> int:
        progress = self._progress
        counts = {"steps": progress.position.step, "samples": progress.position.samples, "tokens": progress.tokens}
        done = progress.epochs if self._every.unit == "epochs" else counts.get(self._every.unit, 0)
        return math.floor(done / self._every.amount + 1e-9)

    def votes(self) -> list[str]:
        late = self._every.unit == "seconds" and time.monotonic() - self._since >= self._every.amount
        return [self._name] if late else []

    def counted_out(self) -> bool:
        return self._intervals() > self._passed

    def take(self, votes: list[str]) -> bool:
        due = self._name in votes or self.counted_out()
        if due:
            self._since, self._passed = time.monotonic(), self._intervals()
        return due


@dataclass
class Loop:
    job: Job
    task: Task
    engine: Engine
    records: Records
    stopper: Stopper
    emit: Emit
    beat: Callable[[], None]  # a sign of life for the launcher
    eval_due: bool

    def __post_init__(self) -> None:
        self._stepper, self._progress = self.engine._stepper, self.engine._state.progress
        self._backend = self.engine._state.backend
        self._unagreed: list[tuple[Report, StepStats]] = []
        self._stepper.trusts_loss = self.task.loss is cross_entropy
        self._skips = 0
        self.signal: int | None = None

    def run(self, steps: Iterator[Step]) -> dict[str, Any]:
        """Train until the end, `stop_after` or a signal. Returns the summary."""
        config, progress = self.job.config, self._progress
        self._eval_timer = Timer("eval", config.eval.every, progress)
        self._save_timer = Timer("save", config.checkpoint.every, progress)
        self._evaluate_if_due()
        try:
            for step in () if self._must_stop() else steps:
                self._compute(step)
                self._end_step()
                if self._must_stop():
                    break
        except Interrupted as interruption:
            if not self._backend.elastic:  # only a peer can save without the others
                raise
            self.signal = interruption.signal
        except TrainingError:
            if self._backend.elastic and not self._skips:  # a peer's state is its own, and whole between steps
                self.records.checkpoint()
            raise
        self.eval_due |= progress.finished and self.records.last_eval.get("step") != self.engine.step
        self._evaluate_if_due()
        self.records.checkpoint(self.eval_due)
        return self.records.finish("finished" if progress.finished and not self.signal else "stopped")

    def _must_stop(self) -> bool:
        return bool(self.signal) or (self._at_stop_after() and not self._progress.finished)

    def _at_stop_after(self) -> bool:
        return self.job.stop_after is not None and self.engine.step >= self.job.stop_after

    def _compute(self, step: Step) -> None:
        try:
            with self.stopper.droppable():
                for batch in step:
                    total, count, metrics = unpack(self.task.loss(self.task.model, batch))
                    self.engine.backward(total, count, metrics=metrics)
                    self.beat()
        except StepCancelled:
            if not self._backend.replicas_equal:  # gossip's neighbours may be past this step already
                raise Interrupted(self.stopper.number or 0) from None
            self._stepper.abandon()
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error):
                raise
            self._stepper.abandon()
            self._shrink(step)

    def _shrink(self, step: Step) -> None:
        failed = max(len(positions) for _, positions in step._pieces)
        if failed == 1:
            raise TrainingError(
                f"Out of memory in step {step.number}, with one sample. Use a smaller model or shard it."
            )
        smaller = (failed + 1) // 2
        if self.job.config.exact:
            raise TrainingError(
                f"Out of memory in step {step.number}. Smaller micro-batches would change the bits of an exact run, "
                f"so it stops here. To go on, resume with batch.micro={smaller}."
            )
        self._stepper.largest = smaller
        self.emit(
            "warning", f"Worker {self.engine.rank} ran out of memory; its micro-batches are now at most {smaller}."
        )

    def _end_step(self) -> None:
        self._stepper.votes += self.stopper.votes() + self._eval_timer.votes() + self._save_timer.votes()
        report, backend = self._stepper.update(), self._backend
        if self.job.config.compile:  # compiled code reads weights without a check on their arrival
            backend.wait()
        self.beat()
        self.engine._writer.check()
        if not report.committed:
            self.signal = Stopper.agreed(self._stepper.stats.votes) if backend.replicas_equal else None
            return
        self._unagreed.append((report, self._stepper.stats))
        due = self._eval_timer.counted_out() or self._save_timer.counted_out()
        if not (due or backend.should_agree() or self._progress.finished or self._at_stop_after()):
            return
        votes = self._agree()
        self.signal = Stopper.agreed(votes)
        self.eval_due = self._eval_timer.take(votes)
        self._evaluate_if_due()
        if self._save_timer.take(votes) and not self._skips:  # or pruning could leave only diverged checkpoints
            self.records.checkpoint(self.eval_due)

    def _agree(self) -> list[str]:
        """Log the steps since the last agreement, and return the latest votes."""
        (reports, own), self._unagreed = zip(*self._unagreed, strict=True), []
        all_stats = self._backend.agree(list(own))
        for report, stats in zip(reports, all_stats, strict=True):
            report.update(stats.means())
            if NOT_FINITE not in stats.votes:
                self._skips = 0
                continue
            report["skipped"] = True
            if report.get("loss_scale", 1) <= 1:  # above that, fp16 is still finding its scale
                self._skips += 1
                if self._skips == 1 and self.engine.rank == 0:
                    self.emit(
                        "warning", f"Step {report['step']} had a gradient that is not finite, and made no update."
                    )
        self.records.train(list(reports))
        if self._skips >= MOST_SKIPS or (self._progress.finished and self._skips >= max(3, self.engine.step / 2)):
            raise TrainingError(
                f"The gradient was not finite in {self._skips} steps in a row, up to step {self.engine.step}. "
                "Lower optimizer.lr, add lr.warmup or optimizer.clip_norm, or look for NaN in the data. "
                "Any checkpoints from before are kept."
            )
        return all_stats[-1].votes

    def _sign_of_life(self) -> None:
        self.beat()
        self._backend.pulse()

    def _evaluate_if_due(self) -> None:
        if not self.eval_due or self.signal:
            return
        if self.task.val is not None:
            micro = self._backend.group.gather(self._stepper.largest or self.job.config.batch.micro)
            with self.engine.consensus() as about_replicas:
                metrics, self.signal = evaluate(
                    self.task, self.job.config, self._backend.group, min(micro), self.stopper, self._sign_of_life
                )
                best = not self.signal and self.records.evaluated(metrics | about_replicas)
            if best:
                self.records.checkpoint_best()
        self.eval_due = bool(self.signal)


def _out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in texts)
