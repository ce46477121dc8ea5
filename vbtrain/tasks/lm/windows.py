"""Tokenise a text of any length in bounded memory.

A tokenizer needs a few hundred bytes for each character that it is given. So a long text is tokenised in windows that
overlap, and two windows are joined at a place where they agree, which gives the tokens of the whole text.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError

_WINDOW = 1 << 18  # characters
_OVERLAP = 256  # tokens
_AGREEMENT = 16  # tokens in a row


class Tokenised(NamedTuple):
    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]  # each token's first character, and the one after its last


def all_tokens(tokenizer: Any, text: str, special: bool) -> NDArray[np.uint32]:
    """Return the ids of a text. `special` adds the tokens that the tokenizer puts around one."""
    if len(text) <= _WINDOW:
        return np.array(_encode(tokenizer, text, special).ids, np.uint32)
    return np.concatenate([part.ids for part in _parts(tokenizer, text, special)])


def first_tokens(tokenizer: Any, text: str, special: bool, count: int) -> Tokenised:
    """Return the first `count` tokens of a text."""
    parts = []
    for part in _parts(tokenizer, text, special):
        parts.append(part)
        if sum(len(each.ids) for each in parts) >= count:
            break
    ids = np.concatenate([part.ids for part in parts])
    offsets = np.concatenate([part.offsets for part in parts])
    return Tokenised(ids[:count], offsets[:count])


def _parts(tokenizer: Any, text: str, special: bool) -> Iterator[Tokenised]:
    """Yield the tokens of a text in consecutive parts."""
    if len(text) <= _WINDOW:
        yield _window(tokenizer, text, 0, special)
        return
    before, after = _surrounding_tokens(tokenizer) if special else ([], [])
    yield _without_offsets(before)
    start = 0
    current = _window(tokenizer, text, start)
    while start + _WINDOW < len(text):
        end = start + _WINDOW
        overlap_from = max(len(current.ids) - _OVERLAP, len(current.ids) // 2)
        token_start = int(current.offsets[overlap_from, 0]) if len(current.ids) else end
        start = token_start if token_start > start else end
        following = _window(tokenizer, text, start)
        keep, skip = _agreement(current, overlap_from, following) or (int((current.offsets[:, 0] < start).sum()), 0)
        yield Tokenised(current.ids[:keep], current.offsets[:keep])
        current = Tokenised(following.ids[skip:], following.offsets[skip:])
    yield current
    yield _without_offsets(after)


def _agreement(current: Tokenised, overlap_from: int, following: Tokenised) -> tuple[int, int] | None:
    """Return an index into each window from which both have the same tokens at the same characters."""
    for keep in range(overlap_from, len(current.ids) - _AGREEMENT):
        skip = int(following.offsets[:_OVERLAP, 0].searchsorted(current.offsets[keep, 0]))
        ours = slice(keep, keep + _AGREEMENT)
        theirs = slice(skip, skip + _AGREEMENT)
        same_ids = np.array_equal(current.ids[ours], following.ids[theirs])
        if same_ids and np.array_equal(current.offsets[ours], following.offsets[theirs]):
            return keep, skip
    return None


def _window(tokenizer: Any, text: str, start: int, special: bool = False) -> Tokenised:
    encoding = _encode(tokenizer, text[start : start + _WINDOW], special)
    return Tokenised(np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(-1, 2) + start)


def _surrounding_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before a text, and those that it puts after it."""
    encoding = _encode(tokenizer, "a", special=True)
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def _without_offsets(ids: list[int]) -> Tokenised:
    return Tokenised(np.array(ids, np.uint32), np.zeros((len(ids), 2), np.int64))


def _encode(tokenizer: Any, text: str, special: bool) -> Any:
    try:
        return tokenizer(text, add_special_tokens=special, verbose=False).encodings[0]
    except (TypeError, ValueError):
        raise InputError("the text has half of a surrogate pair. Remove it.") from None
