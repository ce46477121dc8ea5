"""Inspect and guard FSDP's units, where their public methods are not enough."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vbtrain.errors import UsageError


def fsdp_parameters(unit: Any) -> list[Any]:
    """Return a unit's FSDP parameter objects in the order of its flat buffers. FSDP has no public list of them."""
    return [fsdp_param for group in unit._get_fsdp_state()._fsdp_param_groups for fsdp_param in group.fsdp_params]


def padded_shard(fsdp_param: Any) -> Tensor:
    """Return this worker's flat shard of a parameter, with the padding that gives all workers' the same size."""
    return fsdp_param._sharded_param_data


def gathered_parameter(fsdp_param: Any) -> Tensor | None:
    """Return the parameter that forward passes see, which exists from the first time that it is gathered."""
    return getattr(fsdp_param, "_unsharded_param", None)


def reshard(unit: Any) -> None:
    """Free the unit's unsharded weights, and any that were prefetched in vain, which `unit.reshard` would keep."""
    for group in unit._get_fsdp_state()._fsdp_param_groups:
        if group._all_gather_result is not None:
            group._reset_iter_state()
    unit.reshard()


def reset_after_failed_pass(root: Any) -> None:
    """Reset FSDP's state after a pass that failed.

    If the model has never been called, FSDP has nothing to reset and would fail, so this does nothing.
    """
    if root._get_fsdp_state()._is_root:
        root.reset_iter_state()


@contextmanager
def explain_dtensor_errors() -> Iterator[None]:
    """Turn torch's error about mixing Tensor and DTensor into a UsageError that names the fix."""
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise UsageError(
            "A parameter of a sharded model was used outside the forward pass of its unit (the module that FSDP "
            "wraps), where it is only a shard. Call `model(...)` and no other method of it, and compute a penalty on "
            "weights inside their unit."
        ) from error


def refuse_edits(unit: Any, name: str) -> None:
    """Make a forward pass of the unit raise if it writes to a parameter.

    A pass has only a gathered copy of the weights, so what it wrote there would be lost.
    """
    fsdp_params = fsdp_parameters(unit)
    versions = list[int]()

    @torch.compiler.disable
    def record_versions(*_: object) -> None:
        versions[:] = [fsdp_param.unsharded_param._version for fsdp_param in fsdp_params]

    @torch.compiler.disable
    def check_versions(*_: object) -> None:
        if versions != [fsdp_param.unsharded_param._version for fsdp_param in fsdp_params]:
            raise UsageError(f"The forward pass of {name} writes to a parameter, which a sharded model would lose.")

    unit.register_forward_pre_hook(record_versions)
    unit.register_forward_hook(check_versions, prepend=True)


class OutputWatch:
    """Detects in-place edits to those outputs of a unit that are views.

    FSDP hooks a unit's outputs for the backward pass, and an in-place edit of a view drops its hook. torch warns about
    every such view. This class silences the warning, and raises only if a view is really edited.
    """

    def __init__(self) -> None:
        self._views: list[tuple[str, Tensor, int]] = []
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")

    def attach(self, unit: Any, name: str) -> None:
        """Record the version counter of each view that the unit returns while gradients are enabled."""
        from torch.distributed.fsdp._common_utils import collect_grad_tensors

        @torch.compiler.disable
        def record_views(_: object, __: object, output: Any) -> None:
            if not torch.is_grad_enabled():
                return
            for tensor in collect_grad_tensors(output):
                if tensor._base is not None:
                    version_probe = tensor.detach()
                    version_probe.data = tensor.new_empty(0)  # it shares the version counter, but holds no memory
                    self._views.append((name, version_probe, version_probe._version))

        unit.register_forward_hook(record_views, prepend=True)

    def check(self) -> None:
        """Raise UsageError if a view recorded since the last check has been edited in place."""
        views = self._views
        self._views = []
        if edited := [name for name, version_probe, version in views if version_probe._version != version]:
            raise UsageError(
                f"The output of {edited[0]} is changed in place, so a sharded model would miss its backward pass. "
                "Write `x = x + y` for `x += y`, and turn `inplace` off."
            )
