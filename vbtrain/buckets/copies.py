"""Keep plain copies of a run's files in its bucket, and delete the objects that nothing refers to any more.

vbtrain reads a run through its index. The plain copies are for other tools, and are all that there is of models and of
other files that are no records. Every write and every deletion first checks that the index still names this writer.
"""

import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from vbtrain.buckets.index import MANIFEST, PART, PARTS_URL, SEGMENTS, Index, Record, is_record
from vbtrain.buckets.pull import is_model, local_files
from vbtrain.buckets.url import Fence, Url

Signature = tuple[int, int, int]

_COPY_SECONDS = 60.0  # the shortest time between two copies of a file that keeps changing
_LONGEST_COPY_SECONDS = 600.0
_COPY_BYTES_PER_SECOND = 100e3
_SWEEP_SECONDS = 60.0
_OWN_CHECKPOINT = re.compile(r"checkpoints/(step-\d+|best)")


def signature(path: Path) -> Signature | None:
    """Return something that changes whenever the file does, or None if there is no file."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class PlainCopies:
    """Uploads a run's files under their own names."""

    def __init__(self, url: Url, run: Path, fence: Fence) -> None:
        self._url = url
        self._run = run
        self.fence = fence
        self._lock = threading.Lock()
        inherited = filter(is_record, local_files(run))  # earlier writers may have left copies of these
        self._copied: dict[str, tuple[Signature | None, float]] = dict.fromkeys(inherited, (None, 0.0))
        self._swept_at = time.monotonic()
        self._unused: set[str] = set()  # the objects that nothing referred to at the last sweep

    def update(self, records: Mapping[str, Record], final: bool) -> None:
        """Copy the files that have changed, and delete the copies of records that are gone.

        A record is copied only once it is committed. Unless `final`, a growing file is copied seldom.
        """
        with self._lock:
            self._copy_changed(records, final)
            gone = [name for name in self._copied if is_record(name) and name not in records]
            self._url.delete([name for name in gone if not name.startswith(("control/", "."))], self.fence)
            for name in gone:
                del self._copied[name]

    def _copy_changed(self, records: Mapping[str, Record], final: bool) -> None:
        for name in sorted(local_files(self._run), key=lambda name: name == "summary.json"):
            current = signature(self._run / name)
            copied, copied_at = self._copied.get(name, (None, 0.0))
            if current is None or current == copied or not self._is_wanted(name, current[1], records):
                continue
            pause = min(_LONGEST_COPY_SECONDS, max(_COPY_SECONDS, current[1] / _COPY_BYTES_PER_SECOND))
            if final or copied is None or name.endswith(MANIFEST) or time.monotonic() - copied_at > pause:
                with suppress(FileNotFoundError):
                    (self._url / name).upload(self._run / name, fence=self.fence)
                    self._copied[name] = (current, time.monotonic())

    def _is_wanted(self, name: str, size: int, records: Mapping[str, Record]) -> bool:
        path = self._run / name
        if path.name.startswith(".") or name.startswith("control/") or not (path.is_file() and name.isprintable()):
            return False
        if is_record(name):
            return name in records
        stands_for_a_model = is_model(path.name) and not size
        return not (stands_for_a_model or path.with_name(PARTS_URL).exists())

    def collect_garbage(self, commit: Callable[[], Index], final: bool) -> None:
        """Delete the segments and parts that are neither committed nor on their way.

        Unless `final`, they must be unused at two sweeps in a row, so that a reader has a minute to finish.
        """
        if not final and time.monotonic() - self._swept_at < _SWEEP_SECONDS:
            return
        # In this order, whatever is listed and will be needed is either still in a scratch folder, or is committed.
        objects = self._url.list()
        in_progress = {path.name.rpartition("-")[2] for path in self._run.glob("**/.*.tmp-*")}
        records = (commit().records or {}).values()
        segments = {name for record in records for name, _, _ in record.segments}
        checkpoints = {(record.parts, record.token) for record in records}
        folders = {record.parts for record in records}
        unused = set()
        for name in objects:
            folder, _, file = name.rpartition("/")
            part = PART.fullmatch(file)
            if part and (folder in folders or _OWN_CHECKPOINT.fullmatch(folder)):
                if (folder, part["token"] or "") not in checkpoints and part["token"] not in in_progress:
                    unused.add(name)
            elif folder == SEGMENTS and file not in segments:
                unused.add(name)
        self._url.delete(sorted(unused if final else unused & self._unused), self.fence)
        self._unused = unused
        self._swept_at = time.monotonic()
