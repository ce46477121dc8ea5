"""Implement the device interface for an NVIDIA GPU."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vbtrain.devices.base import Device, T, Wait
from vbtrain.nested import map_tensors, tensors_in

# Dense 16-bit TFLOPS with float32 accumulation, from NVIDIA's data sheets. The first matching name is used.
_TFLOPS = {"H100 NVL": 835, "H200 NVL": 835, "H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


class CudaDevice(Device):
    """One NVIDIA GPU."""

    _ALLOCATION_FAILURES = (*Device._ALLOCATION_FAILURES, "_STATUS_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED")
    has_graphs = True

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.where)

    @property
    def accelerator_id(self) -> str:
        """Return an id based on the GPU's UUID, as under torchrun or Slurm every worker may see its GPU as index 0."""
        uuid = torch.cuda.get_device_properties(self.where).uuid
        return f"{uuid}/{os.environ.get('NCCL_HOSTID', '')}"  # NCCL sees a different GPU under a different host id

    def select(self) -> None:
        torch.cuda.set_device(self.where)

    def make_deterministic(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch 2.9 reads it at the first matmul only
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        # Deterministic mode would fill every new tensor with NaN, which is its only remaining cost.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.generator.manual_seed(seed)

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.where.index or 0]

    def move(self, batch: Any) -> Any:
        # Only a copy from pinned memory is asynchronous.
        return map_tensors(
            batch, lambda tensor: (tensor.pin_memory() if tensor.is_cpu else tensor).to(self.where, non_blocking=True)
        )

    def prefetch(self, batch: Any) -> Callable[[], Any]:
        with torch.cuda.stream(self._copy_stream):
            moved = self.move(batch)
            done = self._copy_stream.record_event()

        def wait_for_batch() -> Any:
            stream = torch.cuda.current_stream(self.where)
            stream.wait_event(done)
            for tensor in tensors_in(moved):
                tensor.record_stream(stream)  # keeps the allocator from reusing the memory while this stream reads it
            return moved

        return wait_for_batch

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.where):  # otherwise a new thread would create a CUDA context on GPU 0
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.where).synchronize()

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.where)

    def peak_flops(self, precision: str) -> float | None:
        known = [tflops * 1e12 for name, tflops in _TFLOPS.items() if name in self.hardware]
        return known[0] if known and precision != "fp32" and "MIG" not in self.hardware else None

    def warm_up(self, work: Callable[[], object]) -> None:
        torch.cuda.synchronize(self.where)
        mode = torch.cuda.get_sync_debug_mode()
        try:
            torch.cuda.set_sync_debug_mode("error")  # a capture that fails would leave the generator unusable
            with torch.cuda.stream(self._graph_stream):
                work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(self.where)

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        # The error mode is thread-local because the loaders' threads keep pinning memory during the capture.
        with torch.cuda.graph(graph, self._pool_holder.pool(), self._graph_stream, capture_error_mode="thread_local"):
            result = work()
        return result, graph.replay

    @cached_property
    def _pool_holder(self) -> torch.cuda.CUDAGraph:
        """Return a dummy graph that keeps alive the memory pool that all graphs share.

        A pool cannot be used again once its last graph has been deleted.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._graph_stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self.where)
        return graph

    def free_graphs(self) -> None:
        vars(self).pop("_pool_holder", None)

    @cached_property
    def _graph_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.where)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.where)

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.where)

    def on_side_stream(self, work: Callable[[], object]) -> Callable[[], Wait]:
        stream = self._side_stream
        launched = torch.cuda.current_stream(self.where).record_event()

        def run() -> Wait:
            with torch.cuda.device(self.where), torch.cuda.stream(stream):
                stream.wait_event(launched)
                work()
                done = stream.record_event()
            # `done.wait()` would block the current device's stream, and the current device may be another one.
            return lambda: torch.cuda.current_stream(self.where).wait_event(done)

        return run
