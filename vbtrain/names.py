"""The names of a model's tensors, and the patterns that choose among them. Nothing here imports torch."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vbtrain.errors import InputError

_WRAPPERS = re.compile(r"(?<![^./])(_orig_mod|_checkpoint_wrapped_module)\.")  # torch.compile; checkpoint_wrapper


def unwrapped(name: str) -> str:
    """The name that the tensor has without the wrappers around its modules."""
    return _WRAPPERS.sub("", name)


def matching(names: Iterable[str], patterns: Sequence[str], option: str, what: str = "parameter") -> set[str]:
    """Names that match a shell-style pattern as a whole, or in a run of their dotted parts."""
    names, found = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = {name for name in names if fnmatch.fnmatchcase(f".{unwrapped(name)}.", f"*.{unwrapped(pattern)}.*")}
        if not hits:
            examples = (
                f"Names are like {', '.join(names[:4])}; a tied one has its first." if names else "The model has none."
            )
            raise InputError(f"`{option}`: '{pattern}' matches no {what}. {examples}")
        found |= hits
    return found


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a state whose keys begin so, without that beginning."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def listed(names: Iterable[str]) -> str:
    """For a message that speaks of the first, and names some more."""
    first, *rest = [f"'{name}'" for name in names]
    more = f" and {len(rest) - 3} more" if len(rest) > 3 else ""
    return f"{first} (also {', '.join(rest[:3])}{more})" if rest else first
