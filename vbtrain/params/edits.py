"""Collect what forward passes write into parameters, such as a clamp, `max_norm` or a momentum encoder's average.

One forward pass over the whole batch would write once. So every micro-batch starts from the same values, and the step
applies each element that any of them changed. That is well defined unless two gave one element different values.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vbtrain.params.bits import differing
from vbtrain.params.layout import as_real


class ForwardEdits:
    """Holds the edits made during one attempt at a step."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self.changed: dict[str, Tensor] = {}  # for each parameter, a mask of the edited elements
        self.values: dict[str, Tensor] = {}
        self.conflicts: set[str] = set()  # parameters with edits that disagree; the earliest edit is kept

    def add(self, name: str, changed: Tensor, values: Tensor) -> None:
        """Record that the elements in the mask `changed` were set to those of `values`."""
        if name in self.changed:
            earlier = self.changed[name]
            if (earlier & changed & self.really_differing(self.values[name], values)).any():
                self.conflicts.add(name)
            changed = earlier | changed
            values = torch.where(earlier, self.values[name], values)
        self.changed[name] = changed
        self.values[name] = values

    def really_differing(self, first: Tensor, second: Tensor) -> Tensor:
        """Return a mask of the elements that differ, and outside exact mode by more than rounding."""
        mask = differing(first, second)
        if self._exact or not as_real(first).is_floating_point():
            return mask
        return mask & ~torch.isclose(first, second, rtol=8 * torch.finfo(first.dtype).eps, atol=0)

    def pack(self) -> dict[str, Tensor]:
        """Return the masks and the edited elements as labelled tensors, to be gathered."""
        masks = {f"changed/{name}": mask for name, mask in self.changed.items()}
        return masks | {f"values/{name}": values[self.changed[name]] for name, values in self.values.items()}

    def merge(self, packed: Sequence[Mapping[str, Tensor]], parameters: Mapping[str, Tensor]) -> "ForwardEdits":
        """Return the edits in the results of `pack` from all workers."""
        merged = ForwardEdits(self._exact)
        for tensors in packed:
            for name, parameter in parameters.items():
                if f"changed/{name}" in tensors:
                    mask = tensors[f"changed/{name}"].to(parameter.device)
                    values = tensors[f"values/{name}"].to(parameter.device)
                    merged.add(name, mask, values.new_zeros(mask.shape).masked_scatter_(mask, values))
        return merged
