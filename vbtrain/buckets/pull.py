"""Make a local copy of a run or a checkpoint in a bucket. Its tensors are fetched only when they are read."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from filelock import FileLock

from vbtrain.buckets.errors import Conflict
from vbtrain.buckets.index import MANIFEST, PARTS_URL, Index, download_record, is_record, read_index
from vbtrain.buckets.local import is_held, local_copy, url_of
from vbtrain.buckets.url import Stat, Url
from vbtrain.files import write_text

WRITER = ".writer"  # in the local copy of a run: the token of its mirror, which locks the file while it runs

_IN_A_RUN = re.compile(r"(?:^|/)(checkpoints|(checkpoints|set-aside/[^/]+)/(step-\d+|best))$")
_OF_THIS_RUN = re.compile(r"((checkpoints|set-aside/[^/]+)/[^/]+/)?[^/]+")
_TRIES = 5
_PARALLEL_FILES = 16


def pulled(place: str | os.PathLike[str]) -> Path:
    """Return the local path of a run folder or a checkpoint. For a URL, that is a copy which is brought up to date."""
    path = local_copy(place)
    if url := url_of(path):
        inner = _IN_A_RUN.search(url.key)
        is_run = inner is None or read_index(url)  # a run itself may be called `checkpoints`
        pull(path.parents[inner[1].count("/")] if inner and not is_run else path)
    return path


def pull(run: Path) -> tuple[Index, Stat] | None:
    """Bring the local copy of a run up to date, and return the index that it now matches, if the run has one."""
    url = url_of(run)
    assert url
    for remaining in reversed(range(_TRIES)):
        found = read_index(url)
        if is_held(run / WRITER):  # this launch writes the run, so its copy is ahead of the bucket
            return found
        try:
            copy_records(url, run, found[0] if found else None)
            return found
        except Conflict:  # a live run has replaced something since its index was read
            if not remaining:
                raise
    raise AssertionError


def copy_records(url: Url, run: Path, index: Index | None) -> None:
    """Make the records in a local copy equal to those of an index, or without one to the plain objects."""
    run.mkdir(parents=True, exist_ok=True)
    with FileLock(run.parent / f".{run.name}.pull"), ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        if index and index.records is not None:
            records = index.records
            parts = {name: url / record.parts for name, record in records.items() if record.parts is not None}
            _remove_records(run, keep=records)
            list(pool.map(lambda name: download_record(url, records[name], run / name), records))
        else:
            objects = url.list()
            names = _plain_records(objects)
            parts = {name: (url / name).parent for name in names if PurePosixPath(name).name == MANIFEST}
            _remove_records(run, keep=names)
            for name in names:
                (run / name).parent.mkdir(parents=True, exist_ok=True)
            list(pool.map(lambda name: (url / name).download(run / name, objects[name]), names))
            for name in objects:
                if is_model(name):  # an empty file stands for it, so that a new run knows what it would overwrite
                    (run / name).touch()
        for name, folder in parts.items():
            write_text((run / name).with_name(PARTS_URL), str(folder))


def _plain_records(objects: Collection[str]) -> list[str]:
    """Return the records among the objects of a folder, without those of other runs below it."""
    return [name for name in objects if is_record(name) and _OF_THIS_RUN.fullmatch(name)]


def is_model(name: str) -> bool:
    return "/" not in name and name.endswith(".safetensors") and not name.startswith("part-")


def _remove_records(run: Path, keep: Collection[str]) -> None:
    for name in [name for name in local_files(run) if is_record(name) and name not in keep]:
        if name.endswith(f"/{MANIFEST}"):
            shutil.rmtree((run / name).parent, ignore_errors=True)
        else:
            (run / name).unlink(missing_ok=True)


def local_files(run: Path) -> Iterator[str]:
    """Yield the relative paths of the files in a local copy. Hidden folders hold unfinished work, and are left out."""
    for folder, subfolders, files in os.walk(run):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (os.path.relpath(os.path.join(folder, name), run) for name in files)


def runs_below(place: str | os.PathLike[str]) -> list[Path]:
    """Return the local copies of the runs directly below a URL, or else that of the URL itself."""
    url = Url.parse(place)
    names = {name.partition("/")[0] for name in url.list() if name.partition("/")[2] == "metrics.jsonl"}
    return [pulled(str(url / name)) for name in sorted(names) or [""]]
