"""Two of torch's modes, which change how operations run during a trial pass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vbtrain.nested import tensors_in

_CONSTANT_DRAWS = {
    **dict.fromkeys([torch.rand, torch.rand_like], 0.43),
    **dict.fromkeys([torch.randn, torch.randn_like, Tensor.normal_], 0.57),
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_], 1),
}
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_MOST_CONSTANT_DRAWS = 1000  # later ones are random again, so that a loop which draws until it succeeds will end
_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "mm", "bmm", "addmm", "einsum", "log_softmax"}
_LEAST_JITTER = 1e-5


class Arithmetic(TorchFunctionMode):
    """Records in `epsilon` the rounding error of the narrowest floating-point type that the block computes in.

    With `constant_draws`, random numbers become constants and dropout does nothing, so that a sample gets the same
    draws in any batch. With a `jitter` seed, products are disturbed as by rounding, which shows how much that matters.
    """

    def __init__(self, constant_draws: bool = False, jitter: int | None = None) -> None:
        self.epsilon = torch.finfo(torch.float32).eps
        self._constant_draws_left = _MOST_CONSTANT_DRAWS if constant_draws else 0
        self._jitter = None if jitter is None else torch.Generator().manual_seed(jitter)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._constant_draws_left and func in _DROPOUTS:
            return args[0]
        if self._constant_draws_left and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if self._constant_draws_left and (constant := _constant_for(func, args, kwargs)) is not None:
            self._constant_draws_left -= 1
            result.detach().fill_(constant)
        if not result.is_floating_point():
            return result
        self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        if self._jitter and getattr(func, "__name__", "") in _PRODUCTS:
            size = max(_LEAST_JITTER, torch.finfo(result.dtype).eps)
            return result * (1 + size * torch.randn(result.shape, generator=self._jitter, device="cpu")).to(result)
        return result


def _constant_for(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> float | None:
    """Return a value that this call could have drawn, or None if it is not a draw that is replaced."""
    numbers = [argument for argument in args if isinstance(argument, int | float)]
    if func in (torch.randint, torch.randint_like):
        return kwargs.get("high", numbers[-1] if numbers else 1) - 1
    if func is Tensor.uniform_:
        return sum(numbers) / 2 if len(numbers) == 2 else 0.43
    return _CONSTANT_DRAWS.get(func)


class UndoWrites(TorchDispatchMode):
    """Undoes the block's in-place writes to some tensors. It copies only those that are written to."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._storages = {_storage_id(tensor) for tensor in tensors} - {None}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments if hasattr(func, "_schema") else ()):  # noqa: SLF001
            if argument.alias_info and argument.alias_info.is_write:
                written = tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))
                self._overwritten += [(each, each.clone()) for each in written if _storage_id(each) in self._storages]
        return func(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for tensor, values in reversed(self._overwritten):
            tensor.data.copy_(values)


def _storage_id(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() or None if is_plain and tensor.device.type != "xla" else None
