"""Write the report as one self-contained HTML file: the template, Plotly and the runs' data."""

import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from vbtrain.buckets.local import with_urls
from vbtrain.errors import InputError
from vbtrain.files import write_text
from vbtrain.report.series import read_run

_TITLE = b"<title>vbtrain report</title>"


def require_replaceable(output: Path) -> None:
    """Refuse to write a report over anything but an earlier report."""
    if output.is_file():
        with output.open("rb") as file:
            if _TITLE in file.read(1000):
                return
    if os.path.lexists(output):
        raise InputError(f"{output} exists and is not a report of vbtrain's. Move it, or choose another output.")


def write_report(folders: Sequence[Path], output: Path) -> None:
    """Write the report of these runs. Its table shows only the settings in which they differ."""
    require_replaceable(output)
    paths = list(dict.fromkeys(map(os.path.abspath, folders)))
    runs: list[dict[str, Any]] = [
        read_run(Path(os.path.relpath(path))) | {"name": name}
        for path, name in zip(paths, _without_common_folder(list(map(with_urls, paths))), strict=True)
    ]
    configs = [run.pop("config") for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if len({config.get(key) for config in configs}) > 1]
    columns = [_without_common_folder([config.get(key, "") for config in configs]) for key in differing]
    for number, run in enumerate(runs):
        run["settings"] = [column[number] for column in columns]
    data = json.dumps({"runs": runs, "keys": differing}).replace("<", "\\u003c")  # so that no text can end the script
    template = (resources.files("vbtrain.report") / "page.html").read_text(encoding="utf-8")
    head, middle, tail = template.split("/*INSERT*/")
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, head + get_plotlyjs() + middle + data + tail)


def _without_common_folder(values: list[str]) -> list[str]:
    """Remove the common folder from the absolute paths. Other values stay as they are."""
    paths = [value for value in values if os.path.isabs(value)]
    common = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
    return [os.path.relpath(value, common) if value in paths else value for value in values]
