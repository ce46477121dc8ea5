"""Calls the user's loss before training, in ways that leave the model and the random generators as they were."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from vbtrain.comm.stats import StepStats
from vbtrain.data.batches import Batches, Collate
from vbtrain.data.generators import GLOBAL_GENERATORS, Generator, get_states, owned_generators, set_states
from vbtrain.data.sources import describe_dataset
from vbtrain.devices.base import Device, is_out_of_memory
from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.engine import Engine
from vbtrain.engine.losses import unpack
from vbtrain.errors import Abandoned, InputError
from vbtrain.options.engine import EngineOptions
from vbtrain.params.lockstep import Lockstep
from vbtrain.params.watch import SMALL_BYTES
from vbtrain.schedule.order import Positions
from vbtrain.tasks.losses import Loss

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer


@dataclass
class Trials:
    """A model with its loss and some training samples, on which passes are tried."""

    model: nn.Module
    loss: Loss
    examples: Any  # the training set or the first items of a stream, or None if there are no samples to try
    collate: Collate | None
    options: EngineOptions
    device: Device
    undo_changes: Callable[[], AbstractContextManager[Any]] = nullcontext  # the engine's, once it holds the weights
    sharded: bool = False  # every pass is a collective, so all workers must make the same ones

    def batches(self, dataset: Any) -> Batches:
        return Batches(dataset, self.options.seed, False, self.collate)

    def first_batch(self, samples: int) -> Any:
        """Return a batch of the first training samples, on the host."""
        return self.batches(self.examples)[range(samples)]

    def call_loss(self, dataset: Any, positions: Positions) -> Any:
        """Return the loss's result on these samples. Call this within `isolated`."""
        batch = self.device.move(self.batches(dataset)[positions])
        self.device.seed(self.options.seed)
        return self.loss(self.model, batch)

    def autocast(self) -> AbstractContextManager[Any]:
        return self.device.autocast(low_precision_dtype(self.options.precision))

    @contextmanager
    def isolated(self, training: Collection[nn.Module] = ()) -> Iterator[None]:
        """Run the block without gradients or compilation, and then undo its changes.

        The modules that are not in `training` are in evaluation mode. Only their flags are set, since a module may
        override `train()` to change its weights.
        """
        with (
            self.undo_changes(),
            self.keeping_random_state(),
            _keeping_modules(self.model),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            for module in self.model.modules():
                module.training = module in training
            yield

    @cached_property
    def generators(self) -> list[Generator]:
        """All random generators that a pass may use: the global ones, and those of the model and the loss."""
        return [*GLOBAL_GENERATORS, self.device.generator, *owned_generators((self.loss, self.model))]

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """Undo what the block draws from the random generators."""
        states = get_states(self.generators)
        try:
            yield
        finally:
            set_states(self.generators, states)

    def try_loss(self, batch: Any) -> None:
        """Call the loss as an evaluation would, and raise only if that ends in a refusal."""
        try:
            with self.isolated(), self.autocast():
                self.loss(self.model, self.device.move(batch))
        except InputError:
            raise
        except Exception:  # the loss may need gradients or training mode, and a real error recurs in the first step
            return

    def forward_and_backward(self, samples: int = 2, then: Callable[[], None] = lambda: None) -> None:
        """Make a training pass on the first samples, and call `then` while the model has its gradients.

        In exact mode, an operation without a deterministic kernel is refused by name.
        """
        try:
            self._forward_and_backward(samples, then)
        except RuntimeError as error:
            if not torch.are_deterministic_algorithms_enabled() or is_out_of_memory(error):
                raise
            torch.use_deterministic_algorithms(False)  # torch has no exception type for it, so try without
            try:
                self._forward_and_backward(samples, then)
            finally:
                torch.use_deterministic_algorithms(True)
            raise InputError(
                f"`exact` needs deterministic kernels, and on this device {str(error).split(', but you set')[0]}. "
                "Replace that operation (docs/exact.md lists the usual ones), train on the CPU, or turn `exact` off."
            ) from None

    def _forward_and_backward(self, samples: int, then: Callable[[], None]) -> None:
        with self.keeping_random_state(), _keeping_modules(self.model), _keeping_small_weights(self.model):
            batch = self.device.move(self.first_batch(samples))
            self.device.seed(self.options.seed)
            try:
                with self.autocast():
                    total, _, _ = unpack(self.loss(self.model, batch))
                if total.requires_grad:
                    total.backward()
                    then()
            finally:
                self.model.zero_grad()


class CopiedItems(list[object]):
    """Hands out copies of its items, since a collate function may change those that it gets."""

    def __getitem__(self, index: int) -> object:  # type: ignore[override]
        return copy.deepcopy(super().__getitem__(index))


def trials_of(trainer: "Trainer") -> Trials:
    """Return the trials of a Trainer's model and loss."""
    engine = trainer.engine
    is_indexed = describe_dataset(trainer.train, "carry", given=engine.progress.config.is_given).size
    return Trials(
        engine.model,
        trainer.loss,
        trainer.train if is_indexed else trainer.stream_examples,
        trainer.options.collate,
        engine.options,
        engine.state.device,
        undo_changes=partial(_between_steps, engine),
        sharded=engine.state.weights.shards_model,
    )


@contextmanager
def _between_steps(engine: Engine) -> Iterator[None]:
    """Undo the block's changes to an engine's model. If it is sharded, an error on one worker is raised on all."""
    state = engine.state
    with state.replica.preserving(thorough=True):
        if not state.weights.shards_model:
            yield
            return
        lockstep = next(observer for observer in state.weights.observers if isinstance(observer, Lockstep))
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            if has_failed:
                lockstep.rollback()
            lockstep.end_backward(StepStats())
            any_failed = any(state.group.gather(has_failed))
        if any_failed:
            raise Abandoned("Another worker could not finish a trial pass.")


@contextmanager
def _keeping_modules(model: nn.Module) -> Iterator[None]:
    """Give the block copies of the buffers, and then restore the modules' attributes, such as flags, caches and hooks.

    Lazy modules keep what their first pass fills in, and a buffer that the block registers stays.
    """
    modules = list(model.modules())
    tables = [(module._buffers, dict(module._buffers)) for module in modules]  # noqa: SLF001
    attributes = [vars(module) for module in modules if not _is_lazy(module)]
    nested = [value for each in attributes for key, value in each.items() if _is_restored_in_place(key, value)]
    containers = [(container, container.copy()) for container in attributes + nested]
    copies = {id(buffer): buffer.clone() for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)}
    for table, buffers in tables:
        table.update({key: copies.get(id(buffer), buffer) for key, buffer in buffers.items()})
    try:
        yield
    finally:
        for table, buffers in tables:
            table.update(buffers)
        for container, content in containers:
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)


def _is_restored_in_place(key: str, value: Any) -> bool:
    return type(value) in (list, dict, OrderedDict) and key not in ("_buffers", "_parameters")


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


@contextmanager
def _keeping_small_weights(model: nn.Module) -> Iterator[None]:
    """Give the block copies of the parameters, if they are small enough to be held twice."""
    weights = [(parameter, parameter.data) for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    if sum(data.nbytes for _, data in weights) <= SMALL_BYTES:
        for parameter, data in weights:
            parameter.data = data.clone()
    try:
        yield
    finally:
        for parameter, data in weights:
            parameter.data = data
