"""Save a checkpoint in the background. Each worker writes a part; rank 0 adds the manifest and renames the folder."""

import json
import math
import os
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed import Store

from vbtrain.buckets.local import url_of_new
from vbtrain.buckets.mirror import Mirror, mirror_of
from vbtrain.buckets.patience import Patience
from vbtrain.buckets.url import Url
from vbtrain.checkpoint import upload
from vbtrain.checkpoint.manifest import NAME, backup_path, manifest_text, remove
from vbtrain.checkpoint.part import Part
from vbtrain.checkpoint.staging import Staging
from vbtrain.comm.gloo import errors_as_peer_lost
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device
from vbtrain.errors import InputError, PeerLost, TrainingError
from vbtrain.files import Guard, flush_to_disk
from vbtrain.sharedfs import visibility_delay, wait_until_visible

UPLOADS = ".uploads"  # the folder, beside a local copy of a checkpoint, of the parts that wait for their upload

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Save:
    """What the background thread needs to finish one save."""

    folder: Path
    url: Url | None  # set if `folder` is the local copy of a place in a bucket
    mirror: Mirror | None  # set on rank 0 if that place is in a run which it writes
    token: str
    part: Part
    header: dict[str, Any]
    then: Callable[[], None] | None
    guard: Guard | None
    store: Store
    rank: int
    workers: int

    @property
    def scratch(self) -> Path:
        return _scratch_folder(self.folder, self.token)

    @property
    def path(self) -> Path:
        """The file of this worker's part. In a bucket it has the token in its name, and stays here only for a while."""
        if self.url:
            return self.folder.parent / UPLOADS / f"part-{self.rank:05d}-{self.token}.safetensors"
        return self.scratch / f"part-{self.rank:05d}.safetensors"


class Writer:
    """Saves checkpoints in the background: one at a time to a folder, and up to `max_uploads` to a bucket."""

    def __init__(self, group: WorkerGroup, device: Device | None = None) -> None:
        self._group = group
        self._staging = Staging(device or Device())
        # Copies are written on a thread of their own, so that none stays in memory behind an upload.
        self._copy_pool = ThreadPoolExecutor(1, "vbtrain-checkpoint-copy")
        self._copy_written: Future[None] | None = None
        self._abandoned = threading.Event()
        self._pool = ThreadPoolExecutor(1, "vbtrain-checkpoint")
        self._writing: deque[tuple[Future[None], _Save]] = deque()
        self.max_uploads = 3
        self._patience = Patience(group.timeout)
        self.guard: Guard | None = None  # called on rank 0 just before each commit
        self.beat: Callable[[], None] = lambda: None  # called often while this worker waits for a bucket
        self.background_seconds = 0.0  # the processor time that the last finished save took in the background

    def start(
        self,
        folder: Path,
        state: Mapping[str, Any],
        header: dict[str, Any],
        then: Callable[[], None] | None = None,
        copy: bool = False,
    ) -> None:
        """Start a save, and return once the state may change again.

        All workers call this. `then` runs on rank 0 after the commit. With `copy`, the state is only copied before this
        returns, if the host has the memory for that. Otherwise it is written first.
        """
        group = self._group
        url = url_of_new(folder)
        self.wait(leave=self.max_uploads - 1 if url else 0)
        if self._copy_written:  # its memory is about to be used again
            self._await_disk(self._copy_written)
        token = secrets.token_hex(4)
        # Only rank 0 looks, as a network file system would cache that the name was missing.
        token, refusal = group.gather([token, _prepare(folder, url, token) if group.rank == 0 else None])[0]
        if refusal:
            raise InputError(refusal)
        part = Part(state)
        mirror = mirror_of(folder) if url else None
        save = _Save(folder, url, mirror, token, part, header, then, self.guard, group.store, group.rank, group.size)
        has_room = copy and self._staging.has_room(sum(tensor.nbytes for tensor in part.tensors.values()), group)
        pieces = self._staging.copy(part.tensors) if has_room and part.tensors else None
        if pieces:
            self._copy_written = self._copy_pool.submit(part.write_copy, save.path, pieces, self._abandoned)
        else:
            self._copy_written = None
            self._staging.release()
            part.write_live(save.path)
        part.tensors = {}
        self._writing.append((self._pool.submit(self._write, save, self._copy_written), save))

    @property
    def uploads(self) -> int:
        """The number of checkpoints that are on their way to a bucket. On rank 0, it counts until each is committed."""
        return sum(bool(save.url) and not writing.done() for writing, save in self._writing)

    def has_stored(self, step: int) -> bool:
        """Return whether the saves up to this step are done. This waits for a disk, but not for a bucket."""
        if not self.uploads:
            self.wait()
        self.check()
        return all(save.header["step"] > step for _, save in self._writing)

    def wait(self, leave: int = 0) -> None:
        """Wait until this worker's share of all saves but the last `leave` is stored, and raise the first error."""
        errors = []
        with self._patience.waiting() if len(self._writing) > leave else nullcontext():
            while len(self._writing) > leave:
                writing, save = self._writing.popleft()
                try:
                    if save.url:
                        self._await(writing, math.inf)
                    else:
                        self._await_disk(writing)
                except TrainingError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _await_disk(self, writing: Future[None]) -> None:
        try:
            self._await(writing, self._group.timeout)
        except TimeoutError:
            raise TrainingError(
                "A checkpoint was not written within `sync.timeout`. Check the disk, or raise the timeout."
            ) from None

    def _await(self, writing: Future[None], seconds: float) -> None:
        """Wait for one save, unless a worker is lost. A frozen one may serve the store, and then it would never end."""
        deadline = time.monotonic() + seconds
        while not wait([writing], _POLL_SECONDS).done and time.monotonic() < deadline:
            self._group.check()
            if seconds == math.inf:
                self.beat()
        writing.result(0)

    def abandon(self) -> None:
        """Forget the saves that are under way, after a worker is lost. The next writer deletes what they leave."""
        self._writing.clear()
        self._patience.cancel()
        self._abandoned.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._copy_pool.shutdown(wait=False)
        self.release_memory()

    def release_memory(self) -> None:
        """Give back the memory that is kept for the next save's copy."""
        self._staging.release()

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for any."""
        while self._writing and self._writing[0][0].done():
            self._writing.popleft()[0].result()

    def _write(self, save: _Save, copy_written: Future[None] | None) -> None:
        """Finish this worker's part and publish its receipt. Rank 0 then commits the checkpoint."""
        receipt = None  # this tells rank 0 that the part could not be written
        began = time.thread_time()
        try:
            try:
                if copy_written:
                    copy_written.result()
                receipt = self._store_part(save)
            finally:
                self._group.check()
                with errors_as_peer_lost():
                    save.store.set(f"saved/{save.token}/{save.rank}", json.dumps(receipt))
            if save.rank == 0:
                self._commit(save, _index_receipts(self._collect_receipts(save), save.header["per_replica"]))
        except OSError as error:
            if save.guard:  # a new writer deletes the scratch folder
                save.guard()
            raise TrainingError(
                f"Cannot write {os.path.realpath(save.folder)}: {error.strerror or error}. "
                "Earlier checkpoints are whole; make room and resume."
            ) from None
        finally:
            if save.rank == 0:
                shutil.rmtree(save.scratch, ignore_errors=True)
            self.background_seconds = time.thread_time() - began + save.part.background_seconds

    def _store_part(self, save: _Save) -> dict[str, Any]:
        """Get this worker's part onto the disk or into the bucket, and return its receipt."""
        if save.url is None:
            return save.part.finish(save.path, flush=True)
        try:
            receipt = save.part.finish(save.path, flush=False)
            if "file" in receipt:
                self._patience.run(partial((save.url / save.path.name).upload, save.path))
            return receipt
        finally:
            save.path.unlink(missing_ok=True)

    def _commit(self, save: _Save, index: dict[str, Any]) -> None:
        def commit_locally() -> None:
            _commit(save.scratch, save.folder, save.header | index, save.guard)
            if save.then:
                save.then()

        if save.url:
            upload.commit(save.folder, save.url, save.mirror, commit_locally, self._patience)
            return
        for name in index["files"]:
            path = save.scratch / name
            if not (path.exists() or wait_until_visible(path, visibility_delay(save.scratch))):
                raise OSError(f"{name} is not visible to the first worker; all workers must share the folder")
        commit_locally()

    def _collect_receipts(self, save: _Save) -> list[dict[str, Any]]:
        """Wait for every worker's receipt, and return them in the order of the ranks."""
        keys = [f"saved/{save.token}/{rank}" for rank in range(save.workers)]
        started = time.monotonic()
        with errors_as_peer_lost():
            # The store's own blocking wait would lock other threads out of it.
            while not save.store.check(keys):
                self._group.check()
                if save.url:  # an upload may take any time while training goes on, and its worker gives up first
                    is_late = self._patience.seconds_waited(started) > 2 * self._patience.seconds
                else:
                    is_late = time.monotonic() - started > self._group.timeout
                if is_late:
                    raise PeerLost("Another worker did not finish its part of the checkpoint.")
                time.sleep(0.05 if save.url else 0.005)
            receipts = [json.loads(save.store.get(key)) for key in keys]
            for key in keys:
                save.store.delete_key(key)
        if None in receipts:
            raise OSError(f"worker {receipts.index(None)} could not {'upload' if save.url else 'write'} its part")
        return receipts


