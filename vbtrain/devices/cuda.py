"""One NVIDIA GPU."""

import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vbtrain.devices.base import Device, Number, Wait


class CudaDevice(Device):
    _ALLOCATION_FAILURES = (*Device._ALLOCATION_FAILURES, "_STATUS_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED")

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.where)

    @property
    def accelerator_id(self) -> str:
        """An index would not do: under torchrun or Slurm, every worker may see its own GPU as number 0."""
        uuid = torch.cuda.get_device_properties(self.where).uuid
        return f"{uuid}/{os.environ.get('NCCL_HOSTID', '')}"  # to NCCL, another host id makes it another GPU

    def select(self) -> None:
        torch.cuda.set_device(self.where)

    def make_deterministic(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch 2.9 reads it at the first matmul only
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        # Filling every new tensor with NaN is all that determinism would otherwise cost.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.cuda.default_generators[self.where.index or 0].manual_seed(seed)

    def move(self, batch: Any) -> Any:
        if isinstance(batch, Tensor):
            # Only a copy from pinned memory leaves the host free.
            return (batch.pin_memory() if batch.is_cpu else batch).to(self.where, non_blocking=True)
        if isinstance(batch, Mapping):
            moved = copy(batch) if isinstance(batch, MutableMapping) else {}
            moved.update({key: self.move(value) for key, value in batch.items()})
            return moved
        if isinstance(batch, list | tuple):
            items = [self.move(item) for item in batch]
            return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
        return batch

    def read(self, numbers: Sequence[Number]) -> list[float]:
        here = {
            index: number.reshape(()).double()
            for index, number in enumerate(numbers)
            if isinstance(number, Tensor) and number.device == self.where
        }
        values = dict(zip(here, torch.stack(list(here.values())).tolist(), strict=True)) if here else {}
        return [values[index] if index in values else float(number) for index, number in enumerate(numbers)]

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.where)

    def on_side_stream(self, work: Callable[[], object]) -> Callable[[], Wait]:
        stream, launched = self._side_stream, torch.cuda.current_stream(self.where).record_event()

        def run() -> Wait:
            with torch.cuda.device(self.where), torch.cuda.stream(stream):
                stream.wait_event(launched)
                work()
                done = stream.record_event()
            # `done.wait()` would hold up the current device's stream, which need not be this device's.
            return lambda: torch.cuda.current_stream(self.where).wait_event(done)

        return run
