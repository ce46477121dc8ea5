"""The Trainer's options. Some are also sections of the config. Nothing here imports torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from vbtrain.errors import InputError, OptionError, suggest
from vbtrain.fields import Count, Interval, Section, default

S = TypeVar("S", bound=Section)


class CheckpointOptions(Section):
    every: Interval = default("10 minutes")
    keep: Count = 3
    best: str | None = None
    """A validation metric, such as val_loss, whose best checkpoint is kept."""
    best_is: Literal["auto", "min", "max"] = "auto"
    """auto: max for a name with `accuracy` in it, else min."""


class EvalOptions(Section):
    every: Interval = default("1 epoch")


@dataclass(kw_only=True)
class TrainerOptions:
    # As in `Engine.steps`.
    shuffle: bool | None = None
    epoch_end: str = "carry"
    collate: Callable[[list[Any]], Any] | None = None
    loaders: int = 0
    shared: bool = False

    resume: bool | str | os.PathLike[str] = True  # continue the run in `output`; or go on from this checkpoint
    stop_after: int | None = None
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)  # or a dictionary of its keys
    eval: EvalOptions = field(default_factory=EvalOptions)
    tensorboard: bool = False
    config: dict[str, Any] | None = None  # written to config.yaml and into checkpoints
    overlap_forward: bool = False  # start a forward pass while other shards' weights arrive; not for compiled models

    def __post_init__(self) -> None:
        self.checkpoint = _section(CheckpointOptions, "checkpoint", self.checkpoint)
        self.eval = _section(EvalOptions, "eval", self.eval)
        if self.stop_after is not None and not (isinstance(self.stop_after, int) and self.stop_after > 0):
            raise InputError(f"`stop_after` is the number of a step, not {self.stop_after!r}.")

    def for_steps(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("shuffle", "epoch_end", "collate", "loaders", "shared")}


def _section(kind: type[S], name: str, given: Any) -> S:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        key, message = ".".join([name, *map(str, problem["loc"])]), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = f"unknown key. {suggest(str(problem['loc'][0]), kind.model_fields)}"
        raise OptionError(key, message) from None
