"""Read a config, apply KEY=VALUE overrides, and fill in its environment variables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vbtrain import yamlfile
from vbtrain.config.explain import ConfigLocations, explain
from vbtrain.config.paths import anchor_paths
from vbtrain.config.schema import Config
from vbtrain.config.sync import SECTIONS
from vbtrain.errors import InputError, OptionError
from vbtrain.files import read_text
from vbtrain.options.batch import SHAPES, SOURCES
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.redaction import Key, hide_secrets
from vbtrain.sizes import parse_size
from vbtrain.variables import expand, expand_known, map_texts, value_at

_SWITCHES = ("diloco", "lora", "wandb", "mlflow")  # sections that `true` turns on


def load_config(path: Path, overrides: Sequence[str] = ()) -> tuple[Config, ConfigLocations]:
    """Return the config in a file, and the places at which its keys were set."""
    raw, locations = read_config_file(path)
    return make_config(raw, overrides, locations, path.absolute().parent)


def read_config_file(path: Path) -> tuple[dict[str, Any], ConfigLocations]:
    """Return the keys in a config file as they are written, before any check."""
    raw, lines = yamlfile.parse(read_text(path, "config", yamlfile.MAX_BYTES), str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path}: a config is a set of keys, with `model`, `data` and `batch`. See `vbtrain init`.")
    return raw, ConfigLocations(str(path), lines)


def make_config(
    raw: dict[str, Any], overrides: Sequence[str], locations: ConfigLocations, folder: Path
) -> tuple[Config, ConfigLocations]:
    """Check `raw` with the overrides applied. Its relative paths start from `folder`."""
    try:
        written = _apply_overrides(anchor_paths(expand_shorthand(raw), folder), overrides, locations)
        hide_secrets(written)  # from here on, messages leave them out
        config = Config.model_validate(map_texts(written, expand))
    except OptionError as error:
        raise locations.error(error.key, error.problem) from None
    except ValidationError as error:
        raise explain(error, locations) from None
    config.remember_variables(written)
    return config, locations


def parse_override(text: str) -> tuple[tuple[str, ...], Any]:
    """Return the key and the value of KEY=VALUE."""
    dotted, equals, value = text.partition("=")
    key = tuple(dotted.strip().split("."))
    if not equals or not all(key):
        raise InputError(f"'{hide_secrets(text)}' is not KEY=VALUE. Write it like lr.rule=linear or \"stop=5 epochs\".")
    if key == ("output",) and value != "null":
        return key, value
    hide_secrets(value, key)  # so that an error in its YAML does not show a secret
    return key, yamlfile.parse(value, f"the override '{text}'")[0]


def _apply_overrides(raw: dict[str, Any], overrides: Sequence[str], locations: ConfigLocations) -> dict[str, Any]:
    """Apply the overrides in order, and record them in `locations`. Their paths are relative to the working folder."""
    for override in overrides:
        names, value = parse_override(override)
        trace_end_given = ("batch", "trace_end") in locations.overrides or ("batch", "trace_end") in locations.lines
        key = _with_indices(raw, names, override)
        _apply_override(raw, key, value, override, trace_end_given)
        locations.overrides[key] = override
    raw = anchor_paths(expand_shorthand(raw), Path.cwd())
    if isinstance(raw.get("sync"), dict):
        raw["sync"].setdefault("backend", "all-reduce")
    return raw


def expand_shorthand(raw: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without short forms: `model: cnn` becomes `model: {name: cnn}`, and null sections are dropped."""
    raw = map_texts(raw, lambda text, _: text)  # the copy has no YAML aliases, so an override changes one place only
    for section, key in (("model", "name"), ("data", "name"), ("optimizer", "name"), ("sync", "backend")):
        if isinstance(raw.get(section), str):
            raw[section] = {key: raw[section]}
        if isinstance(raw.get(section), dict):
            if raw[section].get("args", {}) is None:
                del raw[section]["args"]
            if isinstance(raw[section].get("compressor"), str):
                raw[section]["compressor"] = {"name": raw[section]["compressor"]}
    if isinstance(raw.get("callbacks"), list):
        raw["callbacks"] = [{"name": item} if isinstance(item, str) else item for item in raw["callbacks"]]
    if isinstance(raw.get("batch"), int | str):
        raw["batch"] = _batch_section(raw["batch"])
    return {key: value for key, value in raw.items() if value is not None or key not in Config.model_fields}


def _batch_section(value: Any) -> Any:
    """Expand the shorthand `batch: SIZE` or `batch: FILE` into a section. Return any other value unchanged."""
    if not isinstance(value, int | str):
        return value
    size = parse_size(expand_known(value) if isinstance(value, str) else value)
    is_file = isinstance(size, str) and not size.isdigit()
    return {"trace" if is_file else "size": value}


def _with_indices(raw: dict[str, Any], names: tuple[str, ...], text: str) -> Key:
    """Return an override's key with numbers for the items of lists. The number after the last item adds one."""
    key: list[str | int] = []
    for name in names:
        items = value_at(raw, tuple(key))
        if not isinstance(items, list):
            key.append(name)
            continue
        if not (name.isascii() and name.isdigit() and int(name) <= len(items)):
            raise InputError(
                f"the override '{text}': `{key[-1]}` is a list of {len(items)} item(s). Name one by its number, from "
                f"0, or add one as {len(items)}."
            )
        if int(name) == len(items):
            items.append(None)
        key.append(int(name))
    return tuple(key)


def _apply_override(raw: dict[str, Any], key: Key, value: Any, text: str, trace_end_given: bool) -> None:
    """Set one key in `raw`, and remove the keys that the new value makes obsolete."""
    section: Any = raw
    for name in key[:-1]:
        if value_at(section, (name,)) is None or (isinstance(section[name], bool) and name in _SWITCHES):
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict | list):
            raise InputError(f"the override '{text}': `{name}` is a single value and has no keys. Set it as a whole.")
    # A new batch source, backend or schedule replaces the old one, along with the keys that belonged to the old one.
    if key[0] == "batch" and len(key) > 1 and key[1] in SOURCES and value is not None:
        batch = raw["batch"]
        old_sources = [other for other in set(SOURCES) - {key[1]} if batch.pop(other, None) is not None]
        # A saved config spells out the old source's default `trace_end`, which may not suit the new source.
        has_old_default = any(batch.get("trace_end") == SHAPES.get(other, "stop") for other in old_sources)
        if key[1] not in ("trace", *SHAPES) or (has_old_default and key[1] in SHAPES and not trace_end_given):
            batch.pop("trace_end", None)
    if key == ("batch",) and isinstance(raw.get("batch"), dict) and isinstance(_batch_section(value), dict):
        micro_batch_settings = {name: raw["batch"][name] for name in MICRO_BATCH_KEYS if name in raw["batch"]}
        # Another source of sizes does not change what fits in memory.
        value = micro_batch_settings | _batch_section(value)
    if key == ("sync", "backend") and isinstance(value, str):
        old = SECTIONS.get(str(section.get("backend", "all-reduce")))
        if old and old is not SECTIONS.get(value):
            for name in old.model_fields:
                if name != "diloco" or value == "gossip":
                    section.pop(name, None)
    if key == ("lr", "schedule"):
        if value != "wsd":
            section.pop("decay", None)
        if value == "constant":
            section.pop("floor", None)
    section[key[-1]] = value
