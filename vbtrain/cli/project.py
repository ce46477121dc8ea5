"""The commands init and schema help to write a config."""

import json
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from vbtrain.cli.console import out
from vbtrain.errors import InputError


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="Where to write them. It is made if it is missing.")
    ] = Path(),
) -> None:
    """Write an example config.yaml and trace.csv, ready to run."""
    template = resources.files("vbtrain.cli") / "template"
    names = ("config.yaml", "trace.csv")
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists, and init overwrites nothing. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_bytes((template / name).read_bytes())
    out.print(f"Wrote {' and '.join(names)}. Next: vbtrain run {shlex.quote(str(folder / names[0]))}", soft_wrap=True)


def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from vbtrain.config.schema import Config

    document = Config.model_json_schema()
    properties = document["properties"]
    del properties["sync"]["discriminator"]  # `backend` may be left out
    for section in ("model", "data", "optimizer", "sync", "batch"):  # these also have a short form
        short_type = ["string", "integer"] if section == "batch" else "string"
        properties[section] = {"anyOf": [properties[section], {"type": short_type}]}
    print(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **document}, indent=2))
