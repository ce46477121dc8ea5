"""The Trainer's loop: it takes steps, lets the workers agree on them, and calls the callbacks around each."""

import json
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from vbtrain.comm.stats import StepStats, Votes, merge_votes
from vbtrain.engine.losses import unpack
from vbtrain.engine.step import Report, Step
from vbtrain.engine.whole_batch import WholeBatch
from vbtrain.errors import EvaluationStopped, FolderGone, Interrupted, PeerLost, Regroup, TrainingError
from vbtrain.membership.swarm.membership import SwarmMembership
from vbtrain.tasks.losses import is_built_in
from vbtrain.trainer.callback import BuiltinCallback, RunState, by_name, overrides
from vbtrain.trainer.callbacks.ema import EMA
from vbtrain.trainer.callbacks.preflight import Preflight
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.credentials import make_credentials
from vbtrain.trainer.evaluator import Evaluator
from vbtrain.trainer.failure import FAILED, HeldError
from vbtrain.trainer.listeners import stateful_with
from vbtrain.trainer.logs import strict_json
from vbtrain.trainer.preflight.saving import check_state_can_be_saved
from vbtrain.trainer.preflight.trials import trials_of
from vbtrain.trainer.restore import current_config, restore, rewind
from vbtrain.trainer.setup import builtin_callbacks, training_loss

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

# A step calls a hook only on the built-in callbacks that override it. Empty calls would slow a small model.
_HOOKS = [hook for hook in dir(BuiltinCallback) if not hook.startswith("_")]


