"""This worker's training state: what a checkpoint holds, and what a newcomer to a swarm is handed."""

import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from vbtrain.checkpoint import jsonable
from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.write import Entry, Part
from vbtrain.comm.communicator import as_tensor, raw_bytes
from vbtrain.comm.reducer import Backend, Snapshot
from vbtrain.engine.fingerprint import Fingerprint
from vbtrain.engine.step import Stopwatch
from vbtrain.engine.updater import Updater
from vbtrain.errors import InputError
from vbtrain.optim.loss_scale import LossScale
from vbtrain.optim.sharded import ParamShard, ShardedOptimizer
from vbtrain.params.buffers import Buffers
from vbtrain.params.gradients import GradBuffer
from vbtrain.schedule.progress import Progress

log = logging.getLogger(__name__)


@dataclass
class State:
    model: nn.Module
    parameters: list[Tensor]
    buffers: Buffers
    sums: GradBuffer
    optimizer: ShardedOptimizer
    updater: Updater
    progress: Progress
    backend: Backend
    facts: Fingerprint
    scheduler: LRScheduler | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def step(self) -> int:
        return self.progress.position.step

    def float_buffers(self) -> list[Tensor]:
        return self.buffers.floats()

    def identity(self) -> dict[str, Any]:
        return self.facts.settings

    def checksum(self) -> str:
        checksum = zlib.crc32(repr(self.sums.exponents).encode())
        for tensor in (*self.parameters, *self.float_buffers()):
            checksum = zlib.crc32(raw_bytes(tensor).numpy().data, checksum)
        return f"{checksum:08x}"

    def lend_gradients(self, used: int) -> None:
        for index, (parameter, slot) in enumerate(zip(self.parameters, self.sums.layout.slots, strict=False)):
            parameter.grad = slot.view(self.sums.means).to(parameter.device) if used >> index & 1 else None

    @torch.no_grad()
    def take_back_gradients(self) -> int:
        """The user may have replaced or dropped some. Returns a bit for each parameter that has one."""
        used = 0
        for index, (parameter, slot) in enumerate(zip(self.parameters, self.sums.layout.slots, strict=False)):
            if parameter.grad is None:
                slot.view(self.sums.means).zero_()
            else:
                slot.view(self.sums.means).copy_(parameter.grad)
                used, parameter.grad = used | 1 << index, None
        return used

    def export(self) -> Snapshot:
        return Snapshot(self._values(), {name: entry.data for name, entry in self._entries(True).items()})

    def adopt(self, snapshot: Snapshot) -> None:
        self._restore(snapshot.state, snapshot.tensors, hyperparameters=True)

    def part(self) -> Part:
        """What this worker writes. Of equal copies of a shard, the first is written."""
        backend, group = self.backend, self.backend.group
        backend.wait()
        shards, sent, messages = zip(*group.gather([backend.shard, *vars(backend.traffic).values()]), strict=True)
        values = self._values() | {"traffic": [sum(sent) // group.size, sum(messages) // group.size]}
        if not backend.replicas_equal:
            own = {f"backend/{name}": Entry(tensor) for name, tensor in backend.state().items()}
            return Part(self._entries(True) | own, values, per_replica=True)
        return Part(self._entries(group.rank == 0) if shards.index(backend.shard) == group.rank else {}, values)

    def load(self, manifest: Manifest, hyperparameters: bool) -> None:
        backend, group = self.backend, self.backend.group
        replicas = len(manifest.content["states"]) if manifest.content["per_replica"] else None
        own = not backend.replicas_equal and replicas == group.size
        if replicas and replicas > 1 and not own:
            log.warning(f"The checkpoint holds {replicas} gossip replicas; this run goes on from their mean.")
        reader = Reader(manifest, group.rank if own else None)
        self._check_fit(manifest, reader)
        backend.wait()
        group.gather(None)  # weights may be shared, and someone may still be reading them
        self._restore(reader.state, reader, hyperparameters)
        for name, tensor in backend.state().items() if own else ():
            if f"backend/{name}" in reader and (saved := reader[f"backend/{name}"]).shape == tensor.shape:
                tensor.copy_(saved)
        self.stopwatch.seconds, self.stopwatch.phases = reader.state["seconds"], reader.state["phases"]
        backend.traffic.bytes, backend.traffic.messages = reader.state["traffic"]
        self.facts.compare_with(reader.state["identity"])
        group.gather(None)

    def _untrained(self) -> dict[str, Any]:
        """Buffers, frozen parameters and whatever else modules put in their `state_dict`."""
        trained = set(map(id, self.parameters))
        return {key: value for key, value in self.model.state_dict(keep_vars=True).items() if id(value) not in trained}

    def _names(self) -> list[str]:
        return [slot.name for slot in self.sums.layout.slots[: len(self.parameters)]]

    def _values(self) -> dict[str, Any]:
        optimizer = self.optimizer.optimizer
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        return {
            "course": self.progress.state(),
            "identity": self.facts.state(),
            "optimizer": type(optimizer).__name__,
            "groups": jsonable.encode(groups),
            "history": dict(zip(self._names(), self.optimizer.history, strict=True)),
            "scheduler": jsonable.encode(self.scheduler.state_dict()) if self.scheduler else None,
            "extra_state": jsonable.encode({k: v for k, v in self._untrained().items() if not isinstance(v, Tensor)}),
            "exponents": list(self.sums.exponents),
            "loss_scale": asdict(self.updater.loss_scale) if self.updater.loss_scale else None,
            "seconds": self.stopwatch.seconds,
            "phases": dict(self.stopwatch.phases),
        }

    def _entries(self, with_untrained: bool) -> dict[str, Entry]:
        untrained = self._untrained() if with_untrained else {}
        entries = {f"model/{key}": Entry(value) for key, value in untrained.items() if isinstance(value, Tensor)}
        for piece in self.optimizer.pieces:
            name = piece.slot.name
            entries[f"model/{name}"] = _entry(piece, piece.master)
            for key, value in self.optimizer.state.get(piece.master, {}).items():
                if piece.is_moment(key, value):
                    entries[f"moment/{key}/{name}"] = _entry(piece, value)
                elif not piece.start and isinstance(value, Tensor):
                    entries[f"tensor/{key}/{name}"] = Entry(value)
                elif not piece.start:
                    entries[f"json/{key}/{name}"] = Entry(as_tensor(json.dumps(jsonable.encode(value)).encode()))
        return entries

    def _check_fit(self, manifest: Manifest, reader: Reader) -> None:
        saved, ours = reader.state["optimizer"], type(self.optimizer.optimizer).__name__
        if saved != ours:
            raise InputError(f"{manifest.folder} holds the state of {saved}, which {ours} cannot use. Keep {saved}.")
        shapes = dict(zip(self._names(), self.parameters, strict=True)) | self._untrained()
        for name, value in shapes.items():
            if isinstance(value, Tensor) and value.numel() and reader.shape(f"model/{name}") != tuple(value.shape):
                raise InputError(
                    f"{manifest.folder} is of another model: it has no '{name}' of shape {tuple(value.shape)}. "
                    "Resume with the model that wrote it."
                )

    @torch.no_grad()
    def _restore(self, values: dict[str, Any], tensors: Mapping[str, Tensor], hyperparameters: bool) -> None:
        self.progress.load_state(values["course"])
        self._restore_weights(tensors)
        untrained = {key: tensors[f"model/{key}"] for key in self._untrained() if f"model/{key}" in tensors}
        self.model.load_state_dict(untrained | jsonable.decode(values["extra_state"]), strict=False)
        if hyperparameters:
            for group, saved in zip(
                self.optimizer.optimizer.param_groups, jsonable.decode(values["groups"]), strict=False
            ):
                group.update(saved)
        self._restore_moments(tensors)
        self.optimizer.history = [tuple(values["history"].get(name, (0, 1.0, 1.0))) for name in self._names()]
        if values["scheduler"] is not None:
            if self.scheduler is None:
                raise InputError("This state includes a learning-rate scheduler. Give the engine one before loading.")
            self.scheduler.load_state_dict(jsonable.decode(values["scheduler"]))
        if len(values["exponents"]) == len(self.sums.exponents):
            self.sums.exponents = values["exponents"]
        if self.updater.loss_scale and values["loss_scale"]:
            self.updater.loss_scale = LossScale(**values["loss_scale"])

    def _restore_weights(self, tensors: Mapping[str, Tensor]) -> None:
        layout, pieces = self.sums.layout, {piece.index: piece for piece in self.optimizer.pieces}
        for index, (parameter, slot) in enumerate(zip(self.parameters, layout.slots, strict=False)):
            if slot.span:
                whole = tensors[f"model/{slot.name}"]
                rounding = (
                    self.backend.requirements.parameter_dtype if layout.buckets[slot.bucket].low_precision else None
                )
                parameter.copy_(whole.to(rounding or whole.dtype))
                if rounding and index in pieces:
                    pieces[index].master.copy_(pieces[index].cut(whole))

    def _restore_moments(self, tensors: Mapping[str, Tensor]) -> None:
        saved = defaultdict(list)
        for label in tensors:
            if label.startswith(("moment/", "tensor/", "json/")):
                kind, key, name = label.split("/", 2)
                saved[name].append((kind, key, label))
        for piece in self.optimizer.pieces:
            labels = saved[piece.slot.name]
            values = {
                key: jsonable.decode(json.loads(tensors[label].numpy().tobytes())) if kind == "json" else tensors[label]
                for kind, key, label in labels
            }
            self.optimizer.set_state(piece, values, {key for kind, key, _ in labels if kind == "moment"})


def _entry(piece: ParamShard, data: Tensor) -> Entry:
    return Entry(data) if piece.start is None else Entry(data, piece.slot.shape, piece.slot.order, piece.start)
