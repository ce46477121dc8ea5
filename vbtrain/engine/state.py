"""Holds the engine's parts, and joins their states into what a checkpoint, a snapshot or a swarm's newcomer gets."""

import hashlib
import logging
import math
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

from vbtrain.buckets.local import url_of_new
from vbtrain.checkpoint import jsonable
from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.share import own_share
from vbtrain.checkpoint.slices import TensorSlice, gather_whole
from vbtrain.checkpoint.write import Writer
from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.comm.tensors import gather_tensors
from vbtrain.devices.base import Device
from vbtrain.engine.callback_states import CallbackStates
from vbtrain.engine.checkpoint_match import check_same_model
from vbtrain.engine.run_settings import RunSettings
from vbtrain.engine.snapshot import Snapshot
from vbtrain.engine.steering import Steering
from vbtrain.engine.stopwatch import Stopwatch
from vbtrain.engine.trained import TrainedSet
from vbtrain.errors import InputError, PeerLost, UsageError
from vbtrain.membership.base import Membership
from vbtrain.names import listed
from vbtrain.optim.loss_scale import LossScale
from vbtrain.options.engine import EngineOptions
from vbtrain.options.micro import MicroChoice
from vbtrain.params.base_weights import BaseWeights
from vbtrain.replica import Replica, StepSettings
from vbtrain.requirements import Requirements
from vbtrain.schedule.progress import Progress
from vbtrain.strategies.base import Reduction, StateOrigin, Strategy
from vbtrain.version import VERSION

log = logging.getLogger(__name__)

_FROM_MEMBER = StateOrigin(from_member=True)
_CLOSE_SECONDS = 30.0  # how long `close` waits for the other workers, to gather the optimizer's shards


