"""The hooks through which code joins a Trainer's run."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.step import Report, Step
from vbtrain.trainer.loss_watch import LossWatch

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer


class Callback:
    """Every method is optional, and runs on every worker."""

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first step. On a resume, the weights and this callback's state have been restored."""

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        """Before every try at a step."""

    def on_micro_batch_end(self, trainer: "Trainer") -> None:
        """After each of this worker's micro-batches, in evaluation too."""

    def on_step_end(self, trainer: "Trainer", report: Report) -> None:
        """Once for each step that has committed, before that step's checkpoint and evaluation."""

    def on_eval_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """The model is still the one that was evaluated."""

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        """A train or eval row is complete."""

    def on_end(self, trainer: "Trainer") -> None:
        """The run has finished or stopped, and its checkpoint and model are on disk."""

    def close(self) -> None:
        """Last of all, also after an error. Other workers may be gone."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values and tensors. The first worker's are saved with the run, and handed to a swarm's newcomer."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Tensors arrive on the CPU."""


def overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


@dataclass
class RunState:
    """What the built-in callbacks tell each other. It is the same on all workers."""

    last_eval: dict[str, Any] = field(default_factory=dict)
    eval_due: bool = False
    stream_ended: bool = False
    loss_watch: LossWatch = field(default_factory=lambda: LossWatch(good_step=0))
    diverging: bool = False  # the last gradient was not finite, or the loss has blown up
    signal: int | None = None
    config: dict[str, Any] | None = None  # with the live changes
    launch: dict[str, Any] = field(default_factory=dict)  # the run folder, the config's file and the code's hashes
    peak_speed: float | None = None  # of one worker, in samples a second
    save_due: bool = False  # the settings have changed, and a crash must not undo that


class BuiltinCallback(Callback):
    """Our own callbacks also decide things that all workers must do at the same step. These hooks are not public."""

    def around_step(self, trainer: "Trainer", step: Step) -> AbstractContextManager[Any]:
        """A context for the micro-batches. It may swallow an error, if it abandons the step."""
        return nullcontext()

    def votes(self) -> Votes:
        """This worker's requests, which travel with the step's statistics."""
        return {}

    def orders(self) -> dict[str, Any]:
        """Changes to the run that this worker proposes, which travel as the votes do."""
        return {}

    def needs_sync(self) -> bool:
        """Whether the workers must agree after this very step, even if the strategy would put it off."""
        return False

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        """All workers now know the same of these steps and votes. After a try that failed there are only votes."""

    def between_steps(self, trainer: "Trainer") -> None:
        """Do what has become due. Called before the first step, after each agreement, and at the end."""

    def on_rewind(self, trainer: "Trainer") -> None:
        """A callback has restored a snapshot or loaded a checkpoint, so the steps after the engine's are void."""

    def on_failure(self, trainer: "Trainer") -> None:
        """Training cannot go on, but the state is whole, and all workers are here to save it."""
