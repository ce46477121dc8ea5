"""The Trainer's options. Some are also sections of the config. Nothing here imports torch."""

import logging
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vbtrain.buckets.local import local_copy
from vbtrain.duration import AUTO
from vbtrain.errors import InputError, OptionError, suggest
from vbtrain.fields import Count, Interval, IntervalOrAuto, Positive, Section, default, read_section
from vbtrain.redaction import hide_secrets
from vbtrain.trainer.trackers.base import MlflowOptions, WandbOptions

_WORD = r"(?<![a-z])({})(?![a-z])"
_SCORES = re.compile(
    _WORD.format("acc|f1|auc|auroc|m?ap|precision|recall|m?iou|dice|bleu|rougel?|r2|psnr|ssim|top_?\\d+")
)
_COSTS = re.compile(_WORD.format("loss|error|err|perplexity|ppl|nll|r?mse|mae|wer|cer|distance"))


MaxLoss = Literal["auto", False] | Positive


class CheckpointOptions(Section):
    """When checkpoints are saved, and which are kept."""

    every: IntervalOrAuto = default("auto")
    """The interval between checkpoints. `auto` saves as often as costs 2% of the time, and at least every 10 minutes.
    """
    keep: Count = 3
    """How many of the newest checkpoints are kept. The last one with good weights is kept in addition."""
    keep_every: Interval | None = None
    """An interval at which further checkpoints are saved. Those are never deleted."""
    best: str | None = None
    """A validation metric, such as `val_loss`. Its best step is kept in `checkpoints/best` and `best.safetensors`."""
    best_is: Literal["auto", "min", "max"] = "auto"
    """Whether the lowest or the highest value of `best` wins. `auto` takes the highest for the usual names of scores,
    such as accuracy, acc, f1 and auc. The run says which it took.
    """

    def units(self) -> set[str]:
        """Return the units in which its intervals are counted."""
        return {interval.unit for interval in (self.every, self.keep_every) if interval}

    def describe(self) -> str:
        """Return when checkpoints are saved and which are kept, in words."""
        when = "as often as costs 2% of the time" if self.every == AUTO else f"every {self.every}"
        description = f"{when}, keeping {self.keep}"
        if self.keep_every:
            description += f" and one every {self.keep_every}"
        return description

    def higher_is_better(self) -> bool:
        """Return whether the `best` metric is maximised. With `best_is: auto`, this is guessed from its name."""
        name = (self.best or "").lower()
        named_like_score = "accuracy" in name or bool(_SCORES.search(name) and not _COSTS.search(name))
        return self.best_is == "max" or (self.best_is == "auto" and named_like_score)

    def describe_best(self) -> tuple[int, str]:
        """Return a log level and a message that says which checkpoint is best. It is a warning if that is a guess."""
        extreme = "highest" if self.higher_is_better() else "lowest"
        message = f"The best checkpoint is the one with the {extreme} {self.best}."
        if self.best_is == "auto" and not (self.higher_is_better() or _COSTS.search((self.best or "").lower())):
            return logging.WARNING, f"{message} That is a guess: set checkpoint.best_is to min or max."
        return logging.INFO, message


def check_metric(key: str, metric: str, metrics: Collection[str]) -> None:
    """Raise OptionError for the option `key` unless `metric` is one of `metrics`."""
    if metric not in metrics:
        advice = f"{suggest(metric, metrics)} Your loss can return further metrics, in a dictionary as its third item."
        raise OptionError(key, f"there is no such metric as '{metric}'. {advice}")


class EvalOptions(Section):
    """When the model is evaluated."""

    every: Interval = default("1 epoch")
    """The interval between evaluations. A run also evaluates when it finishes."""


@dataclass(kw_only=True)
class TrainerOptions:
    """The keyword options of `Trainer`, which its docstring describes."""

    # These are passed to `Engine.steps`.
    shuffle: bool | None = None
    epoch_end: str = "carry"
    collate: Callable[[list[Any]], Any] | None = None
    loaders: int = 0
    shared: bool | None = None
    skip: Sequence[Sequence[int]] | None = None
    weights: Any = None

    resume: bool | str | os.PathLike[str] = True  # whether to continue the run in `output`, or a checkpoint to load
    stop_after: int | None = None
    max_loss: MaxLoss = "auto"  # the run fails if its loss stays above this; False: never
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)  # or a dictionary of its keys
    eval: EvalOptions = field(default_factory=EvalOptions)
    metrics: Any = None  # torchmetrics, by name
    tensorboard: bool = False
    wandb: WandbOptions | None = None
    mlflow: MlflowOptions | None = None
    config: dict[str, Any] | None = None  # written to config.yaml and into checkpoints
    compile: bool = False  # run torch.compile on the loss, and so on the model that it calls
    graphs: bool = False  # replay micro-batches as CUDA graphs
    overlap_forward: bool = False  # start a forward pass while other shards' weights arrive; not for compiled models

    def __post_init__(self) -> None:
        self.checkpoint = read_section(CheckpointOptions, "checkpoint", self.checkpoint)
        self.config = hide_secrets(self.config)
        self.eval = read_section(EvalOptions, "eval", self.eval)
        self.wandb = None if self.wandb is None else read_section(WandbOptions, "wandb", self.wandb)
        self.mlflow = None if self.mlflow is None else read_section(MlflowOptions, "mlflow", self.mlflow)
        if not isinstance(self.resume, bool):
            self.resume = local_copy(self.resume)
        is_number = isinstance(self.max_loss, int | float) and self.max_loss is not True and self.max_loss > 0
        if not (is_number or self.max_loss == "auto" or self.max_loss is False):
            raise InputError(f"`max_loss` is 'auto', a positive number or False, not {self.max_loss!r}.")
        if self.stop_after is not None and not (isinstance(self.stop_after, int) and self.stop_after > 0):
            raise InputError(f"`stop_after` is the number of a step, not {self.stop_after!r}.")

    def for_steps(self) -> dict[str, Any]:
        """Return the options that are keyword arguments of `Engine.steps`."""
        return {
            name: getattr(self, name)
            for name in ("shuffle", "epoch_end", "collate", "loaders", "shared", "skip", "weights")
        }
