"""Describe what a run needs from its strategy and membership. They refuse what they lack before the first step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vbtrain.errors import InputError, refuse

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Requirements:
    """The features that a run uses and that a backend or a device may not support."""

    shards: int | str = "auto"
    model_shards: int | str = 1
    exact: bool = False
    triton: bool = False  # exact sums are added in a Triton kernel
    fp16: bool = False
    noise: bool = False  # the gradient noise scale is measured
    timed: bool = False  # the batch follows the members' speeds
    buffer_rules: bool = False  # some buffers merge by another rule than `mean`
    whole_batch_norm: bool = False  # BatchNorm takes its statistics over the whole batch
    gradient_dtype: "torch.dtype | None" = None  # None for float32
    parameter_dtype: "torch.dtype | None" = None
    xla: bool = False  # the device is XLA, on which weights cannot be views of one buffer
    # These are known only once the data is loaded.
    token_counts: bool = False  # a duration is in tokens, and only the loss can count them
    own_streams: bool = False  # each worker reads a stream of its own

    def count_model_shards(self, workers: int) -> int:
        """Return the number of model shards, which must divide the number of workers."""
        if isinstance(self.model_shards, str):
            return workers
        if workers % self.model_shards:
            raise InputError(f"{self.model_shards} shards of the model do not divide {workers} workers. Use `all`.")
        return self.model_shards

    def check_device(self) -> None:
        """Refuse the features that the device does not support."""
        if self.xla:
            refuse(
                "A run on XLA cannot have {}. Turn that off, or use another device.",
                {
                    "shards": self.shards not in ("auto", 1) or self.model_shards != 1,
                    "`parameter_dtype`": self.parameter_dtype,
                    "fp16; bf16 works": self.fp16,
                    "rules for `buffers`": self.buffer_rules,
                    "`triton`": self.triton,
                    "`batch_norm: batch` or SyncBatchNorm": self.whole_batch_norm,
                },
            )

    def require_flat_weights(self, backend: str, reason: str, way_out: str = "Use all-reduce") -> None:
        """Refuse XLA and sharding, for a backend whose workers each hold a flat buffer of all weights.

        Their weights are then `FlatWeights`, and they hold the whole optimizer state too.
        `reason` and `way_out` complete the error message.
        """
        if self.xla:
            raise InputError(f"The {backend} backend needs a flat buffer of weights, which XLA lacks. {way_out}.")
        if self.model_shards != 1:
            raise InputError(f"The {backend} backend cannot shard the model, as {reason}. {way_out}.")
        if self.shards not in ("auto", 1) or self.parameter_dtype:
            raise InputError(f"The {backend} backend cannot shard the optimizer, as {reason}. Use `shards: 1`.")
