"""The settings of the data that may change in a live run: `data.skip`, and the weight of each source.

They are held by their keys in the config, in a form that can be compared and saved.
"""

import re
from collections.abc import Mapping
from typing import Any

from vbtrain.errors import InputError
from vbtrain.schedule.curriculum import Curriculum, describe_too_late
from vbtrain.schedule.mixture import WeightSchedule, parse_weight
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.sampling import mixed_sources
from vbtrain.schedule.skips import Skips

SKIP = "data.skip"
_WEIGHT = "data.args.sources.{}.weight"


def is_data_key(key: str) -> bool:
    return key == SKIP or bool(re.fullmatch(r"data\.args\.sources\.(0|[1-9]\d*)\.weight", key))


def parse_setting(key: str, value: Any) -> Any:
    try:
        return Skips.parse(value).plain() if key == SKIP else parse_weight(value)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def launched_settings(data: Any, skip: Any) -> dict[str, Any]:
    weights = {_WEIGHT.format(number): source.weight for number, source in enumerate(mixed_sources(data))}
    return {SKIP: Skips.parse(skip).plain()} | weights


def _weight_schedule(settings: Mapping[str, Any]) -> WeightSchedule | None:
    weights = [value for key, value in settings.items() if key != SKIP]
    return WeightSchedule(weights) if weights else None


def configure(curriculum: Curriculum, settings: Mapping[str, Any]) -> None:
    curriculum.configured_skips = Skips.of(settings[SKIP])
    curriculum.weights = _weight_schedule(settings)


def needs_token_counts(settings: Mapping[str, Any]) -> bool:
    """Return whether the weights change after a number of tokens, which all workers must then know."""
    schedule = _weight_schedule(settings)
    return schedule is not None and schedule.unit == "tokens"


def check_change(progress: Progress, settings: Mapping[str, Any], change: Mapping[str, Any]) -> list[str]:
    """Refuse a change that the run cannot take. Return a warning if it has entered a range that is to be skipped."""
    sources = len(settings) - 1
    for key in change.keys() - {SKIP}:
        if sources < 2:
            raise InputError(f"`{key}` cannot change, as this run's data is no mixture.")
        if key not in settings:
            raise InputError(
                f"There is no `{key}`: the sources are numbered from 0 to {sources - 1}. To add one, use "
                "`vbtrain stop` and `vbtrain resume`."
            )
    try:
        _weight_schedule({**settings, **change})
    except InputError as error:
        raise InputError(f"With that, {error}") from None
    offset = progress.position.offset
    skip = Skips.of(change.get(SKIP, ()))
    if late := progress.curriculum.too_late(Skips.of(pair for pair in skip.ranges if pair[1] <= offset), offset):
        raise InputError(describe_too_late(late))
    late = progress.curriculum.too_late(skip, offset)
    return [describe_too_late(late)] if late else []
