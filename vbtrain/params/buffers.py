"""Update a model's buffers once per step.

Every micro-batch starts from the same buffer values, and their changes are merged. By default the changes are averaged,
weighted by samples, and are reduced together with the gradient sums. Any other merge rule, a value that is not finite
or a new shape needs the values themselves, which the workers then gather.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Finding, StepStats
from vbtrain.devices.base import Device
from vbtrain.errors import WarnOnce
from vbtrain.names import listed, matching, unwrapped
from vbtrain.params.bits import bits
from vbtrain.params.layout import as_real
from vbtrain.params.merging import BufferSample, add_change, merge, weighted_change
from vbtrain.params.norm_statistics import NormStatistics
from vbtrain.params.observer import Observer
from vbtrain.params.sums import GradientSum

_NORM_STATISTICS_KEYS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(eq=False)
class _Buffer:
    """Describes one persistent buffer of a module."""

    name: str
    module: nn.Module
    key: str
    rule: str | None = None  # the merge rule, if the user gave one
    slot: int | None = None  # the slot of the sums that its changes are added to, counted among the buffers' slots
    shape: torch.Size | None = None  # its shape when the engine was made
    original: Tensor | None = None  # the module's tensor at the start of the step
    before: Tensor | None = None  # a copy of its values at that time

    @property
    def is_norm_statistic(self) -> bool:
        """Whether it is a running statistic of a normalisation layer, for which the user has named no rule."""
        return isinstance(self.module, _NormBase) and self.key in _NORM_STATISTICS_KEYS and not self.rule

    @property
    def current(self) -> Tensor | None:
        """Return the module's tensor. It is looked up each time, because a module may replace its buffer."""
        return self.module._buffers.get(self.key)

    def assign(self, values: Tensor | None) -> None:
        """Give the buffer a copy of `values`, in the module's original tensor if there is one."""
        if values is None or self.original is None:
            self.module._buffers[self.key] = None if values is None else values.clone()
            return
        self.module._buffers[self.key] = self.original
        if _same_shape_and_dtype(self.original, values):
            self.original.copy_(values)
        else:
            self.original.data = values.clone()


def find_buffers(model: nn.Module, rules: Mapping[str, str]) -> dict[str, _Buffer]:
    """Return the buffers in the model's `state_dict`, each with the rule of the first pattern that matches it."""
    found = {}
    seen = set()
    for prefix, module in model.named_modules():
        for key, tensor in module._buffers.items():
            usable = tensor is None or (id(tensor) not in seen and tensor.layout == torch.strided)
            if usable and key not in module._non_persistent_buffers_set:
                seen.add(id(tensor))
                name = unwrapped(f"{prefix}.{key}".lstrip("."))
                found[name] = _Buffer(name, module, key, shape=None if tensor is None else tensor.shape)
    for pattern, rule in reversed(list(rules.items())):
        for name in matching(found, [pattern], "buffers", "buffer"):
            found[name].rule = rule
    return found


