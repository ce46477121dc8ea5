"""Apply once in a step what a `whole_batch` function does to the model's buffers, such as DINO's centre."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from vbtrain.comm.stats import Finding, StepStats
from vbtrain.params.base import Weights
from vbtrain.params.observer import Observer


class LossBuffers(Observer):
    """The function has seen the whole batch, so its changes count in full, and are not merged as a micro-batch's are.

    Every worker that runs it makes the same changes. One of them reports these, since some workers may not run it.
    """

    def __init__(self, weights: Weights) -> None:
        self._buffers = weights.buffers
        self._reducer = weights.reducer
        self._values: dict[str, Tensor] = {}  # of each changed buffer, under `before/NAME` and `after/NAME`

    @contextmanager
    def recording(self, keep: bool) -> Iterator[None]:
        """Undo the block's changes to the buffers. With `keep`, they are made again when the step commits."""
        before = self._buffers.copies()
        yield
        with torch.no_grad():
            for name, after in self._buffers.changed_since(before).items():
                if keep:
                    self._values |= {f"before/{name}": before[name], f"after/{name}": after}
                self._buffers.write(name, before[name])

    def report(self, stats: StepStats) -> None:
        stats.add_finding(Finding.FROM_LOSS, {label.partition("/")[2] for label in self._values})

    def gather(self, stats: StepStats) -> None:
        if stats.names_with(Finding.FROM_LOSS):
            self._values = max(self._reducer.gather_tensors(self._values), key=len)

    def commit(self, stats: StepStats) -> None:
        names = stats.names_with(Finding.FROM_LOSS)
        merged = self._buffers.copies() if names else {}
        for name in names:
            current = merged[name]
            before, after = (self._values[f"{when}/{name}"].to(current.device) for when in ("before", "after"))
            if current.shape == before.shape == after.shape and not current.equal(before):
                after = current + (after - before)  # the forward passes have changed it too
            self._buffers.write(name, after)
