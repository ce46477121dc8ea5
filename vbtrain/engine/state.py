"""Holds the engine's parts, and joins their states into what a checkpoint, a snapshot or a swarm's newcomer gets."""

import hashlib
import logging
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from vbtrain.checkpoint import jsonable
from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.slices import TensorSlice, gather_whole
from vbtrain.checkpoint.write import Writer
from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.comm.tensors import gather_tensors
from vbtrain.data.plan import StepPlan
from vbtrain.devices.base import Device
from vbtrain.engine.callback_states import CallbackStates
from vbtrain.engine.fit import check_fit
from vbtrain.engine.run_settings import RunSettings
from vbtrain.engine.snapshot import Snapshot
from vbtrain.engine.steering import Steering
from vbtrain.engine.stopwatch import Stopwatch
from vbtrain.engine.trained import TrainedSet
from vbtrain.errors import InputError, PeerLost, UsageError
from vbtrain.membership.base import Membership
from vbtrain.names import listed, under
from vbtrain.optim.loss_scale import LossScale
from vbtrain.optim.optimizers import Optimizers
from vbtrain.options.engine import EngineOptions
from vbtrain.params.base import Weights
from vbtrain.params.base_weights import BaseWeights
from vbtrain.replica import LocalReplicas, Replicas, SingleReplica
from vbtrain.requirements import Requirements
from vbtrain.schedule.progress import Progress
from vbtrain.strategies.base import WEIGHTS_STEP, Strategy
from vbtrain.version import VERSION

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 30.0  # how long `close` waits for the other workers, to gather the optimizer's shards


