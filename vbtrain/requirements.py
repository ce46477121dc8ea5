"""What a run asks of its strategy and membership. Each refuses what it cannot give, before any step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vbtrain.errors import InputError, refuse

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Requirements:
    shards: int | str = "auto"
    model_shards: int | str = 1
    exact: bool = False
    triton: bool = False  # exact sums in a kernel
    fp16: bool = False
    noise: bool = False  # the gradient noise scale is measured
    timed: bool = False  # the batch follows the members' speeds
    buffer_rules: bool = False  # the user has said how some buffers merge
    gradient_dtype: "torch.dtype | None" = None  # None for float32
    parameter_dtype: "torch.dtype | None" = None
    xla: bool = False  # the device, on which weights cannot be views of one buffer
    # These are known only with the data.
    token_counts: bool = False  # a duration is in tokens, and only the loss can count them
    own_streams: bool = False  # each worker reads a stream of its own

    def count_model_shards(self, workers: int) -> int:
        if isinstance(self.model_shards, str):
            return workers
        if workers % self.model_shards:
            raise InputError(f"{self.model_shards} shards of the model do not divide {workers} workers. Use `all`.")
        return self.model_shards

    def check_device(self) -> None:
        if self.xla:
            refuse(
                "A run on XLA cannot have {}. Turn that off, or use another device.",
                {
                    "shards": self.shards not in ("auto", 1) or self.model_shards != 1,
                    "`parameter_dtype`": self.parameter_dtype,
                    "fp16; bf16 works": self.fp16,
                    "rules for `buffers`": self.buffer_rules,
                    "`triton`": self.triton,
                },
            )

    def require_flat_weights(self, backend: str, reason: str, way_out: str = "Use all-reduce") -> None:
        """For a backend whose workers each hold all weights in one buffer, and the whole state of the optimizer."""
        if self.xla:
            raise InputError(f"The {backend} backend needs a flat buffer of weights, which XLA lacks. {way_out}.")
        if self.model_shards != 1:
            raise InputError(f"The {backend} backend cannot shard the model, as {reason}. {way_out}.")
        if self.shards not in ("auto", 1) or self.parameter_dtype:
            raise InputError(f"The {backend} backend cannot shard the optimizer, as {reason}. Use `shards: 1`.")
