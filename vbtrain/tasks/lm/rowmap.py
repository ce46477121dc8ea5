"""The user's `map`: a function from a raw row to a row in a known form."""

import hashlib
import inspect
import reprlib
import traceback
from pathlib import Path
from typing import Any

from vbtrain.errors import InputError
from vbtrain.usercode import check_arguments, load_function


class RowMap:
    """Calls the function, and reports what goes wrong in it as a fault of the row."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._function = load_function(reference)
        check_arguments(self._function, 1, {})

    def fingerprint(self) -> str:
        """Return a text that changes when the function's file is edited, so that the rows are tokenised again."""
        where, _, name = self._reference.rpartition(":")
        path = where if where.endswith(".py") else getattr(inspect.getmodule(self._function), "__file__", None)
        return f"{name}:{hashlib.sha256(Path(path).read_bytes()).hexdigest()}" if path else self._reference

    def __call__(self, row: dict[str, Any]) -> dict[str, Any] | str | None:
        try:
            result = self._function(row)
        except Exception as error:  # the user's code, which may have run in another process
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"`map` raised {type(error).__name__}: {error} (in {frame.filename}, line {frame.lineno})."
            ) from None
        if result is not None and not isinstance(result, dict | str):
            raise InputError(f"`map` returned {reprlib.repr(result)}. Return a dictionary, or None to drop the row.")
        return result
