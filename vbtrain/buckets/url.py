"""Read and write the objects in a bucket, by `s3://`, `gs://` and `az://` URLs. Nothing here imports torch."""

import os
import re
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from vbtrain.buckets.client import call
from vbtrain.buckets.errors import BucketError, Conflict, Unavailable, explain
from vbtrain.errors import InputError

_URL = re.compile(r"(s3|gs|az):/+(.*)", re.IGNORECASE | re.DOTALL)  # `Path` collapses the two slashes into one
_CONDITIONAL_TRIES = 4


@dataclass(frozen=True)
class Stat:
    """What a store says about an object."""

    size: int
    modified: float  # in seconds since 1970, by the store's clock
    etag: str  # changes whenever the content does
    version: str | None = None


@dataclass(frozen=True)
class Fence:
    """The condition that an object starts with a text. It is checked just before a write takes effect."""

    url: "Url"
    start: str


def is_url(path: object) -> bool:
    """Return whether a string, or a `Path` that was made of one, names a place in a bucket."""
    return isinstance(path, Url) or (isinstance(path, str | PurePosixPath) and bool(_URL.match(str(path))))


@dataclass(frozen=True)
class Url:
    """The address of an object, or of a folder of objects. Any thread of any process may use it.

    A request is tried several times. After that, `Unavailable` is raised if a later try may succeed, and otherwise
    `BucketError`.
    """

    scheme: str
    bucket: str
    key: str

    @classmethod
    def parse(cls, text: "str | os.PathLike[str] | Url") -> "Url":
        match = _URL.match(str(text))
        bucket, *names = [name for name in (match[2] if match else "").split("/") if name] or [""]
        if not match or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket):
            shown = re.sub(r"[^/]*@", "***@", str(text))
            raise InputError(f"{shown} names no bucket. Write it like s3://bucket/runs/a, without credentials.")
        if {".", ".."} & set(names) or not "".join(names).isprintable():
            raise InputError(f"{str(text)!r}: a URL cannot have `.`, `..` or control characters in its path.")
        return cls(match[1].lower(), bucket, "/".join(names))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.bucket, self.key.rpartition("/")[0])

    def list(self) -> dict[str, Stat]:
        """Return all objects below this folder, at any depth, sorted by their relative names."""
        start = len(self.key) + 1 if self.key else 0
        return {key[start:]: Stat(**stat) for key, stat in sorted(self._call("list").items()) if key[start:]}

    def stat(self) -> Stat | None:
        """Describe the object, or return None if there is none. A missing bucket may also give None."""
        reply = self._call("stat")
        return Stat(**reply) if reply else None

    def get(self) -> tuple[bytes, Stat] | None:
        """Return the content of a small object and its description, or None if there is no such object."""
        reply = self._call("get")
        return (b64decode(reply["content"]), Stat(**reply["stat"])) if reply else None

    def put(self, content: bytes) -> None:
        """Write a small object, in place of any other."""
        self._call("put", content=b64encode(content).decode(), mode="overwrite")

    def create(self, content: bytes) -> Stat:
        """Write a small object unless one exists, in which case raise Conflict."""
        return self._put_if(content, None)

    def swap(self, content: bytes, expected: Stat) -> Stat:
        """Replace the object that `get` described as `expected`. Raise Conflict if it has changed since."""
        return self._put_if(content, expected)

    def _put_if(self, content: bytes, expected: Stat | None) -> Stat:
        """Write under a condition. Rival writers must have different contents.

        If a reply is lost, the repeated request is refused although the first has succeeded. S3 also refuses a
        request that merely overlaps another. So after a refusal, the object is read to see who has won.
        """
        for attempt in range(_CONDITIONAL_TRIES):
            mode: dict[str, str] | str = "create"
            if expected:  # Ceph, and the stores built on it, match only an ETag without its quotes
                mode = {"e_tag": expected.etag.strip('"') if attempt % 2 else expected.etag}
                mode |= {"version": expected.version} if expected.version else {}
            if written := self._call("put", content=b64encode(content).decode(), mode=mode):
                return Stat(len(content), time.time(), written["e_tag"] or "", written["version"])
            found, stat = self.get() or (None, None)
            if stat and found == content:
                return stat
            if (stat and stat.etag) != (expected and expected.etag):
                raise Conflict(f"Another writer has changed {self}.")
        raise Unavailable(f"The store keeps refusing to write {self}.")

    def download(self, path: Path, stat: Stat | None = None, progress: Callable[[int], None] | None = None) -> None:
        """Copy the object to a file, in parts and side by side. The file appears whole or not at all.

        Raise Conflict if the object is gone, or is no longer the one that `stat` describes. `progress` is called with
        the size of each part that has arrived.
        """
        stat = stat or self.stat()
        if not (stat and self._call("download", progress, path=os.path.realpath(path), size=stat.size, etag=stat.etag)):
            raise Conflict(f"{self} is missing, or changed while it was read.")

    def upload(self, path: Path, progress: Callable[[int], None] | None = None, fence: Fence | None = None) -> None:
        """Copy a file to the object, in parts and side by side. The object appears whole or not at all."""
        self._call_if(fence, "upload", progress, path=os.path.realpath(path))

    def delete(self, names: Iterable[str] = ("",), fence: Fence | None = None) -> None:
        """Delete this object, or those with these relative names. It is no error if they are missing."""
        if keys := [(self / name).key for name in names]:
            self._call_if(fence, "delete", None, keys=keys)

    def _call_if(self, fence: Fence | None, action: str, progress: Callable[[int], None] | None, **more: Any) -> None:
        if not self._call(action, progress, fence=fence and [fence.url.key, fence.start], **more):
            raise Conflict(f"Another writer has changed {fence.url if fence else self}.")

    @cache  # noqa: B019
    def require_writable(self) -> float:
        """Raise BucketError unless objects can be written in this folder, and the store obeys both conditions.

        Return by how many seconds the store's clock is ahead of this machine's. A success is remembered.
        """
        probe = self / f".probe-{secrets.token_hex(8)}"
        probe.create(b"first")
        try:
            _, stat = probe.get() or (None, None)
            if stat is None:
                raise BucketError(f"{self}: the store does not show an object that was just written. Use another.")
            clock_offset = stat.modified - time.time()
            probe.swap(b"second", stat)
            for write in (lambda: probe.create(b"third"), lambda: probe.swap(b"third", stat)):
                with suppress(Conflict):
                    write()
                    raise explain(self, "unconditional", "it accepted a conditional write that it should have refused")
        finally:
            with suppress(Unavailable):
                probe.delete()
        return clock_offset

    def _call(self, action: str, progress: Callable[[int], None] | None = None, **arguments: Any) -> Any:
        reply = call(
            {"action": action, "root": f"{self.scheme}://{self.bucket}", "key": self.key, **arguments}, progress
        )
        if reply.get("error") == "file":
            raise OSError(*reply["detail"])
        if "error" in reply:
            raise explain(self, reply["error"], reply["detail"])
        return reply["result"]
