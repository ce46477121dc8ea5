"""Run communication on a background thread while the caller computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from vbtrain.devices.base import Device, Wait, is_out_of_memory
from vbtrain.errors import TrainingError


class PendingOp:
    """A handle to an operation that was submitted to a `CommThread`."""

    def __init__(self, future: Future[Wait]) -> None:
        self._future = future

    def wait(self) -> None:
        """Wait for the operation. There is no timeout here, as the operation's communicators have their own."""
        try:
            wait_on_stream = self._future.result()
            wait_on_stream()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # This is raised inside a micro-batch, but retrying the step would leave the others stuck in the collective.
            raise TrainingError(
                "Out of memory while exchanging gradients or weights. Resume with a lower batch.micro, "
                "or with sync.overlap=false."
            ) from None


class CommThread:
    """A thread that runs communication operations in the order in which they are submitted."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(1, "vbtrain-comm", torch.set_num_threads, (torch.get_num_threads(),))

    def start(self, work: Callable[[], object]) -> PendingOp:
        """Queue `work` to run on the device's side stream, without autograd."""
        return PendingOp(self._pool.submit(torch.no_grad()(self._device.on_side_stream(work))))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
