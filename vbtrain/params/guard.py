"""Keeps the flat weights, the master weights and all replicas true to what other code does to the parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, StepStats
from vbtrain.params.base import ParamShard
from vbtrain.params.bits import bits
from vbtrain.params.drift import DriftCheck, Seal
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
        self._rounding = requirements.parameter_dtype
        self.watch = ParameterWatch(model, strict=self._exact or group.size > 1 or not reducer.alone)
        self._drift = DriftCheck(group) if group.size > 1 and not reducer.alone else None

    def attach(self, trained: dict[str, Tensor], slots: Sequence[Slot], shards: Sequence[ParamShard]) -> None:
        self.watch.attach(trained)
        self._slots = slots
        self._shards = {shard.slot.name: shard for shard in shards}
        self._own_spans = spans_of(shards)
        self.unshare: list[str] = []  # parameters that were written to in memory that workers share
        self._since_start: Seal | None = None
        self.reset()

    def reset(self) -> None:
        """The engine itself has written to all parameters."""
        self.watch.forget_values()
        self.untouched = False  # no other code has run since the update
        self._seal_own_shards()

    def _seal_own_shards(self) -> None:
        """Any edit until the next update matters if other workers or master weights hold the same elements."""
        matters = self._reducer.shares_weights or self._rounding
        self._updated = Seal(self._reducer.weights, self._own_spans) if matters or self._exact else None
        self._since_update = self._updated if matters else None

    def digest(self) -> int:
        """In exact mode: of this worker's shard, as the last update left it."""
        return self._updated.digest() if self._updated else 0

    def bring_back(self) -> None:
        for name in self.watch.moved():
            self.watch.homes.bring_back(name)

    @torch.no_grad()
    def follow_moves(self) -> None:
        """Take in what was assigned to `.data` between steps. Shared weights must first be given up for that."""
        homes = self.watch.homes
        moved = self.watch.moved()
        flat = self._reducer.weights.untyped_storage().data_ptr() if moved else None
        for parameter in (homes.parameters[name] for name in moved):
            if parameter.untyped_storage().data_ptr() == flat:  # two have swapped places
                parameter.data = parameter.data.clone()
        for name in moved:
            self._reducer.wait()
            if not self._reducer.shares_weights:
                homes.tensors[name].copy_(homes.bring_back(name))
            elif torch.equal(bits(homes.parameters[name]), bits(homes.tensors[name])):
                homes.bring_back(name)
            else:
                self.unshare.append(name)

    def begin_step(self) -> None:
        self.watch.check_members()
        self.follow_moves()
        self.watch.begin_step()
        reducer = self._reducer
        self._since_start = None
        if not reducer.shares_weights and (self._exact or not reducer.alone):
            self._whole = not reducer.pending()  # or else only its own shard is there yet
            known = self._updated if self.untouched and reducer.shards == 1 and not self._rounding else None
            self._since_start = known or Seal(reducer.weights, [slice(0, None)] if self._whole else self._own_spans)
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
        broken = self._since_start.broken(self._slots) if self._since_start else []
        self.watch.end_backward(stats, broken, pass_on=not (self._reducer.alone or self._reducer.shares_weights))
        stats.note(Finding.UNSHARE, self.unshare)
        stats.redo |= bool(self.unshare)
        if self._drift and (seal := self._since_start or self._since_update):
            part = "all" if self._since_start and self._whole else f"shard {self._reducer.shard}"
            self._drift.note(stats, part, seal.digest(), self.watch.untrained)

    def gather_edits(self, stats: StepStats) -> None:
        if stats.found(Finding.EDITED):
            packed = self._reducer.gather_tensors(self.watch.edits.pack())
            self.watch.edits = ForwardEdits.merge(packed, self.watch.homes.parameters)

    def judge(self, stats: StepStats) -> None:
        self.watch.judge(stats)
        if self._drift and not (stats.redo or stats.found(Finding.OVERWRITTEN)):
            self._drift.judge(stats, self.watch.homes.parameters, self._exact)

    def begin_update(self) -> None:
        watch = self.watch
        if self._since_update and (names := self._since_update.broken(self._slots)):
            for shard in (self._shards[name] for name in names if self._rounding):
                shard.master.copy_(shard.unrounded(shard.weights, self._rounding))
            if self._reducer.shares_weights:
                watch.warn_of_overwriting(names)
                self.unshare += names
        assigned = {name: watch.homes.bring_back(name) for name in watch.moved()}
        for name in watch.edits.changed:
            self._write(name, watch.edited_values(name))
        for name, values in assigned.items():
            self._write(name, values)

    def _write(self, name: str, values: Tensor) -> None:
        """Of a trained parameter each worker writes its own shard, and the all-gather brings the rest."""
        if name in self.watch.untrained:
            self.watch.homes.tensors[name].copy_(values)
        elif shard := self._shards.get(name):
            values = shard.cut(values)
            if shard.master is not shard.weights:
                shard.master.copy_(shard.unrounded(values, self._rounding))
                values = shard.master.to(self._rounding)
            shard.weights.copy_(values)

    def end_update(self) -> None:
        for name in self.watch.moved():  # some optimizers assign to `.data`
            self.watch.homes.tensors[name].copy_(self.watch.homes.bring_back(name))
        self._seal_own_shards()
        self.watch.end_step()
        self.untouched = True

    def hand_over(self) -> None:
        """Other code runs next. In the first steps it gets copies of shared weights, so that an edit is made once."""
        self.untouched = False
        if self._reducer.shares_weights and self.watch.wary:
            self.watch.homes.lend({slot.name for slot in self._slots} - set(self.watch.moved()))
