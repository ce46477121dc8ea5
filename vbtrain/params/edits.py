"""What forward passes write into parameters, such as a clamp, `max_norm` or a momentum encoder's average.

One forward pass over the whole batch would write once. So every micro-batch starts from the same values, and the step
takes each element that any of them changed. That is well defined if no two gave one element different values.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vbtrain.params.bits import bits


class ForwardEdits:
    """The edits of one try at a step."""

    def __init__(self) -> None:
        self.changed: dict[str, Tensor] = {}  # masks of elements
        self.values: dict[str, Tensor] = {}
        self.conflicts: set[str] = set()  # of these, the earliest edit stands

    def add(self, name: str, changed: Tensor, values: Tensor) -> None:
        if name in self.changed:
            earlier = self.changed[name]
            if (earlier & changed & (bits(self.values[name]) != bits(values))).any():
                self.conflicts.add(name)
            changed = earlier | changed
            values = torch.where(earlier, self.values[name], values)
        self.changed[name] = changed
        self.values[name] = values

    def pack(self) -> dict[str, Tensor]:
        masks = {f"changed/{name}": mask for name, mask in self.changed.items()}
        return masks | {f"values/{name}": values[self.changed[name]] for name, values in self.values.items()}

    @classmethod
    def merge(cls, packed: Sequence[Mapping[str, Tensor]], parameters: Mapping[str, Tensor]) -> "ForwardEdits":
        merged = cls()
        for tensors in packed:
            for name, parameter in parameters.items():
                if f"changed/{name}" in tensors:
                    mask, values = (tensors[f"{kind}/{name}"].to(parameter.device) for kind in ("changed", "values"))
                    merged.add(name, mask, values.new_zeros(mask.shape).masked_scatter_(mask, values))
        return merged
