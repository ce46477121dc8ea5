"""Saves checkpoints when they are due, and prunes the old ones."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from vbtrain.checkpoint.manifest import amend_run, prune, step_folder
from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report, Step
from vbtrain.errors import FolderGone, TrainingError
from vbtrain.trainer.callback import BuiltinCallback, RunState, overrides
from vbtrain.trainer.folder import TRACE_TENSOR, RunFolder, writing_run_files
from vbtrain.trainer.interval import Interval
from vbtrain.trainer.options import CheckpointOptions

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

Plain = dict[str, Any]


class Checkpoints(BuiltinCallback):
    """A step is saved before it is evaluated, so that an evaluation that fails costs no training."""

    def __init__(self, run: RunState, engine: Engine, folder: RunFolder, options: CheckpointOptions) -> None:
        self._run, self._engine, self._folder, self._options = run, engine, folder, options
        self._interval, self._due = Interval("checkpoint.every", engine.state), False
        self._saved_step: int | None = None
        self._saved_facts = self._facts()

    def _facts(self) -> Plain:
        return {name: getattr(self._run, name) for name in ("last_eval", "eval_due", "stream_ended")}

    def on_start(self, trainer: "Trainer") -> None:
        state = self._engine.state
        first = state.group.rank == 0  # a network file system would remember that the others found nothing
        facts = first and [self._folder.holds_run, step_folder(self._folder.checkpoints, state.step).exists()]
        holds_run, here = state.group.gather(facts)[0]
        if state.loaded and here and not self._run.save_due:
            self._saved_step = state.step
        elif state.loaded and (self._run.save_due or not holds_run):
            # A branch is saved before its logs, or a kill would leave it nothing to resume.
            self._run.save_due = False
            self.save_step()
            state.writer.wait()

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        self._interval.begin_step()
        try:
            self._engine.state.writer.check()
        except TrainingError:
            if self._folder.place:  # or else the run is about to stop, and will save elsewhere
                raise

    def votes(self) -> Votes:
        return self._interval.votes()

    def needs_sync(self) -> bool:
        return self._interval.crossed()

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        self._due = bool(steps) and self._interval.take(votes)

    def between_steps(self, trainer: "Trainer") -> None:
        if self._run.save_due:
            self._run.save_due, self._saved_step = False, None
            self.save_step()
        elif trainer.ending or (self._due and not self._run.diverging):  # or pruning could leave only diverged ones
            self.save_step()
        self._due = False

    def on_end(self, trainer: "Trainer") -> None:
        """Add the last evaluation to the checkpoint that was taken before it."""
        engine, path = self._engine, step_folder(self._folder.checkpoints, self._engine.step)
        self.save_step()
        engine.state.writer.wait()
        if self._saved_facts == self._facts():
            return
        if self._run.stream_ended or any(overrides(callback, "state_dict") for callback in trainer.callbacks):
            self.save(path)  # more than the manifest has changed
            engine.state.writer.wait()
        elif engine.rank == 0:
            with writing_run_files():
                amend_run(path, self._facts())

    def on_failure(self, trainer: "Trainer") -> None:
        if not self._run.diverging and self._engine.step:
            self.save_step()
            self._engine.state.writer.wait()

    def save_step(self) -> None:
        if self._saved_step != self._engine.step:
            self._saved_step, self._saved_facts = self._engine.step, self._facts()
            self.save(step_folder(self._folder.checkpoints, self._engine.step))

    def save(self, path: Path) -> None:
        """With a config and its trace, a checkpoint is all that `vbtrain resume` needs."""
        config = self._run.config
        trace, run = self._engine.progress.config.trace, self._facts()
        tensors = {TRACE_TENSOR: torch.from_numpy(trace.sizes).int()} if trace and config else {}
        state, run = self._engine.state, ({"config": config} if config else {}) | self._run.launch | run
        rescue = (
            f"-rescued-{time.strftime('%Y%m%d-%H%M%S')}" if state.group.rank == 0 and not self._folder.place else ""
        )
        if not (rescue := state.group.gather(rescue)[0]):
            return state.save(path, run, tensors, self._prune)
        home = Path(f"{self._folder.path.absolute()}{rescue}")
        with suppress(TrainingError):  # the save before this one may have lost its folder too
            state.writer.wait()
        state.save(step_folder(home / "checkpoints", state.step), run, tensors)
        state.writer.wait()
        state.group.barrier()
        raise FolderGone(
            f"{self._folder.path} was deleted while the run trained. Step {state.step:,} is saved in {home}."
        )

    def _prune(self) -> None:
        self._folder.flush_logs()
        prune(self._folder.checkpoints, self._options.keep)
