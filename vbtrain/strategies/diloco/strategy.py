"""This module holds the DiLoCo strategy, which switches between the replicas and drives the outer loop."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, StepStats
from vbtrain.devices.base import Device
from vbtrain.duration import Duration
from vbtrain.errors import InputError, UsageError, WarnOnce, refuse
from vbtrain.membership.base import Membership
from vbtrain.names import listed, under
from vbtrain.optim.kinds import check_for_replicas
from vbtrain.params.base import Weights
from vbtrain.params.bits import checksums
from vbtrain.requirements import Requirements
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.base import HISTORY, WEIGHTS_STEP
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.diloco.replica import Replica, ReplicaState
from vbtrain.strategies.diloco.rounds import Rounds
from vbtrain.strategies.diloco.wire import ROW, row_bytes, sends_to_all
from vbtrain.strategies.parts import EngineParts
from vbtrain.strategies.synchronous import Synchronous

log = logging.getLogger(__name__)

_AUTO_FRACTION = 0.25  # the fraction of the run that is synchronous with `after: auto`
_PREFIX = "backend/diloco/"


class Diloco(Synchronous):
    """DiLoCo takes synchronous steps until `after`, and from then on local steps on each replica.

    Between local steps, the model holds the shared weights.
    """

    in_rounds = True

    def __init__(self, options: DilocoOptions, virtual: bool) -> None:
        """With `virtual`, a fixed number of replicas is spread over the workers. Otherwise each member is one."""
        self.options = options
        self._virtual = virtual
        overlap = options.every // options.fragments if virtual and options.fragments > 1 else 0
        self._delay = overlap if options.delay is None else options.delay
        self._replica_count = options.replicas or 0
        self._start: int | None = None  # the step after which the steps are local
        self._ended: list[int] = []  # the steps at which the run finished, which closes all open rounds
        self._replayed: dict[str, Any] | None = None
        self._replicas: dict[int, Replica] = {}
        self._rounds: Rounds | None = None
        self._warn = WarnOnce()

    def check(self, requirements: Requirements, workers: int | None) -> None:
        requirements.require_flat_weights(
            "DiLoCo", "each replica has its own weights and moments", "Set `diloco: false`"
        )
        refusals = {
            "fp16: replicas would need a loss scale each; bf16 works": requirements.fp16,
            "`buffers`: a round takes their weighted mean": requirements.buffer_rules,
            "a stream for each worker: pass shared=True": requirements.own_streams,
            "`exact` in a swarm: its replicas are whichever peers are there": requirements.exact and not self._virtual,
            "`replicas` in a swarm: each peer is one": self.options.replicas and not self._virtual,
            "`delay` in a swarm: a round must commit before its members change": self._delay and not self._virtual,
        }
        refuse("DiLoCo cannot have {}. Change that, or remove `diloco`.", refusals)

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        options = self.options
        replicas = self._replica_count or workers
        full_bytes = 4 * sum(parameter.numel() for parameter in parameters)
        size = row_bytes(options.bits, torch.float32) / ROW / 4
        direct = sends_to_all(workers, replicas, size)
        sent = full_bytes * (workers - 1) / workers * (replicas * size if direct else replicas / workers * size + 1)
        after = "a quarter of the run" if options.after == "auto" else options.after
        return super().describe(requirements, workers, parameters) | {
            "diloco": f"{replicas} replica(s), with a round every {options.every} steps, after {after}",
            "bytes per round": f"{sent:,.0f} from each worker, in {options.fragments} fragment(s)",
        }

    def make_reducer(self, membership: Membership, device: Device, requirements: Requirements) -> Reducer:
        return super().make_reducer(membership, device, replace(requirements, shards=1))

    def bind(self, state: EngineParts) -> None:
        self._state = state
        self._replica_count = self._replica_count or state.group.size
        for optimizer in state.optimizers.given:
            check_for_replicas(type(optimizer))

    def settings(self) -> dict[str, Any]:
        return {"diloco": self.options.model_dump(mode="json", exclude={"replicas"})}

    def attach(self, params: Weights, membership: Membership, seed: int) -> None:
        if self._rounds:
            raise UsageError("DiLoCo's replicas train the same parameters to the end. Unfreeze them before `after`.")
        super().attach(params, membership, seed)

    def _warmed_up(self) -> bool:
        """Return whether the synchronous steps at the start of the run are over."""
        progress = self._state.progress
        after = self.options.after
        every = self.options.every
        if self._replayed:
            return progress.step == self._replayed["start"]
        if isinstance(after, Duration):
            if after.unit == "epochs" and not progress.data_info.size:
                raise InputError(f"A stream has no epochs, so '{after}' has no length. Give `after` in steps.")
            return getattr(progress, "step" if after.unit == "steps" else after.unit) >= after.amount
        if progress.total_steps:
            return progress.step >= int(progress.total_steps * _AUTO_FRACTION) // every * every
        return progress.completion >= _AUTO_FRACTION or progress.lengths.stop == math.inf

    def begin_step(self, done: int, assignment: RankAssignment) -> RankAssignment:
        if self._rounds and self._rounds.due:  # a new peer has joined in the middle of a round's exchange
            self._advance_rounds()
            assignment = self.membership.assign()
        if not self._rounds and self._warmed_up():
            self._start = self._state.progress.step
            optimizer_state = self._state.optimizers.parameter_state()
            self._begin_local_steps(dict.fromkeys(self._local_replica_numbers(), optimizer_state), with_weights=False)
            self._state.optimizers.forget_state()
            log.info(f"Local steps begin after step {self._start:,}, with a round every {self.options.every}.")
        if not self._rounds:
            return assignment
        self._require_unedited()
        return replace(assignment, replicas=self._replica_count if self._virtual else assignment.size)

    def _local_replica_numbers(self) -> range:
        """Return the numbers of the replicas on this worker. In a swarm, every peer's replica has the number 0."""
        group = self._state.group
        return range(group.rank, self._replica_count, group.size) if self._virtual else range(1)

    def _begin_local_steps(self, states: Mapping[int, Mapping[str, Any]], with_weights: bool) -> None:
        """Create the outer loop and this worker's replicas, and load each replica from its entry in `states`."""
        state = self._state
        if self._virtual and self._replica_count % state.group.size:
            log.warning(
                f"{self._replica_count} replica(s) do not divide among {state.group.size} workers, so some will wait."
            )
        self._shared = self._active = ReplicaState(state, state.weights, state.optimizers)
        self._rounds = Rounds(
            self.options, self._delay, self._shared, self.membership, state.step, state.progress.samples
        )
        self._checksum: list[int] | None = None
        for number, saved in states.items():
            self._active = self._replicas[number] = Replica(state, self.options, self._delay)
            self._replicas[number].load_state_dict(saved, with_weights)
            self.turn_to(None)

    def _require_unedited(self) -> None:
        """Raise UsageError if other code has changed the shared weights since they were last checked or updated."""
        current = checksums(self._state.weights.weight_tensors())
        if self._checksum not in (None, current):
            raise UsageError(
                "Something has changed the parameters between steps. The model then holds DiLoCo's shared weights, and "
                "the replicas would undo the change. Make it before `after`, or remove `diloco`."
            )
        self._checksum = current

    def turn_to(self, replica: int | None) -> ReplicaState:
        target = self._shared if replica is None else self._replicas[replica if self._virtual else 0]
        if target is not self._active:
            self._active.deactivate()
            self._active = target
            target.activate()
        return target

    def reduce(self, stats: StepStats) -> StepStats:
        if not self._rounds:
            return super().reduce(stats)
        total = self.membership.exchange(stats, lambda _: None)  # exchange the statistics, and no gradients
        if frozen := [name for name in total.names_with(Finding.EDITED) if name not in self.weights.trained]:
            raise UsageError(f"The forward pass writes to the frozen parameter {listed(frozen)}, which replicas share.")
        return total

    def replica_stepped(self, replica: int, stats: StepStats, updated: bool) -> None:
        for counted in self._replicas[replica if self._virtual else 0].counted:
            counted[0] += stats.total_count * updated  # a skipped update adds no weight
            counted[1] += stats.samples

    def digest(self) -> int:
        if not self._rounds:
            return super().digest()
        local = sum(derive_seed(number, *checksums([replica.weights])) for number, replica in self._replicas.items())
        return sum(self._state.group.gather(local))

    def after_step(self, last: bool) -> None:
        step = self._state.progress.step
        if last and not self._rounds and isinstance(self.options.after, Duration):
            self._warn(f"The run has ended within `after` ({self.options.after}), so DiLoCo took no local step.")
        if self._rounds and self._start is not None and step not in self._ended:
            last = last or bool(self._replayed and step in self._replayed["ended"])
            if last:
                self._ended.append(step)
            self._rounds.mark_due(step - self._start, all_fragments=last)
        self._advance_rounds()

    @torch.no_grad()
    def _advance_rounds(self) -> None:
        """Exchange the fragments that are due, and apply the updates that are ready. Retry if a member is lost."""
        while rounds := self._rounds:
            progress = self._state.progress
            self._shared.deactivate()
            try:
                if rounds.advance(self._replicas, progress.step, progress.samples, progress.step in self._ended):
                    return
            finally:
                self._shared.activate()
                self._checksum = checksums([self._shared.weights])
            self.membership.assign()  # the members have changed, and this peer may take another's state

    def report(self) -> dict[str, Any]:
        return {"lost_samples": self._rounds.lost_samples} if self._rounds and not self._virtual else {}

    @property
    def virtual_replicas(self) -> int:
        """Return the number of virtual replicas, which is 0 in a swarm."""
        return self._replica_count if self._virtual else 0

    def history(self) -> dict[str, Any]:
        return {"start": self._start, "ended": list(self._ended)}

    def replay(self, history: Mapping[str, Any]) -> None:
        self._replayed = dict(history)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {f"{_PREFIX}replicas": self.virtual_replicas, HISTORY: self.history()}
        if not self._rounds:
            return state
        state |= {_PREFIX + key: value for key, value in self._rounds.state_dict().items()}
        state |= {f"{_PREFIX}form": self._round_settings(), WEIGHTS_STEP: min(self._rounds.included)}
        local: dict[str, Any] = {}
        for number in self._replicas:
            self.turn_to(number)
            local |= {f"replica/{number}/{key}": value for key, value in self._replicas[number].state_dict().items()}
            self.turn_to(None)
        # Tensors stay with their worker, but every worker gets the JSON values of all replicas.
        gathered = self._state.group.gather(
            {key: value for key, value in local.items() if not isinstance(value, Tensor)}
        )
        return state | local | {key: value for values in gathered for key, value in values.items()}

    def _round_settings(self) -> list[Any]:
        """Return the settings that must be unchanged for a state from the middle of a round to be loaded."""
        return [self.virtual_replicas, self.options.bits, self.options.fragments, self._delay]

    def restore(self, state: Mapping[str, Any], from_member: bool) -> None:
        self._drop_replicas()
        saved = under(_PREFIX, state)
        saved_count = saved.get("replicas") if self._virtual else 0
        self._replica_count = self.options.replicas or saved_count or self._replica_count
        history = state.get(HISTORY, {"start": None, "ended": []})
        self._start = history["start"]
        self._ended = list(history["ended"])
        if self._start is None:
            return
        same_settings = saved["form"] == self._round_settings()
        if not same_settings:
            self._state.require_round_ended(state[WEIGHTS_STEP], "With other settings for DiLoCo")
            log.warning("DiLoCo's settings have changed, so the replicas start anew from the shared weights.")
        states = {
            number: under(f"replica/{number if same_settings else 0}/", state)
            for number in self._local_replica_numbers()
        }
        self._begin_local_steps(states, with_weights=same_settings and not from_member)
        assert self._rounds
        self._rounds.load_state_dict(saved, with_in_flight=same_settings)

    def _drop_replicas(self) -> None:
        if self._rounds:
            self._rounds.close()
        for replica in self._replicas.values():
            replica.weights.close()
        self._replicas = {}
        self._rounds = None

    def close(self) -> None:
        self._drop_replicas()
