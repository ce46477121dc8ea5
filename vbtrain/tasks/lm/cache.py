"""Tokenise files once, in parallel, into arrays that are read through memory maps.

A cache's folder is named by a hash of everything that it depends on. It is written under a lock and a temporary name,
and then renamed, so neither a kill nor a second launch ever leaves or sees an incomplete one.
"""

import hashlib
import json
import logging
import multiprocessing
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import AcquireReturnProxy, FileLock, Timeout

from vbtrain.errors import InputError, TrainingError
from vbtrain.files import flush_to_disk
from vbtrain.processes import die_with_parent
from vbtrain.progress_bar import progress_bar
from vbtrain.tasks.lm.encode import LEARNT, Encoder, Notes
from vbtrain.tasks.lm.records import Record, read_records

log = logging.getLogger(__name__)

_VERSION = 2
_BLOCK_BYTES = 1 << 20  # records are tokenised and packed in blocks of this size
_PENDING_BYTES = 128 << 20  # no further block is begun while this much is being tokenised
_LOCK_SECONDS = 48 * 3600

Block = tuple[dict[str, Any], Notes]  # arrays by name, and the encoder's notes


class Holdout(NamedTuple):
    """Selects the training records or the validation records from the same files."""

    every: int = 0  # every n-th record is held out; 0 for none
    wanted: bool = False  # whether those are read, or the others


def array_types(vocabulary: int) -> dict[str, str]:
    """Return the dtype of each cached array. The first two have an entry per token, and the others per sample."""
    tokens = "uint16" if vocabulary <= 1 << 16 else "uint32"
    return {"tokens": tokens, "flags": "uint8", "ends": "int64", "lengths": "int32", "counts": "int32"}


def cached_tokens(files: Sequence[Path], encoder: Encoder, holdout: Holdout, root: Path, label: str) -> Path:
    """Return the folder with the files' token arrays and meta.json, after building it if it is missing."""
    tokenizer = encoder.tokenizer
    stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    tokenizer_state = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
    code = encoder.row_map.fingerprint() if encoder.row_map else None
    key = json.dumps([_VERSION, stats, tokenizer_state, encoder.context, encoder.pack, encoder.field, code, holdout])
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:24]
    try:
        if not _is_complete(folder):
            root.mkdir(parents=True, exist_ok=True)
            with _lock(folder.with_suffix(".lock"), label):
                if not _is_complete(folder):
                    _build(folder, files, encoder, holdout, label)
    except Timeout as error:
        raise TrainingError(
            f"Another process has been tokenising {label} for 48 hours. It holds {error.lock_file}."
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot write the tokens to {root}: {error.strerror}. Name another folder as `cache`."
        ) from None
    return folder


def _is_complete(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "meta.json").read_bytes())["bytes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False


def _lock(path: Path, label: str) -> AcquireReturnProxy:
    """Take the lock on a cache, and say so if that takes long. Use the result in a `with` statement."""
    lock = FileLock(path)
    with suppress(Timeout):
        return lock.acquire(30)
    log.info(f"Waiting for another process to tokenise {label}.")
    return lock.acquire(_LOCK_SECONDS)


def _build(folder: Path, files: Sequence[Path], encoder: Encoder, holdout: Holdout, label: str) -> None:
    """Tokenise the files into a scratch folder, and rename it to `folder`."""
    scratch = folder.with_suffix(".tmp")
    types = array_types(len(encoder.tokenizer))
    for leftover in (folder, scratch):
        shutil.rmtree(leftover, ignore_errors=True)
    scratch.mkdir()
    notes = Notes()
    digest = hashlib.sha256()
    written = longest = 0
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        outputs = {name: cleanup.enter_context((scratch / name).open("wb")) for name in types}
        show = cleanup.enter_context(progress_bar(f"Tokenising {label}", sum(path.stat().st_size for path in files)))
        for arrays, found in _encode_in_parallel(_blocks(files, encoder, holdout, show), encoder, cleanup):
            arrays["ends"] += written
            written += len(arrays["tokens"])
            notes.extend(found)
            longest = int(arrays["lengths"].max(initial=longest))
            for name, file in outputs.items():
                data = arrays[name].astype(types[name], copy=False).data
                file.write(data)
                digest.update(data)
        for name, file in outputs.items():
            file.flush()
            flush_to_disk(scratch / name)
        meta = {"types": types, "longest": longest, "bytes": {name: file.tell() for name, file in outputs.items()}}
        meta |= {"notes": notes.counts, "first_places": notes.first_places, "digest": digest.hexdigest()[:16]}
        (scratch / "meta.json").write_text(json.dumps(meta))
        scratch.rename(folder)


def _blocks(
    files: Sequence[Path], encoder: Encoder, holdout: Holdout, show: Callable[[float], None]
) -> Iterator[list[Record]]:
    """Yield the records that `holdout` selects in blocks, and report the bytes read so far to `show`."""
    block: list[Record] = []
    size = 0
    for number, (record, done) in enumerate(read_records(files, encoder.columns), 1):
        if (holdout.every > 0 and number % holdout.every == 0) == holdout.wanted:
            block.append(record)
            size += record.size
        if size >= _BLOCK_BYTES:
            yield block
            show(done)
            block = []
            size = 0
    if block:
        yield block


def _encode_in_parallel(blocks: Iterator[list[Record]], encoder: Encoder, cleanup: ExitStack) -> Iterator[Block]:
    """Encode the blocks in a pool of processes, and yield them in order. Only a few are in memory at a time."""
    if len(first := list(islice(blocks, 2))) < 2:
        yield from (_encode(block, encoder) for block in first)
        return
    cores = len(os.sched_getaffinity(0))
    pending: deque[tuple[Future[Block], str, int]] = deque()  # each with the place of its first record, and its bytes
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _initialize_process, (encoder, os.getpid()))
    cleanup.callback(pool.shutdown, cancel_futures=True)
    try:
        for block in chain(first, blocks):
            pending.append((pool.submit(_encode, block), block[0].place, sum(record.size for record in block)))
            while len(pending) > 2 * cores or sum(size for _, _, size in pending) > _PENDING_BYTES:
                yield pending[0][0].result()
                pending.popleft()
        while pending:
            yield pending[0][0].result()
            pending.popleft()
    except BrokenProcessPool:
        where = f" at or after {pending[0][1]}" if pending else ""
        raise TrainingError(f"A process that was tokenising has died{where}, perhaps for lack of memory.") from None


_inherited_encoder: list[Encoder] = []  # in a process of the pool, which gets it through the fork


def _initialize_process(encoder: Encoder, parent: int) -> None:
    die_with_parent(parent)
    _inherited_encoder.append(encoder)


def _encode(records: list[Record], encoder: Encoder | None = None) -> Block:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    samples, notes = (encoder or _inherited_encoder[0])(records)
    pieces = [piece for sample in samples for piece in sample]
    sizes = np.array([sum(len(tokens) for tokens, _ in sample) for sample in samples], np.int64)
    return {
        "tokens": np.concatenate([np.zeros(0, np.uint32), *(tokens for tokens, _ in pieces)]),
        "flags": np.concatenate([np.zeros(0, np.uint8), *(flags for _, flags in pieces)]),
        "ends": sizes.cumsum(),
        "lengths": sizes - np.array(list(map(len, samples)), np.int64),
        "counts": np.array([sum(int((flags == LEARNT).sum()) for _, flags in sample) for sample in samples]),
    }, notes
