"""Turn pydantic's validation errors into messages that say where a key was set and how to fix it."""

import typing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from vbtrain.config.schema import Config
from vbtrain.config.sync import SECTIONS
from vbtrain.errors import InputError, suggest
from vbtrain.fields import describe_invalid_value
from vbtrain.redaction import Key

_MAX_MESSAGES = 10


@dataclass
class ConfigLocations:
    """Records the file line or the override at which each key was set."""

    source: str
    lines: dict[Key, int] = field(default_factory=dict)
    overrides: dict[Key, str] = field(default_factory=dict)

    def find(self, key: Key) -> str:
        """Return where a key was set, as text for an error message."""
        for length in range(len(key), 0, -1):
            if key[:length] in self.overrides:
                return f"the override '{self.overrides[key[:length]]}'"
        # If a section's keys conflict, an override of one of them is the likely cause.
        inner_overrides = " and ".join(
            f"'{text}'" for other, text in self.overrides.items() if other[: len(key)] == key
        )
        lines = [self.lines[key[:length]] for length in range(len(key), 0, -1) if key[:length] in self.lines]
        place = f"{self.source}, line {lines[0]}" if lines else self.source
        if inner_overrides:
            return f"{place}, with the override {inner_overrides}" if lines else f"the override {inner_overrides}"
        return place

    def error(self, dotted: str, message: object) -> InputError:
        """Return an error about a dotted key, prefixed with where the key was set."""
        key = tuple(int(part) if part.isdigit() else part for part in dotted.split("."))
        return InputError(f"{self.find(key)}: {dotted}: {message}")

    @contextmanager
    def errors_at(self, dotted: str) -> Iterator[None]:
        """Add a key and its location to any InputError raised in the block, for code that does not know the config."""
        try:
            yield
        except InputError as error:
            raise self.error(dotted, error) from None


def explain(error: ValidationError, locations: ConfigLocations) -> InputError:
    """Return an error with one line for each invalid key, up to a limit. Missing keys come last."""
    problems_by_key: dict[Key, list[Any]] = {}
    for problem in error.errors():
        problems_by_key.setdefault(_resolve_location(problem["loc"])[0], []).append(problem)
    messages = [
        f"{locations.find(key)}: {'.'.join(map(str, key))}: {_describe(key, problems)}"
        for key, problems in sorted(problems_by_key.items(), key=lambda item: item[1][0]["type"] == "missing")
    ]
    return InputError("\n".join(messages[:_MAX_MESSAGES]))


def _resolve_location(location: Key) -> tuple[Key, type[BaseModel]]:
    """Return the keys in a pydantic location, without its union labels, and the section that has the last key."""
    keys: list[str | int] = []
    parent: type[BaseModel] = Config
    section: type[BaseModel] | None = Config
    for item in location:
        if keys == ["sync"] and item in SECTIONS:
            section = SECTIONS[str(item)]
        elif isinstance(item, int):
            keys.append(item)
        elif section is not None:
            keys.append(item)
            parent = section
            field_info = section.model_fields.get(item)
            section = _section_in(field_info.annotation) if field_info else None
    return tuple(keys), parent


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the section class in a field's annotation, or None if it has none."""
    candidates = (annotation, *typing.get_args(annotation))
    return next((kind for kind in candidates if typing.get_origin(kind) is None and _is_section(kind)), None)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _describe(key: Key, problems: list[Any]) -> str:
    """Return the message for the validation errors of one key."""
    problem = problems[0]
    kind = problem["type"]
    if kind == "extra_forbidden":
        return _unknown_key(key, _resolve_location(problem["loc"])[1])
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "union_tag_invalid":
        return f"unknown backend '{problem['ctx']['tag']}'. {suggest(problem['ctx']['tag'], SECTIONS)}"
    if kind in ("model_type", "model_attributes_type"):
        hint = " The learning rate itself is optimizer.lr." if key == ("lr",) else ""
        return f"expected a section of keys, not {repr(problem['input'])[:60]}.{hint}"
    return describe_invalid_value(problems)


def _unknown_key(key: Key, section: type[BaseModel]) -> str:
    """Return the message for an unknown key, with the backend, section or spelling that the user probably meant."""
    name = str(key[-1])
    if key[0] == "sync" and len(key) == 2:
        for backend, other in SECTIONS.items():
            if name in other.model_fields:
                return f"this key is for `backend: {backend}`. Remove it or change the backend."
    for section_name, field_info in Config.model_fields.items():
        other_section = _section_in(field_info.annotation)
        if other_section and name in other_section.model_fields:
            return f"unknown key. Did you mean '{section_name}.{name}'?"
    return f"unknown key. {suggest(name, section.model_fields)}"
