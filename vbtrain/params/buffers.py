"""Update a model's buffers once per step.

Every micro-batch starts from the same buffer values, and their changes are merged. By default the changes are averaged,
weighted by samples, and are reduced together with the gradient sums. Any other merge rule, a value that is not finite
or a new shape needs the values themselves, which the workers then gather.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.devices.base import Device, Reading
from vbtrain.errors import WarnOnce
from vbtrain.names import listed, unwrapped
from vbtrain.params.merging import BufferSample, add_change, merge, weighted_change
from vbtrain.params.model_buffers import ModelBuffers, TrackedBuffer, differs
from vbtrain.params.norm_statistics import NormStatistics
from vbtrain.params.sums import GradientSum

_PROBING_STEPS = 2  # in these, the host waits for the device after every pass, to learn which buffers change


@dataclass(frozen=True)
class _PossibleChange:
    """What a micro-batch has left in a buffer, until the host learns whether that is a change."""

    name: str
    key: tuple[int, ...]
    samples: int
    values: Reading | None
    is_change: Reading
    is_in_sums: Reading


class Buffers(ModelBuffers):
    """Snapshots a model's buffers, collects each micro-batch's changes to them, and applies the merged result.

    Normalisation statistics of one dtype and device share a slot of the sums. Exact mode sets `separate_slots`, so that
    each has its own slot and therefore its own scale.
    """

    def __init__(
        self, model: nn.Module, device: Device, dtype: torch.dtype, rules: Mapping[str, str], separate_slots: bool
    ) -> None:
        super().__init__(model, device, rules)
        self._model = model
        self._dtype = dtype
        self._warn = WarnOnce()
        statistics_by_type: dict[object, list[TrackedBuffer]] = {}
        self._others: list[TrackedBuffer] = []  # all buffers except the normalisation statistics
        self._sizes: list[int] = []
        self._steps = 0
        slots: dict[object, int] = {}
        for buffer in self._all.values():
            tensor = buffer.current
            is_norm_statistic = buffer.is_norm_statistic and not (tensor is not None and tensor.is_complex())
            if tensor is not None and tensor.numel():
                group = (tensor.dtype, tensor.device) if is_norm_statistic and not separate_slots else buffer
                buffer.slot = slots.setdefault(group, len(slots))
                self._sizes += [0] * (len(slots) - len(self._sizes))
                self._sizes[buffer.slot] += tensor.numel()
            if not is_norm_statistic:
                self._others.append(buffer)
            elif tensor is not None and tensor.numel():
                statistics_by_type.setdefault((tensor.dtype, tensor.device), []).append(buffer)
        self._statistics = [
            NormStatistics(
                [(buffer.module, buffer.key) for buffer in members],
                {buffer.slot: self._sizes[buffer.slot] for buffer in members if buffer.slot is not None},
                dtype,
            )
            for members in statistics_by_type.values()
        ]
        self._buffer_dicts = [module._buffers for module in model.modules()]
        self._find_unsaved()

    def slot_sizes(self) -> dict[str, int]:
        """Return the size of each slot, keyed by the name of its first buffer."""
        names = {buffer.slot: buffer.name for buffer in reversed(self._all.values())}
        return {names[slot]: size for slot, size in enumerate(self._sizes)}

    def bind(self, sums: GradientSum, reducer: Reducer) -> None:
        """Take the sums that have these slots, and the reducer that gathers the values which cannot be summed."""
        self._sums = sums
        self._reducer = reducer

    def begin_step(self, stats: StepStats) -> None:
        self._snapshot()

    @torch.no_grad()
    def _snapshot(self) -> None:
        """Save the buffers' current values, and clear the recorded changes."""
        for statistics in self._statistics:
            statistics.snapshot()
        for buffer in self._others:
            buffer.original = buffer.current
            buffer.before = None if buffer.original is None else buffer.original.clone()
            buffer.version = 0 if buffer.original is None else buffer.original._version
        self._unread: list[_PossibleChange] = []
        self._changed: dict[str, tuple[int, ...]] = {}  # with the key of the first micro-batch that changed each
        self._buffer_samples: dict[str, list[BufferSample]] = {}
        self._unsaved_before = self._unsaved_versions()

    @property
    def _compares_at_once(self) -> bool:
        """Whether all buffers are compared after every pass. On an accelerator that would make the host wait."""
        return self._device.torch_device.type == "cpu" or self._steps < _PROBING_STEPS

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        """Add the changes since the snapshot to the sums, multiplied by `samples`, and restore the snapshot."""
        changes: dict[int, Tensor] = {}
        for statistics in self._statistics:
            if samples:
                changes |= statistics.take_changes(samples)
            else:
                statistics.restore()
        for buffer in self._possibly_changed():
            if samples:
                changes |= self._take_change(buffer, key, samples)
            buffer.assign(buffer.before)
        self._sums.add_buffer_changes(changes)
        if self._compares_at_once:
            self._read_changes()

    def _possibly_changed(self) -> list[TrackedBuffer]:
        if not self._others:
            return []
        if self._compares_at_once:
            buffers = self._changed_others()
        else:
            buffers = [each for each in self._others if each.is_changing or each.rule or each.was_written()]
        for buffer in buffers:
            buffer.is_changing = True
        return buffers

    def _take_change(self, buffer: TrackedBuffer, key: tuple[int, ...], samples: int) -> dict[int, Tensor]:
        """Return the term for the buffer's slot, if it can have one. Keep the values too, as they may not be finite."""
        before = buffer.before
        after = buffer.current
        terms = {}
        is_in_sums: Tensor | bool = False
        if before is not None and after is not None and buffer.slot is not None and _summable(buffer, before, after):
            is_in_sums = before.isfinite().all() & after.isfinite().all()
            change = weighted_change(before.reshape(-1), after.reshape(-1), samples, self._dtype)
            terms[buffer.slot] = change.masked_fill_(~is_in_sums, 0)
        values = None if after is None else self._keep(after.clone(), will_be_gathered=not terms)
        is_change = self._read_later(differs(before, after))
        self._unread.append(_PossibleChange(buffer.name, key, samples, values, is_change, self._read_later(is_in_sums)))
        return terms

    def _keep(self, values: Tensor, will_be_gathered: bool) -> Reading:
        """Return a function that gives the values back. Those for other workers come to the host with the losses."""
        if not will_be_gathered or self._reducer.is_local or values.is_complex():
            return lambda: values
        read = self._device.read_later(values)
        return lambda: read().to(values.dtype)

    def _read_later(self, flag: Tensor | bool) -> Reading:
        return self._device.read_later(flag if isinstance(flag, Tensor) else torch.tensor(flag, device="cpu"))

    def _read_changes(self) -> None:
        """Record the changes that were real, and keep the values of those that the sums do not hold for `gather`."""
        for change in self._unread:
            if change.is_change():
                self._changed.setdefault(change.name, change.key)
                if change.values is not None and not change.is_in_sums():
                    sample = BufferSample(change.key, change.samples, change.values())
                    self._buffer_samples.setdefault(change.name, []).append(sample)
        self._unread = []

    def changed_without_rule(self) -> dict[str, tuple[int, ...]]:
        """Return the buffers without a rule that this attempt has changed, each with the first micro-batch to do so."""
        self._read_changes()
        return {name: key for name, key in self._changed.items() if not self._all[name].rule}

    def _changed_others(self) -> list[TrackedBuffer]:
        flags = [differs(buffer.before, buffer.current) for buffer in self._others]
        return [buffer for buffer, flag in zip(self._others, self._device.read(flags), strict=True) if flag]

    @torch.no_grad()
    def rollback(self) -> None:
        for statistics in self._statistics:
            statistics.restore()
        for buffer in self._changed_others():
            buffer.assign(buffer.before)

    @contextmanager
    def preserving(self, thorough: bool) -> Iterator[None]:
        self._snapshot()
        try:
            yield
        finally:
            self.rollback()

    def _find_unsaved(self) -> None:
        """Find the buffers that are not persistent or were registered after the engine was made."""
        known = {(id(buffer.module), buffer.key) for buffer in self._all.values()}
        tensors = {id(buffer.current) for buffer in self._all.values()} - {id(None)}
        self._buffer_count = sum(map(len, self._buffer_dicts))
        self._unsaved = {
            unwrapped(f"{prefix}.{key}".lstrip(".")): (module._buffers, key)
            for prefix, module in self._model.named_modules()
            for key, tensor in module._buffers.items()
            if (id(module), key) not in known and id(tensor) not in tensors
        }

    def _unsaved_versions(self) -> dict[str, tuple[int, int]]:
        """Return the id and the version counter of each unsaved buffer, which together reveal a change."""
        if sum(map(len, self._buffer_dicts)) != self._buffer_count:
            self._find_unsaved()
        tensors = {name: table.get(key) for name, (table, key) in self._unsaved.items()}
        return {name: (id(tensor), tensor._version) for name, tensor in tensors.items() if tensor is not None}

    def end_backward(self, stats: StepStats) -> None:
        """Compare the buffers that were taken to be constant, once for all passes."""
        constant = [] if self._compares_at_once else [buffer for buffer in self._others if not buffer.is_changing]
        self._surprises = {buffer: self._read_later(differs(buffer.before, buffer.current)) for buffer in constant}

    def report(self, stats: StepStats) -> None:
        """Record in `stats` which buffers changed, which must be gathered, and which unsaved ones changed."""
        self._read_changes()
        for buffer, has_changed in self._surprises.items():
            if has_changed():  # and later passes began from the changed values
                buffer.is_changing = True
                buffer.assign(buffer.before)
                stats.retry(Retry.BUFFER)
        stats.add_finding(Finding.CHANGED, self._changed)
        stats.add_finding(Finding.GATHERED, self._buffer_samples)
        changed_unsaved = self._unsaved_versions().items() - self._unsaved_before.items()
        stats.add_finding(Finding.UNSAVED, [name for name, _ in changed_unsaved])

    def gather(self, stats: StepStats) -> None:
        """Replace this worker's collected buffer values with those of all workers."""
        if not stats.names_with(Finding.GATHERED):
            return
        local = {
            sample.label(name): sample.values for name, samples in self._buffer_samples.items() for sample in samples
        }
        self._buffer_samples = {}
        for tensors in self._reducer.gather_tensors(local):
            for label, values in tensors.items():
                name, sample = BufferSample.from_label(label, values.to(self._device.torch_device, non_blocking=True))
                self._buffer_samples.setdefault(name, []).append(sample)

    def commit(self, stats: StepStats) -> None:
        """Update the buffers from each slot's mean change, or else from the gathered values."""
        self._steps += 1
        if not stats.samples:
            return
        changes = self._sums.buffer_means
        for statistics in self._statistics:
            statistics.apply(changes)
        for buffer in self._others:
            before = buffer.before
            if buffer.name in self._buffer_samples:
                rule = buffer.rule or "mean"
                buffer.assign(merge(buffer.name, rule, before, self._buffer_samples[buffer.name], stats.samples))
            elif before is not None and buffer.slot is not None and before.shape == buffer.shape:
                buffer.assign(add_change(before, changes[buffer.slot].view(before.shape)))
        self._warn_of_changes(stats)

    def _warn_of_changes(self, stats: StepStats) -> None:
        is_cut = max(stats.micro_batches, self._sums.micro_batches) > 1
        without_rule = [name for name in stats.names_with(Finding.CHANGED) if not self._all[name].rule]
        if is_cut and (names := self._warn.filter_new(without_rule)):
            self._warn(
                f"The buffer {listed(names)} changes in training, and moves by the mean of the micro-batches' changes. "
                "That suits a moving average of means. Name its rule in `model.buffers` (the engine's `buffers`): "
                "`mean` to keep that, `sum` for a counter, `min` or `max` for an extreme, or `first`."
            )
        if names := self._warn.filter_new(stats.names_with(Finding.UNSAVED)):
            self._warn(
                f"The buffer {listed(names)} changes in training, but is not persistent or was registered late. Each "
                "worker keeps its own, and a resume does not restore it. Unless it is only a cache, the result "
                "depends on the workers, also under `exact`. Register it as persistent, before training."
            )


def _summable(buffer: TrackedBuffer, before: Tensor, after: Tensor) -> bool:
    """Return whether a buffer's change can be merged by adding it to the sums, provided that it is finite."""
    if after.is_complex():
        return False
    same_shape = before.shape == after.shape == buffer.shape
    return buffer.rule in (None, "mean") and same_shape
