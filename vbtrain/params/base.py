"""Define the interface between a training step and the object that stores the weights and the gradient sums."""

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
class SpecialParameters:
    """Holds the names of the parameters that need special handling."""

    keep_fp32: set[str]
    no_overlap: set[str]
    unsliced: set[str]  # their optimizer cannot work on a slice, so each is assigned to one shard as a whole


@dataclass
class ParamShard:
    """Describes the part of one parameter that this worker updates: the whole tensor, or a flat slice of it."""

    index: int  # the parameter's position in `Weights.trained`
    slot: Slot
    start: int | None  # the offset of the slice within the parameter, or None for the whole tensor
    weights: Tensor  # what the model computes with
    master: Tensor  # what the optimizer updates; the same tensor, unless `parameter_dtype` rounds the weights
    gradient: Tensor
    low_precision: bool  # False for a parameter that `keep_fp32` exempts

    def cut(self, whole: Tensor) -> Tensor:
        """Return this shard's part of a tensor that has the parameter's shape."""
        return whole if self.start is None else self.slot.flatten(whole)[self.start : self.start + len(self.master)]

    def updated_master(self, weights: Tensor, parameter_dtype: torch.dtype | None) -> Tensor:
        """Return the master weights, with the values of `weights` wherever those have been edited.

        An element counts as edited if it no longer equals the master weight rounded to `parameter_dtype`.
        """
        return torch.where(weights == self.master.to(parameter_dtype), self.master, weights)

    def for_saving(self, tensor: Tensor) -> Tensor | TensorSlice:
        """Return a tensor shaped like `master` in the form for a checkpoint, with its position if it is a slice."""
        return tensor if self.start is None else TensorSlice(tensor, self.slot.shape, self.slot.order, self.start)


