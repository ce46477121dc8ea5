"""Buffers such as BatchNorm's statistics move once a step, by the sample-weighted mean of their changes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class Buffers:
    """Follows the buffers in the `state_dict`, in groups that are each handled as one flat vector."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, singly: bool) -> None:
        """Exact mode takes them `singly`, as each needs a unit of its own."""
        self._dtype = dtype
        groups: dict[object, list[tuple[nn.Module, str]]] = {}
        seen = set()
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set and buffer.numel() and id(buffer) not in seen:
                    seen.add(id(buffer))
                    groups.setdefault(id(buffer) if singly else (buffer.dtype, buffer.device), []).append(
                        (module, name)
                    )
        self._groups = list(groups.values())
        self.sizes = [sum(buffer.numel() for buffer in group) for group in self._current()]
        self._before: list[Tensor] = []

    def _current(self) -> list[list[Tensor]]:
        # A module may replace its buffer, so each is looked up anew.
        return [[getattr(module, name) for module, name in group] for group in self._groups]

    def floats(self) -> list[Tensor]:
        return [buffer for group in self._current() for buffer in group if buffer.is_floating_point()]

    @torch.no_grad()
    def remember(self) -> None:
        self._before = [_join(group) for group in self._current()]

    def take_changes(self, samples: int) -> Iterator[Tensor]:
        """Each group's change since `remember`, times `samples`. The buffers go back to what they were."""
        for group, before in zip(self._current(), self._before, strict=True):
            after = _join(group)
            change = after - before if before.dtype != torch.bool else after.int() - before.int()
            yield change.to(self._dtype).masked_fill_(after == before, 0).mul_(samples)  # a mask may hold inf
            _fill(group, before)

    @torch.no_grad()
    def restore(self) -> None:
        for group, before in zip(self._current(), self._before, strict=True):
            _fill(group, before)

    @torch.no_grad()
    def apply(self, changes: Sequence[Tensor]) -> None:
        for group, before, change in zip(self._current(), self._before, changes, strict=True):
            change = change.to(before.device)
            _fill(group, before + (change if before.is_floating_point() else change.round().long()))


def _join(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1) for buffer in buffers])


def _fill(buffers: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)])