def _scratch_folder(folder: Path, token: str) -> Path:
    return folder.with_name(f".{folder.name}.tmp-{token}")


def _prepare(folder: Path, url: Url | None, token: str) -> str | None:
    """Return the reason why no checkpoint may be written to this folder, if there is one."""
    if url:
        try:
            upload.prepare(folder, url, _scratch_folder(folder, token))
        except (InputError, OSError) as error:
            return str(error)
    elif _holds_unrelated_files(folder):
        return f"{os.path.realpath(folder)} holds something that is not a checkpoint. Save under another name."
    return None


def _holds_unrelated_files(folder: Path) -> bool:
    """Return whether the path is a file, or a folder that holds anything but a checkpoint."""
    parts = set(folder.glob("part-*.safetensors"))
    checkpoint_files = {folder / NAME, *parts} if parts else set()
    return folder.is_file() or bool(set(folder.glob("*")) - checkpoint_files)


def _index_receipts(receipts: list[dict[str, Any]], per_replica: bool) -> dict[str, Any]:
    """Merge the workers' receipts into the manifest's lists of files, states and tensors."""
    tensors: dict[str, list[dict[str, Any]]] = {}
    for receipt in receipts:
        for name, place in receipt["tensors"].items():
            tensors.setdefault(name, []).append({"file": receipt["file"], **place})
    return {
        "files": {receipt["file"]: receipt["sha256"] for receipt in receipts if "file" in receipt},
        "states": [receipt["state"] for receipt in (receipts if per_replica else receipts[:1])],
        "tensors": tensors,
    }


def _commit(scratch: Path, folder: Path, content: dict[str, Any], guard: Guard | None) -> None:
    """Write the manifest and rename the scratch folder to `folder`, replacing any checkpoint of that name."""
    (scratch / NAME).write_text(manifest_text(content))
    flush_to_disk(scratch / NAME)
    flush_to_disk(scratch)
    if guard:
        guard()
    old = backup_path(folder)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    scratch.rename(folder)
    flush_to_disk(folder.parent)
    if old.exists():
        remove(old)
