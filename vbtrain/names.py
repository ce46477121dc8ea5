"""Handle the names of a model's tensors, and the patterns that select them. Nothing here imports torch."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vbtrain.errors import InputError

_WRAPPERS = re.compile(r"(?<![^./])(_orig_mod|_checkpoint_wrapped_module)\.")  # torch.compile; checkpoint_wrapper


def unwrapped(name: str) -> str:
    """Return a tensor's name without the parts that wrappers around its modules have added."""
    return _WRAPPERS.sub("", name)


def matching(names: Iterable[str], patterns: Sequence[str], option: str, what: str = "parameter") -> set[str]:
    """Return the names that match any shell-style pattern, in full or in consecutive dotted parts.

    A pattern that matches nothing is an error, whose message names `option` and calls the names `what`.
    """
    names = list(names)
    if isinstance(patterns, str):
        patterns = [patterns]
    matched = set()
    for pattern in patterns:
        hits = {name for name in names if fnmatch.fnmatchcase(f".{unwrapped(name)}.", f"*.{unwrapped(pattern)}.*")}
        if not hits:
            examples = (
                f"Names are like {', '.join(names[:4])}. A tied parameter goes by the first of its names."
                if names
                else "The model has none."
            )
            raise InputError(f"`{option}`: '{pattern}' matches no {what}. {examples}")
        matched |= hits
    return matched


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a state whose keys begin with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def listed(names: Iterable[str]) -> str:
    """Format names for a message about the first one, with up to three others in parentheses."""
    first, *rest = [f"'{name}'" for name in names]
    more = f" and {len(rest) - 3} more" if len(rest) > 3 else ""
    return f"{first} (also {', '.join(rest[:3])}{more})" if rest else first
