"""Define the tracker interface and its options. Nothing here imports torch, or a tracker's own package."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from vbtrain.errors import OptionError
from vbtrain.fields import Section, Texts

Row = Mapping[str, Any]
AXES = ("step", "samples", "tokens")
TITLES = {"tensorboard": "TensorBoard", "wandb": "Weights & Biases", "mlflow": "MLflow"}


class WandbOptions(Section):
    """Logging to Weights & Biases, which needs the extra `wandb`. `true` takes all the defaults."""

    project: str = "vbtrain"
    """The project that the run belongs to."""
    entity: str | None = None
    """The user or team that owns the project. By default W&B chooses."""
    name: str | None = None
    """The run's name. By default it is the name of the run folder."""
    group: str | None = None
    """The group that the run belongs to."""
    tags: Texts = []
    """The run's tags."""
    mode: Literal["online", "offline"] | None = None
    """Whether W&B uploads the run. By default its own settings decide."""


class MlflowOptions(Section):
    """Logging to MLflow, which needs the extra `mlflow`. `true` takes all the defaults."""

    experiment: str = "vbtrain"
    """The experiment that the run belongs to."""
    name: str | None = None
    """The run's name. By default it is the name of the run folder."""
    uri: str | None = None
    """The tracking URI. By default it is `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working folder."""


@dataclass(frozen=True)
class TrackedRun:
    """This describes a run to a tracker when tracking starts or resumes."""

    folder: Path
    config: Mapping[str, Any]
    id: str | None  # the id that the tracker gave the run earlier, if any
    step: int  # the rows that follow are of later steps, and replace any that the tracker has of those


class Tracker(Protocol):
    """A tracker sends rows to one service. Its methods run on their own thread, and may be slow or raise."""

    buffers: bool  # whether rows that `log` has accepted may be lost if the process is killed

    def start(self, run: TrackedRun) -> str:
        """Start or resume tracking, and return the id under which a resumed run continues."""

    def log(self, rows: Sequence[Row]) -> None: ...

    def close(self, failed: bool) -> None: ...


def numbers(row: Row) -> dict[str, float]:
    """Return a row's finite numbers, under names such as train/loss and eval/val_loss."""
    finite = {key: value for key, value in row.items() if isinstance(value, int | float) and math.isfinite(value)}
    return {f"{row['kind']}/{key}": value for key, value in finite.items() if key != "step"}


def chosen_trackers(options: Any) -> list[str]:
    """Return the trackers that a config's `log` section or a Trainer's options turn on. Each must be installed."""
    chosen = [name for name in TITLES if getattr(options, name)]
    for name in chosen:
        if not importlib.util.find_spec(name):
            raise OptionError(
                f"log.{name}",
                f"{TITLES[name]} is not installed. Install the extra `{name}`: run `pip install '.[{name}]'` in a "
                "clone of vbtrain.",
            )
    return chosen
