"""Keeps the flat weights, the master weights and all replicas true to what other code does to the parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, StepStats
from vbtrain.params.base import ParamShard
from vbtrain.params.bits import bits
from vbtrain.params.drift import DriftCheck, WeightChecksums
from vbtrain.params.edits import ForwardEdits
from vbtrain.params.layout import Slot
from vbtrain.params.shards import spans_of
from vbtrain.params.watch import ParameterWatch
from vbtrain.requirements import Requirements


class WeightGuard:
    """The methods stand in the order in which a step calls them."""

    def __init__(self, model: nn.Module, reducer: Reducer, group: WorkerGroup, requirements: Requirements) -> None:
        self._reducer = reducer
        self._exact = requirements.exact
        self._parameter_dtype = requirements.parameter_dtype
        self.watch = ParameterWatch(model, strict=self._exact or group.size > 1 or not reducer.alone)
        self._drift = DriftCheck(group) if group.size > 1 and not reducer.alone else None

    def attach(self, trained: dict[str, Tensor], slots: Sequence[Slot], shards: Sequence[ParamShard]) -> None:
        self.watch.attach(trained)
        self._slots = slots
        self._shards = {shard.slot.name: shard for shard in shards}
        self._local_spans = spans_of(shards)
        self.unshare: list[str] = []  # parameters that were written to in memory that workers share
        self._start_checksums: WeightChecksums | None = None
        self.reset()

    def reset(self) -> None:
        """The engine itself has written to all parameters."""
        self.watch.forget_checksums()
        self.untouched = False  # no other code has run since the update
        self._checksum_local_shards()

    def _checksum_local_shards(self) -> None:
        """Any edit until the next update matters if other workers or master weights hold the same elements."""
        edits_matter = self._reducer.shares_weights or self._parameter_dtype
        self._update_checksums = (
            WeightChecksums(self._reducer.weights, self._local_spans) if edits_matter or self._exact else None
        )
        self._edit_checksums = self._update_checksums if edits_matter else None

    def digest(self) -> int:
        """In exact mode: of this worker's shard, as the last update left it."""
        return self._update_checksums.digest() if self._update_checksums else 0

    def restore(self) -> None:
        for name in self.watch.moved():
            self.watch.storage.restore(name)

    @torch.no_grad()
    def follow_moves(self) -> None:
        """Take in what was assigned to `.data` between steps. Shared weights must first be given up for that."""
        storage = self.watch.storage
        moved = self.watch.moved()
        flat = self._reducer.weights.untyped_storage().data_ptr() if moved else None
        for parameter in (storage.parameters[name] for name in moved):
            if parameter.untyped_storage().data_ptr() == flat:  # two have swapped places
                parameter.data = parameter.data.clone()
        for name in moved:
            self._reducer.wait()
            if not self._reducer.shares_weights:
                storage.tensors[name].copy_(storage.restore(name))
            elif torch.equal(bits(storage.parameters[name]), bits(storage.tensors[name])):
                storage.restore(name)
            else:
                self.unshare.append(name)

    def begin_step(self) -> None:
        self.watch.check_members()
        self.follow_moves()
        self.watch.begin_step()
        reducer = self._reducer
        self._start_checksums = None
        if not reducer.shares_weights and (self._exact or not reducer.alone):
            self._covers_all_weights = not reducer.pending()  # or else only its own shard is there yet
            reusable = (
                self._update_checksums if self.untouched and reducer.shards == 1 and not self._parameter_dtype else None
            )
            self._start_checksums = reusable or WeightChecksums(
                reducer.weights, [slice(0, None)] if self._covers_all_weights else self._local_spans
            )
        self.untouched = False

    def begin_micro_batch(self) -> None:
        if names := self.watch.copied():
            self._reducer.wait()
        self.watch.begin_micro_batch(names)

    def end_micro_batch(self) -> None:
        self.watch.end_micro_batch(self._reducer.wait)

    def abandon(self) -> None:
        self.watch.abandon()

    def end_backward(self, stats: StepStats) -> None:
        changed_parameters = self._start_checksums.changed_parameters(self._slots) if self._start_checksums else []
        self.watch.end_backward(
            stats, changed_parameters, broadcast=not (self._reducer.alone or self._reducer.shares_weights)
        )
        stats.note(Finding.UNSHARE, self.unshare)
        stats.redo |= bool(self.unshare)
        if self._drift and (checksums := self._start_checksums or self._edit_checksums):
            part = "all" if self._start_checksums and self._covers_all_weights else f"shard {self._reducer.shard}"
            self._drift.record(stats, part, checksums.digest(), self.watch.untrained)

    def gather_edits(self, stats: StepStats) -> None:
        if stats.found(Finding.EDITED):
            packed = self._reducer.gather_tensors(self.watch.edits.pack())
            self.watch.edits = ForwardEdits.merge(packed, self.watch.storage.parameters)

    def check_findings(self, stats: StepStats) -> None:
        self.watch.check_findings(stats)
        if self._drift and not (stats.redo or stats.found(Finding.OVERWRITTEN)):
            self._drift.compare(stats, self.watch.storage.parameters, self._exact)

    def begin_update(self) -> None:
        watch = self.watch
        if self._edit_checksums and (names := self._edit_checksums.changed_parameters(self._slots)):
            for shard in (self._shards[name] for name in names if self._parameter_dtype):
                shard.master.copy_(shard.updated_master(shard.weights, self._parameter_dtype))
            if self._reducer.shares_weights:
                watch.warn_of_overwriting(names)
                self.unshare += names
        assigned = {name: watch.storage.restore(name) for name in watch.moved()}
        for name in watch.edits.changed:
            self._write(name, watch.edited_values(name))
        for name, values in assigned.items():
            self._write(name, values)

    def _write(self, name: str, values: Tensor) -> None:
        """Of a trained parameter each worker writes its own shard, and the all-gather brings the rest."""
        if name in self.watch.untrained:
            self.watch.storage.tensors[name].copy_(values)
        elif shard := self._shards.get(name):
            values = shard.cut(values)
            if shard.master is not shard.weights:
                shard.master.copy_(shard.updated_master(values, self._parameter_dtype))
                values = shard.master.to(self._parameter_dtype)
            shard.weights.copy_(values)

    def end_update(self) -> None:
        for name in self.watch.moved():  # some optimizers assign to `.data`
            self.watch.storage.tensors[name].copy_(self.watch.storage.restore(name))
        self._checksum_local_shards()
        self.watch.end_step()
        self.untouched = True

    def hand_over(self) -> None:
        """Other code runs next. In the first steps it gets copies of shared weights, so that an edit is made once."""
        self.untouched = False
        if self._reducer.shares_weights and self.watch.clones_all:
            self.watch.storage.clone({slot.name for slot in self._slots} - set(self.watch.moved()))
