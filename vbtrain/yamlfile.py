"""Parse YAML strictly and within size limits, and record the line of every key."""

import re
from typing import Any

import yaml

from vbtrain.errors import InputError
from vbtrain.redaction import Key

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 600_000  # with aliases expanded; more than a file of MAX_BYTES can hold without them

_TAG = "tag:yaml.org,2002:"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads numbers as YAML 1.2 does: `1e-3` is a float, `010` is ten, and `12:30` and dates are text."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_INT = re.compile(r"[-+]?\d[\d_]{0,40}$")
_FLOAT = re.compile(r"[-+]?((\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf)$")
_Loader.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


class _Dumper(yaml.SafeDumper):
    """Quotes text that the loader would take for a number."""


_Dumper.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
_Dumper.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str, source: str) -> tuple[Any, dict[Key, int]]:
    """Return the value in a YAML text, and the line of each key in it. `source` names the text in error messages."""
    lines: dict[Key, int] = {}
    try:
        _check_size(text, source)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, lines
        _find_lines(root, (), lines, source)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        tabbed = "\t" in "".join(text.split("\n")[line : line + 1])
        fix = "Indent with spaces, not tabs." if tabbed else "Check its indentation, colons and quotes."
        raise InputError(f"{source}, line {line + 1}: not valid YAML: {error.problem}. {fix}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None


def _check_size(text: str, source: str) -> None:
    """Refuse a text that is too deep, or too large once its aliases are expanded.

    This walks the parser's events, which needs no recursion.
    """
    anchors: dict[str, tuple[int, int]] = {}  # for each anchor: its number of nodes, and its depth
    stack: list[list[Any]] = []  # for each open collection: its anchor, the nodes before it, its depth so far
    nodes = 0
    for event in yaml.parse(text, _Loader):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append([event.anchor, nodes, 0])
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = stack.pop()
            depth += 1
            anchors[anchor] = (nodes - before, depth)
        elif isinstance(event, yaml.AliasEvent):
            cyclic = any(anchor == event.anchor for anchor, _, _ in stack)
            size, depth = (MAX_NODES, 0) if cyclic else anchors.get(event.anchor or "", (1, 0))
            nodes += size
        elif isinstance(event, yaml.ScalarEvent):
            nodes += 1
        if stack:
            stack[-1][2] = max(stack[-1][2], depth)
        if nodes > MAX_NODES or len(stack) + depth > MAX_DEPTH:
            excess = (
                f"aliases expand to over {MAX_NODES:,} values" if nodes > MAX_NODES else f"nested over {MAX_DEPTH} deep"
            )
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{source}, line {line}: {excess}. Simplify the config.")


def _find_lines(node: yaml.Node, path: Key, lines: dict[Key, int], source: str) -> None:
    """Record in `lines` the line of each key and list item under `node`, and refuse duplicate keys."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            place = (*path, str(key.value))
            line = key.start_mark.line + 1
            if place in lines:
                raise InputError(
                    f"{source}, line {line}: '{key.value}' is already set on line {lines[place]}. Keep one."
                )
            lines[place] = line
            _find_lines(value, place, lines, source)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            lines[*path, index] = item.start_mark.line + 1
            _find_lines(item, (*path, index), lines, source)
