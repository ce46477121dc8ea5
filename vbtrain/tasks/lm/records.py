"""Read the rows of data files, and plain text, as records that know their file and line.

JSON and CSV are not read through `datasets`. It would infer one Arrow type for each column, which turns "007" into a
number, a date in a text into a timestamp and 1 into 1.0, and it cannot say in which line a bad row is.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vbtrain.errors import InputError
from vbtrain.tasks.lm.tokenizer import require_extra

MAX_ROW_BYTES = 128 << 20  # bytes, of a row or of a line of text
_TEXT_BYTES = 1 << 20  # a longer text file is cut at a line's end, so that none needs to fit in memory
_MAX_TITLE_LINES = 20

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_NOT_UTF8 = "this is not UTF-8 text. Convert it, or leave it out."


class Record(NamedTuple):
    """A row, or a piece of a text file."""

    place: str  # for an error message
    kind: str  # "text" and "json" are bytes that are yet to be decoded, and a "row" is a dictionary
    content: Any
    size: int  # about its bytes

    def value(self) -> Any:
        """Return the text, or the row's fields. Parsing is left to the process that tokenises."""
        if self.kind == "row":
            return self.content
        try:
            text = self.content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(_NOT_UTF8) from None
        if self.kind == "text":
            return text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too deep or too large")
            raise InputError(f"not valid JSON ({problem}). Write one object on each line.") from None
        if not isinstance(row, dict):
            raise InputError(f"a {type(row).__name__} is not a JSON object. Write one object on each line.")
        return row


def format_of(path: Path) -> str:
    """Return "json", "csv", "parquet", "arrow" or "text", by the file's name."""
    name = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    return _FORMATS.get(name.suffix.lower(), "text")


def read_records(files: Sequence[Path], columns: Sequence[str] | None) -> Iterator[tuple[Record, float]]:
    """Yield each record with the bytes on disk that have been read so far. `columns` are those that matter."""
    done = 0
    for path in files:
        try:
            for record, position in _read_file(path, columns):
                yield record, done + position
        except InputError:
            raise
        except Exception as error:  # each decompressor, and Arrow, has errors of its own
            problem = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise InputError(
                f"{path} cannot be read: {problem}. Check that the file is complete, and that its extension matches "
                "its format."
            ) from None
        done += path.stat().st_size


def _read_file(path: Path, columns: Sequence[str] | None) -> Iterator[tuple[Record, float]]:
    kind = format_of(path)
    with path.open("rb") as raw, _decompressed(path, raw) as file:
        if kind == "csv":
            records = _read_csv(path, file, columns)
        elif kind == "json" and _spans_lines(path):
            records = _read_json_values(path, file)
        elif kind in ("json", "text"):
            records = _read_lines(path, file, kind)
        else:
            records = _read_table(path, file, kind, columns)
        for record in records:
            yield record, raw.tell()


def _decompressed(path: Path, raw: Any) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".zst", ".zstd"):
        module = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix)
        return module.open(raw) if module else raw
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError:
        raise InputError(
            f"{path} needs backports.zstd. Install the extra `lm`: run `pip install '.[lm]'` in a clone of vbtrain."
        ) from None
    return zstd.open(raw)


def _too_long(place: str) -> InputError:
    return InputError(f"{place}: a row or a line may be at most {MAX_ROW_BYTES >> 20} MB. Split it.")


def _read_lines(path: Path, file: Any, kind: str) -> Iterator[Record]:
    """Yield each line of JSONL, or a text in pieces that end with a line."""
    number = 1
    while True:
        data = file.read(_TEXT_BYTES) if kind == "text" else b""
        data += file.readline(MAX_ROW_BYTES + 1)
        if not data:
            return
        last_line = data.rfind(b"\n", 0, len(data) - 1) + 1
        if len(data) - last_line > MAX_ROW_BYTES:
            lines_before = data.count(b"\n", 0, last_line)
            raise _too_long(f"{path}, line {number + lines_before}")
        if data.removeprefix(b"\xef\xbb\xbf").strip():
            place = f"{path}, line {number}" if kind == "json" or number > 1 else str(path)
            yield Record(place, kind, data, len(data))
        number += data.count(b"\n")


def _as_text(file: Any) -> io.TextIOWrapper:
    """Decode a file. A bad byte is kept, so that `_row` can name the row that has it."""
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")


def _row(place: str, row: dict[str, Any], source: str) -> Record:
    try:
        size = len(source.encode())
    except UnicodeEncodeError:
        raise InputError(f"{place}: {_NOT_UTF8}") from None
    if size > MAX_ROW_BYTES:
        raise _too_long(place)
    return Record(place, "row", row, size)


def _spans_lines(path: Path) -> bool:
    """Return whether a JSON file is an array or has indented objects, as opposed to one object on each line."""
    with path.open("rb") as raw, _as_text(_decompressed(path, raw)) as text:
        return bool(re.match(r"\s*(\[|\{\s*\n)", text.read(4096)))


