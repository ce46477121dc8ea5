"""Send a run's metrics to MLflow."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vbtrain.trainer.trackers.base import MlflowOptions, Row, TrackedRun, numbers

_LONGEST_NAME = 200  # MLflow's limit is 250, and `_allowed` or a prefix may add to a name
_LONGEST_VALUE = 6000


class Mlflow:
    """This tracker logs the config as MLflow parameters, and the rows as metrics."""

    buffers = False

    def __init__(self, options: MlflowOptions) -> None:
        self._options = options

    def start(self, run: TrackedRun) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._client = client = MlflowClient(self._options.uri)
        self._id = run.id or self._create(os.path.basename(os.path.realpath(run.folder)))
        client.update_run(self._id, "RUNNING")
        # A parameter can be set only once, so what a resume has changed becomes a tag.
        known = client.get_run(self._id).data.params
        settings = dict(_dotted(run.config))
        params = [Param(key, value) for key, value in settings.items() if key not in known]
        tags = [RunTag(f"changed.{key}", value) for key, value in settings.items() if known.get(key, value) != value]
        client.log_batch(self._id, params=params, tags=tags)
        return self._id

    def _create(self, name: str) -> str:
        """Create a run, and its experiment if that is new. Return the run's id."""
        found = self._client.get_experiment_by_name(self._options.experiment)
        experiment = found.experiment_id if found else self._client.create_experiment(self._options.experiment)
        return self._client.create_run(experiment, run_name=self._options.name or name).info.run_id

    def log(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        values = [(_allowed(name), float(value), row["step"]) for row in rows for name, value in numbers(row).items()]
        self._client.log_batch(self._id, [Metric(name, value, now, step) for name, value, step in values])

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the config's dotted keys and their values as text, both in a form that MLflow accepts."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            yield _allowed(f"{prefix}{key}"), text[:_LONGEST_VALUE]


def _allowed(name: str) -> str:
    """Return a name that MLflow accepts. It treats names as relative paths, and refuses a whole batch for a bad one."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in parts)
