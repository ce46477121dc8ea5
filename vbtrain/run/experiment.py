"""Keeps `vbtrain run --resume` from continuing another experiment that happens to be in the same folder."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vbtrain.checkpoint.stored import StoredRun, portable
from vbtrain.errors import InputError, differences
from vbtrain.run.job import Job
from vbtrain.trainer.settings import flattened

_EXPERIMENT = ("model.name", "model.args", "data.name", "data.args", "loss", "seed")
_OF_ANOTHER_FILE = (*_EXPERIMENT, "optimizer", "batch", "stop", "lr.rule", "lr.schedule", "lr.warmup", "code")


def require_same_experiment(job: Job, stored: StoredRun, code: Mapping[str, str]) -> None:
    """Refuse another model, data set, loss or seed. From another config file, refuse other training settings too."""
    if not (job.config_file and (saved := stored.settings())):
        return
    old_file = Path(stored.relocated(stored.record.get("config_file") or str(job.config_file)))
    before: dict[str, Any] = flattened(saved) | {"code": sorted(stored.code().values())}
    now: dict[str, Any] = flattened(job.config.to_plain()) | {"code": sorted(code.values())}
    if now["optimizer"]["lr"] is None:  # the run has written down the optimizer's default
        now["optimizer"]["lr"] = before["optimizer"]["lr"]
    keys = _OF_ANOTHER_FILE if _is_another_file(job, old_file) else _EXPERIMENT
    before, now = ({key: settings.get(key) for key in keys} for settings in (before, now))
    if not stored.is_of_first_version:
        before, now = portable(before, old_file.parent), portable(now, job.config_file.parent)
    else:  # version 0.1.0 did not note where the config was
        before, now = portable(before, None), portable(now, None)
    changed = ["the code differs"] if before.pop("code", None) != now.pop("code", None) else []
    if changed := [*filter(None, [differences(before, now, "there", "here")]), *changed]:
        raise InputError(
            f"{job.output} holds another experiment: {'; '.join(changed)}. Choose another `output`. To go on with "
            f"that run and change it, use `vbtrain resume {shlex.quote(str(job.output))} KEY=VALUE`."
        )


def _is_another_file(job: Job, old_file: Path) -> bool:
    assert job.config_file
    if job.config_file.parent.resolve() == job.output.resolve():  # the run's own copy
        return False
    return old_file.name != job.config_file.name or (old_file.exists() and not old_file.samefile(job.config_file))
