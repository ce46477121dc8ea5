"""Expand environment variables in a config. `${NAME}` is a variable, and `$${NAME}` is the literal text `${NAME}`."""

import os
import re
from collections.abc import Callable
from typing import Any

from vbtrain.errors import OptionError
from vbtrain.redaction import VARIABLE_PREFIX, Key, hide_secrets, is_secret_name, is_under_secret_key, remember_secret

_REFERENCE = re.compile(r"(?P<escape>\$?)\$\{(?P<name>[A-Za-z_]\w*)\}", re.ASCII)
_SHORTEST_PRIVATE_VALUE = 8


def map_texts(value: Any, function: Callable[[str, Key], Any], key: Key = ()) -> Any:
    """Return a copy of a config in which `function` has replaced each text. It also gets the text's place."""
    if isinstance(value, dict):
        return {name: map_texts(item, function, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, function, (*key, index)) for index, item in enumerate(value)]
    return function(value, key) if isinstance(value, str) else value


def value_at(config: Any, key: Key) -> Any:
    """Return the value at a place in a config, or None if there is none."""
    try:
        for name in key:
            config = config[name]
    except (LookupError, TypeError):
        return None
    return config


def escape(text: str) -> str:
    """Return what a config must hold for `expand` to give this text."""
    return _REFERENCE.sub(lambda match: f"{match['escape']}$${{{match['name']}}}", text)


def expand_known(text: str) -> str:
    """Return `text` with the variables that are set filled in, and the others left as they are."""
    return _REFERENCE.sub(lambda match: match[0][1:] if match["escape"] else os.getenv(match["name"], match[0]), text)


def expand(text: str, key: Key) -> str:
    """Return `text` with its variables filled in, or raise if one is not set. `key` is its place in the config."""
    for match in _REFERENCE.finditer(text):
        if match["escape"]:
            continue
        name = match["name"]
        if name not in os.environ:
            raise _not_set(name, key, is_whole_value=match[0] == text)
        hide_secrets(os.environ[name], key)  # so that messages also leave out its parts, such as a URL's password
        if _may_be_private(name, key):
            remember_secret(os.environ[name], match[0])
    return expand_known(text)


def _may_be_private(name: str, key: Key) -> bool:
    """Return whether messages should show the variable's name in the place of its value."""
    value = os.environ[name]
    if is_under_secret_key(key) or name.startswith(VARIABLE_PREFIX):
        return True
    if key == ("output",) or value.startswith(("/", "~", "./", "../")):
        return False
    return is_secret_name(name) or (len(value) >= _SHORTEST_PRIVATE_VALUE and not value.isdigit())


def _not_set(name: str, key: Key, is_whole_value: bool) -> OptionError:
    dotted = ".".join(map(str, key))
    if name.startswith(VARIABLE_PREFIX):
        if is_whole_value:
            problem = f"this is a secret, which was not saved. Put it in the environment variable {name}"
        else:
            problem = f"the password or token in this was not saved. Put just that in the environment variable {name}"
        return OptionError(dotted, f"{problem}, or give the whole value again with {dotted}=VALUE.")
    problem = f"the environment variable {name} is not set. Set it, or write $${{{name}}} if you mean that very text."
    return OptionError(dotted, problem)
