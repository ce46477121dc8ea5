"""Saves checkpoints when they are due, and prunes the old ones."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from vbtrain.checkpoint.manifest import Damaged, amend_run, is_permanent, list_steps, newest_whole, prune, step_folder
from vbtrain.comm.stats import StepStats, Votes, merge_votes
from vbtrain.duration import AUTO, Duration
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report, Step
from vbtrain.errors import FolderGone, InputError, TrainingError
from vbtrain.trainer.callback import BuiltinCallback, RunState, overrides
from vbtrain.trainer.folder import TRACE_TENSOR, RunFolder, read_summary, writing_run_files
from vbtrain.trainer.interval import Interval
from vbtrain.trainer.options import CheckpointOptions

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

Plain = dict[str, Any]

# For `checkpoint.every: auto`.
_SHARE_OF_TIME = 0.02
_SHORTEST_SECONDS, _LONGEST_SECONDS = 2.0, 600.0
_GUESSED_SECONDS_PER_PARAMETER = 3e-8  # until a save has been timed: 12 bytes with Adam, at 400 MB a second


class Checkpoints(BuiltinCallback):
    """A step that is due to be saved is saved before it is evaluated."""

    def __init__(self, run: RunState, engine: Engine, folder: RunFolder, options: CheckpointOptions) -> None:
        self._run, self._engine, self._folder, self._options = run, engine, folder, options
        self._pause_seconds = _GUESSED_SECONDS_PER_PARAMETER * sum(
            each.numel() for each in engine.model.parameters() if each.requires_grad
        )
        self._intervals = {"checkpoint.every": Interval("checkpoint.every", engine.progress, self._every)}
        if keep_every := options.keep_every:
            self._intervals["keep_every"] = Interval("checkpoint.keep_every", engine.progress, lambda: keep_every)
        self._due = False
        self._permanent: set[int] = set()  # steps that are never pruned
        self._saved_step: int | None = None
        self._saved_facts = self._facts()

    def _every(self) -> Duration:
        state = self._engine.state
        if (every := state.steering.intervals["checkpoint.every"]) != AUTO:
            return every
        if state.group.rank:  # the first worker's save takes the longest, so it alone decides
            return Duration(math.inf, "seconds")
        cost = self._pause_seconds + state.writer.background_seconds
        return Duration(min(_LONGEST_SECONDS, max(_SHORTEST_SECONDS, cost / _SHARE_OF_TIME)), "seconds")

    def _facts(self) -> Plain:
        facts = {name: getattr(self._run, name) for name in ("last_eval", "eval_due", "stream_ended")}
        return facts | {"permanent": self._engine.step in self._permanent, "loss_watch": asdict(self._run.loss_watch)}

    def on_start(self, trainer: "Trainer") -> None:
        state = self._engine.state
        # Only the first worker looks: a network file system would remember that the others found nothing.
        holds_run, here, permanent = state.group.gather(self._inspect_folder() if state.group.rank == 0 else None)[0]
        if permanent:
            self._permanent.add(state.step)
        if state.loaded and here and not self._run.save_due:
            self._saved_step, self._saved_facts = state.step, self._facts()
        elif state.loaded and (self._run.save_due or not holds_run):
            # A branch is saved before its logs, or a kill would leave it nothing to resume.
            self._run.save_due = False
            self.save_step()
            state.writer.wait()

    def _inspect_folder(self) -> list[bool]:
        """Return whether the folder holds a run, whether it has this step's checkpoint, and whether that must stay."""
        summary, steps = read_summary(self._folder), list_steps(self._folder.checkpoints)
        last = steps.get(summary.get("steps", -1)) if summary.get("status") == "finished" else None
        if last and not is_permanent(last):  # in a folder of version 0.1.0, only the summary says so
            with suppress(Damaged), writing_run_files():
                amend_run(last, {"permanent": True})
        present = steps.get(self._engine.step)
        return [self._folder.holds_run, bool(present), bool(present and is_permanent(present))]

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        for interval in self._intervals.values():
            interval.begin_step()
        try:
            self._engine.state.writer.check()
        except TrainingError:
            if self._folder.place:  # or else the run is about to stop, and will save elsewhere
                raise

    def votes(self) -> Votes:
        return merge_votes(interval.votes() for interval in self._intervals.values())

    def needs_sync(self) -> bool:
        return any(interval.crossed() for interval in self._intervals.values())

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        due = [name for name, interval in self._intervals.items() if steps and interval.take(votes)]
        self._due = bool(due)
        if "keep_every" in due:
            self._permanent.add(self._engine.step)

    def between_steps(self, trainer: "Trainer") -> None:
        if trainer.ending:
            self._run.loss_watch.end_at(self._engine.step, trainer.finished)
        if trainer.finished:
            self._permanent.add(self._engine.step)
        if self._run.save_due:
            self._run.save_due, self._saved_step = False, None
            self.save_step()
        elif trainer.ending or (self._due and (not self._run.diverging or self._engine.step in self._permanent)):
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

    def on_rewind(self, trainer: "Trainer") -> None:
        """Save this step before the later checkpoints are set aside, so that a kill always leaves one."""
        self._saved_step = None
        self._permanent = {step for step in self._permanent if step <= self._engine.step}
        self.save_step()
        self._engine.state.writer.wait()

    def on_failure(self, trainer: "Trainer") -> None:
        if not self._run.diverging and self._engine.step:
            self.save_step()
            self._engine.state.writer.wait()
            self._engine.state.group.barrier()  # the first worker to exit ends the others
            log.info(f"Step {self._engine.step:,} is saved.")

    def save_step(self) -> None:
        if self._saved_step != self._engine.step:
            self._saved_step, self._saved_facts = self._engine.step, self._facts()
            self.save(step_folder(self._folder.checkpoints, self._engine.step))

    def save(self, path: Path) -> None:
        """With a config and its trace, a checkpoint is all that `vbtrain resume` needs."""
        state, config, began = self._engine.state, self._run.config, time.monotonic()
        trace = self._engine.progress.config.trace
        tensors = {TRACE_TENSOR: torch.from_numpy(trace.sizes).int()} if trace and config else {}
        run = ({"config": config} if config else {}) | self._run.launch | self._facts()
        is_gone = state.group.rank == 0 and not self._folder.place
        if suffix := state.group.gather(f"-rescued-{time.strftime('%Y%m%d-%H%M%S')}" if is_gone else "")[0]:
            self._rescue(Path(f"{self._folder.path.absolute()}{suffix}"), run, tensors)
        state.save(path, run, tensors, partial(self._prune, self._run.loss_watch.good_steps()))
        self._pause_seconds = time.monotonic() - began

    def _rescue(self, home: Path, run: Plain, tensors: dict[str, torch.Tensor]) -> NoReturn:
        state = self._engine.state
        with suppress(TrainingError):  # the save before this one may have lost its folder too
            state.writer.wait()
        state.save(step_folder(home / "checkpoints", state.step), run, tensors)
        state.writer.wait()
        state.group.barrier()
        raise FolderGone(
            f"{self._folder.path} was deleted while the run trained. Step {state.step:,} is saved in {home}."
        )

    def _prune(self, good_steps: list[int]) -> None:
        self._folder.flush_logs()
        prune(self._folder.checkpoints, self._options.keep, good_steps, self._permanent)

    def go_back_to(self, good_step: int) -> str | None:
        """Set aside the checkpoints after a step, and return the path of the newest that is left. All call this."""
        state, newest = self._engine.state, None
        state.writer.wait()
        if state.group.rank == 0:
            with writing_run_files(), suppress(InputError):
                self._folder.set_aside_after(good_step)
                newest = newest_whole(self._folder.checkpoints, verify=False)
        place = self._folder.place or self._folder.path
        branched_from = state.loaded and state.loaded.step <= good_step and str(state.loaded.folder)
        return state.group.gather(str(place / "checkpoints" / newest.folder.name) if newest else branched_from or None)[
            0
        ]