@dataclass
class TrainingState:
    """The parts of one worker's engine."""

    model: nn.Module
    options: EngineOptions
    requirements: Requirements
    device: Device
    params: Weights
    strategy: Strategy
    membership: Membership
    optimizers: Optimizers
    loss_scale: LossScale | None
    progress: Progress
    run_settings: RunSettings
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    loaded: Manifest | None = None  # the checkpoint that this state came from
    rewinds: int = 0  # how often a checkpoint or a snapshot has been loaded
    fingerprint: str = ""  # in exact mode, that of the last step

    def __post_init__(self) -> None:
        self._closed = False
        self.writer = Writer(self.group)
        self.trained = TrainedSet(self)
        self.steering = Steering(self)
        self.base = BaseWeights(self.model, not self.options.save_frozen, self.weights)
        self._identity = object()  # by which snapshots name this state, without keeping it alive
        self.callbacks = CallbackStates()

    @property
    def group(self) -> WorkerGroup:
        return self.membership.group

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def schedulers(self) -> Sequence[LRScheduler]:
        if isinstance(self.scheduler, Sequence):
            return self.scheduler
        return [self.scheduler] if self.scheduler else []

    def settings(self, founding: bool = False) -> dict[str, Any]:
        """Return what the result depends on. With `founding`, return it as it was before any live change."""
        settings = self.run_settings.settings | (self.steering.founding_settings() if founding else {})
        return settings | {"callbacks": settings.get("callbacks", [])}

    def replicas_for(self, plan: StepPlan) -> Replicas:
        """Return this worker's replicas for one try at a step."""
        # Exact sums are checked for NaN as they are made, so they need a norm only where the norm itself is used.
        needs_norm = bool(not self.options.exact or self.requirements.noise or self.options.clip_norm)
        if plan.replicas:
            return LocalReplicas(self.strategy, self.device, needs_norm, plan.replicas)
        return SingleReplica(self.strategy, self.device, needs_norm, self.weights, self.optimizers, plan.micro_batches)

    def step_schedulers(self, stats: StepStats) -> None:
        """Advance the user's learning-rate schedulers after an update."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(self.strategy.batch_loss(stats))
            else:
                scheduler.step()

    def extend_fingerprint(self, batch: int) -> str:
        """Return the step's fingerprint, a hash of the weights of every step so far. All workers call this."""
        text = f"{self.fingerprint}:{self.step}:{batch}:{self.strategy.digest()}"
        self.fingerprint = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        return self.fingerprint

    def log_new_batch_size(self) -> None:
        progress = self.progress
        rate = (
            f", and the rate {self.optimizers.lr * progress.next_rate():.3g} after {progress.last_rate:.3g}"
            if progress.last_rate is not None
            else ""
        )
        log.info(f"With {progress.workers} worker(s) the batch is {progress.lengths.current_batch:,}{rate}.")

    def checksum(self) -> str:
        return self.weights.checksum()

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and JSON values, named as in docs/checkpoints.md. Sharded tensors are this worker's slices."""
        base = self.base.unchanged()
        return {
            **self.strategy.state_dict(),  # first, as it may have a round to finish
            **{
                name: each
                for name, each in self.weights.state_dict().items()
                if name.removeprefix("model/") not in base
            },
            "base": base,
            **self.trained.state_dict(),
            **self.optimizers.state_dict(),
            **self.callbacks.state_dict(is_first_shard=self.weights.shard == 0),
            "batches": torch.from_numpy(self.progress.history.runs()),
            "course": self.progress.state_dict(with_history=False),
            "steering": self.steering.state_dict(),
            "chain": self.fingerprint,
            "scheduler": [jsonable.encode(each.state_dict()) for each in self.schedulers] or None,
            "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
        }

    def load_state_dict(
        self, state: Mapping[str, Any], hyperparameters: bool = True, own: bool = True, from_member: bool = True
    ) -> None:
        """Load what `state_dict` has returned.

        Without `hyperparameters`, the optimizers keep those that the user has changed. `own` says that the state is
        of this very replica, and `from_member` that another member of a swarm has sent it.
        """
        schedulers = state["scheduler"] or []
        if schedulers and len(schedulers) != len(self.schedulers):
            raise InputError(
                f"This state includes {len(schedulers)} learning-rate scheduler(s). Give the engine as many first."
            )
        self.base.require(state["base"])
        self.trained.load_state_dict(state)
        if own:
            self.strategy.load_state_dict(state)
        self.steering.load_state_dict(state["steering"], from_member)
        self.progress.load_state_dict(
            state["course"] | ({"chosen": state["batches"].numpy()} if "batches" in state else {})
        )
        self.fingerprint = state["chain"]
        self.weights.load_state_dict(state)
        self.optimizers.load_state_dict(state, hyperparameters)
        self.steering.restore_rate()
        for scheduler, saved in zip(self.schedulers, schedulers, strict=False):
            scheduler.load_state_dict(jsonable.decode(saved))
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.strategy.restore(state, from_member)
        self.callbacks.load_state_dict(state)

    def save(
        self,
        folder: Path,
        run: dict[str, Any],
        run_tensors: Mapping[str, Tensor] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Start writing a checkpoint, on all workers. Of those that hold equal copies of a shard, the first writes."""
        group = self.group
        held = [self.strategy.replica, self.weights.shard]
        self.weights.wait()
        answers = group.gather(["save", held, group.traffic.bytes, group.traffic.messages])
        if not all(isinstance(answer, list) and answer[:1] == ["save"] for answer in answers):
            raise UsageError("Each worker writes its own part of a checkpoint, so all must call engine.save().")
        _, holders, sent, messages = zip(*answers, strict=True)
        self.trained.settle_names()
        state = self.state_dict()  # on all workers, since a callback's may be a collective
        state |= self.stopwatch.state_dict() | {"identity": self.run_settings.state()}
        state["traffic"] = [sum(sent) // group.size, sum(messages) // group.size]
        if group.rank == 0:
            state |= run_tensors or {}
        header = {"step": self.step, "vbtrain": VERSION, "run": run, "per_replica": self.strategy.replicas > 1}
        if holders.index(held) != group.rank:
            state = {
                key: each for key, each in state.items() if key.startswith("replica/") and isinstance(each, Tensor)
            }
        self.writer.start(folder, state, header, then)

    def load(self, manifest: Manifest, hyperparameters: bool) -> None:
        replicas = len(manifest.content["states"])
        own = replicas == self.strategy.replicas
        if replicas > 1 and not own:
            log.warning(f"The checkpoint holds {replicas} gossip replicas; this run goes on from their mean.")
        reader = Reader(manifest, self.strategy.replica if own and replicas > 1 else None)
        self._check_fit(manifest, reader)
        self.weights.wait()
        self.group.barrier()  # weights may be shared, and someone may still be reading them
        state: Mapping[str, Any] = ChainMap(reader.state, reader)  # type: ignore[arg-type]
        self.load_state_dict(state, hyperparameters, own, from_member=False)
        if WEIGHTS_STEP in state and not self.strategy.in_rounds:
            self._leave_rounds(state)
        self.stopwatch.load_state_dict(reader.state)
        self.group.traffic.bytes, self.group.traffic.messages = reader.state["traffic"]
        if self.progress.chose_reference and not self.options.reference_batch:
            self.run_settings.replace(reference=reader.state["identity"]["reference"])
        self.run_settings.compare_with(reader.state["identity"])
        self.loaded = manifest
        self.rewinds += 1
        self.group.barrier()

    def snapshot(self) -> Snapshot:
        """Copy this worker's state. All workers call this."""
        self.weights.wait()
        self._require_all_workers("snapshot", self.step)
        self.trained.settle_names()
        snapshot = Snapshot(self.step, self._identity, self.state_dict())
        if self.weights.shards > 1:
            snapshot.add_from_other_shards(self._gather_shards, whole_weights=not self.weights.lockstep)
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """Load a snapshot of this engine's. All workers call this, each with its own snapshot of the same step."""
        if not isinstance(snapshot, Snapshot) or snapshot.owner is not self._identity:
            raise UsageError("engine.restore() takes a snapshot of the same engine. For any other, use save and load.")
        self.weights.wait()
        self._require_all_workers("restore", snapshot.step)  # also a barrier, for workers that share their weights
        self.steering.launch_wins = False  # the snapshot's live changes are newer than the launch
        self.load_state_dict(snapshot, from_member=False)
        self.loaded = None
        self.rewinds += 1
        self.group.barrier()

    def _require_all_workers(self, action: str, step: int) -> None:
        if any(answer != [action, step] for answer in self.group.gather([action, step])):
            raise UsageError(f"All workers must call engine.{action}() together, for the same step.")

    @cached_property
    def _host_communicator(self) -> Communicator:
        return self.group.communicator("snapshot", range(self.group.size))

    def _gather_shards(self, tensors: Mapping[str, Tensor | TensorSlice]) -> dict[str, Tensor]:
        is_first_holder = self.group.gather(self.weights.shard).index(self.weights.shard) == self.group.rank
        return gather_whole(tensors if is_first_holder else {}, partial(gather_tensors, self._host_communicator))

    def _leave_rounds(self, state: Mapping[str, Any]) -> None:
        """Go on without DiLoCo from a checkpoint that had it, with the first replica's optimizer state."""
        self.optimizers.load_parameter_state(under("replica/0/", state))
        self.require_round_ended(state[WEIGHTS_STEP], "Without DiLoCo")

    def require_round_ended(self, included: int, change: str) -> None:
        """Refuse a change that drops the replicas' own weights, if the shared ones stop at an earlier step."""
        if included < self.step and not (self.run_settings.quiet or self.progress.audited_schedules):
            raise InputError(
                f"The checkpoint is from the middle of a round. {change}, what was learnt in steps {included + 1:,} "
                f"to {self.step:,} would be lost. Resume as before with --stop-after at the end of a round, and make "
                "the change then. Or start a new run from its model.safetensors, with `model.weights`."
            )

    def _check_fit(self, manifest: Manifest, reader: Reader) -> None:
        saved, ours = reader.state["optimizer"], self.optimizers.name
        if saved != ours:
            raise InputError(f"{manifest.folder} holds the state of {saved}, which {ours} cannot use. Keep {saved}.")
        if unknown := check_fit(manifest.folder, reader, self.model, self.weights):
            problem = f"{manifest.folder} also has {listed(unknown)}, which this model lacks"
            if not (self.run_settings.quiet or self.progress.audited_schedules):
                raise InputError(
                    f"{problem}, so what it has learnt would be lost. Resume with the model that wrote it, or start "
                    "a new run that loads the tensors it needs."
                )
            log.warning(f"{problem}, so that is left out.")

    def close(self, release: bool = True) -> None:
        """Close all parts. With `release`, and unless an error is under way, give back an ordinary optimizer."""
        first = not self._closed
        self._closed = True
        try:
            self.writer.wait()
            if first and self.progress.finished and not sys.exception():
                self.membership.finish()
            if first and release and not (self.weights.lockstep or sys.exception()):
                self._release()
        finally:
            for part in (self.optimizers, self.weights, self.strategy, self.membership):
                part.close()

    def _release(self) -> None:
        try:
            self.weights.wait()
            self.weights.release()
            if self.weights.shards > 1 and not self.group.try_barrier("close", min(_CLOSE_SECONDS, self.group.timeout)):
                raise PeerLost("Not all workers called engine.close().")
            self.optimizers.release()
        except (PeerLost, torch.OutOfMemoryError) as error:
            log.warning(f"The optimizer did not get its whole state back, and has no `state_dict`. {error}")
