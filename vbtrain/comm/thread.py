"""A thread that runs communication in order while the caller computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class PendingOp:
    def __init__(self, future: Future[torch.cuda.Event | None]) -> None:
        self._future = future

    def wait(self) -> None:
        """Every errand is bounded by the timeouts of its links."""
        finished = self._future.result()
        if finished is not None:
            finished.wait()


class CommThread:
    def __init__(self, device: torch.device) -> None:
        threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(1, "vbtrain-courier", torch.set_num_threads, (threads,))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, work: Callable[[], object]) -> PendingOp:
        stream = self._stream
        ready = torch.cuda.current_stream(stream.device).record_event() if stream else None

        @torch.no_grad()
        def run() -> torch.cuda.Event | None:
            if stream is None or ready is None:
                work()
                return None
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                work()
                return stream.record_event()

        return PendingOp(self._pool.submit(run))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
