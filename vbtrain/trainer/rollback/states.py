"""Keep earlier states of a run: snapshots in memory, and checkpoints for when those have been lost."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vbtrain.checkpoint.local_copy import describe_copy, recreate_copy
from vbtrain.checkpoint.manifest import Damaged, Manifest, list_steps, read_manifest, read_verified
from vbtrain.engine.engine import Engine
from vbtrain.engine.snapshot import Snapshot
from vbtrain.errors import TrainingError
from vbtrain.sharedfs import visibility_delay, wait_until_visible
from vbtrain.trainer.callback import RunState
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.loss_watch import LossWatch


@dataclass
class RunStateCopy:
    """The part of the Trainer's own state that goes back with a snapshot of the engine."""

    last_eval: dict[str, Any]
    eval_due: bool
    loss_watch: LossWatch
    useful_seconds: float


class EarlierStates:
    """Has a state at or before the earliest step that a rollback may need. All workers call its methods together."""

    def __init__(self, run: RunState, engine: Engine, folder: RunFolder | None, reach: int) -> None:
        self._run = run
        self._engine = engine
        self._folder = folder
        self._reach = reach
        self._snapshots: dict[int, tuple[Snapshot, RunStateCopy]] = {}  # by step, in order

    def saved_steps(self) -> list[int]:
        """Return the steps of the run's checkpoints up to the present one, in order."""
        state = self._engine.state
        state.writer.wait()
        steps = list_steps(self._folder.checkpoints) if self._folder and state.group.rank == 0 else {}
        return state.group.gather([step for step in steps if step <= state.step])[0]

    def pin(self, earliest: int) -> None:
        """Keep the checkpoint that reaches back to `earliest` from being pruned, and one to take its place later."""
        next_multiple = (earliest // self._reach + 1) * self._reach
        self._run.pinned_steps = [earliest, next_multiple, self._engine.step]

    def keep(self, earliest: int, now: bool) -> None:
        """Take a snapshot if one is due, or if `now` asks for it. At most three are kept."""
        step = self._engine.step
        is_due = now or not self._snapshots or step % self._reach == 0
        if not is_due or (step in self._snapshots and not now):
            return
        earlier = [each for each in self._snapshots if each < step]
        # Keep the newest snapshot that reaches back to `earliest`, and the one that will replace it.
        base = [each for each in earlier if each <= earliest][-1:] or earlier[:1]
        if step <= earliest:  # the new snapshot reaches back far enough itself
            base = []
        successor = [each for each in earlier if each > earliest and each % self._reach == 0][-1:]
        self._snapshots = {each: self._snapshots[each] for each in earlier if each in base + successor}
        run = self._run
        run_copy = RunStateCopy(run.last_eval, run.eval_due, copy.deepcopy(run.loss_watch), self._useful_seconds())
        self._snapshots[step] = (self._engine.snapshot(), run_copy)

    def forget(self) -> None:
        self._snapshots = {}

    def go_back(self, step: int, floor: int) -> RunStateCopy:
        """Give the engine the newest state from `floor` to `step`. The time since then counts as lost."""
        state = self._engine.state
        clock = state.stopwatch.state_dict()
        changes = state.steering.log
        self._snapshots = {each: kept for each, kept in self._snapshots.items() if each <= step}
        if self._snapshots:
            snapshot, run_copy = self._snapshots[max(self._snapshots)]
            self._engine.restore(snapshot)
        else:
            run_copy = self._load(floor, step)
        state.stopwatch.load_state_dict(clock)
        state.stopwatch.redone_seconds = state.stopwatch.seconds - run_copy.useful_seconds
        # The later changes do not affect the result. They still hold, and so stay on record.
        state.steering.log = [change | {"step": min(change["step"], state.step)} for change in changes]
        return copy.deepcopy(run_copy)

    def _load(self, floor: int, step: int) -> RunStateCopy:
        """Load the newest undamaged checkpoint from `floor` to `step`, which the first worker chooses."""
        assert self._folder
        state = self._engine.state
        state.writer.wait()
        chosen = _newest_intact(self._folder.checkpoints, floor, step) if state.group.rank == 0 else None
        name, in_bucket = state.group.gather([chosen.folder.name, describe_copy(chosen)] if chosen else ["", None])[0]
        if not name:
            raise TrainingError(
                f"`rollback` must go back to step {step:,}, but the checkpoints up to there are damaged or have been "
                "deleted. Delete any that are left. A resume then goes back only as far as it can."
            )
        if in_bucket:
            manifest = recreate_copy(in_bucket)
        else:
            folder = self._folder.checkpoints / name
            wait_until_visible(folder, visibility_delay(folder))
            manifest = read_manifest(folder)
        state.load(manifest, hyperparameters=True)
        state.weights.end_step()
        saved = manifest.run
        return RunStateCopy(
            saved["last_eval"], saved["eval_due"], LossWatch(**saved["loss_watch"]), self._useful_seconds()
        )

    def _useful_seconds(self) -> float:
        stopwatch = self._engine.state.stopwatch
        return stopwatch.seconds - stopwatch.redone_seconds


def _newest_intact(checkpoints: Path, first: int, last: int) -> Manifest | None:
    for step, folder in reversed(list_steps(checkpoints).items()):
        if first <= step <= last:
            with suppress(Damaged):
                return read_verified(folder)
    return None
