"""What is asked of FSDP's units beyond their public methods."""

from typing import Any

import torch

from vbtrain.errors import UsageError


def own_parameters(unit: Any) -> list[Any]:
    """In the order of its flat buffers, of which FSDP has no public list."""
    return [each for group in unit._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]


def refuse_edits(unit: Any, name: str) -> None:
    """A pass has only a copy of the weights, so what it wrote there would be lost."""
    own, versions = own_parameters(unit), list[int]()

    @torch.compiler.disable
    def before(*_: object) -> None:
        versions[:] = [each.unsharded_param._version for each in own]

    @torch.compiler.disable
    def after(*_: object) -> None:
        if versions != [each.unsharded_param._version for each in own]:
            raise UsageError(f"The forward pass of {name} writes to a parameter, which a sharded model would lose.")

    unit.register_forward_pre_hook(before)
    unit.register_forward_hook(after, prepend=True)
