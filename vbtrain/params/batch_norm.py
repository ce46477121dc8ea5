"""Give BatchNorm the statistics of the whole batch, when each worker runs its share of it in one pass.

In the forward pass each layer sums its inputs' count and moments over the workers. That sum is differentiable, and its
backward pass is again a sum, so every worker gets its part of the gradient of one big batch.
"""

import base64
import copyreg
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from vbtrain.comm.stats import StepStats
from vbtrain.errors import UsageError
from vbtrain.names import unwrapped
from vbtrain.params.lockstep import Lockstep
from vbtrain.params.observer import Observer

SAME_LAYERS = (
    "With `batch_norm: batch`, all workers must call the same BatchNorm layers in the same order, forward and "
    "backward. Where no sample uses a layer, call it on an empty tensor, and add its output's sum to the loss."
)


def batch_norm_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    return {unwrapped(name): module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


class BatchStatistics(Observer):
    """Makes a model's BatchNorm layers sum their statistics over the workers, during a step's pass.

    At any other time, and without a `lockstep`, they are ordinary layers. That goes for `nn.SyncBatchNorm` too.
    """

    def __init__(self, model: nn.Module, lockstep: Lockstep | None) -> None:
        self._model = model
        self.lockstep = lockstep
        self.has_samples = True
        self._in_pass = False
        self._classes: dict[nn.Module, type] = {}  # each layer's own class
        self._take_over_layers()

    def _take_over_layers(self) -> None:
        for name, layer in batch_norm_layers(self._model).items():
            if layer not in self._classes and (self.lockstep or isinstance(layer, nn.SyncBatchNorm)):
                self._classes[layer] = type(layer)
                layer.__class__ = _subclass(type(layer), partial(self._forward, name) if self.lockstep else None)

    def plan(self, has_samples: bool, makes_pass: bool) -> None:
        """Take this worker's part in the next step. A sharded model makes a pass even if it has no samples."""
        self.has_samples = has_samples
        if self.lockstep:
            self.lockstep.is_idle = not makes_pass

    def begin_step(self, stats: StepStats) -> None:
        self._take_over_layers()  # the model may have got new ones
        self._in_pass = True

    def _forward(self, name: str, layer: _BatchNorm, forward: Callable[[], Any]) -> Any:
        """Run a layer's own `forward`, with our function in the place of torch's `batch_norm`."""
        if not self._in_pass:
            return forward()
        before = None if layer.running_mean is None else layer.running_mean.clone()
        with _ReplaceBatchNorm(partial(self._batch_norm, name)) as mode:
            output = forward()
        if not mode.was_called and before is not None and not before.equal(layer.running_mean):  # type: ignore[arg-type]
            raise UsageError(
                f"The layer '{name}' computes its statistics itself, so they cannot be summed over the workers. Have "
                "it call torch.nn.functional.batch_norm, or use `batch_norm: micro`."
            )
        return output

    def _batch_norm(
        self,
        name: str,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """Do what torch's `batch_norm` does in training, to this worker's rows of the whole batch."""
        assert self.lockstep
        own_mean, own_variance = _Moments.apply(inputs)
        own_moments = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean.square()])
        own_count = _values_per_channel(inputs) if self.has_samples else 0
        sums = _SumOverWorkers.apply(own_moments * own_count, self, f"the BatchNorm layer '{name}'")
        count = sums[0, 0].item()
        if count == 1 and not self.lockstep.is_over:
            raise UsageError(f"The whole batch gives '{name}' one value for each channel, and BatchNorm needs two.")
        mean = sums[1] / max(count, 1)
        variance = (sums[2] / max(count, 1) - mean.square()).clamp(min=0)
        if count > 1 and running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean), momentum)
            running_var.data.lerp_((variance.detach() * count / (count - 1)).to(running_var), momentum)

        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        return (inputs * _per_channel(scale, inputs) + _per_channel(shift, inputs)).to(inputs.dtype)

    def sum_over_workers(self, values: Tensor, name: str) -> Tensor:
        """Return the same sum of float64 tensors on all workers, or `values` if the step has been given up."""
        assert self.lockstep
        own = base64.b64encode(values.detach().cpu().numpy().tobytes()).decode() if self.has_samples else None
        messages = self.lockstep.meet(name, own)
        terms = [np.frombuffer(base64.b64decode(message)) for message in messages if message]
        if not terms:
            return values.clone()
        return torch.from_numpy(np.sum(terms, axis=0)).view(values.shape).to(values.device)

    def meet(self, name: str) -> bool:
        """Wait for all workers before another collective within the pass. Return False if one has given up."""
        return not self.lockstep or bool(self.lockstep.meet(name))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Make the layers ordinary ones within a block in which every worker has all rows of the batch."""
        was_in_pass = self._in_pass
        self._in_pass = False
        try:
            yield
        finally:
            self._in_pass = was_in_pass

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        if samples:  # after a trial pass, the real one is still to come
            self._in_pass = False

    def rollback(self) -> None:
        self._in_pass = False

    def report(self, stats: StepStats) -> None:
        self._in_pass = False

    def close(self) -> None:
        """Give the layers their own classes back."""
        while self._classes:
            layer, own_class = self._classes.popitem()
            layer.__class__ = own_class


def zero_gradient(output: Tensor) -> Tensor:
    """Return the gradient for a backward pass whose own loss must not count, and prepare the graph for it.

    Such a pass still runs, since its samples have moved the statistics, and so the other workers' losses. Its own loss
    may be a mean over nothing, so every node's NaN is replaced by zero.
    """

    def without_nan(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else each.nan_to_num(0, math.inf, -math.inf) for each in gradients)

    pending = [output.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(without_nan)
            pending += [earlier for earlier, _ in node.next_functions]
    return torch.zeros_like(output)


class _PlainSyncBatchNorm(nn.SyncBatchNorm):
    """Stands in front of torch's class, whose `forward` would use torch's default process group."""

    forward = _BatchNorm.forward


def _subclass(own_class: type, around_forward: Callable[[Any, Callable[[], Any]], Any] | None) -> type:
    """Return a subclass whose `forward` runs within `around_forward`. Copies of its instances get `own_class`."""
    bases: tuple[type, ...] = (own_class,)
    if issubclass(own_class, nn.SyncBatchNorm):
        bases = (_PlainSyncBatchNorm,) if own_class is nn.SyncBatchNorm else (own_class, _PlainSyncBatchNorm)

    def reduce(layer: nn.Module, _: int) -> tuple[Any, ...]:
        return copyreg._reconstructor, (own_class, object, None), layer.__getstate__()  # type: ignore[attr-defined]

    subclass: Any = type(own_class.__name__, bases, {"__reduce_ex__": reduce})
    if around_forward:
        own_forward = subclass.forward

        @torch.compiler.disable(reason="`batch_norm: batch` waits for the other workers here. Drop `fullgraph`.")
        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return around_forward(layer, partial(own_forward, layer, *args, **kwargs))

        subclass.forward = forward
    return subclass


class _ReplaceBatchNorm(TorchFunctionMode):
    """Replaces the calls of `batch_norm` that take statistics. It also reaches a subclass's own `forward`."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement = replacement
        self.was_called = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs)
        self.was_called = True
        return self._replacement(*args, **{key: value for key, value in kwargs.items() if key != "training"})


