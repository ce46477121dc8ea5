"""A grid of runs that goes on where it was interrupted."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vbtrain.config import yamlfile
from vbtrain.config.schema import Config
from vbtrain.errors import InputError, Interrupted
from vbtrain.launcher.start import start
from vbtrain.run.job import Emit, Job, new_job
from vbtrain.trainer.folder import RunFolder, read_summary

MAX_RUNS = 1000


@dataclass(frozen=True)
class Cell:
    choices: dict[str, str]  # of the keys that vary
    job: Job

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.choices.items())


def make_grid(config: Path, arguments: Sequence[str]) -> tuple[list[Cell], Path]:
    """Every cell is checked here, before the first one runs. Also returns the folder that holds them."""
    axes: dict[str, list[Any]] = {}
    folder = None
    for argument in arguments:
        key, equals, values = argument.partition("=")
        if not (key and equals and values) or key in axes:
            raise InputError(f"'{argument}' is not KEY=A,B,C with a new key. Write it like lr.rule=root,linear.")
        if key == "output":
            folder = Path(values)
        else:
            parsed = yamlfile.parse(f"[{values}]", f"the argument '{argument}'")[0]
            axes[key] = list({json.dumps(value): value for value in parsed}.values())
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"That grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Use fewer values.")
    cells = []
    for combination in itertools.product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        job = new_job(config, [f"{key}={json.dumps(value)}" for key, value in chosen.items()])
        folder = folder or Path(job.config.output or f"runs/compare-{config.stem}")
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in chosen.items()}
        choices = {key: text for key, text in texts.items() if len(axes[key]) > 1}
        cells.append(Cell(choices, replace(job, output=_run_folder(folder, choices, job), resume=True)))
    from vbtrain.run.preflight import check_job, local_workers

    for cell in cells:
        check_job(replace(cell.job, resume=False), local_workers(cell.job.config))
    return cells, cells[0].job.output.parent


def _run_folder(grid: Path, choices: dict[str, str], job: Job) -> Path:
    """Its name ends in a hash of the settings, so that an edited config never reuses an old result."""
    words = "_".join(f"{key.rpartition('.')[2]}={value.rpartition('/')[2]}" for key, value in choices.items())
    stem, settings = re.sub(r"[^A-Za-z0-9=._-]+", "-", words)[:100] or "run", job.config.to_plain()

    def folder_for(settings: dict[str, Any]) -> Path:
        return grid / f"{stem}-{hashlib.sha256(json.dumps([settings, str(job.trace)]).encode()).hexdigest()[:6]}"

    # An earlier release had fewer keys, in another order. Its config.yaml shows which.
    for saved in sorted(grid.glob(f"{stem}-*/config.yaml")):
        with suppress(InputError, ValidationError):
            earlier = _arranged(settings, like=yamlfile.parse(saved.read_text("utf-8"), str(saved))[0])
            if folder_for(earlier) == saved.parent and Config.model_validate(earlier).to_plain() == settings:
                return saved.parent
    return folder_for(settings)


def _arranged(value: Any, like: Any) -> Any:
    if isinstance(value, dict) and isinstance(like, dict):
        return {key: _arranged(value[key], like[key]) for key in like if key in value}
    return value


def run_cell(cell: Cell, emit: Emit) -> dict[str, Any]:
    """The cell's summary. A run that has finished or diverged is not run again; one that failed otherwise is."""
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
