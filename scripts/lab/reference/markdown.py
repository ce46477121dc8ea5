"""Lay out the generated pages as the rest of the manual is laid out."""

import textwrap
from collections.abc import Iterable

_WIDTH = 130


def paragraph(text: str, indent: str = "") -> str:
    """Return `text` wrapped to the manual's width. `indent` precedes each line but the first."""
    return textwrap.fill(
        " ".join(text.split()), _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def bullets(items: Iterable[str]) -> str:
    return "\n".join(paragraph(f"- {item}", indent="  ") for item in items)


def entry(name: str, notes: list[str], description: str) -> str:
    """Return the text of a list item that describes `name`, with notes such as its default in brackets."""
    brackets = f" ({'; '.join(notes)})" if notes else ""
    return f"**`{name}`**{brackets}. {description}"


def join_page(blocks: Iterable[str]) -> str:
    notice = "<!-- scripts/reference generates this page from the code. Edit the text there. -->"
    return "\n\n".join(filter(None, [notice, *blocks])) + "\n"
