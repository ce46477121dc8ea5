"""Declare the options of the learning rate, which are the keys of the config's `lr` section."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from vbtrain.errors import InputError, suggest
from vbtrain.fields import Length, LengthOrZero, Positive, Size, default
from vbtrain.schedule.rules import RULES, SCHEDULES, Shape


def check_shape(shape: Any) -> Shape:
    """Return `shape` if it is a known schedule name, a `file.py:function` reference or a callable."""
    if not (callable(shape) or ":" in str(shape) or shape in SCHEDULES):
        raise InputError(f"{shape!r} is not known. {suggest(str(shape), SCHEDULES)} Your own is file.py:function.")
    return shape


_SHAPE_SCHEMA = WithJsonSchema({"anyOf": [{"enum": list(SCHEDULES)}, {"type": "string", "pattern": ":"}]})


@dataclass(kw_only=True)
class RateOptions:
    """The learning-rate options that config files and the engine share."""

    rule: Literal[tuple(RULES)] = "root"  # type: ignore[valid-type]
    """The formula that adapts the learning rate to each step's batch size."""
    reference_batch: Size | None = None
    """The batch size at which `optimizer.lr` applies unchanged. By default it is the run's first batch size."""
    schedule: Annotated[Shape, PlainValidator(check_shape), _SHAPE_SCHEMA] = "constant"
    """How the rate decays: `constant`, `cosine`, `linear`, `step`, `wsd`, or your own `file.py:function`."""
    warmup: LengthOrZero = default("0 steps")
    """The duration of a linear warm-up."""
    milestones: list[Length] = default(())
    """For the schedule `step`: the points in the run, as durations, at which the rate is multiplied by `factor`."""
    factor: Positive = 0.1
    """For the schedule `step`: what the rate is multiplied by at each milestone."""
    decay: Length | None = None
    """For the schedule `wsd`: the duration of the linear decay at the end of the run."""
    floor: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the rate at which a decay ends."""
    scale_decay: bool = False
    """Whether to scale the weight decay with the batch, so that the decay for each sample stays the same."""
    clock: Literal["auto", "samples"] = "auto"
    """For the rule `adascale`: `auto` measures the schedule and `stop` in AdaScale's scale-invariant steps, and
    `samples` measures them in samples.
    """
