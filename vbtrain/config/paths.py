"""Make the paths in a config absolute, and refuse URLs where only a path will do."""

import os
import re
from pathlib import Path
from typing import Any

from vbtrain.buckets.url import is_url
from vbtrain.errors import InputError, OptionError
from vbtrain.files import exists, require_local
from vbtrain.redaction import Key
from vbtrain.tasks.catalog import HUB_NAME, LANGUAGE_DATA
from vbtrain.variables import escape, expand_known, map_texts

# In these keys, `*` stands for the index of an item in a list.
_PATHS = ("batch.trace", "model.weights", "sync.identity")
FUNCTIONS = (
    "model.name",
    "data.name",
    "data.collate",
    "data.weights",
    "loss",
    "metrics",
    "optimizer.name",
    "optimizer.groups.*.name",
    "lr.schedule",
    "callbacks.*.name",
)
ROW_FUNCTIONS = ("data.args.map", "data.args.sources.*.map")  # of the built-in language data

_USER_PATH_ARGUMENTS = ("root", "path", "val_path")
_PATH_ARGUMENTS = ("root", "path", "val_path", "test_path", "cache")
_FETCHED = re.compile(r"batch\.trace|model\.weights|data\.args\.(sources\.\*\.)?(root|(val_|test_)?path)(\.\*)?")
_HUB_ARGUMENTS = ("pretrained", "config", "tokenizer", "chat_template")


def key_pattern(key: Key) -> str:
    """Return a key in dotted form, with `*` for each index of a list."""
    return ".".join("*" if isinstance(name, int) else name for name in key)


def anchor_paths(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a copy of a config whose relative paths start from `folder`. Its variables stay unexpanded."""

    def anchor(text: str, key: Key) -> str:
        try:
            return _anchor(text, key_pattern(key), raw, folder)
        except InputError as error:
            raise OptionError(".".join(map(str, key)), str(error)) from None

    return map_texts(raw, anchor)


def _anchor(text: str, pattern: str, raw: dict[str, Any], folder: Path) -> str:
    """Return the value of the key `pattern`, made absolute if it is a local path."""
    if pattern == "output" and is_url(expand_known(text)):
        return text
    if pattern == "output":  # it is relative to the working folder
        require_local(expand_known(text))
    if _FETCHED.fullmatch(pattern) and is_url(expand_known(text)):
        return text
    if pattern in _PATHS:
        return _absolute(text, folder)
    if pattern in FUNCTIONS:
        return _anchor_function(text, folder)
    section, _, argument = pattern.partition(".args.")
    if section not in ("model", "data"):
        return text
    name = expand_known(str(raw[section].get("name")))
    if ":" in name:  # the user's own function may take a URL or a hub name
        is_local = argument in _USER_PATH_ARGUMENTS and "://" not in expand_known(text) and _exists_in(folder, text)
        return _absolute(text, folder) if is_local else text
    if name in LANGUAGE_DATA:
        if pattern in ROW_FUNCTIONS:
            return _anchor_function(text, folder)
        argument = argument.removeprefix("sources.*.").removesuffix(".*")
        if argument.endswith("path") and HUB_NAME.fullmatch(expand_known(text)) and not _exists_in(folder, text):
            return text
    if argument in _PATH_ARGUMENTS:
        return _absolute(text, folder)
    if argument in _HUB_ARGUMENTS and text != "bytes" and _exists_in(folder, text):
        return _absolute(text, folder)
    return text


def _anchor_function(text: str, folder: Path) -> str:
    """Make a `file.py:function` reference absolute, and return any other name unchanged."""
    names_a_file = expand_known(text).rpartition(":")[0].endswith(".py")
    return _absolute(text, folder) if names_a_file else text


def _exists_in(folder: Path, text: str) -> bool:
    return exists(expand_known(_absolute(text, folder)))


def _absolute(text: str, folder: Path) -> str:
    """Return a path made absolute against `folder`, with its variables unexpanded."""
    expanded = expand_known(text)
    require_local(expanded)
    if text.startswith("${") and expanded.startswith(("/", "${")):  # the variable holds the start, or is not set
        return text
    return os.path.normpath(os.path.join(escape(str(folder)), os.path.expanduser(text)))
