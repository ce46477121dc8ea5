"""Capture a micro-batch's forward and backward pass as CUDA graphs, one pair for each batch shape.

A graph launches the kernels that it recorded, on the same memory, and runs no Python. To the engine a replay looks like
any other loss with a gradient, so scaling rules, clipping and exact sums need no special case for it.
"""

import logging
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vbtrain.devices.cuda_graphs import CudaGraphs
from vbtrain.engine.engine import Engine
from vbtrain.engine.losses import unpack
from vbtrain.engine.whole_batch import WholeBatch
from vbtrain.errors import FROM_ANY_RANK
from vbtrain.names import listed
from vbtrain.nested import map_tensors, signature, tensors_in
from vbtrain.params.layout import as_real
from vbtrain.strategies.diloco.strategy import Diloco
from vbtrain.tasks.losses import Loss

log = logging.getLogger(__name__)

MOST_SHAPES = 64
_EAGER_PASSES = 2  # the first passes of a shape are eager, so that no graph is captured for a single use
_CHECK_EVERY = 1024  # a replay is checked if its number is a multiple of this, or a power of two
_MOST_CHANGES = 8  # graphs are disabled if the model's state changes in more passes in a row than this
_UNSTABLE_STATE_MESSAGE = "every pass replaces a buffer or switches a module, where a graph needs them to stay."
_TOLERANCE = 0.01  # relative to the norm; outside exact mode, kernels may add in any order


class _CannotReplay(Exception):
    """The loss cannot be replayed from a graph. The message says why."""


class _Graph:
    """This holds the captured forward and backward pass for one batch shape."""

    def __init__(
        self, run: Callable[[Any], Any], batch: Any, gradients: dict[Tensor, Tensor], capturer: CudaGraphs
    ) -> None:
        """Capture `run(batch)`. All graphs write to the same `gradients` buffers, and so need none of their own."""
        batch = map_tensors(batch, Tensor.clone)
        self._inputs = tensors_in(batch)
        self.replays = 0
        capturer.warm_up(lambda: _gradients_of(unpack(run(batch))[0], list(gradients)))
        torch.clear_autocast_cache()  # the graph must cast the weights itself
        (total, *rest), self._forward = capturer.capture(lambda: unpack(run(batch)))
        torch.clear_autocast_cache()
        self._grad_output = torch.ones_like(total)

        def backward() -> dict[Tensor, Tensor]:
            computed = _gradients_of(total, list(gradients), self._grad_output)
            torch._foreach_copy_([gradients[parameter] for parameter in computed], list(computed.values()))
            return {parameter: gradients[parameter] for parameter in computed}

        self._gradients, self._backward = capturer.capture(backward)
        self._loss_sum = total.detach()
        self._other_outputs = map_tensors(rest, Tensor.detach)

    def __call__(self, batch: Any) -> Any:
        """Replay the forward pass on `batch`, and return the loss's sum, count and metrics."""
        torch._foreach_copy_(self._inputs, tensors_in(batch))
        self._forward()
        # The outputs are copied, since the next replay of any graph overwrites them.
        total = _Replayed.apply(self, self._loss_sum, *self._gradients)
        return total, *map_tensors(self._other_outputs, Tensor.clone)

    def backward(self, grad_output: Tensor) -> list[Tensor]:
        """Replay the backward pass, and return the gradients in their shared buffers."""
        self._grad_output.copy_(grad_output)
        self._backward()
        return [gradient.detach() for gradient in self._gradients.values()]


class _Replayed(torch.autograd.Function):
    """This autograd node connects a replayed loss to the parameters. Its backward pass replays the graph's."""

    @staticmethod
    def forward(context: Any, graph: _Graph, total: Tensor, *_: Tensor) -> Tensor:
        context.graph = graph
        return total.clone()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        return None, None, *context.graph.backward(*grad_outputs)


