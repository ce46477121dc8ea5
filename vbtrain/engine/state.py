"""The engine's parts, and their state: what a checkpoint holds, and what a newcomer to a swarm is handed."""

import logging
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from vbtrain.checkpoint import jsonable
from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.write import Writer
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device
from vbtrain.engine.fingerprint import Fingerprint
from vbtrain.engine.stopwatch import Stopwatch
from vbtrain.errors import InputError
from vbtrain.membership.base import Membership
from vbtrain.optim.loss_scale import LossScale
from vbtrain.optim.sharded import ShardedOptimizer
from vbtrain.params.base import Parameters
from vbtrain.requirements import Requirements
from vbtrain.schedule.progress import Progress
from vbtrain.strategies.base import Strategy

log = logging.getLogger(__name__)


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class TrainingState:
    model: nn.Module
    requirements: Requirements
    device: Device
    params: Parameters
    strategy: Strategy
    membership: Membership
    optimizer: ShardedOptimizer
    loss_scale: LossScale | None
    progress: Progress
    fingerprint: Fingerprint
    scheduler: LRScheduler | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    loaded: Manifest | None = None  # the checkpoint that this state came from

    def __post_init__(self) -> None:
        self.writer = Writer(self.group)
        self._callbacks: Mapping[str, Stateful] = {}
        self._unclaimed: dict[str, dict[str, Any]] = {}  # callbacks' states that were loaded before the callbacks came

    @property
    def group(self) -> WorkerGroup:
        return self.membership.group

    @property
    def step(self) -> int:
        return self.progress.step

    def settings(self) -> dict[str, Any]:
        return self.fingerprint.settings | {"callbacks": self.fingerprint.settings.get("callbacks", [])}

    def checksum(self) -> str:
        return self.params.checksum()

    def track(self, callbacks: Mapping[str, Stateful]) -> None:
        """From now on their state is part of this one."""
        self._callbacks = callbacks
        self._restore_callbacks(self._unclaimed)
        self._unclaimed = {}

    def untrack(self) -> None:
        self._callbacks = {}

    def _restore_callbacks(self, states: Mapping[str, dict[str, Any]]) -> None:
        self._unclaimed = {name: state for name, state in states.items() if name not in self._callbacks}
        for name, callback in self._callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])

    def callback_states(self) -> dict[str, Any]:
        state: dict[str, Any] = {"callbacks": {}}
        for name, values in (self._unclaimed | {n: each.state_dict() for n, each in self._callbacks.items()}).items():
            try:
                state["callbacks"][name], tensors = jsonable.split(values, f"callback/{name}")
            except InputError as error:
                raise InputError(f"The state of the callback {name}: {error}") from None
            state |= tensors if self.params.shard == 0 else {}
        return state

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values, under the names of docs/checkpoints.md. Of sharded tensors, this worker's slices."""
        return {
            **self.strategy.state_dict(),  # first, as it may have a round to finish
            **self.params.state_dict(),
            **self.optimizer.state_dict(),
            **self.callback_states(),
            "course": self.progress.state_dict(),
            "scheduler": jsonable.encode(self.scheduler.state_dict()) if self.scheduler else None,
            "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
        }

    def load_state_dict(self, state: Mapping[str, Any], hyperparameters: bool = True, own: bool = True) -> None:
        """Without `hyperparameters` the optimizer keeps its present ones. `own`: the state is of this very replica."""
        if state["scheduler"] is not None and self.scheduler is None:
            raise InputError("This state includes a learning-rate scheduler. Give the engine one before loading.")
        if own:
            self.strategy.load_state_dict(state)
        self.progress.load_state_dict(state["course"])
        self.params.load_state_dict(state)
        self.optimizer.load_state_dict(state, hyperparameters)
        if self.scheduler and state["scheduler"] is not None:
            self.scheduler.load_state_dict(jsonable.decode(state["scheduler"]))
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self._restore_callbacks({name: jsonable.decode(values, state) for name, values in state["callbacks"].items()})

    def save(
        self,
        folder: Path,
        run: dict[str, Any],
        run_tensors: Mapping[str, Tensor] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Start writing a checkpoint, on all workers. Of those that hold equal copies of a shard, the first writes."""
        group, held = self.group, [self.strategy.replica, self.params.shard]
        self.params.wait()
        holders, sent, messages = zip(*group.gather([held, group.traffic.bytes, group.traffic.messages]), strict=True)
        state = self.state_dict()  # on all workers, since a callback's may be a collective
        state |= self.stopwatch.state_dict() | {"identity": self.fingerprint.state()}
        state["traffic"] = [sum(sent) // group.size, sum(messages) // group.size]
        if group.rank == 0:
            state |= run_tensors or {}
        header = {"step": self.step, "run": run, "per_replica": self.strategy.replicas > 1}
        self.writer.start(folder, state if holders.index(held) == group.rank else {}, header, then)

    def load(self, manifest: Manifest, hyperparameters: bool) -> None:
        replicas = len(manifest.content["states"])
        own = replicas == self.strategy.replicas
        if replicas > 1 and not own:
            log.warning(f"The checkpoint holds {replicas} gossip replicas; this run goes on from their mean.")
        reader = Reader(manifest, self.strategy.replica if own and replicas > 1 else None)
        self._check_fit(manifest, reader)
        self.params.wait()
        self.group.barrier()  # weights may be shared, and someone may still be reading them
        self.load_state_dict(ChainMap(reader.state, reader), hyperparameters, own)  # type: ignore[arg-type]
        self.stopwatch.load_state_dict(reader.state)
        self.group.traffic.bytes, self.group.traffic.messages = reader.state["traffic"]
        self.fingerprint.compare_with(reader.state["identity"])
        self.loaded = manifest
        self.group.barrier()

    def _check_fit(self, manifest: Manifest, reader: Reader) -> None:
        saved, ours = reader.state["optimizer"], type(self.optimizer.optimizer).__name__
        if saved != ours:
            raise InputError(f"{manifest.folder} holds the state of {saved}, which {ours} cannot use. Keep {saved}.")
        trained = set(map(id, self.params.trained.values()))
        others = {name: each for name, each in self.model.state_dict(keep_vars=True).items() if id(each) not in trained}
        for name, value in (self.params.trained | others).items():
            if isinstance(value, Tensor) and value.numel() and reader.shape(f"model/{name}") != tuple(value.shape):
                raise InputError(
                    f"{manifest.folder} is of another model: it has no '{name}' of shape {tuple(value.shape)}. "
                    "Resume with the model that wrote it."
                )

    def close(self) -> None:
        try:
            self.writer.wait()
        finally:
            for part in (self.optimizer, self.params, self.strategy, self.membership):
                part.close()