@dataclass
class TrainingState:
    """The parts of one worker's engine."""

    model: nn.Module
    options: EngineOptions
    device: Device
    replica: Replica  # the one whose weights are in the model between steps
    strategy: Strategy
    membership: Membership
    progress: Progress
    run_settings: RunSettings
    trained: TrainedSet
    steering: Steering
    loss_scale: LossScale | None
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    loaded: Manifest | None = None  # the checkpoint that this state came from
    rewinds: int = 0  # how often a checkpoint or a snapshot has been loaded
    # False while an update is applied, and for good if that is interrupted, so that no regrouping copies half a step.
    is_consistent: bool = True
    whole_batch: bool = False  # the loss has returned `whole_batch`, so every step has a gathering of rows
    fingerprint: str = ""  # in exact mode, that of the last step

    def __post_init__(self) -> None:
        self._closed = False
        self.writer = Writer(self.group, self.device)
        self.weights = self.replica.weights
        self.optimizers = self.replica.optimizers
        self.base = BaseWeights(self.model, not self.options.save_frozen, self.group)
        self._identity = object()  # by which snapshots name this state, without keeping it alive
        self.callbacks = CallbackStates()

    @property
    def group(self) -> WorkerGroup:
        return self.membership.group

    @property
    def requirements(self) -> Requirements:
        return self.steering.requirements

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def schedulers(self) -> Sequence[LRScheduler]:
        if isinstance(self.scheduler, Sequence):
            return self.scheduler
        return [self.scheduler] if self.scheduler else []

    def settings(self, before_live_changes: bool = False) -> dict[str, Any]:
        """Return what the result depends on. Return it as the run began, if `before_live_changes`."""
        settings = self.run_settings.settings | (self.steering.settings_before_changes() if before_live_changes else {})
        return settings | {"callbacks": settings.get("callbacks", [])}

    def step_settings(self, batch_size: int) -> StepSettings:
        """Return the settings of a step with this batch size."""
        noise = self.requirements.noise
        # Exact sums are checked for NaN as they are made, so they need a norm only where the norm itself is used.
        needs_norm = bool(not self.options.exact or noise or self.options.clip_norm)
        return StepSettings(self.loss_scale.factor(batch_size) if self.loss_scale else 1.0, noise, needs_norm)

    def step_schedulers(self, reduction: Reduction) -> None:
        """Advance the user's learning-rate schedulers after an update."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                stats = reduction.stats
                total = stats if reduction.covers_batch else StepStats.merge(self.group.gather(stats.pack()))
                scheduler.step(total.means().get("loss", math.nan))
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
        """Return a checksum that is equal on the members of a swarm that can take the next step together."""
        return f"{self.replica.checksum()}/{self.whole_batch:d}"

    def adopt_micro(self, choice: MicroChoice) -> None:
        """Take this choice for `micro: auto`, as a setting of the run."""
        self.options.adopt_micro(choice)
        self.run_settings.replace(micro=self.options.result_settings()["micro"])

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and JSON values, named as in docs/checkpoints.md. Sharded tensors are this worker's slices."""
        base = self.base.unchanged()
        strategy_state = self.strategy.state_dict()  # first, as it may have a round to finish
        model_state = self.replica.model_state()
        return {
            **strategy_state,
            **{name: value for name, value in model_state.items() if name.removeprefix("model/") not in base},
            "base": base,
            **self.trained.state_dict(),
            **self.optimizers.state_dict(),
            **self.callbacks.state_dict(is_first_shard=self.weights.reducer.shard == 0),
            # The next keys have the history of batch sizes, the progress, the live changes and the fingerprint.
            "batches": torch.from_numpy(self.progress.history.runs()),
            "course": self.progress.state_dict(with_history=False),
            "steering": self.steering.state_dict(),
            "chain": self.fingerprint,
            "whole_batch": self.whole_batch,
            "micro_choice": self.options.micro_choice and asdict(self.options.micro_choice),
            "scheduler": [jsonable.encode(each.state_dict()) for each in self.schedulers] or None,
            "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
        }

    def load_state_dict(
        self, state: Mapping[str, Any], origin: StateOrigin = _FROM_MEMBER, hyperparameters: bool = True
    ) -> None:
        """Load what `state_dict` has returned, by default on another member of a swarm.

        Without `hyperparameters`, the optimizers keep those that the user has changed.
        """
        schedulers = state["scheduler"] or []
        if schedulers and len(schedulers) != len(self.schedulers):
            raise InputError(
                f"This state includes {len(schedulers)} learning-rate scheduler(s). Give the engine as many first."
            )
        self.base.require(state["base"])
        self.trained.load_state_dict(state)
        self.steering.load_state_dict(state["steering"], origin.from_member)
        self.progress.load_state_dict(
            state["course"] | ({"chosen": state["batches"].numpy()} if "batches" in state else {})
        )
        self.fingerprint = state["chain"]
        self.whole_batch = state["whole_batch"]
        if state["micro_choice"]:
            self.adopt_micro(MicroChoice(**state["micro_choice"]))
        self.replica.load_model_state(state)
        self.optimizers.load_state_dict(state, hyperparameters)
        self.steering.restore_rate()
        for scheduler, saved in zip(self.schedulers, schedulers, strict=False):
            scheduler.load_state_dict(jsonable.decode(saved))
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.strategy.load_state_dict(state, origin)
        self.callbacks.load_state_dict(state)

    def checkpoint_contents(self) -> dict[str, Any]:
        """Return `state_dict`, with the timings and the settings that a checkpoint also records."""
        traffic = self.group.traffic
        records = {"identity": self.run_settings.state(), "traffic": [traffic.bytes, traffic.messages]}
        return self.state_dict() | self.stopwatch.state_dict() | records

    def checkpoint_header(self, run: dict[str, Any]) -> dict[str, Any]:
        return {"step": self.step, "vbtrain": VERSION, "run": run, "per_replica": self.strategy.replica_count > 1}

    def save(
        self,
        folder: Path,
        run: dict[str, Any],
        run_tensors: Mapping[str, Tensor] | None = None,
        then: Callable[[], None] | None = None,
        copy: bool = False,
        is_shared: bool = False,
    ) -> None:
        """Start a save on all workers, as `Writer.start` does. `is_shared` says that every host sees the folder."""
        group = self.group
        held = [self.strategy.replica_index, self.weights.reducer.shard]
        self.weights.reducer.wait()
        answers = group.gather(["save", held, group.traffic.bytes, group.traffic.messages])
        if not all(isinstance(answer, list) and answer[:1] == ["save"] for answer in answers):
            raise UsageError("Each worker writes its own part of a checkpoint, so all must call engine.save().")
        _, holders, sent, messages = zip(*answers, strict=True)
        self.trained.adopt_new_names()
        state = self.checkpoint_contents()  # on all workers, since a callback's may be a collective
        state["traffic"] = [sum(sent) // group.size, sum(messages) // group.size]
        if group.rank == 0:
            state |= run_tensors or {}
        copies = [rank for rank, theirs in enumerate(holders) if theirs == held]
        share = own_share(state, copies, group, across_hosts=is_shared or bool(url_of_new(folder)))
        self.writer.start(folder, share, self.checkpoint_header(run), then, copy)

    def load(self, manifest: Manifest, hyperparameters: bool) -> None:
        replicas = len(manifest.content["states"])
        own = replicas == self.strategy.replica_count
        if replicas > 1 and not own:
            log.warning(f"The checkpoint holds {replicas} replicas; this run goes on from their mean.")
        reader = Reader(manifest, self.strategy.replica_index if own and replicas > 1 else None)
        self._check_same_model(manifest, reader)
        self.weights.reducer.wait()
        self.group.barrier()  # weights may be shared, and someone may still be reading them
        state: Mapping[str, Any] = ChainMap(reader.state, reader)  # type: ignore[arg-type]
        origin = StateOrigin(same_replicas=own, may_lose_steps=self._only_inspects)
        self.load_state_dict(state, origin, hyperparameters)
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
        self.weights.reducer.wait()
        self._require_all_workers("snapshot", self.step)
        self.trained.adopt_new_names()
        snapshot = Snapshot(self.step, self._identity, self.state_dict())
        if self.weights.reducer.shards > 1:
            snapshot.add_from_other_shards(self._gather_shards, whole_weights=not self.weights.shards_model)
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """Load a snapshot of this engine's. All workers call this, each with its own snapshot of the same step."""
        if not isinstance(snapshot, Snapshot) or snapshot.owner is not self._identity:
            raise UsageError("engine.restore() takes a snapshot of the same engine. For any other, use save and load.")
        self.weights.reducer.wait()
        self._require_all_workers("restore", snapshot.step)  # also a barrier, for workers that share their weights
        self.steering.launch_wins = False  # the snapshot's live changes are newer than the launch
        self.load_state_dict(snapshot, StateOrigin())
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
        is_first_holder = (
            self.group.gather(self.weights.reducer.shard).index(self.weights.reducer.shard) == self.group.rank
        )
        return gather_whole(tensors if is_first_holder else {}, partial(gather_tensors, self._host_communicator))

    @property
    def _only_inspects(self) -> bool:
        """Whether a checkpoint is loaded to be evaluated or audited, so that nothing in it can be lost."""
        return bool(self.run_settings.quiet or self.progress.audited_schedules)

    def _check_same_model(self, manifest: Manifest, reader: Reader) -> None:
        saved, ours = reader.state["optimizer"], self.optimizers.name
        if saved != ours:
            raise InputError(f"{manifest.folder} holds the state of {saved}, which {ours} cannot use. Keep {saved}.")
        if unknown := check_same_model(manifest.folder, reader, self.model, self.weights):
            problem = f"{manifest.folder} also has {listed(unknown)}, which this model lacks"
            if not self._only_inspects:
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
            if first and release and not (self.weights.shards_model or sys.exception()):
                self._release()
        finally:
            self.writer.release_memory()
            for part in (self.optimizers, self.weights, self.strategy, self.membership):
                part.close()

    def _release(self) -> None:
        try:
            self.weights.reducer.wait()
            self.weights.release()
            if self.weights.reducer.shards > 1 and not self.group.try_barrier(
                "close", min(_CLOSE_SECONDS, self.group.timeout)
            ):
                raise PeerLost("Not all workers called engine.close().")
            self.optimizers.release()
        except (PeerLost, torch.OutOfMemoryError) as error:
            log.warning(f"The optimizer did not get its whole state back, and has no `state_dict`. {error}")
