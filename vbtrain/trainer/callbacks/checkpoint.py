"""Saves checkpoints when they are due, and prunes the old ones."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from vbtrain.buckets.local import url_of
from vbtrain.checkpoint.manifest import (
    TRACE_TENSOR,
    Damaged,
    is_permanent,
    latest_checkpoint,
    list_steps,
    prune,
    remove,
    step_folder,
    update_run_record,
)
from vbtrain.checkpoint.stored import StoredRun
from vbtrain.comm.stats import StepStats, Votes, merge_votes
from vbtrain.duration import AUTO, Duration
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report, Step
from vbtrain.errors import FolderGone, InputError, TrainingError
from vbtrain.trainer.callback import BuiltinCallback, RunState, overrides
from vbtrain.trainer.failure import HeldError
from vbtrain.trainer.folder import RunFolder, read_summary, writing_run_files
from vbtrain.trainer.interval import Interval
from vbtrain.trainer.options import CheckpointOptions
from vbtrain.trainer.settings import changed_keys

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

Plain = dict[str, Any]

_UPLOADS = "uploads"  # the vote that says how many checkpoints are on their way to a bucket
# How many checkpoints may wait for a bucket: at least 3, and more of a small model, up to about 250 MB with Adam.
_FEWEST_UPLOADS = 3
_MOST_UPLOADS = 16
_QUEUED_PARAMETERS = 20_000_000
_RESERVED_UPLOADS = 2  # of these, for the saves that cannot be put off: `best`, `keep_every` and live changes

# For `checkpoint.every: auto`.
_SHARE_OF_TIME = 0.02
_SHORTEST_SECONDS = 2.0
_SHORTEST_SECONDS_IN_BUCKET = 30.0  # requests cost money
_LONGEST_SECONDS = 600.0
_GUESSED_SECONDS_PER_PARAMETER = 3e-8  # until a save has been timed: 12 bytes with Adam, at 400 MB a second
_NEVER = Duration(math.inf, "seconds")


@lru_cache(maxsize=1)  # every step asks several times
def _automatic_interval(seconds_a_save: float, in_bucket: bool) -> Duration:
    shortest = _SHORTEST_SECONDS_IN_BUCKET if in_bucket else _SHORTEST_SECONDS
    return Duration(min(_LONGEST_SECONDS, max(shortest, seconds_a_save / _SHARE_OF_TIME)), "seconds")


def changes_are_saved(trainer: "Trainer", run: RunState) -> bool:
    """Return whether a checkpoint holds all live changes. Only at the run's end does this wait for a bucket."""
    writer = trainer.engine.state.writer
    if trainer.ending:
        writer.wait()
    return not run.save_due and writer.has_stored(run.changes_saved_at)