def _read_json_values(path: Path, file: Any) -> Iterator[Record]:
    """Yield the objects of an array, or objects that follow each other, without holding the whole file."""
    text = _as_text(file)
    decoder = json.JSONDecoder()
    buffer = text.read(_TEXT_BYTES)
    in_array = buffer.lstrip().startswith("[")
    position = buffer.index("[") + 1 if in_array else 0
    line = 1 + buffer.count("\n", 0, position)
    item = 1
    while True:
        start = _BETWEEN_ROWS.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        position = start
        place = f"{path}, line {line} (item {item})"
        if in_array and buffer.startswith("]", start):
            in_array = False
            position += 1
            continue
        try:
            row, position = decoder.raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            at_end = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated string")
            if at_end and len(buffer) - start > MAX_ROW_BYTES:
                raise _too_long(place) from None
            if at_end and (more := text.read(max(_TEXT_BYTES, len(buffer) - start))):
                buffer = buffer[start:] + more
                position = 0
                continue
            if start == len(buffer) and not in_array:
                return
            line += buffer.count("\n", start, error.pos)
            problem = "the array is not closed" if start == len(buffer) else error.msg
            raise InputError(f"{path}, line {line} (item {item}): not valid JSON ({problem}). Correct it.") from None
        if not isinstance(row, dict):
            raise InputError(f"{place}: a {type(row).__name__} is not a JSON object. Each row must be one.")
        yield _row(place, row, buffer[start:position])
        line += buffer.count("\n", start, position)
        item += 1


def _read_csv(path: Path, file: Any, columns: Sequence[str] | None) -> Iterator[Record]:
    """Yield rows whose cells are all texts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    text = _as_text(file)
    lines = iter(lambda: text.readline(MAX_ROW_BYTES + 2), "")
    top = list(itertools.islice(lines, _MAX_TITLE_LINES))
    skipped, delimiter = _find_header(top, columns)
    if ".tsv" in path.name.lower() and len(_cells(top[skipped], delimiter) if top else ()) == 1:
        delimiter = "\t"
    names = _cells(top[skipped], delimiter)[1:] if top else []
    padded = bool(names) and all(name.startswith(" ") for name in names)  # as in "a, b, c"
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header: list[str] | None = None
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(place) from None
            raise InputError(f"{place}: not valid CSV ({error}). Check its quotes.") from None
        if cells is None:
            return
        if header is None:
            header = [name.strip() for name in cells]
            _row(place, {}, "".join(header))
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{place}: two columns are named '{twice[0]}'. Rename one.")
        elif any(cell.strip() for cell in cells) and cells != header:  # files that were joined repeat their header
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place}: the row has {len(cells)} cells, and the header {len(header)}. "
                    f"Put quotes around a text that has a {delimiter!r}."
                )
            yield _row(place, dict(zip(header, cells, strict=False)), "".join(cells))


def _find_header(lines: list[str], columns: Sequence[str] | None) -> tuple[int, str]:
    """Return the index of the first line that names a known column, or else has any text, and its delimiter."""
    found = []
    for index, line in enumerate(lines):
        delimiter = max(",;\t|", key=lambda each: len(_cells(line, each)))
        cells = _cells(line, delimiter)
        if _among(cells, columns or ()):
            return index, delimiter
        if any(cell.strip() for cell in cells):
            found.append((index, delimiter))
    return found[0] if found else (0, ",")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=delimiter), [])


def _among(names: Iterable[str], columns: Sequence[str]) -> list[str]:
    known = {column.casefold() for column in columns}
    return [name for name in names if name.strip().casefold() in known]


def _read_table(path: Path, file: Any, kind: str, columns: Sequence[str] | None) -> Iterator[Record]:
    """Yield the rows of a Parquet or Arrow file."""
    require_extra("pyarrow", str(path))
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(file)
        wanted = _among(table.schema_arrow.names, columns or ()) or None
        batches = table.iter_batches(256, columns=wanted, use_threads=False)
    elif file.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    number = 0
    for batch in batches:
        batch = batch.select(_among(batch.schema.names, columns or ()) or batch.schema.names)
        types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for start in range(0, len(batch), 256):
            rows = batch.slice(start, 256)
            size = rows.nbytes // len(rows)
            for row in rows.to_pylist():
                number += 1
                if any(isinstance(value, str) and len(value) > MAX_ROW_BYTES for value in row.values()):
                    raise _too_long(f"{path}, row {number}")
                plain = {name: _as_written(value, types[name]) for name, value in row.items()}
                yield Record(f"{path}, row {number}", "row", plain, size)


def _as_written(value: Any, arrow_type: Any) -> Any:
    """Undo what Arrow does to nested values: it fills in the keys of other rows, and may keep JSON as a text."""
    if isinstance(value, str):
        return json.loads(value) if getattr(arrow_type, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict) and hasattr(arrow_type, "fields"):
        return {key: _as_written(each, arrow_type[key].type) for key, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(arrow_type, "key_type"):
        return {key: _as_written(each, arrow_type.item_type) for key, each in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_as_written(each, arrow_type.value_type) for each in value]
    return value
