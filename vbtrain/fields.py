"""Define the annotated types of options.

An option is declared once, in a plain dataclass with these annotations. The library builds that dataclass, and the
config's section inherits from it, which makes pydantic check the YAML against the same declaration.
"""

import ast
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)

from vbtrain.dtypes import dtype_name
from vbtrain.duration import AUTO, Duration
from vbtrain.errors import InputError, OptionError, require_choice, suggest
from vbtrain.sizes import MAX_BATCH, Tokens, parse_size, plain_size, sized

T = TypeVar("T")
S = TypeVar("S", bound="Section")

MAX_PROCESSES = 1024  # the limit for workers, for loaders per worker, and for threads per worker
MAX_WAIT_SECONDS = 30 * 24 * 3600  # seconds


def _describe_keys(schema: dict[str, Any], section: type) -> None:
    """Add each key's docstring to a section's JSON schema. pydantic would miss those inherited from a dataclass."""
    for base in reversed(section.__mro__):
        if not base.__module__.startswith("vbtrain."):
            continue
        definition = ast.parse(inspect.getsource(base)).body[0]
        for statements in pairwise(ast.iter_child_nodes(definition)):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                    schema["properties"][key]["description"] = " ".join(text.split())


class Section(BaseModel):
    """The base of the config's sections. It refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", validate_default=True, allow_inf_nan=False, json_schema_extra=_describe_keys
    )


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"Expected a number, not {str(value).lower()}.")
    return value


def _parse_positive_duration(value: Any, time: bool = False) -> Duration:
    duration = Duration.parse(value, time=time)
    if not duration:
        raise InputError(f"Expected more than '{duration}'.")
    return duration


def _interval_or_auto(value: Any) -> Duration:
    return AUTO if str(value) == "auto" else _parse_positive_duration(value, time=True)


def _parse_seconds(value: Any) -> Duration:
    duration = Duration.parse(value, bare="seconds", time=True)
    if duration.unit != "seconds" or not duration:
        raise InputError(f"Expected a time, like '30 seconds', not '{value}'.")
    if duration.amount > MAX_WAIT_SECONDS:
        raise InputError(f"'{value}' is too long a wait: the limit is {MAX_WAIT_SECONDS // 3600} hours.")
    return duration


def _parse_batch_size(value: Any, check: Callable[[Any], int]) -> int:
    size = parse_size(value)
    if isinstance(size, str) and re.search(r"\d\s*[^\W\d_]", size):  # a number with an unknown unit
        raise InputError(f"expected a valid integer, or tokens like '4096 tokens', not {value!r}.")
    return sized(check(size), isinstance(size, Tokens))


def _switch_to_section(value: Any) -> Any:
    """Turn `true` into a section with its defaults, and `false` into no section."""
    if value is True:
        return {}
    return None if value is False else value


_NUMERIC = BeforeValidator(_reject_bool)
_AS_TEXT = PlainSerializer(str)
_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})

Whole = Annotated[int, Field(ge=0), _NUMERIC]
Count = Annotated[int, Field(ge=1, le=MAX_BATCH), _NUMERIC]
Size = Annotated[
    Count,
    WrapValidator(_parse_batch_size),
    PlainSerializer(plain_size),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": "(tokens|samples)$"}]}),
]
SizeOrAuto = Annotated[
    Size,
    WrapValidator(lambda value, check: value if value == "auto" else check(value)),
    WithJsonSchema(
        {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": "^auto$|(tokens|samples)$"}]}
    ),
]
Threads = Annotated[int, Field(ge=1, le=MAX_PROCESSES), _NUMERIC]
Positive = Annotated[float, Field(gt=0), _NUMERIC]
Length = Annotated[Duration, PlainValidator(_parse_positive_duration), _AS_TEXT, _TEXT_OR_NUMBER]
LengthOrZero = Annotated[
    Duration, PlainValidator(lambda value: Duration.parse(0 if value is None else value)), _AS_TEXT, _TEXT_OR_NUMBER
]
Interval = Annotated[Duration, PlainValidator(partial(_parse_positive_duration, time=True)), _AS_TEXT, _TEXT_OR_NUMBER]
IntervalOrAuto = Annotated[Duration, PlainValidator(_interval_or_auto), _AS_TEXT, _TEXT_OR_NUMBER]
Seconds = Annotated[Duration, PlainValidator(_parse_seconds), _AS_TEXT, _TEXT_OR_NUMBER]
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(dtype_name), _TEXT_OR_NUMBER]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Auto = Literal["auto"]
ON_OR_OFF = BeforeValidator(_switch_to_section)


def default(value: object) -> Any:
    """Return `value` typed as Any, so that a default can be written as a user would write it, such as '10 minutes'."""
    return value


def values_of(options: Any, declared_in: type) -> dict[str, Any]:
    """Return the fields of the dataclass `declared_in` by name, from an object that inherits them."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(declared_in)}


def check_choices(options: Any, **registries: Iterable[str]) -> None:
    """Check that each Literal field of a dataclass has an allowed value. The library has no pydantic to do so.

    `registries` gives the allowed values of a field, in place of those in its annotation.
    """
    for field in dataclasses.fields(options):
        if get_origin(field.type) is Literal:
            require_choice(field.name, getattr(options, field.name), registries.get(field.name, get_args(field.type)))


def take_options(kind: type[T], given: Mapping[str, Any]) -> tuple[T, dict[str, Any]]:
    """Return the dataclass `kind` built from its keys in `given`, and the remaining keys."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    options = kind(**{key: given[key] for key in given.keys() & names})
    remaining = {key: value for key, value in given.items() if key not in names}
    return options, remaining


def read_section(kind: type[S], name: str, given: Any) -> S:
    """Validate a dictionary that was passed to the library as the section `kind`. Errors name it as `name`."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        problems = [problem for problem in error.errors() if problem["loc"][:1] == location[:1]]
        # After the key, a location has the indices of list items, and pydantic's labels for the members of a union.
        indices = [item for item in location[1:] if isinstance(item, int)]
        key = ".".join(map(str, [name, *location[:1], *indices]))
        if problems[0]["type"] == "extra_forbidden":
            raise OptionError(key, f"unknown key. {suggest(str(location[0]), kind.model_fields)}") from None
        raise OptionError(key, describe_invalid_value(problems)) from None


def describe_invalid_value(problems: list[Any]) -> str:
    """Return one message for pydantic's errors about one value. A union has an error for each of its members."""
    value = problems[0]["input"]
    shown = repr(value)[:60]
    if len(problems) == 1 and problems[0]["type"] == "literal_error":
        names = problems[0]["ctx"]["expected"].split("'")[1::2]
        if names:
            return f"{shown} is not known. {suggest(str(value), names)}"
    for problem in problems:
        if problem["type"] == "value_error":  # from one of our validators
            return str(problem["ctx"]["error"])
    expected = dict.fromkeys(entry["msg"].removeprefix("Input should be ").split(", unable")[0] for entry in problems)
    return f"expected {' or '.join(expected)}, not {shown}."
