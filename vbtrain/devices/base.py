"""The device seam. Its defaults are those of the CPU."""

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

Number = float | Tensor  # a tensor stays on its device until `Device.read`
T = TypeVar("T")
Wait = Callable[[], None]
HOST = torch.device("cpu")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


class Device:
    # torch has no exception type for these failures, so only their text tells them from other errors.
    _ALLOCATION_FAILURES: tuple[str, ...] = ("out of memory", "can't allocate memory", "not enough memory")
    has_graphs = False

    def __init__(self, where: torch.device = HOST) -> None:
        self.where = where
        self._deferred: dict[str, Number] = {}

    @property
    def hardware(self) -> str:
        """What the bits of an exact run depend on."""
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"

    @property
    def accelerator_id(self) -> str | None:
        """Equal on workers that share one accelerator. None on the CPU."""
        return None

    def select(self) -> None:
        """Make this the process's default among the devices of its kind."""

    def make_deterministic(self) -> None:
        """Call this before the first operation of an exact run."""

    def place(self, model: nn.Module) -> None:
        model.to(self.where)

    def seed(self, seed: int) -> None:
        seed_host(seed)

    def move(self, batch: Any) -> Any:
        return batch

    def prefetch(self, batch: Any) -> Callable[[], Any]:
        """Start moving a batch beside the computation. What this returns gives the moved batch."""
        return lambda: batch

    def host_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory from which `move` is quickest. Any thread may call this."""
        return torch.empty(shape, dtype=dtype, device=HOST)

    def autocast(self, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
        return torch.autocast(self.where.type, dtype) if dtype else nullcontext()

    def read(self, numbers: Sequence[Number]) -> list[float]:
        """Bring numbers to the host, with one wait for all of them."""
        if not any(isinstance(number, Tensor) for number in numbers):
            return list(map(float, numbers))
        values = self._to_host([*numbers, *self._deferred.values()])
        self._deferred = dict(zip(self._deferred, values[len(numbers) :], strict=True))
        return values[: len(numbers)]

    def read_later(self, name: str, number: Number) -> Callable[[], float]:
        """The number travels with the next `read`, at no cost of its own."""
        self._deferred[name] = number
        return lambda: self.read([self._deferred.pop(name)])[0]

    def _to_host(self, numbers: Sequence[Number]) -> list[float]:
        on_device = {
            index: number.detach().reshape(()).double()
            for index, number in enumerate(numbers)
            if isinstance(number, Tensor) and not number.is_cpu and number.device == self.where
        }
        values = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True)) if on_device else {}
        return [values[index] if index in values else float(number) for index, number in enumerate(numbers)]

    def synchronize(self) -> None:
        """Wait for all that has been launched."""

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def report(self) -> dict[str, int]:
        """More fields for the summary."""
        return {}

    def peak_flops(self, precision: str) -> float | None:
        return None

    @property
    def generator(self) -> torch.Generator:
        return torch.default_generator

    def warm_up(self, work: Callable[[], object]) -> None:
        """Run what is about to be captured. Raises RuntimeError if it waits for the device, which no graph can."""
        raise NotImplementedError

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """The result, and a function that launches the same kernels again, on the same memory."""
        raise NotImplementedError

    def free_graphs(self) -> None:
        """The graphs have been dropped, so their memory may go too."""

    def on_side_stream(self, work: Callable[[], object]) -> Callable[[], Wait]:
        """Prepare `work` to run on another thread, after everything that this thread has launched so far.

        What it then returns makes this thread's later operations wait for it.
        """

        def run() -> Wait:
            work()
            return lambda: None

        return run

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if not isinstance(error, RuntimeError) or isinstance(error, TrainingError):  # ours may quote such a text
            return False
        return any(text in str(error) for text in self._ALLOCATION_FAILURES)