class ModelBuffers(Observer):
    """The buffers in a model's `state_dict`. A subclass merges the micro-batches' changes to them."""

    def __init__(self, model: nn.Module, device: Device, rules: Mapping[str, str]) -> None:
        self._all = find_buffers(model, rules)
        self._device = device

    def rules(self) -> dict[str, str]:
        return {name: buffer.rule for name, buffer in self._all.items() if buffer.rule}

    def add_rules(self, rules: Mapping[str, str]) -> None:
        """Set the rules of the named buffers, unless they have one already."""
        for name in rules.keys() & self._all.keys():
            self._all[name].rule = self._all[name].rule or rules[name]

    def floats(self) -> list[Tensor]:
        """Return the floating-point and complex buffers that are not empty."""
        tensors = [buffer.current for buffer in self._all.values() if buffer.current is not None]
        return [tensor for tensor in tensors if as_real(tensor).is_floating_point() and tensor.numel()]

    def copies(self) -> dict[str, Tensor]:
        """Return a copy of each buffer's present values."""
        return {name: each.current.detach().clone() for name, each in self._all.items() if each.current is not None}

    def changed_since(self, copies: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return new copies of the buffers that differ from these."""
        current = self.copies()
        flags = self._device.read([_differs(before, current.get(name)) for name, before in copies.items()])
        return {name: current[name] for name, flag in zip(copies, flags, strict=True) if flag and name in current}

    def write(self, name: str, values: Tensor) -> None:
        """Give a buffer these values, in its own tensor if they fit."""
        buffer = self._all[name]
        if buffer.current is not None and _same_shape_and_dtype(buffer.current, values):
            buffer.current.detach().copy_(values)
        else:
            buffer.module._buffers[buffer.key] = values.clone()

    def resized(self) -> list[str]:
        """Return the names of the buffers whose shape has changed since the engine was made."""
        return [
            name
            for name, buffer in self._all.items()
            if buffer.current is not None and buffer.current.shape != buffer.shape
        ]

    def resize_to_saved(self, state: Mapping[str, Any]) -> None:
        """Load the buffers that were resized in the saved run or in this one, with their saved shapes."""
        for name in {*state["resized"], *self.resized()} & self._all.keys():
            if f"model/{name}" in state:
                buffer = self._all[name]
                buffer.original = buffer.current
                buffer.assign(state[f"model/{name}"].to(self._device.torch_device))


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
        statistics_by_type: dict[object, list[_Buffer]] = {}
        self._others: list[_Buffer] = []  # all buffers except the normalisation statistics
        self._sizes: list[int] = []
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
        self._changed: dict[str, tuple[int, ...]] = {}  # with the key of the first micro-batch that changed each
        self._buffer_samples: dict[str, list[BufferSample]] = {}
        self._unsaved_before = self._unsaved_versions()

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        if samples:
            self._sums.add_buffer_changes(dict(self._take_changes(key, samples)))
        else:
            self.rollback()

    def _take_changes(self, key: tuple[int, ...], samples: int) -> Iterator[tuple[int, Tensor]]:
        """Yield each slot with its change since the snapshot, multiplied by `samples`, and restore the snapshot.

        The values of a buffer whose change cannot be summed are kept for `gather` instead.
        """
        for statistics in self._statistics:
            yield from statistics.take_changes(samples).items()
        for buffer in self._changed_others():
            before = buffer.before
            after = buffer.current
            self._changed.setdefault(buffer.name, key)
            if (
                before is not None
                and after is not None
                and buffer.slot is not None
                and _summable(buffer, before, after)
            ):
                yield buffer.slot, weighted_change(before.reshape(-1), after.reshape(-1), samples, self._dtype)
            elif after is not None:
                self._buffer_samples.setdefault(buffer.name, []).append(BufferSample(key, samples, after.clone()))
            buffer.assign(before)

    def changed_without_rule(self) -> dict[str, tuple[int, ...]]:
        """Return the buffers without a rule that this attempt has changed, each with the first micro-batch to do so."""
        return {name: key for name, key in self._changed.items() if not self._all[name].rule}

    def _changed_others(self) -> list[_Buffer]:
        differs = [_differs(buffer.before, buffer.current) for buffer in self._others]
        return [buffer for buffer, flag in zip(self._others, self._device.read(differs), strict=True) if flag]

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

    def report(self, stats: StepStats) -> None:
        """Record in `stats` which buffers changed, which must be gathered, and which unsaved ones changed."""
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
                name, sample = BufferSample.from_label(label, values.to(self._device.torch_device))
                self._buffer_samples.setdefault(name, []).append(sample)

    def commit(self, stats: StepStats) -> None:
        """Update the buffers from each slot's mean change, or else from the gathered values."""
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


def _same_shape_and_dtype(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _differs(before: Tensor | None, after: Tensor | None) -> Tensor | bool:
    if before is None or after is None:
        return before is not after
    return (bits(before) != bits(after)).any() if _same_shape_and_dtype(before, after) else True


def _summable(buffer: _Buffer, before: Tensor, after: Tensor) -> bool:
    """Return whether a buffer's change can be merged by adding it to the sums."""
    if after.is_complex():
        return False
    same_shape = before.shape == after.shape == buffer.shape
    return buffer.rule in (None, "mean") and same_shape and bool(before.isfinite().all() & after.isfinite().all())
