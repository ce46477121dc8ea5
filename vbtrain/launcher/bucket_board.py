"""The nodes of an elastic run can meet in a bucket, where each has one small object."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vbtrain.buckets.errors import BucketError
from vbtrain.buckets.url import Url
from vbtrain.launcher.board import Entry

_ENTRY = re.compile(r"[0-9a-f]{8,}\.json")  # any other object is the user's
_STALE_SECONDS = 300.0
_FIRST_SECONDS = 20.0  # nodes that start together should find each other soon


class BucketBoard:
    """This board is a folder in a bucket. A poll is one listing, and a read of each entry that has changed."""

    def __init__(self, url: Url) -> None:
        url.require_writable()
        self._folder = url / "rendezvous"
        self._opened_at = time.monotonic()
        self._read: dict[str, tuple[str, Entry]] = {}  # each object's ETag and content

    @property
    def poll_seconds(self) -> float:
        return 1.0 if time.monotonic() - self._opened_at < _FIRST_SECONDS else 5.0

    def write(self, name: str, beat: int, entry: Entry) -> None:
        with _errors_as_os_error():
            (self._folder / f"{name}.json").put(json.dumps(entry).encode())

    def read(self) -> list[Entry]:
        """Return the entries, and delete those that have long been left behind by the others."""
        with _errors_as_os_error():
            objects = {name: stat for name, stat in self._folder.list().items() if _ENTRY.fullmatch(name)}
            newest = max((stat.modified for stat in objects.values()), default=0.0)
            stale = {name for name, stat in objects.items() if newest - stat.modified > _STALE_SECONDS}
            self._read = {name: known for name, known in self._read.items() if name in objects.keys() - stale}
            for name in objects.keys() - stale:
                if self._read.get(name, ("",))[0] != objects[name].etag and (found := (self._folder / name).get()):
                    with suppress(ValueError, TypeError):
                        self._read[name] = (objects[name].etag, dict(json.loads(found[0])))
        with suppress(BucketError):
            self._folder.delete(stale)
        return [entry for _, entry in self._read.values()]

    def remove(self, name: str) -> None:
        if _ENTRY.fullmatch(f"{name}.json"):
            with suppress(BucketError):
                (self._folder / f"{name}.json").delete()


@contextmanager
def _errors_as_os_error() -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise OSError(str(error)) from None
