"""Carry out a `Rollback`: watch each step, go back after a spike, and apply and log the journal's decisions."""

import logging
import re
import socket
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Report
from vbtrain.schedule.skips import Skips
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import read_rows
from vbtrain.trainer.rollback.callback import Rollback
from vbtrain.trainer.rollback.journal import Journal, Mark, Spike, describe_decision
from vbtrain.trainer.rollback.states import EarlierStates, RunStateCopy

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

# A resume may change these without affecting the result.
_HARMLESS = re.compile(
    r"output|restarts|metrics|max_loss|(checkpoint|eval)\..*|log\.(?!noise_scale).*|model\.shards|data\.loaders"
)


class Recovery(BuiltinCallback):
    """All workers have this callback, before all others. They see the same losses, and so decide alike."""

    def __init__(self, rollback: Rollback, run: RunState, engine: Engine, folder: RunFolder | None) -> None:
        self._rollback = rollback
        self._run = run
        self._engine = engine
        self._folder = folder
        self._states = EarlierStates(run, engine, folder, rollback.steps)
        self._has_begun = False
        self._snapshot_due = False
        self._restored: RunStateCopy | None = None  # set when this goes back, and used up by `on_rewind`
        self._logged: int | None = None  # how many decisions events.jsonl has, if that is known
        self._checksums: dict[int, tuple[int, int]] = {}  # by step, of this worker's own gradients and weights
        self._first_checksums: dict[int, tuple[int, int]] = {}  # those from before a replay

    @property
    def _journal(self) -> Journal:
        return self._rollback.journal

    def on_start(self, trainer: "Trainer") -> None:
        self._run.pinned_steps = self._states.saved_steps()  # all, until the journal says which are needed

    def between_steps(self, trainer: "Trainer") -> None:
        if not self._has_begun:
            self._begin(trainer)
        self._follow_changes(trainer)
        if trainer.finished:
            self._run.pinned_steps = []
        else:
            self._states.pin(self._journal.earliest)
        if not trainer.ending:
            self._states.keep(self._journal.earliest, self._snapshot_due)
        self._snapshot_due = False
        self._write_events()

    def _begin(self, trainer: "Trainer") -> None:
        """Start from the present step, and find out how far back the run's checkpoints reach."""
        self._has_begun = True
        rollback = self._rollback
        step = self._engine.step
        if rollback.marks and rollback.marks[-1].step > step:  # the callback was used for a run that had got further
            rollback.reset()
        if not rollback.marks or rollback.marks[-1].step < step:  # it has not seen the last step
            rollback.marks = [self._mark()]
            self._raise_floor(trainer, step)
            return
        oldest = min((each for each in self._states.saved_steps() if each >= self._journal.floor), default=step)
        if oldest > self._journal.earliest:
            self._raise_floor(trainer, oldest)

    def _follow_changes(self, trainer: "Trainer") -> None:
        """Raise the floor to the last change of settings, since going back past it would undo the change."""
        changes = reversed(self._engine.state.steering.log)
        last = next((change["step"] for change in changes if _may_affect_result(change, self._run.config or {})), 0)
        if last > self._journal.floor:
            self._raise_floor(trainer, last)

    def _raise_floor(self, trainer: "Trainer", step: int) -> None:
        self._journal.raise_floor(step)
        if step == self._engine.step:
            self._snapshot_due = True
            self._run.save_due |= not trainer.finished

    def review_step(self, trainer: "Trainer", report: Report) -> None:
        if report["step"] != self._engine.step:  # a user's callback has restored an earlier state
            return
        rollback = self._rollback
        self._follow_changes(trainer)
        self._record_step()
        spike = self._find_spike(report)
        destination = self._decide(report, spike)
        if destination is None:
            if self._journal.sets_new_level(report["step"]):
                rollback.detector.forget_level()
            rollback.detector.observe(report["loss"], report["batch_size"])
            self._journal.accept(report["step"], rollback.steps)
        else:
            journal = self._journal
            self._restored = self._states.go_back(destination, journal.floor)
            rollback.journal = journal
        self._apply_skips()

    def _mark(self) -> Mark:
        return Mark(self._engine.step, self._engine.position, self._engine.state.fingerprint)

    def _record_step(self) -> None:
        """Keep what a replay of this step will be compared with."""
        engine = self._engine
        oldest = self._journal.earliest - self._rollback.steps  # a snapshot may be that much older
        self._rollback.marks = [*(mark for mark in self._rollback.marks if mark.step >= oldest), self._mark()]
        if engine.options.exact:
            extremes = np.array([pair for replica in engine.last_extremes for pair in replica])
            self._checksums[engine.step] = (zlib.crc32(extremes.tobytes()), engine.state.weights.shard_checksum())
            self._checksums = {step: each for step, each in self._checksums.items() if step >= oldest}

    def _find_spike(self, report: Report) -> Spike | None:
        count = self._engine.last_stats.total_count
        if not count or not self._journal.can_be_spike(report["step"]):
            return None
        limit = self._rollback.detector.limit(report["batch_size"], count, self._rollback.deviations)
        if limit is None or report["loss"] <= limit:  # NaN is a spike
            return None
        return Spike(report["step"], report["loss"], limit)

    def _decide(self, report: Report, spike: Spike | None) -> int | None:
        """Update the journal after a step. Return the step to go back to, or None to keep this step."""
        journal = self._journal
        marks = self._rollback.marks
        if journal.spike:
            if any(self._engine.state.group.gather(journal.differs(marks[-1]))):
                journal.blame_hardware(report["step"], self._faulty_workers())
                self._announce()
            elif spike:
                destination = journal.blame_data(spike, marks, report["batch_size"])
                self._announce()
                return destination
            elif report["step"] >= journal.spike[0]:
                journal.blame_chance()
                self._announce()
        if not spike:
            return None
        if journal.tries >= self._rollback.tries:
            last_destination = journal.give_up(spike)
            self._announce()
            return last_destination
        log.warning(
            f"The loss at step {spike.step:,} is {spike.loss:.4g}, where up to {spike.limit:.4g} would be normal. "
            "Going back to take the last steps again."
        )
        self._first_checksums = dict(self._checksums)
        return journal.begin_replay(spike, marks)

    def _announce(self) -> None:
        log.warning(describe_decision(self._journal.decisions[-1]))
        self._run.save_due = True

    def _faulty_workers(self) -> list[str]:
        """Describe the workers whose own results for this step differ from the first time. All workers call this.

        Wrong gradients on one worker make the weights of all differ, so the gradients are looked at first. If all
        workers differ, the fault lies elsewhere.
        """
        engine = self._engine
        now = self._checksums[engine.step]
        first = self._first_checksums.get(engine.step, now)  # a restart has lost it
        device = engine.state.device.torch_device
        name = f"worker {engine.rank} on {socket.gethostname()}" + ("" if device.type == "cpu" else f" ({device})")
        answers = engine.state.group.gather([name, first[0] != now[0], first[1] != now[1]])
        faulty = [name for name, gradients, _ in answers if gradients]
        faulty = faulty or [name for name, _, weights in answers if weights]
        return [] if len(faulty) == engine.workers > 1 else faulty

    def _apply_skips(self) -> None:
        """Set the engine's added skips to the user's own, plus the journal's ranges that the run has reached.

        A skip may shorten the schedule, so it must always take effect at the same step.
        """
        progress = self._engine.progress
        curriculum = progress.curriculum
        reached = Skips.of(pair for pair in self._journal.skips if pair[0] <= self._engine.position)
        user_skips = curriculum.added_skips - self._rollback.applied
        self._rollback.applied = reached - user_skips
        if user_skips | reached != curriculum.added_skips:
            curriculum.added_skips = user_skips | reached
            progress.set_config(progress.config)
            self._snapshot_due = True  # a further try goes back here

    def on_rewind(self, trainer: "Trainer") -> None:
        """Give the Trainer back what it knew at that step, so that the logs do not depend on how far back it went."""
        run = self._run
        self._logged = None
        run.rewound_by_rollback = self._restored is not None
        if self._restored:
            run.last_eval = self._restored.last_eval
            run.eval_due = self._restored.eval_due
            run.loss_watch = self._restored.loss_watch
            run.save_due = False  # a rewind saves anyway
            self._states.pin(self._journal.earliest)
        else:  # another callback has moved the engine
            self._states.forget()
            self._has_begun = False
        self._restored = None

    def _write_events(self) -> None:
        """Add the decisions that events.jsonl lacks. It loses those of later steps whenever the run goes back."""
        decisions = self._journal.decisions
        if self._folder and self._engine.rank == 0 and self._logged != len(decisions):
            self._logged = len(decisions)
            present = [row for row in read_rows(self._folder.events) if row["kind"] == "rollback"]
            for decision in decisions:
                if decision in present:
                    present.remove(decision)
                else:
                    self._folder.logs.log_event(**decision)


def _may_affect_result(change: dict[str, Any], config: dict[str, Any]) -> bool:
    """Return whether an entry in the log of changes is a live change, an edit of code, or a setting that matters."""
    before = {key: value for key, value in change["before"].items() if not _HARMLESS.fullmatch(key)}
    optimizer = config.get("optimizer", {})
    if "optimizer" in before and before["optimizer"] | {"shards": optimizer.get("shards")} == optimizer:
        del before["optimizer"]
    return "id" in change or "code" in change or bool(before)
