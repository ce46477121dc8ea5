"""Read CSV files as people and spreadsheets save them: with any usual delimiter, titles, comments and empty rows."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vbtrain.buckets.cache import fetch_file
from vbtrain.errors import InputError
from vbtrain.files import read_text
from vbtrain.schedule.trace import MAX_ROWS
from vbtrain.sizes import MAX_BATCH

MAX_BYTES = 512 << 20
_HEAD_ROWS = 100
_MAX_ERRORS = 20
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")

Row = tuple[int, list[str]]  # a line number and its cells


class Table:
    """A CSV file and the errors found in its rows. `what` names the kind of file in error messages."""

    def __init__(self, path: str | Path, what: str) -> None:
        self.path = path
        self.text = read_text(fetch_file(path, MAX_BYTES), what, MAX_BYTES)
        if max(self.text.count("\n"), self.text.count("\r")) > MAX_ROWS + _HEAD_ROWS:
            raise InputError(f"{path}: a {what} may have at most {MAX_ROWS:,} rows. Use `trace_end: repeat` or `hold`.")
        self._delimiter = _find_delimiter(self.text[:20_000])
        self._errors: list[str] = []

    @cached_property
    def head(self) -> list[Row]:
        """Return the first rows, in which a header is looked for."""
        return list(itertools.islice(self.rows(), _HEAD_ROWS))

    def rows(self, after: int = 0) -> Iterator[Row]:
        """Yield the rows below line `after` that are neither empty nor comments."""
        reader = csv.reader(io.StringIO(self.text, newline=None), delimiter=self._delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                content = "".join(cells).strip()
                comment = content[:1] == "#" and not _SPREADSHEET_ERROR.match(content)
                if content and not comment and reader.line_num > after:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{self.path}, line {reader.line_num}: not CSV ({error}). Check its quotes.") from None

    def plain_counts(self, after: int, width: int) -> NDArray[np.int64] | None:
        """Parse all lines below line `after` at once, as a fast path for long files.

        Return None unless every line holds exactly `width` valid counts and nothing else.
        """
        file = io.StringIO(self.text, newline=None)
        for _ in range(after):
            file.readline()
        body = file.read().rstrip("\n")
        if not re.fullmatch(rf"[0-9][0-9\n{self._delimiter}]*", body) or "\n\n" in body:
            return None
        try:
            counts = np.loadtxt(io.BytesIO(body.encode()), np.int64, delimiter=self._delimiter, ndmin=2)
        except ValueError:
            return None
        return counts if counts.shape[1] == width and counts.max() <= MAX_BATCH else None

    def add_error(self, line: int, problem: object) -> None:
        """Record a bad row. Reading continues up to a limit, so that the user can fix several rows at once."""
        self._errors.append(f"{self.path}, line {line}: {problem}")
        if len(self._errors) == _MAX_ERRORS:
            raise InputError("\n".join([*self._errors, "The rows below these were not checked."]))

    def raise_errors(self) -> None:
        """Raise one InputError that lists the recorded errors, if there are any."""
        if self._errors:
            raise InputError("\n".join(self._errors))


def _find_delimiter(sample: str) -> str:
    """Guess the delimiter from the beginning of a file."""
    lines = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in sample.splitlines() if line.strip()]
    for delimiter in "\t;|,":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    spaced = sum(bool(re.fullmatch(r"\d+ +\d+", line)) for line in lines)
    return " " if 2 * spaced >= len(lines) and re.search(r"(?im)^ *step +batch", sample) else ","


def column_name(cell: str) -> str:
    """Normalise a header cell, so that `Batch Size (samples)` and `batch_size` give the same name."""
    return re.sub(r"\(.*\)|\[.*\]|[^a-z0-9]", "", cell.lower())


def parse_count(cell: str) -> int:
    """Parse a non-negative whole number, or raise ValueError with the cause and the fix."""
    text = cell.strip().removeprefix("'")
    quoted = f"'{text[:40]}'"
    if not text:
        raise ValueError("the value is missing. Fill it in or delete the row.")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        plain = re.sub("[.,]", "", text)
        raise ValueError(f"{quoted} is ambiguous: a fraction, or {plain} with a separator? Write a plain whole number.")
    if re.fullmatch(r"\d{1,3}([\s_'\u2019]\d{3})+([.,]0+)?|\d{1,3}(,\d{3})+(\.0+)?", text):
        text = re.sub(r"[\s_'\u2019]|,(?=\d{3})", "", text)
    text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{quoted} is not a number. Write a whole number or delete the row.")
    value = Decimal(text)
    if value < 0:
        raise ValueError(f"{quoted} is negative. Write a positive number, or 0 for a pause.")
    if value > MAX_BATCH:
        raise ValueError(f"{quoted} is above the limit of {MAX_BATCH}.")
    if value != int(value):
        raise ValueError(f"{quoted} is not a whole number. Round it.")
    return int(value)
