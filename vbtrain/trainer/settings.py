"""A run's config as it changes, and the record from which an audit can go back through those changes."""

import copy
from collections.abc import Mapping
from typing import Any

Plain = dict[str, Any]

_OF_EVALUATION = ("loss", "precision", "model.name", "model.args", "data.name", "data.args", "data.collate")
_WHOLE = ("optimizer", "batch", "sync")  # sections whose keys come and go


def flattened(config: Mapping[str, Any]) -> Plain:
    """Keys such as `stop`, `data.args` and `batch`."""
    flat: Plain = {}
    for name, value in config.items():
        split = isinstance(value, dict) and name not in _WHOLE
        flat |= {f"{name}.{key}": each for key, each in value.items()} if split else {name: value}
    return flat | {"sync.diloco": config.get("sync", {}).get("diloco")}  # the rest of `sync` leaves the result alone


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> Plain:
    changed = copy.deepcopy(dict(config))
    for dotted, value in values.items():
        name, _, key = dotted.partition(".")
        changed[name] = changed.get(name, {}) | {key: value} if key else copy.deepcopy(value)
    return changed


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    old, new = flattened(before), flattened(after)
    return [key for key in new if key in old and old[key] != new[key] and key not in ("workers", "sync")]


def changed_files(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return the paths for which both mappings have a hash, and not the same."""
    return [path for path in after if path in before and before[path] != after[path]]


def changes_evaluation(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    return any(key in _OF_EVALUATION for key in changed_keys(before, after))