class TrainingLoop:
    """Takes the steps of one Trainer. Each call of `Trainer.fit` begins with `start`."""

    def __init__(self, trainer: "Trainer", held: HeldError, evaluator: Evaluator) -> None:
        self._trainer = trainer
        self._engine = trainer.engine
        self._held = held
        self._evaluator = evaluator
        self.run = RunState()
        self.builtins: list[BuiltinCallback] = []
        self.stop_requested = False  # on this worker
        self.logged: dict[str, float] = {}  # the values from `Trainer.log` that wait for the next row
        self._rewinds: int | None = None  # the engine's count of rewinds when the run last matched the engine

    def engine_was_restored(self) -> bool:
        """Return whether the engine has gone back to a snapshot, not a checkpoint, since the last `fit`."""
        state = self._engine.state
        return self._rewinds not in (None, state.rewinds) and not state.loaded

    def start(self, claim: Claim | None, cleanup: ExitStack) -> Generator[Step, None, None]:
        """Restore the run, run the preflight checks and start the callbacks. Return the engine's steps."""
        trainer = self._trainer
        state = self._engine.state
        stateful = by_name([callback for callback in trainer.callbacks if overrides(callback, "state_dict")])
        state.callbacks.untrack()
        self._held.clear()
        self._in_update = False
        self._unfinished_hooks: tuple[str, ...] = ()  # those that have run, and that a resume would call again
        state.run_settings.add(callbacks=sorted(stateful))
        if isinstance(state.membership, SwarmMembership) and not state.membership.credentials:
            state.membership.credentials = make_credentials(
                trials_of(trainer), trainer.val, claim.code if claim else {}
            )
        self.run = restore(trainer, claim)
        self.stop_requested = False
        self.run.save_due |= self.engine_was_restored()
        self._rewinds = state.rewinds
        preflight = Preflight(trainer, self.run)
        preflight.check()
        steps = self._engine.steps(trainer.train, **trainer.options.for_steps())
        self._training_loss = training_loss(trainer)
        self.builtins = builtin_callbacks(
            trainer, self.run, preflight, claim, self._held, self._evaluator, self._publish_evaluation
        )
        self._builtins_with = {
            hook: [builtin for builtin in self.builtins if overrides(builtin, hook)] for hook in _HOOKS
        }
        cleanup.callback(setattr, self._evaluator, "signals", None)
        self._last_change = self._latest_change()
        self._pending_steps: list[tuple[Report, StepStats]] = []  # committed, but not yet agreed on by all workers
        self._has_step_end_hook = any(overrides(callback, "on_step_end") for callback in trainer.callbacks)
        # A user's callback may change the data set between steps, and the next batch must show that.
        has_own_callbacks = not all(type(each).__module__.startswith("vbtrain.") for each in trainer.callbacks)
        self._prefetches = state.device.torch_device.type == "cuda" and not has_own_callbacks
        for callback in [*self.builtins, *trainer.callbacks]:
            cleanup.callback(callback.close)
        for callback in self.builtins:
            callback.on_start(trainer)
        state.group.barrier()  # the folder must be ready before any worker reports that the run has started
        state.callbacks.track(stateful)
        for callback in trainer.callbacks:
            callback.on_start(trainer)
        self._follow_rewind()
        if claim:
            check_state_can_be_saved(state, claim.folder)
        else:
            state.callbacks.state_dict()  # fail early if they are invalid, as a swarm may send them to a new peer
        self._save_checked = claim is None
        self.gather_stop_requests()
        return steps

    def take_steps(self, steps: Iterator[Step]) -> None:
        """Take steps until the run finishes or stops."""
        engine = self._engine
        self.between_steps()
        while not self._trainer.ending:
            step = next(steps, None)
            if step is not None:
                self._take_step(step)
            else:  # a swarm has brought this peer to the end, or else the data has run out
                self.run.stream_ended = not engine.progress.finished
                stop = engine.progress.config.stop
                if self.run.stream_ended and stop:
                    engine.warn(
                        f"The stream has ended after step {engine.step:,}, before `stop` ({stop}), and so does "
                        "the run. For several passes, make the stream itself repeat."
                    )
                self._synchronize(now=True)

    def _take_step(self, step: Step) -> None:
        """Make one attempt at a step: run its micro-batches, vote, update, and report it if it has committed."""
        trainer = self._trainer
        engine = self._engine
        held = self._held
        held.begin_step()
        for builtin in self._builtins_with["on_step_start"]:
            builtin.on_step_start(trainer, step)
        if not held.error:
            with held.catching():
                self._run_micro_batches(step)
        if held.error and engine.workers == 1:
            held.raise_on_all_workers()
        votes = merge_votes(builtin.votes() for builtin in self._builtins_with["votes"])
        if self.stop_requested:
            votes = votes | {"stop": 1}
        if held.error:
            engine.abandon()
            votes = votes | {FAILED: 1}
        orders = [builtin.orders() for builtin in self._builtins_with["orders"]]
        engine.vote(votes, {key: change for each in orders for key, change in each.items()})
        self._in_update = True
        can_overlap = trainer.options.overlap_forward and self._training_loss is trainer.loss
        report = engine.update(wait=self._has_step_end_hook or not can_overlap)
        self._in_update = False
        if FAILED in engine.last_stats.votes:
            held.raise_on_all_workers()
        self._unfinished_hooks = ()
        if not report.committed:
            for builtin in self.builtins:
                builtin.on_sync(trainer, [], engine.last_stats.votes)
            return
        self.run.callbacks_are_consistent = False
        if not self._save_checked and not report.get("skipped"):  # check again, now that the optimizer has a state
            self._save_checked = True
            check_state_can_be_saved(engine.state, None)
        self._pending_steps.append((report, engine.last_stats))
        for callback in trainer.callbacks:
            # A signal may interrupt an evaluation that a callback without a state runs. The run is then about to stop.
            self._evaluator.must_finish = overrides(callback, "state_dict")
            with held.catching(callback=callback), suppress(EvaluationStopped):
                callback.on_step_end(trainer, report)
        self._evaluator.must_finish = False
        report.update(self.take_logged())
        for builtin in self._builtins_with["review_step"]:
            builtin.review_step(trainer, report)
        if self._follow_rewind(engine.last_stats.votes):
            self.between_steps()
        is_due = any(builtin.needs_sync() for builtin in self._builtins_with["needs_sync"])
        self._synchronize(now=is_due or trainer.ending)

    def _run_micro_batches(self, step: Step) -> None:
        trainer = self._trainer
        self._unfinished_hooks = ("on_step_start", "on_micro_batch_end")
        for callback in trainer.callbacks:
            callback.on_step_start(trainer, step)
        with ExitStack() as guards:
            for builtin in self._builtins_with["around_step"]:
                guards.enter_context(builtin.around_step(trainer, step))
            for batch in step:
                self._forward_and_backward(batch)
                for callback in trainer.callbacks:
                    callback.on_micro_batch_end(trainer)
            if self._prefetches:
                self._engine.prefetch()

    def _forward_and_backward(self, batch: Any) -> None:
        result = self._training_loss(self._engine.model, batch)
        loss = result if isinstance(result, WholeBatch) else unpack(result)
        self._engine.backward(loss, zero_if_empty=is_built_in(self._trainer.loss))

    def _synchronize(self, now: bool) -> None:
        """Log the steps that the workers have agreed on, and act on their votes.

        Gossip agrees only every few steps, unless `now` is set.
        """
        if not self._pending_steps:
            return
        agreed = self._engine.state.strategy.agree([stats for _, stats in self._pending_steps], now)
        if not agreed:
            return
        steps = [(report, stats) for (report, _), stats in zip(self._pending_steps, agreed, strict=True)]
        for report, stats in steps:
            report.update(stats.means())
            if stats.not_finite:
                report.update(skipped=True)
            self._log_row(report)
        self._pending_steps = []
        self.run.stop_agreed |= "stop" in agreed[-1].votes
        if self._follow_rewind(agreed[-1].votes):
            self.run.callbacks_are_consistent = True
            return
        for builtin in self._builtins_with["on_sync"]:
            builtin.on_sync(self._trainer, steps, agreed[-1].votes)
        self._engine.state.steering.take(agreed[-1].orders)  # under gossip, changes arrive only here
        self.run.callbacks_are_consistent = True
        if self._has_step_end_hook:
            self.gather_stop_requests()
        self.between_steps()

    def between_steps(self) -> None:
        """Record any new live change, and let the built-in callbacks do what is due, such as saving and evaluating."""
        trainer = self._trainer
        if self._latest_change() != self._last_change:
            self._last_change = self._latest_change()
            self.run.save_due = True
            self.run.config = current_config(trainer)
        if trainer.val is not None and trainer.finished:
            self.run.eval_due = self.run.last_eval.get("step") != self._engine.step
        evaluation = self.run.eval_due, self.run.last_eval
        try:
            for builtin in self._builtins_with["between_steps"]:
                builtin.between_steps(trainer)
        except PeerLost as error:
            if not isinstance(error, Regroup):  # the survivors evaluate again, in case the best model is not saved
                self.run.eval_due, self.run.last_eval = evaluation
            else:
                self.run.callbacks_are_consistent = True
            raise
        self.run.callbacks_are_consistent = True

    def _latest_change(self) -> object:
        """Return a value that differs after each live change, and after each call of `Engine.skip`."""
        state = self._engine.state
        return state.steering.log[-1:], state.progress.curriculum.added_skips

    def _follow_rewind(self, votes: Votes | None = None) -> bool:
        """If a callback has just moved the engine to another step, move the run there too, and return True.

        `votes` are those of the step that was discarded. A request to stop among them still holds.
        """
        state = self._engine.state
        if self._rewinds == state.rewinds:
            return False
        self._rewinds = state.rewinds
        self._pending_steps = [(report, stats) for report, stats in self._pending_steps if report["step"] <= state.step]
        rewind(self.run, state.step)
        self.run.config = current_config(self._trainer)
        self._last_change = self._latest_change()
        for builtin in self.builtins:
            builtin.on_rewind(self._trainer)
            builtin.on_sync(self._trainer, [], votes or {})
        self.gather_stop_requests()
        return True

    def gather_stop_requests(self) -> None:
        """Share stop requests and held errors among the workers, and raise if any has an error. All workers call this.

        Without it, a request made after a step's votes were cast would cost another step.
        """
        answers = self._engine.state.group.gather(FAILED if self._held.error else self.stop_requested)
        if FAILED in answers:
            self._held.raise_on_all_workers()
        self.run.stop_agreed |= any(answers)

    def _publish_evaluation(self, metrics: dict[str, float]) -> None:
        """Pass an evaluation's metrics to the callbacks, and log them unless a callback fails or rewinds the run."""
        self._unfinished_hooks = ("on_eval_end",)
        self._evaluator.must_finish = bool(stateful_with(self._trainer.callbacks, "on_eval_end"))
        for callback in self._trainer.callbacks:
            # After a lost worker, the survivors repeat this evaluation. Only EMA can safely see it twice.
            self.run.callbacks_are_consistent &= isinstance(callback, EMA) or not overrides(callback, "on_eval_end")
            with self._held.catching():
                callback.on_eval_end(self._trainer, metrics)
        self._evaluator.must_finish = False
        self.gather_stop_requests()  # after an error the metrics are incomplete, and the evaluation stays due
        self._unfinished_hooks = ()
        if self._follow_rewind():
            return
        progress = self._engine.progress
        row = {"kind": "eval", "step": progress.step, "samples": progress.samples, **metrics, **self.take_logged()}
        self.run.last_eval = json.loads(strict_json(row))
        self.run.eval_due = False
        self._log_row(row)
        self.gather_stop_requests()
        self._follow_rewind()

    def _log_row(self, row: dict[str, Any]) -> None:
        for builtin in self._builtins_with["on_log"]:
            builtin.on_log(self._trainer, row)
        for callback in self._trainer.callbacks:
            self.run.callbacks_are_consistent &= not (
                overrides(callback, "on_log") and overrides(callback, "state_dict")
            )
            self._evaluator.must_finish = overrides(callback, "state_dict")
            with self._held.catching(callback=callback):
                callback.on_log(self._trainer, row)
        self._evaluator.must_finish = False

    def take_logged(self) -> dict[str, float]:
        """Return the values that `Trainer.log` has collected, and clear them."""
        logged = self.logged
        self.logged = {}
        return logged

    def stop_after_interruption(self, interruption: Interrupted) -> None:
        """Turn an interruption into a clean stop if the state can be saved, and otherwise raise it again.

        Only a worker on its own, such as a swarm's peer, is sure to have a complete state between steps.
        """
        if self._engine.workers > 1 or self._pending_steps:
            raise interruption
        self.run.signal = interruption.signal or None
        self.run.stop_agreed = True

    def save_after_error(self, error: Exception) -> None:
        """Save the last committed step, if all workers have stopped there and the callbacks' states belong to it."""
        is_consistent = isinstance(error, TrainingError) or not self._in_update
        all_stopped = (self._engine.workers == 1 and not isinstance(error, PeerLost)) or self._held.can_save
        if not (is_consistent and all_stopped) or isinstance(error, FolderGone):
            return
        with suppress(Exception):  # the first error is the one to report
            obstacle = next(filter(None, self._engine.state.group.gather(self._obstacle_to_saving())), None)
            for builtin in self.builtins:
                builtin.on_failure(self._trainer, obstacle)

    def _obstacle_to_saving(self) -> str | None:
        """Return why this worker's state after an error is not that of one whole step, or None if it is."""
        if self._held.broken_callback:
            return f"the callback {self._held.broken_callback} has failed, and its state may be half updated"
        if self._pending_steps:
            return "the callbacks have not finished with it"
        in_evaluation = ("on_micro_batch_end",) if self.run.eval_due else ()
        if listeners := stateful_with(self._trainer.callbacks, *self._unfinished_hooks, *in_evaluation):
            return f"the state of the callback {type(listeners[0]).__name__} may include work that a resume does again"
        return None
