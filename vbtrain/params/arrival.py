"""Let a forward pass begin while the updated weights are still being all-gathered."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from vbtrain.comm.reducer import Bucket, Reducer


class AwaitWeights(TorchFunctionMode):
    """Waits for a parameter's bucket when an operation first uses the parameter.

    Module hooks would miss a weight that is read outside its own module, as tied and attention weights are.
    """

    def __init__(self, reducer: Reducer, buckets: dict[int, Bucket]) -> None:
        """Take the bucket of each parameter from `buckets`, which is keyed by the parameter's `id`."""
        super().__init__()
        self._reducer = reducer
        self._buckets = buckets

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._await([*args, *(kwargs or {}).values()])
        return func(*args, **(kwargs or {}))

    def _await(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor) and id(value) in self._buckets:
                self._reducer.wait(self._buckets[id(value)])
            elif isinstance(value, list | tuple):
                self._await(value)
