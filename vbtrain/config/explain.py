"""Turn pydantic's findings into messages with a place and a fix."""

import typing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from vbtrain.config.schema import Config
from vbtrain.config.sync import SECTIONS
from vbtrain.errors import InputError, suggest
from vbtrain.yamlfile import Key

_SHOWN = 10


@dataclass
class ConfigLocations:
    """Where each key was set."""

    source: str
    lines: dict[Key, int] = field(default_factory=dict)
    overrides: dict[Key, str] = field(default_factory=dict)

    def find(self, key: Key) -> str:
        for length in range(len(key), 0, -1):
            if key[:length] in self.overrides:
                return f"the override '{self.overrides[key[:length]]}'"
        # Where a section's keys clash, an override of one of them is the likely cause.
        within = " and ".join(f"'{text}'" for other, text in self.overrides.items() if other[: len(key)] == key)
        lines = [self.lines[key[:length]] for length in range(len(key), 0, -1) if key[:length] in self.lines]
        place = f"{self.source}, line {lines[0]}" if lines else self.source
        if within:
            return f"{place}, with the override {within}" if lines else f"the override {within}"
        return place

    def error(self, dotted: str, message: object) -> InputError:
        key = tuple(int(part) if part.isdigit() else part for part in dotted.split("."))
        return InputError(f"{self.find(key)}: {dotted}: {message}")

    @contextmanager
    def blame(self, dotted: str) -> Iterator[None]:
        """Give errors from code that knows no config the place of a key."""
        try:
            yield
        except InputError as error:
            raise self.error(dotted, error) from None


def explain(error: ValidationError, locations: ConfigLocations) -> InputError:
    found: dict[Key, list[Any]] = {}
    for problem in error.errors():
        found.setdefault(_walk(problem["loc"])[0], []).append(problem)
    messages = [
        f"{locations.find(key)}: {'.'.join(map(str, key))}: {_describe(key, problems)}"
        for key, problems in sorted(found.items(), key=lambda item: item[1][0]["type"] == "missing")
    ]
    return InputError("\n".join(messages[:_SHOWN]))


def _walk(location: Key) -> tuple[Key, type[BaseModel]]:
    """The keys in a pydantic location, without its labels for union members, and the section of the last."""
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
            parent, known = section, section.model_fields.get(item)
            section = _section_in(known.annotation) if known else None
    return tuple(keys), parent


def _section_in(annotation: Any) -> type[BaseModel] | None:
    candidates = (annotation, *typing.get_args(annotation))
    return next((kind for kind in candidates if typing.get_origin(kind) is None and _is_section(kind)), None)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _describe(key: Key, problems: list[Any]) -> str:
    problem = problems[0]
    kind, value = problem["type"], problem["input"]
    shown = repr(value)[:60]
    if kind == "extra_forbidden":
        return _unknown_key(key, _walk(problem["loc"])[1])
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "union_tag_invalid":
        return f"unknown backend '{problem['ctx']['tag']}'. {suggest(problem['ctx']['tag'], SECTIONS)}"
    if kind in ("model_type", "model_attributes_type"):
        hint = " The learning rate itself is optimizer.lr." if key == ("lr",) else ""
        return f"expected a section of keys, not {shown}.{hint}"
    if kind == "literal_error" and len(problems) == 1 and (names := problem["ctx"]["expected"].split("'")[1::2]):
        return f"{shown} is not known. {suggest(str(value), names)}"
    if own := [str(each["ctx"]["error"]) for each in problems if each["type"] == "value_error"]:
        return own[0]
    wanted = dict.fromkeys(each["msg"].removeprefix("Input should be ").split(", unable")[0] for each in problems)
    return f"expected {' or '.join(wanted)}, not {shown}."


def _unknown_key(key: Key, section: type[BaseModel]) -> str:
    name = str(key[-1])
    if key[0] == "sync" and len(key) == 2:
        for backend, other in SECTIONS.items():
            if name in other.model_fields:
                return f"this key is for `backend: {backend}`. Remove it or change the backend."
    for label, known in Config.model_fields.items():
        other_section = _section_in(known.annotation)
        if other_section and name in other_section.model_fields:
            return f"unknown key. Did you mean '{label}.{name}'?"
    return f"unknown key. {suggest(name, section.model_fields)}"
