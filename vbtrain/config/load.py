"""Read a config, apply KEY=VALUE overrides, and make its paths absolute."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vbtrain.config import yamlfile
from vbtrain.config.batch import SHAPES, SOURCES
from vbtrain.config.explain import ConfigLocations, explain
from vbtrain.config.schema import Config
from vbtrain.config.sync import SECTIONS
from vbtrain.errors import InputError
from vbtrain.files import read_text
from vbtrain.schedule.tokens import parse_size
from vbtrain.tasks.catalog import LANGUAGE_DATA

_PATHS = ("batch.trace", "model.weights", "sync.identity")
_FUNCTIONS = ("loss", "model.name", "data.name", "data.collate", "optimizer.name", "metrics", "lr.schedule")
_PATH_ARGUMENTS = ("root", "path", "val_path")
_SWITCHES = ("diloco", "lora", "wandb", "mlflow")  # sections that `true` turns on
_HUB_ARGUMENTS = ("pretrained", "config", "tokenizer")


def load_config(path: Path, overrides: Sequence[str] = ()) -> tuple[Config, ConfigLocations]:
    raw, lines = yamlfile.parse(read_text(path, "config", yamlfile.MAX_BYTES), str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path}: a config is a set of keys, with `model`, `data` and `batch`. See `vbtrain init`.")
    return make_config(raw, overrides, ConfigLocations(str(path), lines), path.absolute().parent)


def make_config(
    raw: dict[str, Any], overrides: Sequence[str], locations: ConfigLocations, folder: Path
) -> tuple[Config, ConfigLocations]:
    raw = _expand_shorthand(_unshared(raw))
    _anchor_paths(raw, folder)
    from_file = ("batch", "trace_end") in locations.lines
    for override in overrides:
        key, value = parse_override(override)
        _override(raw, key, value, override, ends_given=("batch", "trace_end") in locations.overrides or from_file)
        locations.overrides[key] = override
    raw = _expand_shorthand(raw)
    _anchor_paths(raw, Path.cwd())
    if isinstance(raw.get("sync"), dict):
        raw["sync"].setdefault("backend", "all-reduce")
    try:
        return Config.model_validate(raw), locations
    except ValidationError as error:
        raise explain(error, locations) from None


def parse_override(text: str) -> tuple[tuple[str, ...], Any]:
    dotted, equals, value = text.partition("=")
    key = tuple(dotted.strip().split("."))
    if not equals or not all(key):
        raise InputError(f"'{text}' is not KEY=VALUE. Write it like lr.rule=linear or \"stop=5 epochs\".")
    return key, value if key == ("output",) and value != "null" else yamlfile.parse(value, f"the override '{text}'")[0]


def _unshared(value: Any) -> Any:
    """A copy in which aliases are separate values, so that overriding one leaves the others."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else copy.copy(value)


def _expand_shorthand(raw: dict[str, Any]) -> dict[str, Any]:
    """`model: cnn` stands for `model: {name: cnn}`, and a section with nothing in it for its defaults."""
    for section, key in (("model", "name"), ("data", "name"), ("optimizer", "name"), ("sync", "backend")):
        if isinstance(raw.get(section), str):
            raw[section] = {key: raw[section]}
        if isinstance(raw.get(section), dict):
            if raw[section].get("args", {}) is None:
                del raw[section]["args"]
            if isinstance(raw[section].get("compressor"), str):
                raw[section]["compressor"] = {"name": raw[section]["compressor"]}
    if isinstance(raw.get("callbacks"), list):
        raw["callbacks"] = [{"name": each} if isinstance(each, str) else each for each in raw["callbacks"]]
    if isinstance(raw.get("batch"), int | str):
        raw["batch"] = {"trace" if isinstance(parse_size(raw["batch"]), str) else "size": raw["batch"]}
    return {key: value for key, value in raw.items() if value is not None or key not in Config.model_fields}


def _override(raw: dict[str, Any], key: tuple[str, ...], value: Any, text: str, ends_given: bool) -> None:
    section = raw
    for name in key[:-1]:
        if section.get(name) is None or (isinstance(section[name], bool) and name in _SWITCHES):
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict):
            raise InputError(f"the override '{text}': `{name}` is a single value and has no keys. Set it as a whole.")
    # A new choice takes the place of the old one, with the keys that belonged to it.
    if key[0] == "batch" and len(key) > 1 and key[1] in SOURCES and value is not None:
        batch = raw["batch"]
        old_sources = [other for other in set(SOURCES) - {key[1]} if batch.pop(other, None) is not None]
        # A saved config has the old source's default written in, which is not the new one's.
        usual = any(batch.get("trace_end") == SHAPES.get(other, "stop") for other in old_sources)
        if key[1] not in ("trace", *SHAPES) or (usual and key[1] in SHAPES and not ends_given):
            batch.pop("trace_end", None)
    if key == ("sync", "backend") and isinstance(value, str):
        old = SECTIONS.get(str(section.get("backend", "all-reduce")))
        for name in old.model_fields if old and old is not SECTIONS.get(value) else ():
            if name != "diloco" or value == "gossip":
                section.pop(name, None)
    if key == ("lr", "schedule"):
        for name in ["decay"] * (value != "wsd") + ["floor"] * (value == "constant"):
            section.pop(name, None)
    section[key[-1]] = value


def _anchor_paths(raw: dict[str, Any], folder: Path) -> None:
    def absolute(text: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(text))

    def function_at(text: str) -> str:
        file, colon, function = text.rpartition(":")
        return absolute(file) + colon + function if file.endswith(".py") else text

    for dotted in (*_PATHS, *_FUNCTIONS):
        name, _, key = dotted.rpartition(".")
        section = raw.get(name) if name else raw
        if isinstance(section, dict) and isinstance(text := section.get(key), str):
            section[key] = absolute(text) if dotted in _PATHS else function_at(text)
    groups = raw["optimizer"].get("groups") if isinstance(raw.get("optimizer"), dict) else None
    for each in (each for items in (groups, raw.get("callbacks")) if isinstance(items, list) for each in items):
        if isinstance(each, dict) and isinstance(each.get("name"), str):
            each["name"] = function_at(each["name"])
    for section in (raw.get("data"), raw.get("model")):
        if isinstance(section, dict) and isinstance(arguments := section.get("args"), dict):
            name = str(section.get("name"))
            sources = arguments.get("sources") if name in LANGUAGE_DATA else None
            for each in (arguments, *(sources if isinstance(sources, list) else ())):
                for key, text in each.items() if isinstance(each, dict) else ():
                    # What may be a hub name, as a user's own argument may, is a path only if it leads somewhere.
                    maybe = key in _PATH_ARGUMENTS if ":" in name else key in _HUB_ARGUMENTS and text != "bytes"
                    surely = ":" not in name and key in (*_PATH_ARGUMENTS, "test_path", "cache")
                    if isinstance(text, str) and (surely or (maybe and os.path.exists(absolute(text)))):
                        each[key] = absolute(text)
