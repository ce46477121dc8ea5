"""The callback classes, whose hooks add behaviour to a Trainer's run."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.step import Report, Step
from vbtrain.trainer.loss_watch import LossWatch
from vbtrain.trainer.preflight.findings import Findings

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

_CARRIED_OVER = ("save_due", "save_wanted_at", "permanent_wanted_at", "stop_agreed", "stream_ended", "best")


class Callback:
    """The base class of a user's callbacks. Every hook is optional, and runs on every worker."""

    def on_start(self, trainer: "Trainer") -> None:
        """Called before the first step. On a resume, the weights and this callback's state are already restored."""

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        """Called before every attempt at a step, so more than once for a step that is retried."""

    def on_micro_batch_end(self, trainer: "Trainer") -> None:
        """Called after each of this worker's micro-batches, in evaluation too."""

    def on_step_end(self, trainer: "Trainer", report: Report) -> None:
        """Called once for each step that has committed, before that step's checkpoint and evaluation.

        Under gossip, the report's loss is this worker's own.
        """

    def on_eval_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after an evaluation, with `val_loss` and the rest. The model is still the one that was evaluated."""

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        """Called with each finished row of metrics.jsonl."""

    def on_end(self, trainer: "Trainer") -> None:
        """Called when the run has finished or stopped, and its checkpoint and model are on disk."""

    def close(self) -> None:
        """Called last of all, also after an error. Other workers may have exited by then."""

    def state_dict(self) -> dict[str, Any]:
        """Return this callback's state, as JSON values and tensors.

        The first worker's state is saved with the run, and sent to a peer that joins a swarm.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned. Tensors arrive on the CPU."""


def overrides(callback: Callback, hook: str) -> bool:
    """Return whether `callback` replaces the default implementation of `hook`."""
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(BuiltinCallback, hook)


def by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Return the callbacks by the names under which their states are saved: `Class`, then `Class#2` and so on."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named


@dataclass
class RunState:
    """The state that the built-in callbacks share. It is the same on all workers."""

    last_eval: dict[str, Any] = field(default_factory=dict)
    eval_due: bool = False
    stream_ended: bool = False
    loss_watch: LossWatch = field(default_factory=lambda: LossWatch(good_step=0))
    diverging: bool = False  # the last gradient was not finite, or the loss has blown up
    signal: int | None = None
    config: dict[str, Any] | None = None  # the run's config, with the live changes applied
    launch: dict[str, Any] = field(default_factory=dict)  # the run folder, the config's file and the code's hashes
    peak_speed: float | None = None  # of one worker, in samples per second
    findings: Findings = field(default_factory=Findings)  # of the preflight
    save_due: bool = False  # the settings have changed, and a crash must not undo that
    changes_saved_at: int = 0  # the step whose checkpoint was the first to hold all such changes
    pinned_steps: list[int] = field(default_factory=list)  # pruning leaves the newest checkpoint at or before each
    rewound_by_rollback: bool = False  # if so, later checkpoints are deleted, and not set aside
    save_wanted_at: int = -1  # the last step at which a checkpoint was due
    permanent_wanted_at: int = -1  # the same for `checkpoint.keep_every`
    best: tuple[int, float] | None = None  # the step and the value of the last `best` whose save has begun
    period_starts: dict[str, float] = field(default_factory=dict)  # of the intervals in seconds, by their keys
    stop_agreed: bool = False  # by all workers
    is_regrouped: bool = False  # this group goes on from what an earlier one held in memory
    # False while only some callbacks have seen a step or an evaluation. A regrouping must not copy the state then.
    callbacks_are_consistent: bool = True

    def carryover(self) -> dict[str, Any]:
        """Return what a checkpoint does not record, but a new group of workers should go on with."""
        periods = {name: time.monotonic() - start for name, start in self.period_starts.items()}
        return {name: getattr(self, name) for name in _CARRIED_OVER} | {
            "periods": periods,
            "findings": asdict(self.findings),
        }

    def load_carryover(self, carryover: dict[str, Any]) -> None:
        """Go on with what `carryover` has returned on some worker."""
        self.is_regrouped = True
        for name in _CARRIED_OVER:
            setattr(self, name, carryover[name])
        self.period_starts = {name: time.monotonic() - elapsed for name, elapsed in carryover["periods"].items()}
        self.findings = replace(Findings(**carryover["findings"]), warnings=[])


class BuiltinCallback(Callback):
    """A callback with extra hooks, to decide what all workers must do at the same step. They are not public."""

    def around_step(self, trainer: "Trainer", step: Step) -> AbstractContextManager[Any]:
        """Return a context around the step's micro-batches. It may swallow an error if it abandons the step."""
        return nullcontext()

    def votes(self) -> Votes:
        """Return this worker's requests, which are sent to the others with the step's statistics."""
        return {}

    def orders(self) -> dict[str, Any]:
        """Return the live changes that this worker proposes, which are sent with the votes."""
        return {}

    def review_step(self, trainer: "Trainer", report: Report) -> None:
        """Called after the user's callbacks have seen a committed step. It may go back, which discards the step."""

    def needs_sync(self) -> bool:
        """Return whether the workers must agree right after this step, even if the strategy would do so later."""
        return False

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        """Called when all workers have agreed on these steps and votes.

        `steps` is empty after an attempt that did not commit, and after a rewind.
        """

    def between_steps(self, trainer: "Trainer") -> None:
        """Do what has become due. Called before the first step, after each agreement, and at the end."""

    def on_rewind(self, trainer: "Trainer") -> None:
        """Called when a callback has restored a snapshot or loaded a checkpoint, which discards later steps."""

    def on_failure(self, trainer: "Trainer", obstacle: str | None) -> None:
        """Called when all workers have stopped at the same step after an error. `obstacle` says why not to save it."""
