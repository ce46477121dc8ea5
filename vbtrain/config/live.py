"""From the arguments of `vbtrain set` to a request that a live run can take."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from vbtrain import yamlfile
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import make_config, parse_override
from vbtrain.config.schedule import read_configured_trace
from vbtrain.errors import InputError, suggest
from vbtrain.files import read_text
from vbtrain.options.batch import SOURCES
from vbtrain.options.engine import CUT_KEYS
from vbtrain.schedule.sources import pack_source
from vbtrain.sizes import parse_size

_KEYS = ("stop", "optimizer.lr", "eval.every", "checkpoint.every")
_OF_BATCH = [f"batch.{key}" for key in (*SOURCES, "trace_end")]
_STAND_IN = {"model": "mlp", "data": "digits", "batch": 1, "stop": 1}


def make_request(config_file: Path, overrides: Sequence[str]) -> dict[str, Any]:
    keys = {_live_key(override) for override in overrides}
    raw = _live_sections(config_file)
    micro = raw["batch"].get("micro") if isinstance(raw["batch"], dict) else None
    config, locations = make_config(raw, overrides, ConfigLocations(str(config_file)), config_file.absolute().parent)
    plain, touched = config.values(), {key[:2] for key in locations.overrides}
    if len(sources := sorted(str(key[1]) for key in touched if key[0] == "batch" and {*key[1:]} & {*SOURCES})) > 1:
        raise InputError(f"Give one source of batches, and not {' and '.join(sources)}.")
    if ("batch",) in touched and "micro" in config.batch.model_fields_set and config.batch.micro != parse_size(micro):
        raise InputError("`batch.micro` cannot change in a live run. Leave it out.")
    if "optimizer.lr" in keys and config.optimizer.lr is None:
        raise InputError("`optimizer.lr` takes a positive number.")
    request: dict[str, Any] = {"set": {key: reduce(getitem, key.split("."), plain) for key in sorted(keys)}}
    if touched & {("batch",), ("batch", "trace")} and (trace := read_configured_trace(config)):
        request["trace"] = pack_source(trace)
    return request


def _live_sections(config_file: Path) -> dict[str, Any]:
    """Return a config with only those of the run's settings that may change, since the others may need secrets."""
    saved, _ = yamlfile.parse(read_text(config_file, "config", yamlfile.MAX_BYTES), str(config_file))
    if not (isinstance(saved, dict) and "data" in saved):  # a script's run has no config
        return dict(_STAND_IN)
    return _STAND_IN | {name: saved[name] for name in ("batch", "stop", "eval", "checkpoint") if name in saved}


def _live_key(override: str) -> str:
    key = ".".join(parse_override(override)[0][:2])
    if key == "batch" or key in _OF_BATCH:
        return "batch"
    if key not in _KEYS:
        known = key.removeprefix("batch.") in CUT_KEYS
        hint = "" if known else f" {suggest(key, [*_KEYS, *_OF_BATCH])}"
        raise InputError(
            f"'{key}' cannot change in a live run.{hint} For any other key, use `vbtrain stop`, and then "
            "`vbtrain resume` with it."
        )
    return key
