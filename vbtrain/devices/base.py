"""Define the device interface, whose default implementation is the CPU."""

import platform
import random
import resource
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vbtrain.errors import TrainingError

Number = float | Tensor  # a tensor stays on its device until it is passed to `Device.read`
T = TypeVar("T")
Wait = Callable[[], None]
HOST = torch.device("cpu")


def seed_host(seed: int) -> None:
    """Seed the CPU generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


class Device:
    """The operations that differ between kinds of device. This base class implements them for the CPU."""

    # torch has no exception type for these failures, so only their text tells them from other errors.
    _ALLOCATION_FAILURES: tuple[str, ...] = ("out of memory", "can't allocate memory", "not enough memory")
    has_graphs = False

    def __init__(self, where: torch.device = HOST) -> None:
        self.where = where
        self._deferred: dict[str, Number] = {}

    @property
    def hardware(self) -> str:
        """Return a description of the hardware on which the bits of an exact run depend."""
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"

    @property
    def accelerator_id(self) -> str | None:
        """Return an id that is equal on workers that share an accelerator, or None on the CPU."""
        return None

    def select(self) -> None:
        """Make this device the process's default among the devices of its kind."""

    def make_deterministic(self) -> None:
        """Switch to deterministic kernels. Call this before the first operation of an exact run."""

    def place(self, model: nn.Module) -> None:
        """Move the model to this device."""
        model.to(self.where)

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
        return torch.autocast(self.where.type, dtype) if dtype else nullcontext()

    def read(self, numbers: Sequence[Number]) -> list[float]:
        """Copy the numbers to the host, synchronizing only once for all of them."""
        if not any(isinstance(number, Tensor) for number in numbers):
            return list(map(float, numbers))
        values = self._to_host([*numbers, *self._deferred.values()])
        self._deferred = dict(zip(self._deferred, values[len(numbers) :], strict=True))
        return values[: len(numbers)]

    def read_later(self, name: str, number: Number) -> Callable[[], float]:
        """Add the number to the next `read`, which saves a synchronization, and return a function that returns it."""
        self._deferred[name] = number
        return lambda: self.read([self._deferred.pop(name)])[0]

    def _to_host(self, numbers: Sequence[Number]) -> list[float]:
        """Convert the numbers to floats, copying those on this device in one transfer."""
        on_device = {
            index: number.detach().reshape(()).double()
            for index, number in enumerate(numbers)
            if isinstance(number, Tensor) and not number.is_cpu and number.device == self.where
        }
        values = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True)) if on_device else {}
        return [values[index] if index in values else float(number) for index, number in enumerate(numbers)]

    def synchronize(self) -> None:
        """Wait for all operations that have been launched."""

    def peak_memory(self) -> int:
        """Return the peak memory use in bytes."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def report(self) -> dict[str, int]:
        """Return additional fields for the run's summary."""
        return {}

    def peak_flops(self, precision: str) -> float | None:
        """Return the hardware's peak FLOP/s at this precision, or None if it is not known."""
        return None

    @property
    def generator(self) -> torch.Generator:
        return torch.default_generator

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run `work` before it is captured. Raise RuntimeError if it synchronizes, which a graph cannot do."""
        raise NotImplementedError

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Capture `work` as a graph. Return its result, and a function that replays its kernels on the same memory."""
        raise NotImplementedError

    def free_graphs(self) -> None:
        """Release the memory of the captured graphs, after the caller has dropped them."""

    def on_side_stream(self, work: Callable[[], object]) -> Callable[[], Wait]:
        """Return a function for another thread, which runs `work` after all that this thread has launched so far.

        That function returns a `Wait`. Calling the `Wait` makes this thread's later operations wait for `work`.
        """

        def run() -> Wait:
            work()
            return lambda: None

        return run

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if not isinstance(error, RuntimeError) or isinstance(error, TrainingError):  # a TrainingError may quote one
            return False
        return any(text in str(error) for text in self._ALLOCATION_FAILURES)
