"""Define the interface between a training step and the object that holds a replica's weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.comm.reducer import Reducer
from vbtrain.devices.base import Number
from vbtrain.params.batch_norm import BatchStatistics
from vbtrain.params.buffer_trial import BufferTrial
from vbtrain.params.layout import Slot
from vbtrain.params.model_buffers import ModelBuffers
from vbtrain.params.observer import Observer
from vbtrain.params.sums import GradientSum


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
    """Holds one replica's weights, and runs its backward passes. The methods are in the order of their calls."""

    reducer: Reducer  # sums gradients among the replica's workers, and knows this worker's shard
    buffers: ModelBuffers
    shards_model = False  # True under FSDP, where every pass is a collective, so all workers run as many passes
    batch_statistics: BatchStatistics | None = None  # under `batch_norm: batch`
    buffer_trial: BufferTrial | None = None
    cloned: Sequence[str] = ()  # the parameters that the running forward pass may write to, and so gets clones of
    # `bind` sets these:
    trained: dict[str, Tensor]  # by name; bit i of a parameter mask stands for the i-th entry
    local_shards: list[ParamShard]  # what this worker's optimizers update
    sums: GradientSum
    observers: Sequence[Observer]

    @property
    def has_collectives_in_pass(self) -> bool:
        """Whether a worker must wait for the others within a forward or backward pass."""
        return self.shards_model or bool(self.batch_statistics and self.batch_statistics.lockstep)

    @abstractmethod
    def bind(self, trained: dict[str, Tensor], special: SpecialParameters, unshare: bool = False) -> None:
        """Set up the storage for the `trained` parameters and their gradient sums.

        All workers call this at the start, and again when the trained parameters change. With `unshare`, workers stop
        keeping their weights in shared memory.
        """

    @abstractmethod
    def check(self) -> None:
        """Raise UsageError if the model's parameters have been replaced or cast."""

    def forward(self) -> AbstractContextManager[Any]:
        """Return a context manager within which the model may read its weights."""
        return nullcontext()

    @abstractmethod
    def backward(self, output: Tensor, gradient: Tensor | None, *, last: bool, discard: bool) -> Number:
        """Add a micro-batch's gradient to the sums, and return its squared norm if noise is measured.

        In the `last` pass, the sums may begin to travel. With `discard` nothing is added, and the pass is run only if
        other workers depend on it.
        """

    def after_update(self, used: int) -> None:
        """Give the model what the optimizers have computed for this worker's shards of the parameters in `used`."""

    @abstractmethod
    def shard_checksum(self) -> int:
        """Return a checksum of this worker's shards, whose sum over all shards is the same in any layout."""

    def all_gather(self) -> None:
        """Start fetching the weights that other shards have updated. `reducer.wait()` waits for them."""

    def end_step(self) -> None:
        """Wait for the weights, and let other code read and write them until the next step."""

    def full_tensor(self, tensor: Tensor) -> Tensor:
        """Gather one of the model's tensors. All workers must call this, and the first gets the full tensor."""
        return tensor

    @abstractmethod
    def substituting(self, tensors: Sequence[Tensor], values: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Give this worker's shards of the model's `tensors` these values within a block. All workers call this."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint's entries for this worker's part of the model."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the model from the entries of a checkpoint, whatever layout wrote it."""

    def release(self) -> None:
        """Move every parameter back to storage of its own, and remove the hooks from it."""

    def close(self) -> None:
        """Free the resources for communication, and give the model its own BatchNorm layers back."""
        if self.batch_statistics:
            self.batch_statistics.close()
        self.reducer.close()
