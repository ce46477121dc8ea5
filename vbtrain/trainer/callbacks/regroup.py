"""Ends a group of workers when a node comes or goes, and keeps the state from which the next group goes on."""

import json
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vbtrain.buckets.local import url_of
from vbtrain.checkpoint.memory import Tensors
from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.comm.stats import StepStats, Votes
from vbtrain.engine.snapshot import copy_to_host
from vbtrain.engine.step import Report
from vbtrain.errors import LeaseLost, PeerLost, Regroup, WorkerFailed
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.callbacks.checkpoint import Checkpoints
from vbtrain.trainer.callbacks.signals import Signals
from vbtrain.trainer.claim import Claim
from vbtrain.trainer.handover import Handover, HeldState
from vbtrain.trainer.listeners import SharedStates
from vbtrain.trainer.rescue import save_alone

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

_VOTE = "regroup"
_KEPT_ROWS = 2000  # a writer that dies may not have stored its latest rows, so every worker keeps them


class Regrouping(BuiltinCallback):
    """Under vbtrain's launcher, a worker gets one group after another. Elsewhere a survivor can only save."""

    def __init__(self, run: RunState, claim: Claim, checkpoints: Checkpoints, signals: Signals) -> None:
        self._run = run
        self._claim = claim
        self._handover = claim.handover or Handover(regroup_is_wanted=lambda: False)
        self._checkpoints = checkpoints
        self._signals = signals
        self._rows = deque[dict[str, Any]](self._handover.carryover.get("rows", ()), _KEPT_ROWS)
        self._is_agreed = False
        self._is_saved = False
        self._shared_states: SharedStates | None = None

    def on_start(self, trainer: "Trainer") -> None:
        self._can_hold = trainer.engine.state.strategy.workers_hold_copies
        # A run that reads one stream on each worker cannot change their number.
        self._can_grow = trainer.options.shared or bool(trainer.engine.progress.data_info.size)

    def votes(self) -> Votes:
        return {_VOTE: 1} if self._can_grow and self._handover.regroup_is_wanted() else {}

    def on_sync(self, trainer: "Trainer", steps: list[tuple[Report, StepStats]], votes: Votes) -> None:
        self._handover.has_stepped |= bool(steps)
        self._is_agreed |= bool(steps) and _VOTE in votes

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        self._rows.append(row)

    def on_rewind(self, trainer: "Trainer") -> None:
        self._rows.clear()

    def between_steps(self, trainer: "Trainer") -> None:
        state = trainer.engine.state
        if self._shared_states:
            self._shared_states.compare_if_due(state.step, self._run.last_eval.get("step") == state.step)
        elif self._can_hold:  # not in `on_start`, when the user's callbacks have not started yet
            self._shared_states = SharedStates(trainer.callbacks, state.group, state.step)
        if self._is_agreed and not trainer.ending:
            if not self._can_hold:
                self._save(trainer)
            elif not url_of(self._claim.folder.path):  # the next group could not make up for a save of `best`
                state.writer.wait()
                state.group.barrier()
            raise Regroup("A node waits to join.")

    def leave_if_others_stay(self, trainer: "Trainer") -> None:
        """After a stop signal that only some nodes have received, save, and let the others go on without them."""
        group = trainer.engine.state.group
        if not (self._run.signal and self._handover.has_other_nodes):
            return
        is_signalled = group.gather(self._signals.was_received)
        if not all(any(is_signalled[rank] for rank in ranks) for ranks in group.hosts):
            if self._signals.was_received:
                self._handover.leaving_signal = self._run.signal
            self._save(trainer)
            raise Regroup("A node has left.")

    def _save(self, trainer: "Trainer") -> None:
        state = trainer.engine.state
        self._checkpoints.save_step()
        state.writer.wait()
        state.group.barrier()
        self._is_saved = True

    @contextmanager
    def holding(self, trainer: "Trainer") -> Iterator[None]:
        """Let the engine have the only state within the block. If the group breaks, copy that for the next one."""
        handover = self._handover
        state = trainer.engine.state
        handover.has_begun = True
        handover.has_stepped = False
        handover.held = None
        if state.loaded:
            state.loaded.free()
        try:
            yield
        except PeerLost as error:
            if isinstance(error, WorkerFailed | LeaseLost) and not self._claim.handover:
                raise  # all workers have saved, or the run is in other hands
            state.group.abort()  # at once, or the other survivors would wait for this one
            state.writer.abandon()
            state.weights.reducer.close()
            if self._can_hold and state.is_consistent and self._run.callbacks_are_consistent:
                handover.held = self._copy_state(trainer)
            if handover.held and not self._claim.handover:
                save_alone(self._claim, handover.held)
                handover.held = None
            raise

    def _copy_state(self, trainer: "Trainer") -> HeldState | None:
        """Return this worker's part of the state, or None if that cannot be had without the other workers."""
        state = trainer.engine.state
        reducer = state.weights.reducer
        run, run_tensors = self._checkpoints.run_record()
        try:
            contents = state.checkpoint_contents() | (run_tensors if reducer.shard == 0 else {})
            # The next group takes the callbacks' states from a holder of the first shard.
            if reducer.shard == 0 and self._shared_states and not self._shared_states.match_first_worker(state.step):
                return None
        except PeerLost:
            return None
        tensors: Tensors = {
            name: copy_to_host(value) for name, value in contents.items() if isinstance(value, Tensor | TensorSlice)
        }
        values = {name: value for name, value in contents.items() if name not in tensors}
        layout = f"{zlib.crc32(json.dumps(list(state.weights.trained)).encode()):08x}"
        carryover = self._run.carryover() | {"rows": list(self._rows)}
        header, values, carryover = json.loads(json.dumps([state.checkpoint_header(run), values, carryover]))
        return HeldState(
            self._claim.generation,
            layout,
            reducer.shards,
            {reducer.shard: tensors},
            header,
            values,
            carryover,
            self._is_saved,
        )
