"""Let cuDNN time its convolution kernels for each new shape, for as long as a run has few shapes."""

from typing import Any

import torch

from vbtrain.nested import tensors_in

MOST_SHAPES = 16


class KernelSearch:
    """Switches `torch.backends.cudnn.benchmark`, which holds for the whole process.

    A search costs as much as many passes, so it pays only for shapes that recur. cuDNN's choices outlast the search.
    """

    def __init__(self) -> None:
        self._has_started = False
        self._shapes: set[tuple[torch.Size, ...]] | None = None  # of the batches so far, while the search is on

    def start(self) -> None:
        """Turn the search on, but only once, so that the user's code can turn it off for good."""
        if not self._has_started:
            self._has_started = True
            self._shapes = set()
            torch.backends.cudnn.benchmark = True

    def note(self, batch: Any) -> None:
        """Turn off a search that `start` has turned on, if this batch has one shape too many."""
        if self._shapes is None:
            return
        self._shapes.add(tuple(tensor.shape for tensor in tensors_in(batch) if not tensor.is_nested))
        if len(self._shapes) > MOST_SHAPES:
            self._shapes = None
            torch.backends.cudnn.benchmark = False


kernel_search = KernelSearch()
