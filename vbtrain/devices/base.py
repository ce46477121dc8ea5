"""The device seam. Its defaults are those of the CPU."""

import platform
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vbtrain.errors import TrainingError

Number = float | Tensor  # a tensor stays on its device until `Device.read`
Wait = Callable[[], None]
HOST = torch.device("cpu")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


class Device:
    # torch has no exception type for these failures, so only their text tells them from other errors.
    _ALLOCATION_FAILURES: tuple[str, ...] = ("out of memory", "can't allocate memory", "not enough memory")

    def __init__(self, where: torch.device = HOST) -> None:
        self.where = where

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

    def seed(self, seed: int) -> None:
        seed_host(seed)

    def move(self, batch: Any) -> Any:
        return batch

    def autocast(self, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
        return torch.autocast(self.where.type, dtype) if dtype else nullcontext()

    def read(self, numbers: Sequence[Number]) -> list[float]:
        """Bring numbers to the host, with one wait for all of them."""
        return [float(number) for number in numbers]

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
