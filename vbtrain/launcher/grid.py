"""Run every combination of some settings. An interrupted grid continues where it stopped."""

import glob
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vbtrain import yamlfile
from vbtrain.buckets.cache import content_tags
from vbtrain.checkpoint.stored import portable
from vbtrain.config.schema import Config
from vbtrain.errors import InputError, Interrupted
from vbtrain.files import local_path
from vbtrain.launcher.start import start
from vbtrain.redaction import Key, hide_secrets
from vbtrain.run.code import code_digests
from vbtrain.run.job import Emit, Job, new_job
from vbtrain.sizes import Tokens, sized
from vbtrain.trainer.folder import RunFolder, read_summary
from vbtrain.variables import expand, map_texts

MAX_RUNS = 1000


@dataclass(frozen=True)
class Cell:
    """A cell is one run of the grid."""

    choices: dict[str, str]  # its value for each key that varies
    job: Job

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.choices.items())


def make_grid(config: Path, arguments: Sequence[str]) -> tuple[list[Cell], Path]:
    """Return the cells and the folder that holds them. Every cell is checked here, before the first one runs."""
    axes, folder = _parse_axes(arguments)
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    jobs = [new_job(config, _overrides(chosen)) for chosen in combinations]
    if len({_first_batch(job) for job in jobs}) > 1:
        fixed = {key: values[0] for key, values in axes.items() if len(values) == 1}
        _share_reference_batch(jobs, config, _overrides(fixed))
    folder = folder or local_path(jobs[0].config.output or f"runs/compare-{config.stem}")
    cells = []
    for chosen, job in zip(combinations, jobs, strict=True):
        choices = {key: _shown(key, value, axes[key]) for key, value in chosen.items() if len(axes[key]) > 1}
        cells.append(Cell(choices, replace(job, output=folder / _folder_name(choices, job), resume=True)))
    from vbtrain.run.check_config import check_job, local_workers

    for cell in cells:
        check_job(replace(cell.job, resume=False), local_workers(cell.job.config))
    return cells, folder


def _parse_axes(arguments: Sequence[str]) -> tuple[dict[str, list[Any]], Path | None]:
    """Return the values of each key, and the grid's folder if `output` is given."""
    axes: dict[str, list[Any]] = {}
    folder = None
    for argument in arguments:
        key, equals, values = argument.partition("=")
        if not (key and equals and values) or key in axes:
            raise InputError(f"'{argument}' is not KEY=A,B,C with a new key. Write it like lr.rule=root,linear.")
        if key == "output":
            folder = local_path(expand(values, ("output",)))
        else:
            # Quote the values that contain ${NAME}, or YAML would read the braces as a mapping.
            quoted = re.sub(r"(^|,)([^,'\"\[\]{}]*\$\{\w+\}[^,'\"\[\]{}]*)(?=,|$)", r"\1'\2'", values)
            parsed = yamlfile.parse(f"[{quoted}]", f"the argument '{argument}'")[0]
            axes[key] = list({json.dumps(value): value for value in parsed}.values())
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"That grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Use fewer values.")
    return axes, folder


def _overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in values.items()]


def _shown(key: str, value: Any, axis: list[Any]) -> str:
    """Return a value as the table and the folder's name show it. A value with a secret is shown by its position."""
    if hide_secrets(value, tuple(key.split("."))) != value:
        return f"#{axis.index(value) + 1}"
    return value if isinstance(value, str) else json.dumps(value)


def _first_batch(job: Job) -> int | None:
    """Return the batch that `lr.reference_batch` defaults to, if there is one."""
    if job.trace:
        return sized(job.trace.sizes[0], job.trace.in_tokens)
    return job.config.batch.first_size()


def _share_reference_batch(jobs: Sequence[Job], config: Path, fixed_overrides: Sequence[str]) -> None:
    """Make the config's own first batch the default `lr.reference_batch` of every cell.

    The scaling rule then adjusts `optimizer.lr` between cells with different batches.
    """
    sizes = [_first_batch(job) for job in jobs]
    with suppress(InputError):  # the config may be incomplete without the keys that vary
        sizes.insert(0, _first_batch(new_job(config, fixed_overrides)))
    for job in jobs:
        if job.config.lr.reference_batch is None and (first_batch := _first_batch(job)):
            same_unit = (size for size in sizes if size and isinstance(size, Tokens) == isinstance(first_batch, Tokens))
            job.config.lr.reference_batch = next(same_unit)


def _folder_name(choices: dict[str, str], job: Job) -> str:
    """Return a name that ends in a hash of the settings, code and data, so that no edit reuses an old result."""
    assert job.config_file
    words = "_".join(f"{key.rpartition('.')[2]}={value.rpartition('/')[2]}" for key, value in choices.items())
    stem = re.sub(r"[^A-Za-z0-9=._-]+", "-", words)[:100] or "run"
    inputs = {
        "settings": hide_secrets(job.config.values()),
        "trace": str(job.trace),
        "code": [list(item) for item in code_digests(job.config).items()],
        "files": _file_stamps(job.config),
    }
    text = json.dumps(portable(inputs, job.config_file.parent))
    return f"{stem}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _file_stamps(config: Config) -> list[list[Any]]:
    """Return the path, size and time of change of each file that the model and data sections name."""
    stamps: list[list[Any]] = []
    sections = config.model_dump(include={"model": {"name", "weights", "args"}, "data": {"name", "args"}})

    def add_stamps(text: str, key: Key) -> None:
        if key[1] == "weights" or ":" not in sections[str(key[0])]["name"]:
            stamps.extend(content_tags(text))
        if not os.path.isabs(text):
            return
        # A run may write to `root` and `cache`, and the user's own function to any folder.
        is_only_read = ":" not in sections[str(key[0])]["name"] and key[-1] not in ("root", "cache")
        pattern = os.path.join(glob.escape(text), "**") if os.path.isdir(text) and is_only_read else text
        for path in [text] if os.path.isfile(text) else sorted(glob.glob(pattern, recursive=True)):
            if os.path.isfile(path):
                stamps.append([path, os.path.getsize(path), os.path.getmtime(path)])

    map_texts(sections, add_stamps)
    return stamps


def run_cell(cell: Cell, emit: Emit) -> dict[str, Any]:
    """Run a cell and return its summary.

    A run that has finished or diverged is not run again. One that failed for another reason is.
    """
    summary = read_summary(RunFolder(cell.job.output))
    if summary.get("status") == "finished" or summary.get("diverged"):
        return summary
    result = start(cell.job, emit)
    if result.signal:
        raise Interrupted(result.signal)
    if result.kind == "refused":
        raise InputError(result.message)
    if result.kind != "done":
        emit("warning", f"{cell.label}: {result.message}")
    return result.summary or {"status": "failed"}
