"""Define the device interface, whose default implementation is the CPU."""

import platform
import random
import resource
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from vbtrain.errors import TrainingError

if TYPE_CHECKING:
    from vbtrain.devices.cuda_graphs import CudaGraphs

Number = float | Tensor  # a tensor stays on its device until it is passed to `Device.read`
Reading = Callable[[], Tensor]  # returns values from the device, and waits for them if they have not arrived
Wait = Callable[[], None]
HOST = torch.device("cpu")

# torch has no exception type for these failures, so only their text tells them from other errors.
_ALLOCATION_FAILURES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "_DEVICE_ALLOCATION_FAILED",
    "RESOURCE_EXHAUSTED",  # XLA
)


def seed_host(seed: int) -> None:
    """Seed the CPU generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that the host or a device could not allocate memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError) or isinstance(error, TrainingError):  # a TrainingError may quote one
        return False
    return any(text in str(error) for text in _ALLOCATION_FAILURES)


class Device:
    """The operations that differ between kinds of device. This base class implements them for the CPU."""

    accelerator_id: str | None = None  # equal on workers that share an accelerator
    peak_flops: float | None = None  # the hardware's FLOP/s in 16 bits, if they are known
    graphs: "CudaGraphs | None" = None

    def __init__(self, torch_device: torch.device = HOST) -> None:
        self.torch_device = torch_device
        self.generator = torch.default_generator
        self._queued_reads: list[list[Tensor]] = []  # each holds one tensor, which its copy on the host replaces
        # The bits of an exact run depend on what this describes.
        self.hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"

    def activate(self, deterministic: bool) -> None:
        """Make this the process's default among the devices of its kind. Call this before the first operation."""

    def place(self, model: nn.Module) -> None:
        """Move the model to this device."""
        model.to(self.torch_device)

    def seed(self, seed: int) -> None:
        seed_host(seed)

    def move(self, batch: Any) -> Any:
        """Return the batch with its tensors on this device."""
        return batch

    def prefetch(self, batch: Any) -> Callable[[], Any]:
        """Start moving a batch while computation continues, and return a function that returns the moved batch."""
        return lambda: batch

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate a CPU tensor in the memory from which `move` is fastest. Any thread may call this."""
        return torch.empty(shape, dtype=dtype, device=HOST)

    def autocast(self, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch_device.type, dtype) if dtype else nullcontext()

    def read_later(self, tensor: Tensor) -> Reading:
        """Return a function that gives the tensor's values on the host, possibly in a wider type.

        The first call of any such function fetches all queued tensors in one transfer, so the device is awaited once.
        The tensor must not change until then.
        """
        if tensor.is_cpu:
            return lambda: tensor
        entry = [tensor]
        self._queued_reads.append(entry)

        def take() -> Tensor:
            if not entry[0].is_cpu:
                queued = self._queued_reads
                for each, values in zip(queued, self._to_host([each[0] for each in queued]), strict=True):
                    each[0] = values
                self._queued_reads = []
            return entry[0]

        return take

    def _to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copy the tensors to the host as one tensor of 64-bit words."""
        dtypes = [torch.float64 if tensor.is_floating_point() else torch.int64 for tensor in tensors]
        wide = [
            tensor.detach().reshape(-1).to(self.torch_device, dtype, copy=True, memory_format=torch.contiguous_format)
            for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]
        words = torch.cat([values.view(torch.int64) for values in wide]).cpu().split(list(map(len, wide)))
        return [part.view(dtype).view(like.shape) for part, dtype, like in zip(words, dtypes, tensors, strict=True)]

    def read(self, numbers: Sequence[Number]) -> list[float]:
        """Copy the numbers to the host, in one transfer with what `read_later` has queued."""
        readings = {
            index: self.read_later(number)
            for index, number in enumerate(numbers)
            if isinstance(number, Tensor) and not number.is_cpu
        }
        return [float(readings[index]() if index in readings else number) for index, number in enumerate(numbers)]

    def synchronize(self) -> None:
        """Wait for all operations that have been launched."""

    def peak_memory(self) -> int:
        """Return the peak memory use in bytes."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def report(self) -> dict[str, int]:
        """Return additional fields for the run's summary."""
        return {}

    def on_side_stream(self, work: Callable[[], object]) -> Callable[[], Wait]:
        """Return a function for another thread, which runs `work` after all that this thread has launched so far.

        That function returns a `Wait`. Calling the `Wait` makes this thread's later operations wait for `work`.
        """

        def run() -> Wait:
            work()
            return lambda: None

        return run
