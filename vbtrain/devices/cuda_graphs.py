"""Capture work on an NVIDIA GPU as CUDA graphs that share one memory pool."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaGraphs:
    """Captures graphs on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work` before it is captured. Raise RuntimeError if it synchronizes, which a graph cannot do."""
        torch.cuda.synchronize(self._device)
        mode = torch.cuda.get_sync_debug_mode()
        try:
            torch.cuda.set_sync_debug_mode("error")  # a capture that fails would leave the generator unusable
            with torch.cuda.stream(self._stream):
                work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(self._device)

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Capture `work` as a graph. Return its result, and a function that replays its kernels on the same memory."""
        graph = torch.cuda.CUDAGraph()
        # The error mode is thread-local because the loaders' threads keep pinning memory during the capture.
        with torch.cuda.graph(graph, self._pool_holder.pool(), self._stream, capture_error_mode="thread_local"):
            result = work()
        return result, graph.replay

    def free(self) -> None:
        """Release the memory of the captured graphs, after the caller has dropped them."""
        vars(self).pop("_pool_holder", None)

    @cached_property
    def _pool_holder(self) -> torch.cuda.CUDAGraph:
        """Return a dummy graph that keeps alive the memory pool that all graphs share.

        A pool cannot be used again once its last graph has been deleted.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self._device)
        return graph

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)