class GraphedLoss:
    """This loss function replays CUDA graphs where it can.

    Replays are checked against the eager pass, often at first. A mismatch or an error disables graphs for the rest of
    the run, with a warning that gives the reason.
    """

    def __init__(self, loss: Loss, engine: Engine, capturer: CudaGraphs) -> None:
        self._capturer = capturer
        self._loss = loss
        self._engine = engine
        self._device = engine.state.device
        self._first_step = engine.step
        self._disabled = False
        self._state: object = None  # the last result of `_captured_state`
        self._changes = 0  # the number of passes in a row in which that state changed
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._gradients: dict[Tensor, Tensor] = {}

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        try:
            graph = None if self._disabled else self._checked_graph(model, batch)
        except (_CannotReplay, RuntimeError) as error:
            self._disabled = True
            graph = None
            log.warning(
                f"Training goes on without CUDA graphs: {str(error).strip().splitlines()[0]}", extra=FROM_ANY_RANK
            )
            self._discard_graphs()
        return graph(batch) if graph else self._loss(model, batch)

    def _discard_graphs(self) -> None:
        self._graphs = {}
        self._seen = Counter()
        self._gradients = {}
        self._capturer.free()

    def _checked_graph(self, model: nn.Module, batch: Any) -> _Graph | None:
        """Return the graph for this batch, after capturing or checking it if due. Return None for an eager pass."""
        strategy = self._engine.state.strategy
        if isinstance(strategy, Diloco) and strategy.history["start"] is not None:
            raise _CannotReplay("DiLoCo's replicas take turns in the model.")
        # In the first steps all parameters are copied, to find those that the forward pass writes to.
        if names := self._engine.state.weights.cloned:
            if self._engine.step > self._first_step + 2:
                raise _CannotReplay(f"the forward pass writes to the parameter {listed(names)}.")
            return None
        state = _captured_state(model)
        self._changes = 0 if state == self._state else self._changes + 1
        self._state = state
        if self._changes > _MOST_CHANGES:
            raise _CannotReplay(_UNSTABLE_STATE_MESSAGE)
        if self._changes:  # for example, a layer was frozen
            self._discard_graphs()
        shape = signature(batch)
        graph = self._graphs.get(shape)
        if not graph:
            if len(self._graphs) == MOST_SHAPES or len(self._seen) > 100 * MOST_SHAPES:
                self._engine.warn("Too many shapes of micro-batches for a graph each. Try `batch.shapes: few`.")
                return None
            self._seen[shape] += 1
            if self._seen[shape] <= _EAGER_PASSES:
                return None
            graph = self._graphs[shape] = self._capture(model, batch)
        graph.replays += 1
        if graph.replays.bit_count() == 1 or graph.replays % _CHECK_EVERY == 0:
            self._compare(graph, model, batch)
        return graph

    def _capture(self, model: nn.Module, batch: Any) -> _Graph:
        """Capture a graph, after an eager pass has shown that the loss does nothing that a graph would miss."""
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if any(parameter._backward_hooks for parameter in parameters):
            raise _CannotReplay("a parameter has a hook on its gradient.")
        self._gradients = self._gradients or {parameter: torch.empty_like(parameter) for parameter in parameters}
        with self._preserving_state(model):
            before = self._host_rng_state()
            if isinstance(self._loss(model, map_tensors(batch, Tensor.clone)), WholeBatch):
                raise _CannotReplay("the loss returns `whole_batch`, whose passes are not captured.")
            if self._host_rng_state() != before:
                raise _CannotReplay("the pass draws random numbers on the host, which a graph would repeat.")
            if _captured_state(model) != self._state:
                raise _CannotReplay(_UNSTABLE_STATE_MESSAGE)
            return _Graph(partial(self._loss, model), batch, self._gradients, self._capturer)

    def _host_rng_state(self) -> object:
        """Return the state of the random generators that a graph does not advance, in a comparable form."""
        torch_state = self._device.generator is not torch.default_generator and torch.get_rng_state().tolist()
        numpy_state: Any = np.random.get_state()
        return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch_state

    def _compare(self, graph: _Graph, model: nn.Module, batch: Any) -> None:
        """Raise _CannotReplay if a replay gives other results than the eager pass."""
        eager, replayed = (self._observe(run, model, batch) for run in (partial(self._loss, model), graph))
        tolerance = 0 if self._engine.options.exact else _TOLERANCE
        for part in eager:
            if not _all_close(eager[part], replayed[part], tolerance):
                unchecked = min(graph.replays // 2, _CHECK_EVERY) - 1
                since = f" Up to {unchecked} earlier replays of this shape may have too." if unchecked > 0 else ""
                raise _CannotReplay(
                    f"in step {self._engine.step + 1} a replay differed from the eager pass in {part}. The pass may "
                    f"depend on a Python value that changes.{since}"
                )

    def _observe(self, run: Callable[[Any], Any], model: nn.Module, batch: Any) -> dict[str, list[Tensor]]:
        """Run one pass without side effects, and return its loss, metrics, gradients and buffers."""
        with self._preserving_state(model):
            total, count, metrics = unpack(run(map_tensors(batch, Tensor.clone)))
            numbers = [total, count]
            for metric in metrics.values():
                numbers.extend(metric if type(metric) is tuple else [metric])
            return {
                "the loss or a metric": [torch.as_tensor(value).detach().to(total.device) for value in numbers],
                "the gradient": [value.clone() for value in _gradients_of(total, list(self._gradients)).values()],
                "a buffer": [value.clone() for value in model.buffers()],
            }

    @contextmanager
    def _preserving_state(self, model: nn.Module) -> Iterator[None]:
        """Restore the model's buffers and the random generators after the block."""
        buffers = [
            (module, key, buffer, buffer.clone())
            for module in model.modules()
            for key, buffer in module.named_buffers(recurse=False)
        ]
        generators = {rng: rng.get_state() for rng in (self._device.generator, torch.default_generator)}
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in generators.items():
                generator.set_state(state)
            for module, key, buffer, values in buffers:
                setattr(module, key, buffer)
                buffer.data.copy_(values)


def _gradients_of(
    total: Tensor, parameters: Sequence[Tensor], grad_output: Tensor | None = None
) -> dict[Tensor, Tensor]:
    """Return the gradient of `total` for each parameter that it depends on."""
    with torch.autocast(total.device.type, enabled=False):
        gradients = torch.autograd.grad(total, parameters, grad_output, allow_unused=True)
    return {parameter: grad for parameter, grad in zip(parameters, gradients, strict=True) if grad is not None}


def _captured_state(model: nn.Module) -> object:
    """Return the state whose change invalidates a captured graph.

    That is each module's training mode, and the address and `requires_grad` of each parameter and buffer.
    """
    modules = list(model.modules())
    tables = [table for module in modules for table in (module._parameters, module._buffers)]
    tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
    return [module.training for module in modules], [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]


def _all_close(expected: list[Tensor], actual: list[Tensor], tolerance: float) -> bool:
    """Return whether the norm of the difference is at most `tolerance` times that of `expected`.

    The norms are taken over all tensors together. Values that are not finite count as zero.
    """
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return False
    pairs = (
        (as_real(a).double().nan_to_num(0, 0, 0), as_real(b).double().nan_to_num(0, 0, 0))
        for a, b in zip(expected, actual, strict=True)
    )
    squares = [torch.stack([(a - b).square().sum(), a.square().sum()]) for a, b in pairs]
    squared_error, squared_norm = torch.stack(squares).sum(0).tolist() if squares else (0, 0)
    return squared_error <= tolerance**2 * squared_norm
