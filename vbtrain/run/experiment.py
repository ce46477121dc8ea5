"""Keep `vbtrain run --resume` from continuing another experiment that happens to be in the same folder."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vbtrain.buckets.local import with_urls
from vbtrain.checkpoint.stored import StoredRun, portable
from vbtrain.errors import InputError, differences
from vbtrain.run.job import Job
from vbtrain.trainer.settings import flattened, without_source_weights

_EXPERIMENT_KEYS = ("model.name", "model.args", "data.name", "data.args", "loss", "seed")
_KEYS_FOR_ANOTHER_FILE = (
    *_EXPERIMENT_KEYS,
    "optimizer",
    "batch",
    "stop",
    "lr.rule",
    "lr.schedule",
    "lr.warmup",
    "code",
)


def require_same_experiment(job: Job, stored: StoredRun, code: Mapping[str, str]) -> None:
    """Refuse another model, data set, loss or seed. From another config file, refuse other training settings too."""
    if not job.config_file:
        return
    saved = stored.settings()
    if not saved:
        return
    old_file = Path(stored.relocated(stored.record.get("config_file") or str(job.config_file)))
    config = job.config.to_plain()
    is_another_file = _is_another_file(job, old_file)
    if not is_another_file:
        saved = without_source_weights(saved)
        config = without_source_weights(config)
    before: dict[str, Any] = flattened(saved) | {"code": sorted(stored.code().values())}
    now: dict[str, Any] = flattened(config) | {"code": sorted(code.values())}
    if now["optimizer"]["lr"] is None:  # the run has recorded the optimizer's default
        now["optimizer"]["lr"] = before["optimizer"]["lr"]
    keys = _KEYS_FOR_ANOTHER_FILE if is_another_file else _EXPERIMENT_KEYS
    before = {key: before.get(key) for key in keys}
    now = {key: now.get(key) for key in keys}
    if stored.is_of_first_version:  # version 0.1.0 did not record where the config was
        before = portable(before, None)
        now = portable(now, None)
    else:
        before = portable(before, old_file.parent)
        now = portable(now, job.config_file.parent)
    code_differs = before.pop("code", None) != now.pop("code", None)
    changed_settings = differences(before, now, "there", "here")
    changed = [changed_settings] if changed_settings else []
    if code_differs:
        changed.append("the code differs")
    if changed:
        raise InputError(
            f"{job.output} holds another experiment: {'; '.join(changed)}. Choose another `output`. To go on with "
            f"that run and change it, use `vbtrain resume {shlex.quote(with_urls(job.output))} KEY=VALUE`."
        )


def _is_another_file(job: Job, old_file: Path) -> bool:
    """Return whether the job's config file is a different one from that with which the run was launched."""
    assert job.config_file
    if job.config_file.parent.resolve() == job.output.resolve():  # the run's own copy
        return False
    return old_file.name != job.config_file.name or (old_file.exists() and not old_file.samefile(job.config_file))
