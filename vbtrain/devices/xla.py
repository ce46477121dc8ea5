"""Implement the device interface with torch_xla, which traces operations lazily and runs them at each sync."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch_xla import runtime
from torch_xla.core import xla_model
from torch_xla.debug import metrics

from vbtrain.devices.base import Device
from vbtrain.errors import WarnOnce
from vbtrain.nested import map_tensors, signature

MANY_SHAPES = 64  # more micro-batch shapes than this cause a warning
SPARE_COMPILATIONS = 20  # so do more compilations than this, beyond three for each shape


def start_runtime(local_rank: int, local_size: int) -> torch.device:
    """Start the XLA runtime in this process, and return its device.

    This does what torch_xla's launcher does in each process, which a TPU host needs in order to divide its chips.
    """
    if local_size > 1 and runtime.device_type() == "TPU":
        from torch_xla._internal import pjrt

        pjrt.initialize_multiprocess(local_rank, local_size)
    return torch_xla.device()


def _count_compilations() -> int:
    return metrics.counter_value("UncachedCompile") or 0


class XlaDevice(Device):
    """One XLA device."""

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._shapes: set[Hashable] = set()
        self._warn = WarnOnce()
        self._compiled_before = _count_compilations()
        self.hardware = f"XLA on {runtime.device_type()} {os.environ.get('TPU_ACCELERATOR_TYPE', '')}".strip()

    def place(self, model: nn.Module) -> None:
        """Move the model and tie its tied parameters again, as moving creates a new parameter for each name."""
        first_names: dict[int, str] = {}
        ties = {
            name: first_names.setdefault(id(parameter), name)
            for name, parameter in model.named_parameters(remove_duplicate=False)
        }
        model.to(self.torch_device)
        for name, original in ties.items():
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner).register_parameter(key, model.get_parameter(original))

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch_xla.manual_seed(seed, self.torch_device)

    def move(self, batch: Any) -> Any:
        if len(self._shapes) <= 100 * MANY_SHAPES:
            self._shapes.add(signature(map_tensors(batch, lambda tensor: tensor.shape)))
        return map_tensors(batch, lambda tensor: tensor.to(self.torch_device))

    def scalar(self, value: float, dtype: torch.dtype) -> Tensor:
        """Return the value as a device tensor. A Python number that is 0 or 1 may be compiled in as a constant."""
        return torch.tensor([value], dtype=dtype).to(self.torch_device)[0]

    def synchronize(self) -> None:
        torch_xla.sync()

    def _to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy the tensors without joining them first, which would compile again for every number of micro-batches."""
        torch_xla.sync()
        return torch_xla._XLAC._xla_get_cpu_tensors(list(tensors))

    def sum_within_host(self, values: Tensor) -> Tensor:
        """Sum over the devices that XLA connects. The first device returns the sum, and the others return zeros."""
        if runtime.world_size() == 1:
            return values
        total = xla_model.all_reduce(xla_model.REDUCE_SUM, values)
        return total * self.scalar(runtime.global_ordinal() == 0, values.dtype)

    def report(self) -> dict[str, int]:
        return {"compilations": _count_compilations() - self._compiled_before}

    def check_compilations(self) -> None:
        """Warn once if XLA keeps recompiling, and name the likely cause."""
        if len(self._shapes) > MANY_SHAPES:
            self._warn(
                f"XLA keeps compiling, as micro-batches have had more than {MANY_SHAPES} shapes. Set "
                "`batch.shapes: few`, and pad samples to a few lengths."
            )
        elif self.report()["compilations"] > 3 * len(self._shapes) + SPARE_COMPILATIONS:
            self._warn(
                "XLA keeps compiling, though the micro-batches' shapes are not new. The model, the loss or a callback "
                "may read a value, select by one, or depend on a Python number. PT_XLA_DEBUG_LEVEL=2 shows where."
            )
