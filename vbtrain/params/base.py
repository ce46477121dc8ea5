"""The parameters seam: what a step asks of whatever holds the weights and the gradient sums."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Number
from vbtrain.params.layout import Slot


@dataclass(frozen=True)
class Treatment:
    """The names of the parameters that are treated specially."""

    keep_fp32: set[str]
    no_overlap: set[str]
    whole: set[str]  # their optimizer cannot work on a slice


@dataclass
class ParamShard:
    """The part of one parameter that this worker updates: all of it in its own shape, or a flat slice."""

    index: int
    slot: Slot
    start: int | None  # within the parameter; None for all of it
    weights: Tensor  # what the model computes with
    master: Tensor  # what the optimizer updates: the same, unless `parameter_dtype` rounds the weights
    gradient: Tensor
    low_precision: bool

    def cut(self, whole: Tensor) -> Tensor:
        """This shard of a tensor that has the parameter's shape."""
        return whole if self.start is None else self.slot.flatten(whole)[self.start : self.start + len(self.master)]

    def updated_master(self, weights: Tensor, parameter_dtype: torch.dtype | None) -> Tensor:
        """The master weights, except where `weights` are no longer their rounded values."""
        return torch.where(weights == self.master.to(parameter_dtype), self.master, weights)

    def for_saving(self, tensor: Tensor) -> Tensor | TensorSlice:
        """A tensor like `master`, with its place in the whole parameter."""
        return tensor if self.start is None else TensorSlice(tensor, self.slot.shape, self.slot.order, self.start)


