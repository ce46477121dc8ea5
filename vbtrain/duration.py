"""Parse durations such as `500 steps`, `2.5 epochs`, `10M tokens` and `30 seconds`."""

import re
from dataclasses import dataclass
from decimal import Decimal

from vbtrain.errors import InputError, suggest

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}
_COUNT_UNITS = ("steps", "epochs", "samples", "tokens")
_ABBREVIATIONS = {"s": "seconds", "sec": "seconds", "min": "minutes", "h": "hours"}
_FACTORS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_PATTERN = re.compile(r"(\d[\d_]*\.?\d*(?:[eE][+-]?\d{1,2})?|\.\d+)([kKM]|B|)(?:\s*([A-Za-z]+))?")
_MAX_AMOUNT = 10**18


@dataclass(frozen=True)
class Duration:
    """An amount of training and its unit. A duration of zero is falsy."""

    amount: float
    unit: str  # steps, epochs, samples, tokens or seconds; or see AUTO

    @classmethod
    def parse(cls, value: object, *, bare: str = "steps", time: bool = False) -> "Duration":
        """Parse a duration. A number without a unit is in `bare` units. Wall-clock units require `time`."""
        match = _PATTERN.fullmatch(str(value).strip())
        if not match:
            raise InputError(f"'{value}' is not a duration. Write it like '500 {bare}' or '2.5 epochs'.")
        amount = Decimal(match[1].replace("_", "")) * _FACTORS[match[2]]
        word = (match[3] or bare).lower()
        unit = _ABBREVIATIONS.get(word, word.removesuffix("s") + "s")
        if unit in _SECONDS:
            if not time:
                raise InputError(f"'{value}' depends on the machine's speed. Use steps, epochs, samples or tokens.")
            amount = amount * _SECONDS[unit]
            unit = "seconds"
        elif unit not in _COUNT_UNITS:
            raise InputError(f"'{word}' is not a unit. {suggest(unit, [*_COUNT_UNITS, *(_SECONDS if time else ())])}")
        is_integer = amount == int(amount)
        if not is_integer and unit not in ("epochs", "seconds"):
            raise InputError(f"'{value}' is not a whole number of {unit}.")
        if amount > _MAX_AMOUNT:
            raise InputError(f"'{value}' is too long: the limit is 1e18 {unit}.")
        return cls(int(amount) if is_integer else float(amount), unit)

    @classmethod
    def parse_interval(cls, value: object) -> "Duration":
        """Parse the interval between two checkpoints, which may be `auto`."""
        return AUTO if str(value) == "auto" else cls.parse(value, time=True)

    def __str__(self) -> str:
        if self == AUTO:
            return "auto"
        amount = self.amount
        unit = self.unit
        if unit == "seconds" and amount % 3600 == 0:
            amount //= 3600
            unit = "hours"
        elif unit == "seconds" and amount % 60 == 0:
            amount //= 60
            unit = "minutes"
        return f"{amount} {unit.removesuffix('s') if amount == 1 else unit}"

    def __bool__(self) -> bool:
        return self.amount > 0


AUTO = Duration(1, "auto")  # a checkpoint interval that the run chooses from its own measurements
