"""Find the weights that may travel in 16 bits, because autocast rounds them to that type wherever they are used.

Rounding twice gives the same bits as rounding once, so no result changes. Every use of such a weight in a step is
watched. After any other use, as by a router that computes in float32, it travels in full. If it had already been
rounded, the step is retried.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.nested import tensors_in
from vbtrain.params.fsdp.units import fsdp_parameters, gathered_parameter
from vbtrain.params.observer import Observer

# Autocast casts all arguments of these to the type of their result.
_CASTING = {"linear", "addmm", "mm", "matmul", "__matmul__", "conv1d", "conv2d", "conv3d", "to"}
_CASTING |= {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
# These read no value of a weight.
_BLIND = {"size", "dim", "numel", "stride", "element_size", "is_contiguous", "is_floating_point", "__len__", "__hash__"}
_BLIND |= {"zeros_like", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__set__"}
_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]


class _Watched(nn.Parameter):
    """A gathered weight. It becomes a plain Parameter again when it is used in more than 16 bits."""

    narrow_dtype: torch.dtype

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if len(types) == 1 and (name == "__get__" or name in _BLIND or name in _CASTING):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
                if name in _CASTING:
                    is_harmless = getattr(result, "dtype", None) == cls.narrow_dtype
                else:
                    is_harmless = name in _BLIND or function == _GRAD or not isinstance(result, Tensor)
            if not is_harmless:
                _stop_watching(tensors_in([args, kwargs]))
            return result
        _stop_watching(tensors_in([args, kwargs]))
        return function(*args, **kwargs)


def _stop_watching(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, _Watched):
            tensor.__class__ = nn.Parameter  # type: ignore[assignment]


class NarrowWeights(Observer):
    """Chooses the type in which each weight travels in a step's passes. In any other pass, all keep their own."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        """`dtype` is that of autocast, if it is on."""
        self._dtype = dtype
        self._watched_class = type("Parameter", (_Watched,), {"narrow_dtype": dtype})
        self._candidates: dict[str, Any] = {}  # FSDP's parameter objects, by name
        self._wide = set[str]()  # the candidates of which this worker has seen another use
        self._agreed = set[str]()  # those of which no worker has
        self._watched: dict[str, Tensor] = {}  # in the running step
        self._narrow = set[int]()  # the ids of FSDP's objects for the weights that travel in 16 bits now
        self.in_pass = False

    def attach(self, unit: Any, names: dict[int, str]) -> None:
        """Take the unit's matrices and kernels as candidates. `names` has those that may be rounded, by their ids."""
        fsdp_params = fsdp_parameters(unit)
        if not self._dtype or any(each.sharded_param.dtype != torch.float32 for each in fsdp_params):
            return
        for each in fsdp_params:
            if each.sharded_param.dim() > 1 and id(each.sharded_param) in names:
                self._candidates[names[id(each.sharded_param)]] = each
        unit.register_forward_pre_hook(self._before_forward)

    def _before_forward(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            self._keep_all_wide()

    @torch.compiler.disable
    def _keep_all_wide(self) -> None:
        """A compiled pass cannot be watched, and its kernels may skip a cast."""
        self._wide = set(self._candidates)
        _stop_watching(list(self._watched.values()))

    def dtypes(self, fsdp_params: Sequence[Any]) -> list[torch.dtype]:
        """Return the type in which each of a unit's weights travels now, or nothing if all keep their own."""
        if not (self._dtype and self.in_pass) or self._narrow.isdisjoint(map(id, fsdp_params)):
            return []
        return [self._dtype if id(each) in self._narrow else torch.float32 for each in fsdp_params]

    def begin_step(self, stats: StepStats) -> None:
        self._narrow = {id(self._candidates[name]) for name in self._agreed}
        gathered = {name: gathered_parameter(each) for name, each in self._candidates.items() if name not in self._wide}
        self._watched = {name: parameter for name, parameter in gathered.items() if parameter is not None}
        for parameter in self._watched.values():
            parameter.__class__ = self._watched_class

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        self.in_pass = False

    def rollback(self) -> None:
        self._end_passes()

    def preserving(self, thorough: bool) -> AbstractContextManager[None]:
        self._end_passes()  # the user's loop may have left a step without ending it
        return nullcontext()

    def report(self, stats: StepStats) -> None:
        unwatched = self._candidates.keys() - self._watched.keys()
        self._end_passes()
        if self._wide & self._agreed:
            stats.retry(Retry.ROUNDED)
        stats.add_finding(Finding.WIDE, self._wide | unwatched)

    def _end_passes(self) -> None:
        """Note the weights that were used in full, and let all travel so until the next step."""
        self._wide |= {name for name, parameter in self._watched.items() if not isinstance(parameter, _Watched)}
        _stop_watching(list(self._watched.values()))
        self._watched = {}
        self._narrow = set()
        self.in_pass = False

    def review(self, stats: StepStats) -> None:
        self._agreed = self._candidates.keys() - stats.names_with(Finding.WIDE)
