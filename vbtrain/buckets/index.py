"""A run in a bucket has one index, which is both its lease and the list of what it has committed.

The index names its writer, and is replaced only by compare-and-swap. So a writer that has been replaced can commit
nothing. The *records* of a run are its logs, its small state files and the manifests of its checkpoints. The index has
the end of each record in it, and names the immutable segments that hold the rest.
"""

import json
import re
import secrets
import time
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from vbtrain.buckets.errors import BucketError, Conflict
from vbtrain.buckets.local import has_ended
from vbtrain.buckets.url import Fence, Stat, Url

INDEX = ".vbtrain/index.json"
SEGMENTS = ".vbtrain/segments"
MANIFEST = "manifest.json"
PARTS_URL = ".parts-url"  # in the local copy of a checkpoint: the folder in the bucket that holds its parts
PART = re.compile(r"part-\d{5}(-(?P<token>[0-9a-f]+))?\.safetensors")  # a token keeps two writers' parts apart
LEASE_SECONDS = 20.0

_FORMAT = 1
_MAX_TAIL_BYTES = 32 << 10
_MAX_SEGMENT_BYTES = 8 << 20
_LOGS = ("metrics.jsonl", "events.jsonl", "trace.csv")  # a user's file of such a type may be rewritten in any way
_SMALL_FILE = re.compile(r"(\.tracked-|[^./])[^/]*\.(jsonl|json|csv|yaml)|control/heartbeat\.json")


@dataclass
class Record:
    """The content of a file: its segments, each with a name, a size and a CRC-32, and then its tail."""

    segments: list[tuple[str, int, int]] = field(default_factory=list)
    tail: str = ""
    parts: str | None = None  # for a manifest: the folder that holds the checkpoint's parts, relative to the run
    token: str = ""  # for a manifest: what the names of its parts end with


@dataclass
class Index:
    """The content of a run's index."""

    writer: str  # a random token. It comes first, so that a reader of the first bytes can tell who has the lease
    generation: int  # rises with each writer
    holder: str  # names the writer's group of workers
    host: str
    machine: str
    launch: str
    commit: int = 0  # rises with each version, so that no two are alike
    released: bool = False
    records: dict[str, Record] | None = None  # None until the folder holds a run

    def encode(self) -> bytes:
        return json.dumps(asdict(self) | {"format": _FORMAT}).encode()

    def fence(self, run: Url) -> Fence:
        """Return the condition that the run's index still names this writer."""
        return Fence(run / INDEX, json.dumps({"writer": self.writer}).removesuffix("}"))

    def is_held(self, stat: Stat, now: float | None = None) -> bool:
        """Return whether the writer may be alive. `now` is the time by the store's clock, if that is known."""
        is_recent = (now or time.time()) - stat.modified < LEASE_SECONDS
        return is_recent and not self.released and not has_ended(self.machine, self.launch)


def read_index(run: Url) -> tuple[Index, Stat] | None:
    """Return a run's index and its version, or None if it has none."""
    found = (run / INDEX).get()
    if found is None:
        return None
    try:
        content = json.loads(found[0])
        if (version := content.pop("format")) > _FORMAT:
            raise BucketError(f"{run} has an index of format {version}; this vbtrain reads {_FORMAT}. Upgrade it.")
        index = Index(**content)
        if index.records is not None:
            index.records = {name: _parse_record(name, fields) for name, fields in content["records"].items()}
    except BucketError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BucketError(f"{run / INDEX} is damaged. Delete it to go on from the plain copies of the files.") from None
    return index, found[1]


def _parse_record(name: str, fields: dict) -> Record:
    """Check one entry of an index. Nothing in it may name a place outside the run."""
    segments = [(str(segment), int(size), int(crc)) for segment, size, crc in fields["segments"]]
    record = Record(segments, str(fields["tail"]), fields["parts"], str(fields["token"]))
    if not is_record(name) or not all(segment.isalnum() for segment, _, _ in segments):
        raise ValueError(name)
    if ".." in PurePosixPath(record.parts or "").parts:
        raise ValueError(record.parts)
    return record


def is_record(name: str) -> bool:
    """Return whether the file with this path, relative to its run, belongs in the index."""
    *folders, file = name.split("/")
    is_manifest = file == MANIFEST and all(folder and not folder.startswith(".") for folder in folders)
    return is_manifest or bool(_SMALL_FILE.fullmatch(name))


def upload_record(run: Url, path: Path, earlier: Record) -> Record:
    """Upload what a file has beyond the `earlier` version, and return its record.

    A log is only appended to or cut, so if one of its segments is unchanged, so are those before it. A new segment
    takes in any smaller ones before it, so that a long log has few.
    """
    with path.open("rb") as file:
        segments = list(earlier.segments)
        is_log = path.name in _LOGS
        if not (is_log or all(_holds(file, _length(segments[:at]), each) for at, each in enumerate(segments))):
            segments = []
        while segments and not _holds(file, _length(segments[:-1]), segments[-1]):
            segments.pop()
        size = file.seek(0, 2)
        while size - _length(segments) > (0 if path.name == MANIFEST else _MAX_TAIL_BYTES):
            count = min(size - _length(segments), _MAX_SEGMENT_BYTES)
            while segments and segments[-1][1] <= min(count, _MAX_SEGMENT_BYTES - count):
                count += segments.pop()[1]
            content = _read(file, _length(segments), count)
            if len(content) < count:
                raise FileNotFoundError(f"{path} was truncated while it was read")
            segments.append((secrets.token_hex(8), count, zlib.crc32(content)))
            (run / SEGMENTS / segments[-1][0]).create(content)
        tail = _read(file, _length(segments), size - _length(segments))
    record = Record(segments, tail.decode(errors="surrogateescape"))
    if path.name == MANIFEST and path.with_name(PARTS_URL).exists():
        record.parts = Url.parse(path.with_name(PARTS_URL).read_text()).key.removeprefix(run.key).strip("/")
        with suppress(ValueError, KeyError, TypeError):  # a damaged manifest names no parts
            part = PART.fullmatch(min(json.loads(path.read_bytes())["files"]))
            record.token = (part and part["token"]) or ""
    return record


def download_record(run: Url, record: Record, path: Path) -> None:
    """Make a local file equal to a record. Segments that it already has are not fetched again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        offset = 0
        for segment in record.segments:
            name, size, crc = segment
            if not _holds(file, offset, segment):
                content, _ = (run / SEGMENTS / name).get() or (None, None)
                if content is None or zlib.crc32(content) != crc:
                    raise Conflict(f"{run / SEGMENTS / name} is missing or damaged. It holds a piece of {path.name}.")
                file.seek(offset)
                file.write(content)
            offset += size
        file.seek(offset)
        file.write(record.tail.encode(errors="surrogateescape"))
        file.truncate()


def _length(segments: list[tuple[str, int, int]]) -> int:
    return sum(size for _, size, _ in segments)


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _holds(file: BinaryIO, offset: int, segment: tuple[str, int, int]) -> bool:
    _, size, crc = segment
    content = _read(file, offset, size)
    return len(content) == size and zlib.crc32(content) == crc
