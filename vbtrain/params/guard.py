"""Keep the flat weights, the master weights and all replicas consistent when other code edits the parameters."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.params.base import ParamShard
from vbtrain.params.bits import bits
from vbtrain.params.drift import DriftCheck, WeightChecksums
from vbtrain.params.edits import ForwardEdits
from vbtrain.params.layout import Slot
from vbtrain.params.observer import Observer
from vbtrain.params.shards import spans_of
from vbtrain.params.watch import ParameterWatch
from vbtrain.requirements import Requirements


class WeightGuard(Observer):
    """Detects edits to the parameters, and applies them to the flat weights and the master weights.

    The methods are listed in the order in which a step calls them.
    """

    def __init__(self, model: nn.Module, reducer: Reducer, group: WorkerGroup, requirements: Requirements) -> None:
        self._reducer = reducer
        self._exact = requirements.exact
        self._parameter_dtype = requirements.parameter_dtype
        self.watch = ParameterWatch(model, strict=self._exact or group.size > 1 or not reducer.is_local)
        self._drift = DriftCheck(group) if group.size > 1 and not reducer.is_local else None

    def attach(self, trained: dict[str, Tensor], slots: Sequence[Slot], shards: Sequence[ParamShard]) -> None:
        """Start guarding the parameters of a new layout."""
        self.watch.attach(trained)
        self._slots = slots
        self._shards = {shard.slot.name: shard for shard in shards}
        self._local_spans = spans_of(shards)
        self.unshare: list[str] = []  # parameters that were written to in memory that workers share
        self._start_checksums: WeightChecksums | None = None
        self.reset()

    def reset(self) -> None:
        """Accept the current values as the baseline, after the engine itself has written to all parameters."""
        self.watch.forget_checksums()
        self.untouched = False  # True while no other code has run since the update
        self._checksum_local_shards()

    def _checksum_local_shards(self) -> None:
        """Checksum this worker's shards, for exact mode's digest and to detect edits until the next update."""
        # An edit matters if other workers or master weights hold the same elements.
        edits_matter = self._reducer.shares_weights or self._parameter_dtype
        self._update_checksums = (
            WeightChecksums(self._reducer.weights, self._local_spans) if edits_matter or self._exact else None
        )
        self._edit_checksums = self._update_checksums if edits_matter else None

    def digest(self) -> int:
        """Return exact mode's checksum of this worker's shards, as the last update left them."""
        return self._update_checksums.digest() if self._update_checksums else 0

    def restore(self) -> None:
        """Point every trained parameter at the flat weights again, and discard what was assigned to `.data`."""
        for name in self.watch.moved():
            self.watch.storage.restore(name)

    @torch.no_grad()
    def follow_moves(self) -> None:
        """Copy values that were assigned to `.data` between steps into the flat weights.

        If workers share those weights, a parameter with new values is added to `unshare` instead, because they must
        stop sharing first.
        """
        storage = self.watch.storage
        moved = self.watch.moved()
        flat = self._reducer.weights.untyped_storage().data_ptr() if moved else None
        for parameter in (storage.parameters[name] for name in moved):
            if parameter.untyped_storage().data_ptr() == flat:  # two parameters have swapped their storage
                parameter.data = parameter.data.clone()
        for name in moved:
            self._reducer.wait()
            if not self._reducer.shares_weights:
                storage.tensors[name].copy_(storage.restore(name))
            elif torch.equal(bits(storage.parameters[name]), bits(storage.tensors[name])):
                storage.restore(name)
            else:
                self.unshare.append(name)

    def begin_step(self, stats: StepStats) -> None:
        """Take in changes made between steps, and checksum the weights if an in-place edit could do harm."""
        self.watch.check_members()
        self.follow_moves()
        self.watch.begin_step()
        if self.unshare or self.watch.renamed:
            stats.retry(Retry.LAYOUT)
        reducer = self._reducer
        self._start_checksums = None
        if not reducer.shares_weights and (self._exact or not reducer.is_local):
            self._covers_all_weights = not reducer.pending()  # otherwise only this worker's shard is up to date
            if self.untouched and reducer.shards == 1 and not self._parameter_dtype:
                self._start_checksums = self._update_checksums  # those from the last update still hold
            if self._start_checksums is None:
                spans = [slice(0, None)] if self._covers_all_weights else self._local_spans
                self._start_checksums = WeightChecksums(reducer.weights, spans)
        self.untouched = False

    def begin_micro_batch(self) -> list[str]:
        """Clone the parameters that the forward pass may write to, and return their names."""
        if names := self.watch.names_to_clone():
            self._reducer.wait()
        self.watch.begin_micro_batch(names)
        return names

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        self.watch.end_micro_batch(self._reducer.wait)

    def rollback(self) -> None:
        self.watch.rollback()

    def report(self, stats: StepStats) -> None:
        """Record in `stats` the edits found during this attempt, and the checksums for the drift check."""
        overwritten = self._start_checksums.changed_parameters(self._slots) if self._start_checksums else []
        broadcast = not (self._reducer.is_local or self._reducer.shares_weights)
        self.watch.report(stats, overwritten, broadcast)
        stats.add_finding(Finding.UNSHARE, self.unshare)
        if self.unshare:
            stats.retry(Retry.LAYOUT)
        checksums = self._start_checksums or self._edit_checksums
        if self._drift and checksums:
            part = "all" if self._start_checksums and self._covers_all_weights else f"shard {self._reducer.shard}"
            self._drift.record(stats, part, checksums.digest(), self.watch.untrained)

    def gather(self, stats: StepStats) -> None:
        """Merge the edits of all workers' forward passes, if there are any."""
        if stats.names_with(Finding.EDITED):
            packed = self._reducer.gather_tensors(self.watch.edits.pack())
            self.watch.edits = ForwardEdits.merge(packed, self.watch.storage.parameters)

    def review(self, stats: StepStats) -> None:
        """Raise or warn if the merged statistics show an unsupported edit, or workers that have diverged."""
        self.watch.review(stats)
        if self._drift and not (stats.redo or stats.names_with(Finding.OVERWRITTEN)):
            self._drift.compare(stats, self.watch.storage.parameters, self._exact)

    def commit(self, stats: StepStats) -> None:
        """Apply in-place edits, forward passes' edits and assignments to `.data` before the optimizer steps."""
        watch = self.watch
        names = self._edit_checksums.changed_parameters(self._slots) if self._edit_checksums else []
        if names:
            for shard in (self._shards[name] for name in names):
                if shard.master is not shard.weights:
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
        """Write new values to a parameter.

        For a trained parameter each worker writes only its own shard, and the all-gather delivers the rest.
        """
        if name in self.watch.untrained:
            self.watch.storage.tensors[name].copy_(values)
        elif shard := self._shards.get(name):
            values = shard.cut(values)
            if shard.master is not shard.weights:
                shard.master.copy_(shard.updated_master(values, self._parameter_dtype))
                values = shard.master.to(self._parameter_dtype)
            shard.weights.copy_(values)

    def after_update(self) -> None:
        """Move the optimizer's results into the flat weights if needed, and checksum the updated shards."""
        for name in self.watch.moved():  # some optimizers assign to `.data`
            self.watch.storage.tensors[name].copy_(self.watch.storage.restore(name))
        self._checksum_local_shards()
        self.watch.end_step()
        self.untouched = True

    def end_step(self) -> None:
        """Prepare for other code to run between steps.

        In the first steps that code gets clones of shared weights, so that an edit is applied once and not once per
        worker.
        """
        self.untouched = False
        if self._reducer.shares_weights and self.watch.clones_all:
            self.watch.storage.clone({slot.name for slot in self._slots} - set(self.watch.moved()))

    def preserving(self, thorough: bool) -> AbstractContextManager[None]:
        self.untouched = False
        return self.watch.preserving(thorough)
