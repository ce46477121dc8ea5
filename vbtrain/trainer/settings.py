"""Compares and edits a run's config, so that its changes can be recorded and an audit can undo them."""

import copy
from collections.abc import Mapping
from typing import Any

from vbtrain.tasks.catalog import LANGUAGE_DATA
from vbtrain.variables import value_at

Plain = dict[str, Any]

_EVALUATION_KEYS = ("loss", "precision", "model.name", "model.args", "data.name", "data.args", "data.collate")
_UNSPLIT_SECTIONS = ("optimizer", "batch", "sync")  # their sets of keys vary, so each is compared as one value


def flattened(config: Mapping[str, Any]) -> Plain:
    """Return the config flattened by one level, with keys such as `stop`, `data.args` and `batch`."""
    flat: Plain = {}
    for name, value in config.items():
        if isinstance(value, dict) and name not in _UNSPLIT_SECTIONS:
            flat |= {f"{name}.{key}": setting for key, setting in value.items()}
        else:
            flat[name] = value
    return flat | {"sync.diloco": config.get("sync", {}).get("diloco")}  # the rest of `sync` cannot affect results


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> Plain:
    """Return a copy of the config with `values` set. Their keys are dotted, and a number is a list's index."""
    changed = copy.deepcopy(dict(config))
    for dotted, value in values.items():
        *path, key = dotted.split(".")
        section: Any = changed
        for name in path:
            section = section[int(name)] if isinstance(section, list) else section.setdefault(name, {})
        section[key] = copy.deepcopy(value)
    return changed


def without_source_weights(config: Mapping[str, Any]) -> Plain:
    """Return a copy of the config without the weights of a mixture, which may change within one experiment."""
    stripped = copy.deepcopy(dict(config))
    if value_at(stripped, ("data", "name")) in LANGUAGE_DATA:
        for source in value_at(stripped, ("data", "args", "sources")) or ():
            source.pop("weight", None)
    return stripped


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the flattened keys that both configs have with different values, except `workers` and `sync`."""
    old = flattened(before)
    new = flattened(after)
    return [key for key in new if key in old and old[key] != new[key] and key not in ("workers", "sync")]


def changed_files(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return the paths that are in both mappings with different hashes."""
    return [path for path in after if path in before and before[path] != after[path]]


def changes_evaluation(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Return whether the configs differ in a setting that affects the result of an evaluation."""
    return any(key in _EVALUATION_KEYS for key in changed_keys(before, after))