class _Moments(torch.autograd.Function):
    """Computes each channel's mean and variance, as float64. Of 16-bit inputs it keeps no wider copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if inputs.numel():
            dims = [0, *range(2, inputs.dim())]
            variance, mean = torch.var_mean(inputs.to(_wide_dtype(inputs)), dims, correction=0)
        else:
            variance, mean = inputs.new_zeros(2, inputs.shape[1])
        mean = mean.to(torch.float64, copy=True)
        context.save_for_backward(inputs, mean)
        return mean, variance.to(torch.float64, copy=True)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        inputs, mean = context.saved_tensors
        count = max(_values_per_channel(inputs), 1)
        at_mean, at_variance = (_per_channel(gradient / count, inputs) for gradient in gradients)
        return torch.addcmul(at_mean, inputs - _per_channel(mean, inputs), 2 * at_variance).to(inputs.dtype)


class _SumOverWorkers(torch.autograd.Function):
    """Sums a tensor over the workers. Each worker's term moves all their losses, so the gradients are summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor, statistics: BatchStatistics, name: str) -> Tensor:
        context.statistics = statistics
        context.label = name
        return statistics.sum_over_workers(values, name)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _SumOverWorkers.apply(gradients[0], context.statistics, f"the gradient of {context.label}"), None, None


def _values_per_channel(inputs: Tensor) -> int:
    return len(inputs) * inputs.shape[2:].numel()


def _wide_dtype(inputs: Tensor) -> torch.dtype:
    return torch.promote_types(inputs.dtype, torch.float32)


def _per_channel(values: Tensor, inputs: Tensor) -> Tensor:
    """Return one value for each channel in the shape that broadcasts against `inputs`."""
    return values.to(_wide_dtype(inputs)).view(-1, *[1] * (inputs.dim() - 2))
