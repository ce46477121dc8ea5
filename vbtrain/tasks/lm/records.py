"""Reads text files, JSONL and Parquet as records, a piece at a time."""

import fnmatch
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vbtrain.errors import InputError
from vbtrain.tasks.lm.tokenizer import require_extra

_TEXT_BYTES = 1 << 20  # a longer text file is cut at a line's end, so that none needs to fit in memory
_LONGEST_LINE = 256 << 20


class Record(NamedTuple):
    place: str  # for an error message
    kind: str  # text, json or row
    content: Any
    size: int  # about its bytes

    def value(self) -> Any:
        """A text, or a row's fields. Parsing is left to the process that tokenises."""
        if self.kind == "row":
            return self.content
        try:
            text = self.content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{self.place}: this is not UTF-8 text. Convert it, or leave it out.") from None
        try:
            row = text if self.kind == "text" else json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too deep")
            raise InputError(f"{self.place}: not valid JSON ({problem}). Write one object on each line.") from None
        if self.kind == "json" and not isinstance(row, dict):
            raise InputError(f"{self.place}: a {type(row).__name__} is no object. Write one object on each line.")
        return row


def find_files(path: Path, pattern: str) -> list[Path]:
    if path.is_file():
        if path.suffix.lower() in (".csv", ".tsv"):
            raise InputError(f"{path} would be read as one text, and not by rows. Convert it to JSONL or Parquet.")
        return [path]
    if not path.is_dir():
        raise InputError(f"there is no file or folder {path}. Paths in a config are relative to its folder.")
    visible = (
        each
        for each in path.rglob("*")
        if not any(p.startswith((".", "__pycache__")) for p in each.relative_to(path).parts)
    )
    if not (files := sorted(each for each in visible if fnmatch.fnmatch(each.name, pattern) and each.is_file())):
        raise InputError(f"{path} has no file that matches '{pattern}'.")
    return files


def read_records(files: Sequence[Path], columns: Sequence[str]) -> Iterator[tuple[Record, float]]:
    """Each with the bytes on disk that have been read so far. `columns` are those that matter in a table."""
    done = 0
    for path in files:
        try:
            for record, fraction in _read_table(path, columns) if path.suffix == ".parquet" else _read_lines(path):
                yield record, done + fraction
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
        done += path.stat().st_size


def _read_lines(path: Path) -> Iterator[tuple[Record, float]]:
    is_json = path.name.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson"))
    with path.open("rb") as raw, gzip.open(raw) if path.suffix.lower() == ".gz" else raw as file:
        number = 1
        while data := (b"" if is_json else file.read(_TEXT_BYTES)) + file.readline(_LONGEST_LINE):
            if len(data) >= _LONGEST_LINE:
                raise InputError(f"{path}, line {number}: a line may be at most {_LONGEST_LINE >> 20} MB. Split it.")
            if data.strip():
                place = f"{path}, line {number}" if is_json or number > 1 else str(path)
                yield Record(place, "json" if is_json else "text", data, len(data)), raw.tell()
            number += data.count(b"\n")


def _read_table(path: Path, columns: Sequence[str]) -> Iterator[tuple[Record, float]]:
    require_extra("pyarrow", "Parquet")
    import pyarrow.parquet

    try:
        table, size, number = pyarrow.parquet.ParquetFile(path), path.stat().st_size, 0
        wanted = [name for name in columns if name in table.schema_arrow.names] or None
        for rows in table.iter_batches(256, columns=wanted, use_threads=False):
            for row in rows.to_pylist():
                number += 1
                record = Record(f"{path}, row {number}", "row", row, rows.nbytes // len(rows))
                yield record, size * number / table.metadata.num_rows
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
