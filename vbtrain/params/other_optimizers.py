"""Stop an optimizer that the engine was not given from stepping on the engine's gradients, which are not yet means.

On one worker such an optimizer may still train on backward passes of its own, as a GAN's discriminator does.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from vbtrain.errors import UsageError
from vbtrain.params.watch import ParameterWatch, describe_outside_update


class OtherOptimizers:
    """Remembers the gradients that the engine leaves in untrained parameters, and checks every optimizer's step."""

    def __init__(self, watch: ParameterWatch) -> None:
        self._watch = watch
        self._hook: Any = None
        self._sums: dict[int, tuple[str, object]] = {}  # by a parameter's `id`: its name, and the state of its `.grad`

    def backward(self) -> AbstractContextManager[None]:
        """Return a context manager that records the gradients which the backward pass in its block writes."""
        parameters = {name: parameter for name, parameter in self._watch.untrained.items() if parameter.requires_grad}
        return self._recording(parameters) if parameters else nullcontext()

    @contextmanager
    def _recording(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        before = {name: _gradient_state(parameter) for name, parameter in parameters.items()}
        yield
        for name, parameter in parameters.items():
            if _gradient_state(parameter) != before[name]:
                self._sums[id(parameter)] = (name, _gradient_state(parameter))
        if self._sums and not (self._hook or self._watch.is_strict):  # a strict watch stops all workers together
            self._hook = register_optimizer_step_pre_hook(self._check_step)

    def _check_step(self, optimizer: Any, *_: object) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"] if id(each) in self._sums]
        recorded = [(*self._sums[id(parameter)], _gradient_state(parameter)) for parameter in parameters]
        if names := [name for name, then, now in recorded if then == now and name in self._watch.untrained]:
            raise UsageError(describe_outside_update(names))

    def close(self) -> None:
        if self._hook:
            self._hook.remove()


def _gradient_state(parameter: Tensor) -> object:
    """Return a value that changes when `.grad` is replaced or edited."""
    gradient = parameter.grad
    if gradient is None:
        return None
    return vars(gradient).setdefault("_vbtrain_identity", object()), gradient._version
