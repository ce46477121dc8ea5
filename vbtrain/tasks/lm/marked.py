"""Write a sample of tokens as a text in which «» enclose what is learnt."""

import itertools
import re
from collections.abc import Callable, Sequence

from vbtrain.tasks.lm.turns import shared_length
from vbtrain.tasks.losses import IGNORED

Decode = Callable[[list[int]], str]
Stretch = tuple[str, bool]  # a text, and whether it is learnt

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def stretches(decode: Decode, inputs: Sequence[int], targets: Sequence[int], positions: Sequence[int]) -> list[Stretch]:
    """Return a sample's text in stretches. Each target is the token that follows its input.

    Where `positions` restart, another document begins. The last token of each is only a target.
    """
    found = []
    starts = [place for place, position in enumerate(positions) if position == 0]
    for start, end in itertools.pairwise([*starts, len(inputs)]):
        tokens = list(inputs[start:end])
        learnt = [False, *(target != IGNORED for target in targets[start:end])]
        if learnt[-1]:
            tokens.append(targets[end - 1])
        found += _document(decode, tokens, learnt[: len(tokens)])
    return found


def _document(decode: Decode, tokens: list[int], learnt: list[bool]) -> list[Stretch]:
    """Return one document's stretches. Each is decoded from the start, as a token's text depends on earlier ones."""
    whole = decode(tokens)
    found = []
    count = done = 0
    for is_learnt, group in itertools.groupby(learnt):
        count += len(list(group))
        end = max(done, shared_length(whole, decode(tokens[:count])))
        found.append((whole[done:end], is_learnt))
        done = end
    return found


def marked_text(parts: Sequence[Stretch]) -> str:
    return "".join(f"«{text}»" if learnt else text for text, learnt in parts)


def printable(text: str) -> str:
    """Return a text whose control characters cannot act on a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)
