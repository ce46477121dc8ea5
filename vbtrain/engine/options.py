"""The engine's options other than the recipe, and the combinations of them that cannot work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vbtrain.comm.reducer import Requirements
from vbtrain.dtypes import TORCH_NAMES, dtype_name
from vbtrain.errors import InputError
from vbtrain.schedule.adaptive import Adaptive, Timed
from vbtrain.schedule.config import ScheduleConfig


def low_precision_dtype(spelling: object) -> torch.dtype | None:
    """None for float32, which leaves things as they are."""
    name = dtype_name(spelling)
    return None if name == "fp32" else getattr(torch, TORCH_NAMES[name])


@dataclass(frozen=True)
class EngineOptions:
    micro: int
    clip_norm: float | None
    noise_scale: bool
    seed: int
    exact: bool
    threads: int | None
    precision: str
    shards: int | str
    state_dtype: str
    gradient_dtype: str
    parameter_dtype: str
    keep_fp32: Sequence[str]
    no_overlap: Sequence[str]

    def __post_init__(self) -> None:
        if not isinstance(self.micro, int) or self.micro < 1:
            raise InputError(f"`micro` is a positive whole number, not {self.micro!r}.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise InputError(f"`clip_norm` is a positive number or None, not {self.clip_norm!r}.")
        if self.shards not in ("auto", "all") and not (isinstance(self.shards, int) and self.shards > 0):
            raise InputError(f"`shards` is 'auto', 'all' or a positive whole number, not {self.shards!r}.")
        if self.exact and low_precision_dtype(self.gradient_dtype):
            raise InputError(
                "`exact` sums whole numbers, which a narrow `gradient_dtype` would round. Drop one of them."
            )

    def requirements(self, schedule_config: ScheduleConfig, device: torch.device, elementwise: bool) -> Requirements:
        batches = schedule_config.batches
        if isinstance(batches, Adaptive) and self.exact and batches.min <= self.micro:
            raise InputError(
                "An adaptive batch measures noise between micro-batches, and exact mode cuts by `micro` alone. "
                f"Set `micro` below the smallest batch, {batches.min}."
            )
        return Requirements(
            device,
            self.shards if elementwise else 1,
            exact=self.exact,
            fp16=dtype_name(self.precision) == "fp16",
            noise=self.noise_scale or schedule_config.rule == "adascale" or isinstance(batches, Adaptive),
            timed=isinstance(batches, Timed),
            gradient_dtype=low_precision_dtype(self.gradient_dtype),
            parameter_dtype=low_precision_dtype(self.parameter_dtype),
        )

    def facts(self) -> dict[str, Any]:
        """The settings that the result depends on."""
        types = ("precision", "state_dtype", "gradient_dtype", "parameter_dtype")
        return {
            **{name: getattr(self, name) for name in ("micro", "clip_norm", "seed", "exact", "noise_scale")},
            **{name: dtype_name(getattr(self, name)) for name in types},
            "keep_fp32": list(self.keep_fp32),
        }
