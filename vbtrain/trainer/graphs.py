"""A micro-batch's forward and backward pass as CUDA graphs, one pair for each shape.

A graph launches the kernels that it recorded, on the same memory, and runs no Python. To the engine a replay looks like
any other loss with a gradient, so rules, clipping and exact sums know nothing of it.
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

from vbtrain.devices.base import Device
from vbtrain.engine.engine import Engine
from vbtrain.errors import OWN_NEWS
from vbtrain.names import listed
from vbtrain.nested import map_tensors, signature, tensors_in
from vbtrain.tasks.losses import Loss, unpack

log = logging.getLogger(__name__)

MOST_SHAPES = 64
_EAGER_FIRST = 2  # passes of a shape, so that none is captured for a single use
_CHECK_EVERY = 1024  # replays, and before that at each power of two
_MOST_CHANGES = 8
_REPLACES = "every pass replaces a buffer or switches a module, where a graph needs them to stay."
_TOLERANCE = 0.01  # of a norm, where kernels may add in any order


class _Unfit(Exception):
    """Why this loss cannot be replayed."""


class _Graph:
    def __init__(self, run: Callable[[Any], Any], batch: Any, gradients: dict[Tensor, Tensor], device: Device) -> None:
        """All graphs leave their result in the same `gradients`, and so need no memory of their own."""
        batch = map_tensors(batch, Tensor.clone)
        self._inputs, self.replays = tensors_in(batch), 0
        device.warm_up(lambda: _gradients_of(unpack(run(batch))[0], list(gradients)))
        torch.clear_autocast_cache()  # the graph must cast the weights itself
        (total, *rest), self._forward = device.capture(lambda: unpack(run(batch)))
        torch.clear_autocast_cache()
        self._weight = torch.ones_like(total)

        def backward() -> dict[Tensor, Tensor]:
            found = _gradients_of(total, list(gradients), self._weight)
            torch._foreach_copy_([gradients[each] for each in found], list(found.values()))
            return {each: gradients[each] for each in found}

        self._gradients, self._backward = device.capture(backward)
        self._total, self._rest = total.detach(), map_tensors(rest, Tensor.detach)

    def __call__(self, batch: Any) -> Any:
        torch._foreach_copy_(self._inputs, tensors_in(batch))
        self._forward()
        # The next replay of any graph writes over these.
        total = _Replayed.apply(self, self._total, *self._gradients)
        return total, *map_tensors(self._rest, Tensor.clone)

    def backward(self, weight: Tensor) -> list[Tensor]:
        self._weight.copy_(weight)
        self._backward()
        return [gradient.detach() for gradient in self._gradients.values()]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: _Graph, total: Tensor, *_: Tensor) -> Tensor:
        context.graph = graph
        return total.clone()

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> Any:
        return None, None, *context.graph.backward(*weights)


class GraphedLoss:
    """Replays are checked against the eager pass, often at first. Any doubt ends the use of graphs, with the reason."""

    def __init__(self, loss: Loss, engine: Engine) -> None:
        self._loss, self._engine, self._device = loss, engine, engine.state.device
        self._first_step, self._given_up = engine.step, False
        self._state: object = None
        self._changes = 0  # of that state, in passes in a row
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._gradients: dict[Tensor, Tensor] = {}

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        try:
            graph = None if self._given_up else self._checked_graph(model, batch)
        except (_Unfit, RuntimeError) as error:
            self._given_up, graph = True, None
            log.warning(f"Training goes on without CUDA graphs: {str(error).strip().splitlines()[0]}", extra=OWN_NEWS)
            self._forget()
        return graph(batch) if graph else self._loss(model, batch)

    def _forget(self) -> None:
        self._graphs, self._seen, self._gradients = {}, Counter(), {}
        self._device.free_graphs()

    def _checked_graph(self, model: nn.Module, batch: Any) -> _Graph | None:
        if self._engine.state.strategy.history().get("start") is not None:
            raise _Unfit("DiLoCo's replicas take turns in the model.")
        if names := self._engine.state.params.copied():  # at first all are, to find those that are written to
            if self._engine.step > self._first_step + 2:
                raise _Unfit(f"the forward pass writes to the parameter {listed(names)}.")
            return None
        state = _state_of(model)
        self._state, self._changes = state, 0 if state == self._state else self._changes + 1
        if self._changes > _MOST_CHANGES:
            raise _Unfit(_REPLACES)
        if self._changes:  # a layer was frozen, say
            self._forget()
        if not (graph := self._graphs.get(shape := signature(batch))):
            if len(self._graphs) == MOST_SHAPES or len(self._seen) > 100 * MOST_SHAPES:
                self._engine.warn("Too many shapes of micro-batches for a graph each. Try `batch.shapes: few`.")
                return None
            self._seen[shape] += 1
            if self._seen[shape] <= _EAGER_FIRST:
                return None
            graph = self._graphs[shape] = self._capture(model, batch)
        graph.replays += 1
        if graph.replays.bit_count() == 1 or graph.replays % _CHECK_EVERY == 0:
            self._compare(graph, model, batch)
        return graph

    def _capture(self, model: nn.Module, batch: Any) -> _Graph:
        parameters = [each for each in model.parameters() if each.requires_grad]
        if any(each._backward_hooks for each in parameters):
            raise _Unfit("a parameter has a hook on its gradient.")
        self._gradients = self._gradients or {each: torch.empty_like(each) for each in parameters}
        with self._without_trace(model):
            before = self._host_generators()
            self._loss(model, map_tensors(batch, Tensor.clone))
            if self._host_generators() != before:
                raise _Unfit("the pass draws random numbers on the host, which a graph would repeat.")
            if _state_of(model) != self._state:
                raise _Unfit(_REPLACES)
            return _Graph(partial(self._loss, model), batch, self._gradients, self._device)

    def _host_generators(self) -> object:
        of_torch = self._device.generator is not torch.default_generator and torch.get_rng_state().tolist()
        of_numpy: Any = np.random.get_state()
        return random.getstate(), of_numpy[1].tobytes(), of_numpy[2], of_torch

    def _compare(self, graph: _Graph, model: nn.Module, batch: Any) -> None:
        eager, replayed = (self._observe(run, model, batch) for run in (partial(self._loss, model), graph))
        tolerance = 0 if self._engine.options.exact else _TOLERANCE
        for part in eager:
            if not _close(eager[part], replayed[part], tolerance):
                unchecked = min(graph.replays // 2, _CHECK_EVERY) - 1
                since = f" Up to {unchecked} earlier replays of this shape may have too." if unchecked > 0 else ""
                raise _Unfit(
                    f"in step {self._engine.step + 1} a replay differed from the eager pass in {part}. The pass may "
                    f"depend on a Python value that changes.{since}"
                )

    def _observe(self, run: Callable[[Any], Any], model: nn.Module, batch: Any) -> dict[str, list[Tensor]]:
        with self._without_trace(model):
            total, count, metrics = unpack(run(map_tensors(batch, Tensor.clone)))
            numbers = [
                total,
                count,
                *(n for each in metrics.values() for n in (each if type(each) is tuple else [each])),
            ]
            return {
                "the loss or a metric": [torch.as_tensor(each).detach().to(total.device) for each in numbers],
                "the gradient": [each.clone() for each in _gradients_of(total, list(self._gradients)).values()],
                "a buffer": [each.clone() for each in model.buffers()],
            }

    @contextmanager
    def _without_trace(self, model: nn.Module) -> Iterator[None]:
        """The block leaves the buffers and the random generators as they were."""
        buffers = [
            (module, key, each, each.clone())
            for module in model.modules()
            for key, each in module.named_buffers(recurse=False)
        ]
        generators = {each: each.get_state() for each in (self._device.generator, torch.default_generator)}
        of_python, of_numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            random.setstate(of_python)
            np.random.set_state(of_numpy)
            for generator, state in generators.items():
                generator.set_state(state)
            for module, key, buffer, values in buffers:
                setattr(module, key, buffer)
                buffer.data.copy_(values)


def _gradients_of(total: Tensor, parameters: Sequence[Tensor], weight: Tensor | None = None) -> dict[Tensor, Tensor]:
    with torch.autocast(total.device.type, enabled=False):
        found = torch.autograd.grad(total, parameters, weight, allow_unused=True)
    return {each: gradient for each, gradient in zip(parameters, found, strict=True) if gradient is not None}


def _state_of(model: nn.Module) -> object:
    """All that a graph has taken for granted."""
    modules = list(model.modules())
    tables = [table for module in modules for table in (module._parameters, module._buffers)]
    tensors = [each for table in tables for each in table.values() if each is not None]
    return [module.training for module in modules], [(each.data_ptr(), each.requires_grad) for each in tensors]


def _close(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> bool:
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    pairs = (
        (a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)) for a, b in zip(ours, theirs, strict=True)
    )
    squares = [torch.stack([(a - b).square().sum(), a.square().sum()]) for a, b in pairs]
    error, size = torch.stack(squares).sum(0).tolist() if squares else (0, 0)
    return error <= tolerance**2 * size
