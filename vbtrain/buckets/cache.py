"""Keep local copies of the inputs that URLs name: data, traces and weights.

Each URL has a folder in the cache, with one subfolder for each version of its objects. A version is built under a lock
and a temporary name, and never changes once it has been renamed. So a run keeps the data that it began with, and a
kill leaves nothing that looks complete.
"""

import fcntl
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock, Timeout

from vbtrain.buckets.url import Stat, Url, is_url
from vbtrain.errors import FROM_ANY_RANK, InputError
from vbtrain.files import cache_folder, flush_to_disk
from vbtrain.progress_bar import progress_bar

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 8
_LOCK_SECONDS = 48 * 3600
_LARGE_BYTES = 10**8  # a smaller download is not worth a message
_INDEX = "index.json"  # a version's names, sizes and tags; its readers hold a shared lock on this file
_FILES = "files"

_in_use: dict[Path, IO[bytes]] = {}  # the locked indexes of the versions that this process may still read


def fetch(path: str | os.PathLike[str]) -> str:
    """Return the path of an up-to-date local copy of a URL, which names an object, a folder or a glob.

    Anything other than a URL is returned as it is. Only one process of a host downloads, and only what has changed.
    """
    return _fetch(Url.parse(path)) if is_url(path) else os.fspath(path)


@functools.cache
def fetch_once(path: str) -> str:
    """Return what `fetch` first returned for this path, so that all splits of a run come from one version."""
    return fetch(path)


def fetch_file(path: str | os.PathLike[str], max_bytes: int | None = None) -> Path:
    """Do as `fetch` does, but refuse a folder, or an object larger than `max_bytes`, before any download."""
    if not is_url(path):
        return Path(path)
    url = Url.parse(path)
    stat = url.stat()
    if stat is None:
        raise InputError(f"{url} is a folder. Name a file in it." if url.list() else f"there is no object {url}.")
    if max_bytes and stat.size > max_bytes:
        raise InputError(f"{url} has more than {max_bytes >> 20} MB. Is this the right file?")
    return _local_version(url, url.parent, {url.name: stat}) / url.name


def content_tags(path: str) -> list[list[str | int]]:
    """Return values that change with the objects that a URL names, and none for any other text."""
    return _tags(_find(Url.parse(path))[1]) if is_url(path) else []


def _fetch(url: Url) -> str:
    base, objects = _find(url)
    return str(_local_version(url, base, objects) / url.key.removeprefix(base.key).lstrip("/"))


def _find(url: Url) -> tuple[Url, dict[str, Stat]]:
    """Return a folder above the objects that `url` names, and those objects by their names relative to it."""
    stat = url.stat() if url.key else None
    if stat and stat.size:  # an empty object may only mark a folder
        return url.parent, {url.name: stat}
    objects = _files_in(url)
    if objects:
        return url.parent, {f"{url.name}/{name}".lstrip("/"): found for name, found in objects.items()}
    if stat:
        return url.parent, {url.name: stat}
    base = url
    while re.search(r"[*?[]", base.key):
        base = base.parent
    if base != url:
        pattern = url.key.removeprefix(base.key).lstrip("/")
        objects = {name: found for name, found in _files_in(base).items() if _matches(name, pattern)}
    if not objects:
        raise InputError(f"there is no object or folder {url}.")
    return base, objects


def _files_in(folder: Url) -> dict[str, Stat]:
    """List a folder, without the empty objects by which some tools mark its subfolders."""
    objects = folder.list()
    subfolders = {str(parent) for name in objects for parent in PurePosixPath(name).parents}
    for name, stat in objects.items():
        if name.startswith("/") or ".." in name.split("/") or (name in subfolders and stat.size):
            raise InputError(f"{folder} has an object named {name!r}, which no file can be. Rename it.")
    return {name: stat for name, stat in objects.items() if name not in subfolders and not name.endswith("/")}


def _matches(name: str, pattern: str) -> bool:
    """Return whether a glob may match this file or a folder above it. The caller's own glob makes the final choice."""
    if "**" in pattern:
        loose = pattern.replace("**/", "*")
        return fnmatchcase(name, loose) or fnmatchcase(name, f"{loose}/*")
    names = name.split("/")
    wanted = pattern.split("/")
    return len(names) >= len(wanted) and all(map(fnmatchcase, names, wanted))


