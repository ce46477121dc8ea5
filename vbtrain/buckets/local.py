"""Give each URL a local path, so that the rest of vbtrain reads and writes only files.

The local copy of s3://bucket/a is <cache>/runs/<launch>/s3/bucket/a. A launch's folder is its own, and is locked for as
long as any of its processes lives. It is deleted when the launch ends, or after a kill by the next launch.
"""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

import psutil

from vbtrain.buckets.url import Url, is_url
from vbtrain.errors import InputError
from vbtrain.files import cache_folder, local_path

_COPY = re.compile(r"/launch-[0-9a-f]{12}/(s3|gs|az)/")


def local_copy(place: str | os.PathLike[str]) -> Path:
    """Return the path of a URL's local copy, which may not exist yet. A path is returned with `~` expanded."""
    if not is_url(place):
        return local_path(place)
    url = Url.parse(place)
    return _launch_folder(_launches()) / url.scheme / url.bucket / url.key


def url_of(path: Path) -> Url | None:
    """Return the URL of which this path is the local copy, or None for an ordinary path."""
    return _url_of_real_path(os.path.realpath(path))


def url_of_new(path: Path) -> Url | None:
    """Do the same for a path that is about to be made. A network file system would cache that its name was missing."""
    return _url_of_real_path(os.path.join(os.path.realpath(path.parent), path.name))


def _url_of_real_path(real: str) -> Url | None:
    match = _COPY.search(real)
    if match and real[: match.start()] == str(_launches()):
        return Url.parse(f"{match[1]}://{real[match.end() :]}")
    return None


def with_urls(text: object) -> str:
    """Return a path or a message with URLs in the place of their local copies."""
    text = str(text)
    return re.sub(re.escape(str(_launches())) + _COPY.pattern, r"\1://", text) if _COPY.search(text) else text


def describe_launch(path: Path) -> dict[str, str]:
    """Return what `has_ended` needs to know of the launch that has this local copy."""
    return {"machine": _machine(), "launch": Path(os.path.realpath(path)).relative_to(_launches()).parts[0]}


def has_ended(machine: str, launch: str) -> bool:
    """Return True if the launch was on this machine and all of its processes are gone."""
    if machine != _machine() or not re.fullmatch(r"launch-\w+", launch):
        return False
    return not is_held(_launches() / launch)


def is_held(path: Path) -> bool:
    """Return whether a process has a lock on this file or folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)


def _launches() -> Path:
    return Path(os.path.realpath(cache_folder() / "runs"))


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _machine() -> str:
    """Return an id that is equal for processes that see each other's locks on the folders of launches."""
    folder = _launches().stat()
    return f"{_boot()}/{folder.st_dev}/{folder.st_ino}"


@cache
def _launch_folder(launches: Path) -> Path:
    """Create and lock this launch's folder. Forked workers inherit it, and torchrun's workers on a host share one."""
    seed = secrets.token_hex(8)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        seed = f"{_boot()}/{os.getppid()}/{psutil.Process(os.getppid()).create_time()}"
    folder = launches / f"launch-{_boot()[:4]}{hashlib.sha256(seed.encode()).hexdigest()[:8]}"
    try:
        launches.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = _tidy_up(launches, create=folder)
    except OSError as error:
        raise InputError(
            f"Cannot write to {launches}: {error.strerror}. What is in a bucket needs a local copy. Set XDG_CACHE_HOME "
            "to a folder on a local disk."
        ) from None

    def remove() -> None:
        os.close(descriptor)
        with suppress(OSError):
            _tidy_up(launches)

    Finalize(None, remove, exitpriority=0)  # unlike atexit, this also runs in a child of multiprocessing
    return folder


def _tidy_up(launches: Path, create: Path | None = None) -> int:
    """Delete the folders of launches that have ended. Then make `create`, and return its locked descriptor."""
    with (launches / ".lock").open("ab") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for folder in launches.glob("launch-*"):
            if not is_held(folder):
                shutil.rmtree(folder, ignore_errors=True)
        if create is None:
            return -1
        create.mkdir(exist_ok=True)
        descriptor = os.open(create, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor
