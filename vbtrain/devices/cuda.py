"""Implement the device interface for an NVIDIA GPU."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vbtrain.devices.base import Device, Wait
from vbtrain.devices.cuda_graphs import CudaGraphs
from vbtrain.devices.cudnn import kernel_search
from vbtrain.nested import map_tensors, tensors_in

# Dense 16-bit TFLOPS with float32 accumulation, from NVIDIA's data sheets. The first matching name is used.
_TFLOPS = {"H100 NVL": 835, "H200 NVL": 835, "H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def _own_gpu() -> int:
    """Return the GPU that a bare `cuda` means: the current one or, before any use of CUDA, that of the local rank."""
    if torch.cuda.is_initialized():
        return torch.cuda.current_device()
    return int(os.environ.get("LOCAL_RANK", 0)) % max(1, torch.cuda.device_count())


class CudaDevice(Device):
    """One NVIDIA GPU."""

    _is_deterministic = False

    def __init__(self, torch_device: torch.device) -> None:
        index = _own_gpu() if torch_device.index is None else torch_device.index
        super().__init__(torch.device("cuda", index))
        self.hardware = torch.cuda.get_device_name(index)
        self.generator = torch.cuda.default_generators[index]
        self.graphs = CudaGraphs(self.torch_device)
        # Under torchrun or Slurm every worker may see its GPU as index 0, so the id is based on the UUID. NCCL sees a
        # different GPU under a different host id.
        self.accelerator_id = f"{torch.cuda.get_device_properties(index).uuid}/{os.environ.get('NCCL_HOSTID', '')}"
        if "MIG" not in self.hardware:
            self.peak_flops = next((tflops * 1e12 for name, tflops in _TFLOPS.items() if name in self.hardware), None)

    def activate(self, deterministic: bool) -> None:
        torch.cuda.set_device(self.torch_device)
        self._is_deterministic = deterministic
        if not deterministic:
            return
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch 2.9 reads it at the first matmul only
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        # Deterministic mode would fill every new tensor with NaN, which is its only remaining cost.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.generator.manual_seed(seed)
        if self._is_deterministic:  # the user's code may have turned it on, and timing would then choose the kernels
            torch.backends.cudnn.benchmark = False

    def move(self, batch: Any) -> Any:
        kernel_search.note(batch)
        # Only a copy from pinned memory is asynchronous.
        return map_tensors(
            batch,
            lambda tensor: (tensor.pin_memory() if tensor.is_cpu else tensor).to(self.torch_device, non_blocking=True),
        )

    def prefetch(self, batch: Any) -> Callable[[], Any]:
        with torch.cuda.stream(self._copy_stream):
            moved = self.move(batch)
            done = self._copy_stream.record_event()

        def wait_for_batch() -> Any:
            stream = torch.cuda.current_stream(self.torch_device)
            stream.wait_event(done)
            for tensor in tensors_in(moved):
                tensor.record_stream(stream)  # keeps the allocator from reusing the memory while this stream reads it
            return moved

        return wait_for_batch

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.torch_device):  # otherwise a new thread would create a CUDA context on GPU 0
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.torch_device).synchronize()

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch_device)

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch_device)

    def on_side_stream(self, work: Callable[[], object]) -> Callable[[], Wait]:
        stream = self._side_stream
        launched = torch.cuda.current_stream(self.torch_device).record_event()

        def run() -> Wait:
            with torch.cuda.device(self.torch_device), torch.cuda.stream(stream):
                stream.wait_event(launched)
                work()
                done = stream.record_event()
            # `done.wait()` would block the current device's stream, and the current device may be another one.
            return lambda: torch.cuda.current_stream(self.torch_device).wait_event(done)

        return run
