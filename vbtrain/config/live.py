"""Turn the arguments of `vbtrain set` into a request for a live run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vbtrain import yamlfile
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import make_config, parse_override
from vbtrain.config.schedule import read_configured_trace
from vbtrain.errors import InputError, suggest
from vbtrain.files import read_text
from vbtrain.options.batch import SOURCES
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.schedule.data_settings import SKIP, is_data_key, parse_setting
from vbtrain.schedule.sources import pack_source
from vbtrain.sizes import parse_size
from vbtrain.variables import value_at

_LIVE_KEYS = ("stop", "optimizer.lr", "eval.every", "checkpoint.every")
_LIVE_BATCH_KEYS = [f"batch.{key}" for key in (*SOURCES, "trace_end")]
_PLACEHOLDER_CONFIG = {"model": "mlp", "data": "digits", "batch": 1, "stop": 1}


def make_request(config_file: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Validate the overrides against the run's config, and return the request that applies them."""
    parsed = {override: parse_override(override) for override in overrides}
    data = {".".join(key): value for key, value in parsed.values() if is_data_key(".".join(key))}
    overrides = [override for override in overrides if ".".join(parsed[override][0]) not in data]
    keys = {_live_key(override) for override in overrides}
    raw = _live_sections(config_file)
    micro = raw["batch"].get("micro") if isinstance(raw["batch"], dict) else None
    config, locations = make_config(raw, overrides, ConfigLocations(str(config_file)), config_file.absolute().parent)
    values = config.values()
    overridden = {key[:2] for key in locations.overrides}
    sources = sorted(str(key[1]) for key in overridden if key[0] == "batch" and {*key[1:]} & {*SOURCES})
    if len(sources) > 1:
        raise InputError(f"Give one source of batches, and not {' and '.join(sources)}.")
    if (
        ("batch",) in overridden
        and "micro" in config.batch.model_fields_set
        and config.batch.micro != parse_size(micro)
    ):
        raise InputError("`batch.micro` cannot change in a live run. Leave it out.")
    if "optimizer.lr" in keys and config.optimizer.lr is None:
        raise InputError("`optimizer.lr` takes a positive number.")
    request: dict[str, Any] = {"set": {key: value_at(values, tuple(key.split("."))) for key in sorted(keys)}}
    request["set"] |= {key: parse_setting(key, value) for key, value in data.items()}
    if overridden & {("batch",), ("batch", "trace")}:
        trace = read_configured_trace(config)
        if trace:
            request["trace"] = pack_source(trace)
    return request


def _live_sections(config_file: Path) -> dict[str, Any]:
    """Return a config with only those of the run's settings that may change, since the others may need secrets."""
    saved, _ = yamlfile.parse(read_text(config_file, "config", yamlfile.MAX_BYTES), str(config_file))
    if not (isinstance(saved, dict) and "data" in saved):  # a script's run has no config
        return dict(_PLACEHOLDER_CONFIG)
    return _PLACEHOLDER_CONFIG | {
        name: saved[name] for name in ("batch", "stop", "eval", "checkpoint") if name in saved
    }


def _live_key(override: str) -> str:
    """Return the setting that an override changes. Raise if that setting cannot change in a live run."""
    key = ".".join(parse_override(override)[0][:2])
    if key == "batch" or key in _LIVE_BATCH_KEYS:
        return "batch"
    if key in (SKIP, "data.args"):
        raise InputError(
            f"'{override.partition('=')[0]}' cannot change in a live run. Of the data, only `{SKIP}` as a whole can, "
            "and a source's weight, like data.args.sources.0.weight=0.2. For anything else, use `vbtrain stop`, and "
            "then `vbtrain resume` with it."
        )
    if key not in _LIVE_KEYS:
        is_valid_key = key.removeprefix("batch.") in MICRO_BATCH_KEYS
        hint = "" if is_valid_key else f" {suggest(key, [*_LIVE_KEYS, SKIP, *_LIVE_BATCH_KEYS])}"
        raise InputError(
            f"'{key}' cannot change in a live run.{hint} For any other key, use `vbtrain stop`, and then "
            "`vbtrain resume` with it."
        )
    return key
