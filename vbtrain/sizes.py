"""Sizes of batches, in samples or in tokens. Nothing here imports torch."""

import re
from collections.abc import Iterable
from typing import Any

from vbtrain.duration import Duration
from vbtrain.errors import InputError

MAX_BATCH = 2**31 - 1


class Tokens(int):
    """A size in tokens. A plain int is a size in samples."""

    def __str__(self) -> str:
        return f"{int(self)} tokens"


def parse_size(value: Any) -> Any:
    """Convert text like '4096 tokens' or '32 samples' to a number, and return anything else unchanged."""
    if not (
        isinstance(value, str) and re.fullmatch(r"\s*[\d_.]+[kKMB]?\s*(tokens?|samples?)\s*", value, re.IGNORECASE)
    ):
        return value
    size = Duration.parse(value)
    return Tokens(size.amount) if size.unit == "tokens" else int(size.amount)


def sized(size: int, tokens: bool) -> int:
    """Return `size` as `Tokens` if `tokens` is true, and as a plain int otherwise."""
    return Tokens(size) if tokens else int(size)


def plain_size(size: Any) -> Any:
    """Return a size as it is written in a config file."""
    return str(size) if isinstance(size, Tokens) else size


def are_tokens(sizes: Iterable[Any]) -> bool:
    """Return whether the sizes are in tokens, and raise InputError if only some of them are."""
    units = {isinstance(size, Tokens) for size in sizes}
    if len(units) > 1:
        raise InputError(
            "Some of these sizes are in tokens, and some in samples. Write all like '4096 tokens', or none."
        )
    return any(units)
