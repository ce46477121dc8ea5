"""This module holds the DiLoCo strategy, which switches between the replicas and drives the outer loop."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.stats import Finding, StepStats
from vbtrain.data.plan import StepPlan
from vbtrain.duration import Duration
from vbtrain.errors import InputError, UsageError, WarnOnce, refuse
from vbtrain.names import listed, under
from vbtrain.optim.kinds import check_for_replicas
from vbtrain.params.bits import checksums
from vbtrain.replica import Replica
from vbtrain.requirements import Requirements
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.plan import RankAssignment
from vbtrain.strategies.base import (
    HISTORY,
    WEIGHTS_STEP,
    MicroBatch,
    Reduction,
    Share,
    StateOrigin,
    StrategyContext,
    require_round_ended,
)
from vbtrain.strategies.diloco.options import DilocoOptions
from vbtrain.strategies.diloco.replica import LocalReplica, ReplicaState
from vbtrain.strategies.diloco.rounds import Rounds
from vbtrain.strategies.diloco.wire import ROW, row_bytes, sends_to_all
from vbtrain.strategies.local_reduce import reduce_locally
from vbtrain.strategies.synchronous import Synchronous

log = logging.getLogger(__name__)

_AUTO_FRACTION = 0.25  # the fraction of the run that is synchronous with `after: auto`
_PREFIX = "backend/diloco/"
# `start` is the step after which the steps are local. `ended` has the steps at which the run finished, which closes all
# open rounds.
_NO_HISTORY: dict[str, Any] = {"start": None, "ended": []}


class Diloco(Synchronous):
    """DiLoCo takes synchronous steps until `after`, and from then on local steps on each replica.

    Between local steps, the model holds the shared weights.
    """

    evaluates_in_rounds = True
    shards_optimizer = False
    workers_hold_copies = False

    def __init__(self, options: DilocoOptions, virtual: bool) -> None:
        """With `virtual`, a fixed number of replicas is spread over the workers. Otherwise each member is one."""
        super().__init__()
        self.options = options
        self._virtual = virtual
        overlap = options.every // options.fragments if virtual and options.fragments > 1 else 0
        self._delay = overlap if options.delay is None else options.delay
        self._replica_count = options.replicas or 0
        self.settings = {"diloco": options.model_dump(mode="json", exclude={"replicas"})}
        self.history = dict(_NO_HISTORY)
        self._stepping: list[LocalReplica] = []  # the replicas whose step is being committed
        self._replicas: dict[int, LocalReplica] = {}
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

    def bind(self, context: StrategyContext) -> None:
        if self._rounds:
            raise UsageError("DiLoCo's replicas train the same parameters to the end. Unfreeze them before `after`.")
        super().bind(context)
        self._replica_count = self._replica_count or context.membership.group.size
        for optimizer in context.replica.optimizers.given:
            check_for_replicas(type(optimizer))

    def _warmed_up(self) -> bool:
        """Return whether the synchronous steps at the start of the run are over."""
        progress = self.context.progress
        after = self.options.after
        every = self.options.every
        if self.audited_history:
            return progress.step == self.audited_history["start"]
        if isinstance(after, Duration):
            if after.unit == "epochs" and not progress.data_info.size:
                raise InputError(f"A stream has no epochs, so '{after}' has no length. Give `after` in steps.")
            return getattr(progress, "step" if after.unit == "steps" else after.unit) >= after.amount
        if progress.total_steps:
            return progress.step >= int(progress.total_steps * _AUTO_FRACTION) // every * every
        return progress.completion >= _AUTO_FRACTION or progress.lengths.stop == math.inf

    def begin_step(self, assignment: RankAssignment) -> RankAssignment:
        if self._rounds and self._rounds.due:  # a new peer has joined in the middle of a round's exchange
            self._advance_rounds()
            assignment = self.context.membership.assign()
        if not self._rounds and self._warmed_up():
            start = self.context.progress.step
            self.history = {**self.history, "start": start}
            optimizers = self.context.replica.optimizers
            states = dict.fromkeys(self._local_replica_numbers(), optimizers.parameter_state())
            self._begin_local_steps(states, with_weights=False)
            optimizers.forget_state()
            log.info(f"Local steps begin after step {start:,}, with a round every {self.options.every}.")
        if not self._rounds:
            return assignment
        self._require_unedited()
        return replace(assignment, replicas=self._replica_count if self._virtual else assignment.size)

    def _local_replica_numbers(self) -> range:
        """Return the numbers of the replicas on this worker. In a swarm, every peer's replica has the number 0."""
        group = self.context.membership.group
        return range(group.rank, self._replica_count, group.size) if self._virtual else range(1)

    def _begin_local_steps(self, states: Mapping[int, Mapping[str, Any]], with_weights: bool) -> None:
        """Create the outer loop and this worker's replicas, and load each replica from its entry in `states`."""
        context = self.context
        workers = context.membership.group.size
        if self._virtual and self._replica_count % workers:
            log.warning(f"{self._replica_count} replica(s) do not divide among {workers} workers, so some will wait.")
        self._shared = self._active = ReplicaState(context.model, context.replica)
        self._rounds = Rounds(
            self.options, self._delay, self._shared, context.membership, context.progress.step, context.progress.samples
        )
        self._checksum: list[int] | None = None
        self._states = {context.replica: self._shared}
        for number, saved in states.items():
            local = LocalReplica(context, self.options, self._delay)
            self._active = self._states[local.replica] = self._replicas[number] = local
            local.load_state_dict(saved, with_weights)
            self.activate(context.replica)

    def _require_unedited(self) -> None:
        """Raise UsageError if other code has changed the shared weights since they were last checked or updated."""
        current = checksums([self._shared.flat_weights.flat()])
        if self._checksum not in (None, current):
            raise UsageError(
                "Something has changed the parameters between steps. The model then holds DiLoCo's shared weights, and "
                "the replicas would undo the change. Make it before `after`, or remove `diloco`."
            )
        self._checksum = current

    def assign(self, micro_batches: list[MicroBatch], plan: StepPlan) -> list[Share]:
        if not self._rounds:
            return super().assign(micro_batches, plan)
        by_number: dict[int, list[MicroBatch]] = defaultdict(list)
        for key, positions in micro_batches:
            by_number[key[0] % plan.replicas if self._virtual else 0].append((key, positions))
        return [Share(self._replicas[number].replica, own, len(own)) for number, own in by_number.items()]

    def activate(self, replica: Replica) -> None:
        if self._rounds and replica is not self._active.replica:
            self._active.deactivate()
            self._active = self._states[replica]
            self._active.activate()

    def reduce(self, stats: StepStats, replicas: Sequence[Replica]) -> Reduction:
        if not self._rounds:
            return super().reduce(stats, replicas)
        reduction = reduce_locally(stats, replicas, self.context.membership)
        edited = reduction.stats.names_with(Finding.EDITED)
        if frozen := [name for name in edited if name not in self.context.replica.weights.trained]:
            raise UsageError(f"The forward pass writes to the frozen parameter {listed(frozen)}, which replicas share.")
        if not reduction.stats.redo:
            self._stepping = [local for local in self._replicas.values() if local.replica in replicas]
        return reduction

    def digest(self) -> int:
        if not self._rounds:
            return super().digest()
        local = sum(derive_seed(number, *checksums([replica.weights])) for number, replica in self._replicas.items())
        return sum(self.context.membership.group.gather(local))

    def after_update(self, last: bool) -> None:
        while self._stepping:
            self._stepping.pop().count_step()
        step = self.context.progress.step
        if last and not self._rounds and isinstance(self.options.after, Duration):
            self._warn(
                f"The run has ended within `after` ({self.options.after}), so DiLoCo took no local step. Lower `after`."
            )
        if self._rounds and step not in self.history["ended"]:
            last = last or bool(self.audited_history and step in self.audited_history["ended"])
            if last:
                self.history = {**self.history, "ended": [*self.history["ended"], step]}
            self._rounds.mark_due(step - self.history["start"], all_fragments=last)
        self._advance_rounds()

    @torch.no_grad()
    def _advance_rounds(self) -> None:
        """Exchange the fragments that are due, and apply the updates that are ready. Retry if a member is lost."""
        while rounds := self._rounds:
            progress = self.context.progress
            has_ended = progress.step in self.history["ended"]
            self._shared.deactivate()
            try:
                if rounds.advance(self._replicas, progress.step, progress.samples, has_ended):
                    return
            finally:
                self._shared.activate()
                self._checksum = checksums([self._shared.weights])
                self._update_metrics()
            self.context.membership.assign()  # the members have changed, and this peer may take another's state

    def _update_metrics(self) -> None:
        self.metrics = {"lost_samples": self._rounds.lost_samples} if self._rounds and not self._virtual else {}

    @property
    def virtual_replicas(self) -> int:
        """Return the number of virtual replicas, which is 0 in a swarm."""
        return self._replica_count if self._virtual else 0

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {f"{_PREFIX}replicas": self.virtual_replicas, HISTORY: self.history}
        if not self._rounds:
            return state
        state |= {_PREFIX + key: value for key, value in self._rounds.state_dict().items()}
        state |= {f"{_PREFIX}form": self._round_settings(), WEIGHTS_STEP: min(self._rounds.included)}
        local: dict[str, Any] = {}
        for number, replica in self._replicas.items():
            self.activate(replica.replica)
            local |= {f"replica/{number}/{key}": value for key, value in replica.state_dict().items()}
        self.activate(self.context.replica)
        # Tensors stay with their worker, but every worker gets the JSON values of all replicas.
        values = {key: value for key, value in local.items() if not isinstance(value, Tensor)}
        for of_worker in self.context.membership.group.gather(values):
            local |= of_worker
        return state | local

    def _round_settings(self) -> list[Any]:
        """Return the settings that must be unchanged for a state from the middle of a round to be loaded."""
        return [self.virtual_replicas, self.options.bits, self.options.fragments, self._delay]

    def load_state_dict(self, state: Mapping[str, Any], origin: StateOrigin) -> None:
        self._drop_replicas()
        saved = under(_PREFIX, state)
        saved_count = saved.get("replicas") if self._virtual else 0
        self._replica_count = self.options.replicas or saved_count or self._replica_count
        self.history = dict(state.get(HISTORY, _NO_HISTORY))
        if self.history["start"] is None:
            return
        same_settings = saved["form"] == self._round_settings()
        if not same_settings:
            require_round_ended(state, self.context.progress.step, origin, "With other settings for DiLoCo")
            log.warning("DiLoCo's settings have changed, so the replicas start anew from the shared weights.")
        states = {
            number: under(f"replica/{number if same_settings else 0}/", state)
            for number in self._local_replica_numbers()
        }
        self._begin_local_steps(states, with_weights=same_settings and not origin.from_member)
        assert self._rounds
        self._rounds.load_state_dict(saved, with_in_flight=same_settings)
        self._update_metrics()

    def _drop_replicas(self) -> None:
        if self._rounds:
            self._rounds.close()
        for replica in self._replicas.values():
            replica.flat_weights.close()
        self._replicas = {}
        self._rounds = None
        self._update_metrics()

    def close(self) -> None:
        self._drop_replicas()
