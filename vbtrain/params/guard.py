"""Keep the flat weights, the master weights and all replicas consistent when other code edits the parameters."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.params.base import ParamShard
from vbtrain.params.bits import bits
from vbtrain.params.drift import DriftCheck, WeightChecksums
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
        self._workers = group.size
        self._exact = requirements.exact
        self._parameter_dtype = requirements.parameter_dtype
        strict = self._exact or group.size > 1 or not reducer.is_local
        self.watch = ParameterWatch(model, reducer.device, strict, self._exact)
        self._drift = DriftCheck(group, reducer.device) if group.size > 1 and not reducer.is_local else None

    def attach(self, trained: dict[str, Tensor], slots: Sequence[Slot], shards: Sequence[ParamShard]) -> None:
        """Start guarding the parameters of a new layout."""
        self.watch.attach(trained)
        self._slots = slots
        self._shards = {shard.slot.name: shard for shard in shards}
        self._local_spans = spans_of(shards)
        self._private = self._reducer.private_weights
        self._start_checksums: WeightChecksums | None = None
        self.reset()

    def reset(self) -> None:
        """Accept the current values as the baseline, after the engine itself has written to all parameters."""
        if self._private:
            self._private.discard()
        self.watch.forget_checksums()
        self.untouched = False  # True while no other code has run since the update
        self._checksum_local_shards()

    def _checksum_local_shards(self) -> None:
        """Checksum this worker's shards, for exact mode's digest, the drift check and edits beside master weights."""
        reducer = self._reducer
        may_drift = self._private and self._workers > reducer.shards  # one shared copy cannot differ from itself
        is_needed = self._exact or may_drift or self._parameter_dtype
        self._update_checksums = None
        if is_needed:
            self._update_checksums = WeightChecksums(reducer.weights, self._local_spans, reducer.device)

    def digest(self) -> int:
        """Return exact mode's checksum of this worker's shards, as the last update left them."""
        if not self._update_checksums:
            return 0
        read = self._update_checksums.digest()
        return int(read())

    def restore(self) -> None:
        """Point every trained parameter at the flat weights again, and discard what was assigned to `.data`."""
        for name in self.watch.moved():
            self.watch.storage.restore(name)

    def follow_moves(self) -> None:
        """Copy values that were assigned to `.data` between steps into the parameters' recorded storage."""
        storage = self.watch.storage
        moved = self.watch.moved()
        flat = storage.tensors[moved[0]].untyped_storage().data_ptr() if moved else None
        for parameter in (storage.parameters[name] for name in moved):
            if parameter.untyped_storage().data_ptr() == flat:  # two parameters have swapped their storage
                parameter.data = parameter.data.clone()
        for name in moved:
            self._reducer.wait()
            storage.tensors[name].copy_(storage.restore(name))

    def _privately_edited(self) -> list[str]:
        """Return the parameters whose values on this worker differ from the copy that workers share."""
        if not (self._private and self._private.is_written()):
            return []
        own = bits(self._private.tensor)
        shared = bits(self._reducer.weights)
        return [slot.name for slot in self._slots if not slot.flat(own).equal(slot.flat(shared))]

    def begin_step(self, stats: StepStats) -> None:
        """Take in changes made between steps, and checksum the weights if an in-place edit could do harm."""
        self.watch.check_members()
        self.follow_moves()
        self.watch.begin_step()
        self._unshare = self._privately_edited()  # with their own copies, workers can keep such edits
        if self._unshare or self.watch.renamed:
            stats.retry(Retry.LAYOUT)
        reducer = self._reducer
        self.in_last_pass = False
        self._has_searched = False
        self._read_overwritten: Callable[[], list[str]] = list
        self._start_checksums = None
        if not self._private and (self._exact or not reducer.is_local or self.watch.probes_by_checksums):
            self._covers_all_weights = not reducer.pending()  # otherwise only this worker's shard is up to date
            if self.untouched and reducer.shards == 1 and not self._parameter_dtype:
                self._start_checksums = self._update_checksums  # those from the last update still hold
            if self._start_checksums is None:
                spans = [slice(0, None)] if self._covers_all_weights else self._local_spans
                self._start_checksums = WeightChecksums(reducer.weights, spans, reducer.device)
        self.untouched = False

    def begin_micro_batch(self) -> list[str]:
        """Clone the parameters that the forward pass may write to, and return their names."""
        if names := self.watch.names_to_clone():
            self._reducer.wait()
        self.watch.begin_micro_batch(names)
        return names

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        self.watch.end_micro_batch(self._reducer.wait)
        if self.in_last_pass:  # a later edit is no pass's, and is made only once
            self._find_overwritten()

    def _find_overwritten(self) -> None:
        """Look for the parameters that this attempt's passes have edited in place, once in the attempt."""
        if not (self._has_searched or self._unshare):
            self._has_searched = True
            if self._start_checksums:
                self._read_overwritten = self._start_checksums.compare(self._slots)
            self.watch.add_overwritten(self._privately_edited() + self.watch.changed_untrained())

    def rollback(self) -> None:
        self.watch.rollback()

    def end_backward(self, stats: StepStats) -> None:
        self._find_overwritten()
        if not self._drift:
            return
        digests = {}
        if checksums := self._start_checksums or self._update_checksums:
            part = "all" if self._start_checksums and self._covers_all_weights else f"shard {self._reducer.shard}"
            digests[part] = checksums.digest()
        self._drift.measure(digests, self.watch.untrained)

    def report(self, stats: StepStats) -> None:
        """Record in `stats` the edits found during this attempt, and the checksums for the drift check."""
        self.watch.add_overwritten(self._read_overwritten())
        self.watch.report(stats, broadcast=not self._reducer.is_local)
        stats.add_finding(Finding.UNSHARE, self._unshare)
        if self._drift:
            self._drift.report(stats)

    def gather(self, stats: StepStats) -> None:
        """Merge the edits of all workers' forward passes, if there are any."""
        if stats.names_with(Finding.EDITED):
            packed = self._reducer.gather_tensors(self.watch.edits.pack())
            self.watch.edits = self.watch.edits.merge(packed, self.watch.storage.parameters)

    def review(self, stats: StepStats) -> None:
        """Raise or warn if the merged statistics show an unsupported edit, or workers that have diverged."""
        self.watch.review(stats)
        if self._drift and not (stats.redo or stats.names_with(Finding.OVERWRITTEN)):
            self._drift.compare(stats, self.watch.storage.parameters, self._exact)

    def commit(self, stats: StepStats) -> None:
        """Apply in-place edits, forward passes' edits and assignments to `.data` before the optimizer steps."""
        watch = self.watch
        if self._private and self._private.is_written():
            for name in self._shards:
                self._write(name, watch.storage.tensors[name])
        elif self._parameter_dtype and self._update_checksums and not self._private:
            read_changed = self._update_checksums.compare(self._slots)
            for name in read_changed():
                shard = self._shards[name]
                if shard.master is not shard.weights:
                    shard.master.copy_(shard.updated_master(shard.weights, self._parameter_dtype))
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
        if self._private:
            unsliced = [shard for shard in self._shards.values() if shard.start is None]
            for shard in unsliced:  # the optimizer has updated the parameter itself, and so the private view
                shard.slot.view(self._reducer.weights).copy_(shard.weights)
            if self._private.is_written():
                self._private.discard()
        self._checksum_local_shards()
        self.watch.end_step()
        self.untouched = True

    def preserving(self, thorough: bool) -> AbstractContextManager[None]:
        self.untouched = False
        return self.watch.preserving(thorough)
