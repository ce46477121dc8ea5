"""A thread that runs communication in order while the caller computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from vbtrain.devices.base import Device, Wait
from vbtrain.errors import TrainingError


class PendingOp:
    def __init__(self, future: Future[Wait], device: Device) -> None:
        self._future, self._device = future, device

    def wait(self) -> None:
        """Every operation is bounded by the timeouts of its communicators."""
        try:
            self._future.result()()
        except (RuntimeError, MemoryError) as error:
            if not self._device.is_out_of_memory(error):
                raise
            # This surfaces inside a micro-batch, but redoing the step would leave the others in the collective.
            raise TrainingError(
                "Out of memory while exchanging gradients or weights. Resume with a lower batch.micro, "
                "or with sync.overlap=false."
            ) from None


class CommThread:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(1, "vbtrain-comm", torch.set_num_threads, (torch.get_num_threads(),))

    def start(self, work: Callable[[], object]) -> PendingOp:
        return PendingOp(self._pool.submit(torch.no_grad()(self._device.on_side_stream(work))), self._device)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
