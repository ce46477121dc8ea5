"""The kinds of value that config keys take."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, WithJsonSchema

from vbtrain.dtypes import dtype_name
from vbtrain.errors import InputError
from vbtrain.schedule.duration import Duration
from vbtrain.schedule.trace import MAX_BATCH


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, validate_default=True, allow_inf_nan=False)


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"Expected a number, not {str(value).lower()}.")
    return value


def _positive(value: Any, time: bool = False) -> Duration:
    duration = Duration.parse(value, time=time)
    if not duration:
        raise InputError(f"Expected more than '{duration}'.")
    return duration


def _seconds(value: Any) -> Duration:
    duration = Duration.parse(value, bare="seconds", time=True)
    if duration.unit != "seconds" or not duration:
        raise InputError(f"Expected a time, like '30 seconds', not '{value}'.")
    return duration


_NUMERIC = BeforeValidator(_not_bool)
_AS_TEXT = PlainSerializer(str)
_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})

Whole = Annotated[int, Field(ge=0), _NUMERIC]
Count = Annotated[int, Field(ge=1, le=MAX_BATCH), _NUMERIC]
Positive = Annotated[float, Field(gt=0), _NUMERIC]
Length = Annotated[Duration, PlainValidator(_positive), _AS_TEXT, _TEXT_OR_NUMBER]
LengthOrZero = Annotated[Duration, PlainValidator(lambda value: Duration.parse(value)), _AS_TEXT, _TEXT_OR_NUMBER]
Interval = Annotated[Duration, PlainValidator(partial(_positive, time=True)), _AS_TEXT, _TEXT_OR_NUMBER]
Seconds = Annotated[Duration, PlainValidator(_seconds), _AS_TEXT, _TEXT_OR_NUMBER]
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(dtype_name), _TEXT_OR_NUMBER]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Auto = Literal["auto"]


def default(text: str) -> Any:
    """A duration's default, written as a user would."""
    return Field(default=text)