class Weights(ABC):
    """Stores the weights and the gradient sums. The methods are listed in the order in which a step calls them."""

    trained: dict[str, Tensor]  # by name; bit i of a parameter mask stands for the i-th entry
    local_shards: list[ParamShard]  # what this worker's optimizer updates
    shard: int  # this worker's shard index; workers with the same index update the same elements
    shards: int
    lockstep = False  # True if every pass is a collective, so that all workers must run the same number of passes

    @abstractmethod
    def lay_out(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        """Set up the storage for the `trained` parameters.

        All workers call this at the start, and again when the trained parameters change. With `unshare`, workers stop
        keeping their weights in shared memory.
        """

    @abstractmethod
    def measure_noise(self, measure: bool) -> None:
        """Set whether `backward` measures each micro-batch's squared gradient norm."""

    @abstractmethod
    def check(self) -> None:
        """Raise UsageError if the model's parameters have been replaced or cast."""

    def rounds(self, own: int) -> int:
        """Return how many passes this worker must run if it has `own` micro-batches. Extra passes are fillers."""
        return own

    @abstractmethod
    def begin_step(self, micro_batches: int) -> None:
        """Start an attempt at a step, and take in the changes that other code has made to the parameters.

        `micro_batches` is the number of micro-batches over all workers.
        """

    @property
    @abstractmethod
    def outdated(self) -> bool:
        """Return True if this attempt cannot commit, because the parameters need a new layout first."""

    @abstractmethod
    def forward_pass(self) -> AbstractContextManager[Any]:
        """Return a context manager within which the model may read its weights."""

    @abstractmethod
    def backward(self, output: Tensor, gradient: Tensor | None, last: bool) -> Number:
        """Add a micro-batch's gradient to the sums. Return its squared norm if noise is measured."""

    def skip_backward(self, output: Tensor, gradient: Tensor | None) -> None:
        """Take the place of `backward` for a filler, or for a micro-batch whose count is zero."""

    @abstractmethod
    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        """Record what the micro-batch has changed in the model, and undo those changes.

        `key` is the micro-batch's position in the step. `samples` is 0 for a filler.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Undo the changes that a failed micro-batch has left in the model."""

    @abstractmethod
    def end_backward(self, stats: StepStats) -> None:
        """Finish this worker's sums after its last micro-batch, and record in `stats` what the others must know."""

    def after_reading(self, stats: StepStats) -> None:
        """Use the values that `end_backward` requested. They have now been copied to the host with the losses."""

    @abstractmethod
    def reduce(self, stats: StepStats) -> None:
        """Sum the gradients over the workers. `stats` holds the merged statistics of all workers."""

    @abstractmethod
    def accept(self, stats: StepStats) -> bool:
        """Return whether the sums are complete and valid, given the merged statistics of all workers.

        If they are not, for example because integer sums overflowed, prepare for the step to be retried.
        """

    @abstractmethod
    def average(self, stats: StepStats, factor: float, everywhere: bool) -> bool:
        """Multiply the sums by `factor` to get the mean gradient. Return False if it is known not to be finite.

        With `everywhere` this covers all shards, and otherwise at least this worker's.
        """

    @abstractmethod
    def square_norm(self) -> float:
        """Return the squared norm of the whole mean gradient."""

    @abstractmethod
    def expose_gradients(self, used: int) -> None:
        """Put the mean gradient into `.grad` of each parameter in the mask `used`."""

    @abstractmethod
    def take_back_gradients(self) -> int:
        """Read the mean gradient back from `.grad`, where the user may have edited, replaced or dropped it.

        Return the mask of the parameters that still had a gradient.
        """

    @abstractmethod
    def begin_update(self, factor: float) -> None:
        """Multiply the gradient by `factor`, and apply the edits that the forward passes made to parameters."""

    @abstractmethod
    def end_update(self, used: int, stats: StepStats) -> None:
        """After the optimizer's step, copy the master weights to the model and update the model's buffers."""

    @abstractmethod
    def digest(self) -> int:
        """Return a checksum of this step's sums and of the updated weights that is the same in any layout.

        It is for exact mode only, and all workers must call it.
        """

    def all_gather(self) -> None:
        """Fetch the weights that other shards have updated. They may arrive in the background until `wait`."""

    def wait(self) -> None:
        """Wait for the weights that are still being transferred."""

    def hand_over(self) -> None:
        """Wait for the weights, and let other code read and write them until the next step."""

    @abstractmethod
    def without_trace(self, thorough: bool) -> AbstractContextManager[None]:
        """Return a context manager, for use between steps, that undoes the block's changes to the model.

        Unless `thorough` is set, it undoes only the edits that the model is already known to make.
        """

    def copied(self) -> list[str]:
        """Return the names of the parameters that are cloned for each micro-batch, as it may write to them."""
        return []

    @abstractmethod
    def float_buffers(self) -> Sequence[Tensor]:
        """Return the model's persistent floating-point buffers."""

    @abstractmethod
    def resized_buffers(self) -> list[str]:
        """Return the names of the buffers whose shape has changed since the engine was made."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...
    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
    def close(self) -> None:
        """Remove the hooks from the model, and free the resources for communication."""

    # The model's tensors may be sharded too. These defaults are for a model that every worker holds in full.

    def local(self, tensor: Tensor) -> Tensor:
        """Return this worker's part of one of the model's tensors."""
        return tensor

    def cut(self, like: Tensor, whole: Tensor) -> Tensor:
        """Return the part of the full tensor `whole` that corresponds to this worker's part of `like`."""
        return whole

    def for_saving(self, like: Tensor, local: Tensor) -> Tensor | TensorSlice:
        """Return `local`, a part of a tensor sharded as `like` is, in the form for a checkpoint."""
        return local

    def whole(self, tensor: Tensor) -> Tensor:
        """Gather one of the model's tensors. All workers must call this, and the first gets the full tensor."""
        return tensor

    def sum_over_shards(self, values: Sequence[Any]) -> list[Any]:
        """Sum numbers that each worker computed from its `local` tensors. All workers must call this."""
        return list(values)

    @contextmanager
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
        """Give the model's `tensors` these local values within the block. All workers call this, between steps."""
        originals = [tensor.data for tensor in tensors]  # never written to, as workers may share this memory
        try:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.data = torch.empty_like(tensor).copy_(value)
            yield
        finally:
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.data = original

    # The rest is only for a model that every worker holds in full. Averaged replicas, swarms and a change of layout
    # need it.

    def fits(self, stats: StepStats) -> bool:
        """Return whether this worker's integer sums fit their scales, without changing anything.

        This predicts that part of `accept` for a replica whose own statistics are the only ones.
        """
        raise NotImplementedError

    def occupy_model(self) -> None:
        """Point the model's parameters at this object's weights, after another replica has used the model."""
        raise NotImplementedError

    def weight_tensors(self) -> Sequence[Tensor]:
        """Return tensors that together hold all trained weights."""
        raise NotImplementedError

    def weight_views(self) -> Sequence[Tensor]:
        """Return a view of the memory of `weight_tensors` for each parameter."""
        raise NotImplementedError

    def gather(self, state: Mapping[str, Tensor | TensorSlice]) -> dict[str, Tensor]:
        """Return the full tensor for every entry of which any worker has a shard. All workers must call this."""
        raise NotImplementedError

    def release(self) -> None:
        """Move every parameter back to storage of its own."""
        raise NotImplementedError

    def checksum(self) -> str:
        """Return a checksum of the trained weights, the float buffers and the scales of exact sums."""
        raise NotImplementedError
