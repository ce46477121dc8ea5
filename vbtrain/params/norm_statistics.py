"""Save, restore and update the running statistics of many normalisation layers at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.params.merging import add_change, weighted_change


class NormStatistics:
    """Handles the running statistics of all normalisation layers of one dtype and device in a few operations."""

    def __init__(
        self, buffers: Sequence[tuple[nn.Module, str]], slot_sizes: dict[int, int], dtype: torch.dtype
    ) -> None:
        """Take each buffer's module and key, and the sizes of the slots that they fill in that order."""
        self._locations = [(module._buffers, key) for module, key in buffers]
        tensors = self._current()
        lengths = [tensor.numel() for tensor in self._current()]
        self._before, self._after = tensors[0].new_zeros(2, sum(lengths))
        self._before_views, self._after_views = (
            [part.view(tensor.shape) for part, tensor in zip(flat.split(lengths), tensors, strict=True)]
            for flat in (self._before, self._after)
        )
        self._change = torch.zeros_like(self._before, dtype=dtype)
        self._changes = dict(zip(slot_sizes, self._change.split(list(slot_sizes.values())), strict=True))

    def _current(self) -> list[Any]:
        return [table[key] for table, key in self._locations]

    def snapshot(self) -> None:
        torch._foreach_copy_(self._before_views, self._current())

    def restore(self) -> None:
        torch._foreach_copy_(self._current(), self._before_views)

    def take_changes(self, samples: int) -> dict[int, Tensor]:
        """Return each slot's change since the snapshot, multiplied by `samples`, and restore the snapshot."""
        torch._foreach_copy_(self._after_views, self._current())
        self._change.copy_(weighted_change(self._before, self._after, samples, self._change.dtype))
        self.restore()
        return self._changes

    def apply(self, changes: Sequence[Tensor]) -> None:
        """Set the statistics to the snapshot plus each slot's entry in `changes`."""
        torch._foreach_copy_(list(self._changes.values()), [changes[slot] for slot in self._changes])
        self._after.copy_(add_change(self._before, self._change))
        torch._foreach_copy_(self._current(), self._after_views)