class Checkpoints(BuiltinCallback):
    """Saves and prunes the run's checkpoints. A step's checkpoint is taken before that step's evaluation."""

    def __init__(
        self, run: RunState, engine: Engine, folder: RunFolder, options: CheckpointOptions, held: HeldError
    ) -> None:
        self._held = held
        self._run = run
        self._engine = engine
        self._folder = folder
        self._options = options
        self._in_bucket = bool(url_of(folder.path))
        engine.state.writer.guard = folder.lease.require if folder.lease else None
        trainable = sum(parameter.numel() for parameter in engine.model.parameters() if parameter.requires_grad)
        self._pause_seconds = _GUESSED_SECONDS_PER_PARAMETER * trainable  # how long a save blocks training
        self._intervals = {
            "checkpoint.every": Interval("checkpoint.every", engine.progress, self._every, run.period_starts)
        }
        if keep_every := options.keep_every:
            self._intervals["keep_every"] = Interval(
                "checkpoint.keep_every", engine.progress, lambda: keep_every, run.period_starts
            )
        engine.state.writer.max_uploads = min(
            _MOST_UPLOADS, max(_FEWEST_UPLOADS, _QUEUED_PARAMETERS // max(1, trainable))
        )
        self._uploads = 0  # the same on all workers
        self._due = False
        self._is_ending = False  # then no step follows, and a copy of the state would only delay the commit
        self._permanent: set[int] = set()  # steps that are never pruned
        self._saved_step: int | None = None
        self._saved_metadata = self._metadata()

    def _every(self) -> Duration:
        """Return the interval between checkpoints. For `auto`, it follows from how long a save takes."""
        state = self._engine.state
        every = state.steering.intervals["checkpoint.every"]
        if every.unit != AUTO.unit:
            return every
        if state.group.rank:  # the first worker also commits, so it alone decides
            return _NEVER
        return _automatic_interval(self._pause_seconds + state.writer.background_seconds, self._in_bucket)

    def _metadata(self) -> Plain:
        """Return the part of the run state that goes into a checkpoint's manifest."""
        return {
            "last_eval": self._run.last_eval,
            "eval_due": self._run.eval_due,
            "stream_ended": self._run.stream_ended,
            "permanent": self._engine.step in self._permanent,
            "loss_watch": asdict(self._run.loss_watch),
            "buffer_rules": self._run.findings.buffer_rules,
        }

    def on_start(self, trainer: "Trainer") -> None:
        state = self._engine.state
        # Only the first worker looks, because a network file system would cache the others' failed look-ups.
        inspection = self._inspect_folder() if state.group.rank == 0 else None
        holds_run, step_is_saved, permanent = state.group.gather(inspection)[0]
        if permanent or self._run.permanent_wanted_at == state.step:
            self._permanent.add(state.step)
        if state.loaded and step_is_saved and not self._run.save_due:
            self._saved_step = state.step
            self._saved_metadata = self._metadata()
        elif state.loaded and ((self._run.save_due and not self._run.is_regrouped) or not holds_run):
            # A branched run saves before it writes its logs. Otherwise a kill could leave it nothing to resume from.
            self._run.save_due = False
            self.save_step()
            state.writer.wait()

    def _inspect_folder(self) -> list[bool]:
        """Return whether the folder holds a run, whether it has this step's checkpoint, and whether that is permanent.

        This also marks the last checkpoint of a finished run as permanent, if it is not yet.
        """
        summary = read_summary(self._folder)
        steps = list_steps(self._folder.checkpoints)
        last = steps.get(summary.get("steps", -1)) if summary.get("status") == "finished" else None
        if last and not is_permanent(last):  # in a folder of version 0.1.0, only the summary marks it as final
            with suppress(Damaged), writing_run_files():
                update_run_record(last, {"permanent": True}, self._folder.require_lease)
        present = steps.get(self._engine.step)
        return [self._folder.holds_run, bool(present), bool(present and is_permanent(present))]

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        for interval in self._intervals.values():
            interval.begin_step()
        try:
            self._engine.state.writer.check()
            if self._in_bucket:
                self._folder.require_lease()
        except TrainingError:
            if self._folder.current_path:  # if the folder was deleted, the run is about to stop and save elsewhere
                raise

    def votes(self) -> Votes:
        votes = merge_votes(interval.votes() for interval in self._intervals.values())
        uploads = self._engine.state.writer.uploads
        return votes | {_UPLOADS: uploads} if uploads else votes

    def needs_sync(self) -> bool:
        return any(interval.crossed() for interval in self._intervals.values())

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        due = [name for name, interval in self._intervals.items() if steps and interval.take(votes)]
        self._due |= bool(due)
        self._uploads = votes.get(_UPLOADS, 0)
        if due:
            self._run.save_wanted_at = self._engine.step
        if "keep_every" in due:
            self._run.permanent_wanted_at = self._engine.step
            self._permanent.add(self._engine.step)

    def between_steps(self, trainer: "Trainer") -> None:
        self._is_ending = trainer.ending
        if trainer.ending:
            self._run.loss_watch.end_at(self._engine.step, trainer.finished)
        if trainer.finished:
            self._permanent.add(self._engine.step)
        is_permanent_step = self._engine.step in self._permanent
        reserve = 0 if self._run.save_due or is_permanent_step else _RESERVED_UPLOADS
        if not trainer.ending and self._uploads >= self._engine.state.writer.max_uploads - reserve:
            if is_permanent_step:
                self.warn_of_skip("checkpoint.keep_every")
                self._permanent.remove(self._engine.step)
            return  # the save stays due until the bucket has taken the earlier ones
        if self._run.save_due:
            self._run.save_due = False
            self._run.changes_saved_at = self._run.save_wanted_at = self._engine.step
            self._saved_step = None
            self.save_step()
        elif trainer.ending or (self._due and (not self._run.diverging or is_permanent_step)):
            self.save_step()
        self._due = False

    @property
    def queue_is_full(self) -> bool:
        """Whether so many checkpoints wait for the bucket that another would hold up the next step."""
        return self._uploads >= self._engine.state.writer.max_uploads

    def warn_of_skip(self, key: str) -> None:
        log.warning(
            f"{self._uploads} checkpoints are still waiting for the bucket, so step {self._engine.step:,} is not saved "
            f"for `{key}`."
        )

    def on_end(self, trainer: "Trainer") -> None:
        """Save the last step, and update its checkpoint with what has changed since, such as the last evaluation."""
        engine = self._engine
        path = step_folder(self._folder.checkpoints, engine.step)
        self.save_step()
        engine.state.writer.wait()
        if self._saved_metadata == self._metadata():
            return
        if self._run.stream_ended or any(overrides(callback, "state_dict") for callback in trainer.callbacks):
            self.save(path)  # more than the manifest has changed
            engine.state.writer.wait()
        elif engine.rank == 0:
            with writing_run_files():
                update_run_record(path, self._metadata(), self._folder.require_lease)

    def on_rewind(self, trainer: "Trainer") -> None:
        """Save this step before the later checkpoints are set aside, so that a kill always leaves one."""
        self._saved_step = None
        self._run.save_wanted_at = self._run.permanent_wanted_at = -1
        self._permanent = {step for step in self._permanent if step <= self._engine.step}
        self._run.changes_saved_at = min(self._run.changes_saved_at, self._engine.step)
        self.save_step()
        self._engine.state.writer.wait()
        if (
            self._run.rewound_by_rollback and self._engine.rank == 0
        ):  # set aside, they would fill the disk over a long run
            with writing_run_files():
                self._folder.require_lease()
                for step, folder in list_steps(self._folder.checkpoints).items():
                    if step > self._engine.step:
                        remove(folder)

    def on_failure(self, trainer: "Trainer", obstacle: str | None) -> None:
        state = self._engine.state
        if self._run.diverging or not state.step:
            return
        self._is_ending = True
        if not obstacle:
            self.save_step()
        state.writer.wait()
        newest = latest_checkpoint(self._folder.checkpoints, verify=False) if state.group.rank == 0 else None
        if newest and newest.step == state.step:
            log.info(f"Step {state.step:,} is saved.")
        elif state.group.rank == 0:
            kept = f"The last checkpoint is of step {newest.step:,}." if newest else "There is no checkpoint yet."
            log.warning(f"Step {state.step:,} is not saved, because {obstacle or 'it could not be written'}. {kept}")
        state.group.barrier()  # the first worker to exit ends the others

    def close(self) -> None:
        self._engine.state.writer.guard = None

    def save_step(self) -> None:
        """Save the current step, unless it is already saved."""
        if self._saved_step != self._engine.step:
            self._saved_metadata = self._metadata()
            self.save(step_folder(self._folder.checkpoints, self._engine.step))
            self._saved_step = self._engine.step

    def run_record(self) -> tuple[Plain, dict[str, torch.Tensor]]:
        """Return what a checkpoint holds beside the engine's state.

        That includes any config and its trace, so that `vbtrain resume` needs nothing else.
        """
        config = self._run.config
        trace = self._engine.progress.config.trace
        tensors = {TRACE_TENSOR: torch.from_numpy(trace.sizes).int()} if trace and config else {}
        return ({"config": config} if config else {}) | self._run.launch | self._metadata(), tensors

    def save(self, path: Path) -> None:
        """Save a checkpoint to `path`, and then prune the old ones. All workers call this."""
        state = self._engine.state
        started = time.monotonic()
        run, tensors = self.run_record()
        is_gone = state.group.rank == 0 and not self._folder.current_path
        suffix = f"-rescued-{time.strftime('%Y%m%d-%H%M%S')}" if is_gone else ""
        answers = state.group.gather([suffix, self._held.broken_callback])
        if any(broken_callback for _, broken_callback in answers):  # its error was held back until the next vote
            self._held.raise_on_all_workers()
        suffix = answers[0][0]
        if suffix:
            self._rescue(Path(f"{self._folder.path.absolute()}{suffix}"), run, tensors)
        then = partial(self._prune, self._run.loss_watch.good_steps() + self._run.pinned_steps)
        state.save(path, run, tensors, then, copy=not self._is_ending, is_shared=True)
        self._uploads += self._in_bucket
        self._pause_seconds = time.monotonic() - started

    def _rescue(self, new_folder: Path, run: Plain, tensors: dict[str, torch.Tensor]) -> NoReturn:
        """Save the current step in `new_folder` because the run folder was deleted, and raise FolderGone."""
        state = self._engine.state
        with suppress(TrainingError):  # the save before this one may have lost its folder too
            state.writer.wait()
        state.save(step_folder(new_folder / "checkpoints", state.step), run, tensors)
        state.writer.wait()
        state.group.barrier()
        raise FolderGone(
            f"{self._folder.path} was deleted while the run trained. Step {state.step:,} is saved in {new_folder}."
        )

    def _prune(self, good_steps: list[int]) -> None:
        self._folder.flush_logs()
        self._folder.require_lease()
        prune(self._folder.checkpoints, self._options.keep, good_steps, self._permanent)

    def go_back_to(self, good_step: int) -> tuple[str | None, list[str]]:
        """Set aside the checkpoints after `good_step`, and return the path of the newest that is left.

        If none is left, return the checkpoint that the run branched from, unless that is later too. Otherwise return
        None. The second result is the config's keys that have changed since then. All workers call this.
        """
        state = self._engine.state
        newest = None
        state.writer.wait()
        if state.group.rank == 0:
            with writing_run_files(), suppress(InputError):
                self._folder.set_aside_after(good_step)
                newest = latest_checkpoint(self._folder.checkpoints, verify=False)
        place = self._folder.current_path or self._folder.path
        path = None
        if newest:
            path = str(place / "checkpoints" / newest.folder.name)
        elif state.loaded and state.loaded.step <= good_step and not self._run.is_regrouped:
            newest = state.loaded
            path = str(newest.folder)
        changed = changed_keys(StoredRun.of(newest).settings(), self._run.config) if newest and self._run.config else []
        path, changed = state.group.gather([path, changed])[0]
        return path, changed