class Parameters(ABC):
    """The methods stand in the order in which a step calls them."""

    trained: dict[str, Tensor]  # by name; bit i of a mask of parameters stands for the i-th
    local_shards: list[ParamShard]  # what this worker's optimizer updates
    shard: int  # workers with the same number update the same elements
    shards: int
    lockstep = False  # every pass is a collective, so all workers must run equally many

    @abstractmethod
    def lay_out(self, trained: dict[str, Tensor], treatment: Treatment, unshare: bool = False) -> None:
        """Take these parameters in, on all workers: at the start, and again when more are to be trained."""

    @abstractmethod
    def measure_noise(self, measure: bool) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Refuse a model whose parameters have been replaced or cast."""

    def rounds(self, own: int) -> int:
        """How many passes this worker must run for its `own` micro-batches. The rest are fillers."""
        return own

    @abstractmethod
    def begin_step(self, micro_batches: int) -> None:
        """Follow what other code has done to the parameters. `micro_batches` is their number over all workers."""

    @property
    @abstractmethod
    def outdated(self) -> bool:
        """Whether this try cannot commit, as a new layout is needed first."""

    @abstractmethod
    def forward_pass(self) -> AbstractContextManager[Any]:
        """Within the block, the model may read its weights."""

    @abstractmethod
    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        """Add a micro-batch's gradient to the sums. Returns its squared norm, where noise is measured."""

    def skip_backward(self, output: Tensor, gradient: Tensor | None) -> None:
        """In place of `backward`, for a micro-batch that counts nothing."""

    @abstractmethod
    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        """Note what it has changed in the model, and take that back. `key` is its place; a filler has no `samples`."""

    @abstractmethod
    def abandon(self) -> None:
        """Undo what a micro-batch that failed has left in the model."""

    @abstractmethod
    def end_backward(self, stats: StepStats) -> None:
        """This worker has added its last micro-batch. Note in `stats` what the others must know of its sums."""

    def after_reading(self, stats: StepStats) -> None:
        """The step's numbers have come to the host, and with them whatever `end_backward` has asked for."""

    @abstractmethod
    def reduce(self, stats: StepStats) -> None:
        """Sum over the workers, given everyone's statistics."""

    @abstractmethod
    def accept(self, stats: StepStats) -> bool:
        """Whether the sums are whole, given everyone's statistics. If not, the next try at the step will be."""

    @abstractmethod
    def average(self, stats: StepStats, factor: float, everywhere: bool) -> bool:
        """Multiply the sums into the mean gradient, for this shard or for all. False if it is not finite."""

    @abstractmethod
    def square_norm(self) -> float:
        """Of the whole mean gradient."""

    @abstractmethod
    def expose_gradients(self, used: int) -> None:
        """Put the mean gradient in each `.grad`."""

    @abstractmethod
    def take_back_gradients(self) -> int:
        """The user may have edited, replaced or dropped some. Returns the mask of those that are left."""

    @abstractmethod
    def begin_update(self, factor: float) -> None:
        """Multiply the gradient by `factor`, and make the edits that the forward passes made to parameters."""

    @abstractmethod
    def end_update(self, used: int, stats: StepStats) -> None:
        """The optimizer has stepped: pass the master weights on to the model, and move its buffers."""

    @abstractmethod
    def digest(self) -> int:
        """In exact mode, on all workers: of this step's sums and of the weights after it, the same in any layout."""

    def all_gather(self) -> None:
        """Fetch the weights that other shards have updated. They may arrive in the background, until `wait`."""

    def wait(self) -> None:
        """For the weights that are on their way."""

    def hand_over(self) -> None:
        """Wait for the weights. Other code may read and write them until the next step."""

    @abstractmethod
    def without_trace(self, thorough: bool) -> AbstractContextManager[None]:
        """Between steps: take back what the block does to the model. If not `thorough`, only its known edits."""

    def copied(self) -> list[str]:
        """The parameters that each micro-batch gets a copy of, as its forward pass may write to them."""
        return []

    @abstractmethod
    def float_buffers(self) -> Sequence[Tensor]: ...
    @abstractmethod
    def resized_buffers(self) -> list[str]: ...
    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...
    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None:
        """Let go of the model."""

    # The model's own tensors may be sharded too. The defaults are for those that every worker has whole.

    def local(self, tensor: Tensor) -> Tensor:
        """What this worker holds of one of the model's tensors."""
        return tensor

    def cut(self, like: Tensor, whole: Tensor) -> Tensor:
        """The same part of a whole tensor, which has the shape of the model's tensor `like`."""
        return whole

    def for_saving(self, like: Tensor, local: Tensor) -> Tensor | TensorSlice:
        return local

    def whole(self, tensor: Tensor) -> Tensor:
        """All workers call this, and the first gets all of the tensor."""
        return tensor

    def sum_over_shards(self, values: Sequence[Any]) -> list[Any]:
        """On all workers, of numbers that each has made from its `local` tensors."""
        return list(values)

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        """Between steps, on all workers: within the block, the model's `tensors` have these local values."""
        originals = [tensor.data for tensor in tensors]  # which workers may share
        try:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.data = torch.empty_like(tensor).copy_(value)
            yield
        finally:
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.data = original

    # Only where each worker holds the whole model: for replicas that are averaged, a swarm, and a new layout.

    def fits(self, stats: StepStats) -> bool:
        """What `accept` will say of the sums' units, where this worker's statistics are all."""
        raise NotImplementedError

    def occupy_model(self) -> None:
        """Point the model's parameters at these weights, after another replica has had them."""
        raise NotImplementedError

    def weight_tensors(self) -> Sequence[Tensor]:
        """Tensors that together hold all trained weights."""
        raise NotImplementedError

    def weight_views(self) -> Sequence[Tensor]:
        """The same memory, with a tensor for each parameter."""
        raise NotImplementedError

    def gather(self, state: Mapping[str, Tensor | TensorSlice]) -> dict[str, Tensor]:
        """On all workers: the whole of every tensor of which any has a shard."""
        raise NotImplementedError

    def release(self) -> None:
        """Give every parameter memory of its own again."""
        raise NotImplementedError

    def checksum(self) -> str:
        raise NotImplementedError
