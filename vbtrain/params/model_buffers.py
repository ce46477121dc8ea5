"""Find the buffers in a model's `state_dict`, and read, compare and write them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from vbtrain.devices.base import Device
from vbtrain.names import matching, unwrapped
from vbtrain.params.bits import bits
from vbtrain.params.layout import as_real
from vbtrain.params.observer import Observer

_NORM_STATISTICS_KEYS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(eq=False)
class TrackedBuffer:
    """Describes one persistent buffer of a module."""

    name: str
    module: nn.Module
    key: str
    rule: str | None = None  # the merge rule, if the user gave one
    slot: int | None = None  # the slot of the sums that its changes are added to, counted among the buffers' slots
    shape: torch.Size | None = None  # its shape when the engine was made
    original: Tensor | None = None  # the module's tensor at the start of the step
    before: Tensor | None = None  # a copy of its values at that time
    version: int = 0  # and its version counter
    is_changing: bool = False  # a pass has written to it in some step

    @property
    def is_norm_statistic(self) -> bool:
        """Whether it is a running statistic of a normalisation layer, for which the user has named no rule."""
        return isinstance(self.module, _NormBase) and self.key in _NORM_STATISTICS_KEYS and not self.rule

    @property
    def current(self) -> Tensor | None:
        """Return the module's tensor. It is looked up each time, because a module may replace its buffer."""
        return self.module._buffers.get(self.key)

    def was_written(self) -> bool:
        """Return whether the host can tell that the buffer was written to. A write through `.data` leaves no trace."""
        current = self.current
        return current is not self.original or (current is not None and current._version != self.version)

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


def find_buffers(model: nn.Module, rules: Mapping[str, str]) -> dict[str, TrackedBuffer]:
    """Return the buffers in the model's `state_dict`, each with the rule of the first pattern that matches it."""
    found = {}
    seen = set()
    for prefix, module in model.named_modules():
        for key, tensor in module._buffers.items():
            usable = tensor is None or (id(tensor) not in seen and tensor.layout == torch.strided)
            if usable and key not in module._non_persistent_buffers_set:
                seen.add(id(tensor))
                name = unwrapped(f"{prefix}.{key}".lstrip("."))
                found[name] = TrackedBuffer(name, module, key, shape=None if tensor is None else tensor.shape)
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
        flags = self._device.read([differs(before, current.get(name)) for name, before in copies.items()])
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


def _same_shape_and_dtype(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def differs(before: Tensor | None, after: Tensor | None) -> Tensor | bool:
    if before is None or after is None:
        return before is not after
    return (bits(before) != bits(after)).any() if _same_shape_and_dtype(before, after) else True