def _tags(objects: dict[str, Stat]) -> list[list[str | int]]:
    return [[name, stat.size, stat.etag or str(stat.modified)] for name, stat in objects.items()]


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _local_version(url: Url, base: Url, objects: dict[str, Stat]) -> Path:
    """Return the local folder that stands for `base` and holds `objects`, after downloading those that it lacks."""
    home = cache_folder() / "buckets" / _short_hash(str(url))
    version = home / _short_hash(json.dumps(_tags(objects)))
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock", timeout=_LOCK_SECONDS):
            if not _is_complete(version, objects):
                _build(version, url, base, objects)
            _in_use[version] = (version / _INDEX).open("rb")
            fcntl.flock(_in_use[version], fcntl.LOCK_SH)
            _remove_unused_versions(home)
    except Timeout as error:
        raise InputError(f"Another process has been fetching {url} for 48 hours. It holds {error.lock_file}.") from None
    except OSError as error:
        raise InputError(
            f"cannot keep a copy of {url} in {home.parent}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from None
    return version / _FILES


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _is_complete(version: Path, objects: dict[str, Stat]) -> bool:
    files = version / _FILES
    return (version / _INDEX).exists() and all(_has_size(files / name, stat.size) for name, stat in objects.items())


def _build(version: Path, url: Url, base: Url, objects: dict[str, Stat]) -> None:
    """Make a version, from the files of an interrupted attempt, those of other versions, and downloads."""
    scratch = version.with_suffix(".tmp")
    files = scratch / _FILES
    if version.exists():  # some of its files have been deleted
        shutil.rmtree(scratch, ignore_errors=True)
        version.rename(scratch)
    files.mkdir(parents=True, exist_ok=True)
    for path in list(files.rglob("*")):
        stat = objects.get(str(path.relative_to(files)))
        if path.is_file() and not (stat and _has_size(path, stat.size)):
            path.unlink()
    _link_unchanged(files, objects)
    missing = {name: stat for name, stat in objects.items() if not (files / name).exists()}
    total = sum(stat.size for stat in missing.values())
    if total > shutil.disk_usage(files).free:
        raise OSError(0, f"it needs {total / 1e9:,.1f} GB, which is more than is free")
    if total > _LARGE_BYTES:
        log.info(f"Fetching {url}: {total / 1e9:,.1f} GB in {len(missing):,} file(s).", extra=FROM_ANY_RANK)
    with progress_bar(f"Fetching {url}", total) as show:
        _download(base, missing, files, show)
    (scratch / _INDEX).write_text(json.dumps(_tags(objects)))
    flush_to_disk(scratch / _INDEX)
    scratch.rename(version)


def _link_unchanged(files: Path, objects: dict[str, Stat]) -> None:
    """Link those files of the URL's other versions that are still the same."""
    wanted = set(map(tuple, _tags(objects)))
    for index in files.parent.parent.glob(f"*/{_INDEX}"):
        with suppress(ValueError):  # a kill may have cut it short
            for name, size, _ in filter(wanted.__contains__, map(tuple, json.loads(index.read_bytes()))):
                source = index.parent / _FILES / name
                if _has_size(source, size) and not (files / name).exists():
                    (files / name).parent.mkdir(parents=True, exist_ok=True)
                    os.link(source, files / name)


def _download(base: Url, objects: dict[str, Stat], files: Path, show: Callable[[float], None]) -> None:
    done = 0
    counting = threading.Lock()

    def count(size: int) -> None:
        nonlocal done
        with counting:
            done += size
            show(done)

    def download(name: str) -> None:
        (files / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).download(files / name, objects[name], count)
        flush_to_disk(files / name)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(download, objects))  # after an error, this cancels the downloads that have not begun


def _remove_unused_versions(home: Path) -> None:
    """Delete the versions and attempts that no process has locked."""
    for folder in filter(Path.is_dir, list(home.iterdir())):
        with suppress(BlockingIOError), (folder / _INDEX).open("ab") as index:
            fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
