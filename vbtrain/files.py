"""Read users' text files, and write files atomically, so that a crash leaves the old one or the new one."""

import glob
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vbtrain.errors import InputError

Guard = Callable[[], None]  # raises if this process may no longer write

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+")  # `Path` collapses the two slashes into one


def require_local(path: str | os.PathLike[str]) -> None:
    """Refuse a URL, which the file system would take for a folder named like `s3:`."""
    text = os.fspath(path)
    match = _URL.match(text)
    if match:
        url = text if "://" in text else f"{match[1]}://{text[match.end() :]}"
        raise InputError(
            f"{url} is a URL. Give a path on a local or mounted file system. Only runs, checkpoints, data, traces and "
            "weights may be in a bucket, as s3://, gs:// or az://."
        )


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return a path that a user has given, with `~` expanded. A URL is refused."""
    require_local(path)
    return Path(path).expanduser()


def exists(path: str) -> bool:
    """Return whether a path exists, or as a glob matches anything."""
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """Read a user's text file of at most `max_bytes`, detecting its encoding. `what` names it in error messages."""
    try:
        too_large = path.stat().st_size > max_bytes
        with path.open("rb") as file:
            data = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}: {error.strerror}. Check the path.") from None
    if too_large or len(data) > max_bytes:
        raise InputError(f"{path}: a {what} may be at most {max_bytes >> 20} MB. Is this the right file?")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save the {what} as plain UTF-8 text.")
    return text


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vbtrain"


def state_folder() -> Path:
    """Return the folder for what vbtrain must remember for this user on this machine."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "vbtrain"


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, guard: Guard | None = None) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` if the block succeeds and `guard` does not raise."""
    # With a guard there may be two writers, which must not share a scratch file.
    scratch = path.with_name(f".{path.name}.tmp-{secrets.token_hex(4)}" if guard else f".{path.name}.tmp")
    try:
        yield scratch
        flush_to_disk(scratch)
        if guard:
            guard()
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, guard: Guard | None = None) -> None:
    """Write a text file atomically."""
    with atomic_write(path, guard) as scratch:
        scratch.write_text(text, encoding="utf-8")
