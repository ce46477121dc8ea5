"""Save a checkpoint in the background. Each worker writes a part; rank 0 adds the manifest and renames the folder."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from vbtrain.checkpoint.manifest import NAME, backup_path, file_digest, manifest_text, remove
from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.checkpoint.tensorfile import write_tensors
from vbtrain.comm.gloo import errors_as_peer_lost
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import InputError, PeerLost, TrainingError
from vbtrain.files import Guard, flush_to_disk
from vbtrain.processes import wait_until
from vbtrain.sharedfs import make_shared_folder, visibility_delay, wait_until_visible

_MAX_COPIED_BYTES = 16 << 20


@dataclass
class Part:
    """One worker's share of a checkpoint, with the tensors separated from the JSON values."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    places: dict[str, dict[str, Any]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    error: OSError | None = None  # from writing the tensors

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Part":
        part = cls()
        for name, value in state.items():
            if isinstance(value, TensorSlice):
                part.tensors[name] = value.data
                part.places[name] = {"shape": value.shape, "order": value.order, "start": value.start}
            elif isinstance(value, Tensor):
                part.tensors[name] = value
                part.places[name] = {}
            else:
                part.values[name] = value
        return part


class Writer:
    """Saves one checkpoint at a time, on a background thread."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._pool = ThreadPoolExecutor(1, "vbtrain-checkpoint")
        self._writing: Future[None] | None = None
        self.guard: Guard | None = None  # called on rank 0 just before each commit
        self.background_seconds = 0.0  # the processor time that the last finished save took on its own thread

    def start(
        self, folder: Path, state: Mapping[str, Any], header: dict[str, Any], then: Callable[[], None] | None = None
    ) -> None:
        """Start a save, and return once the state may change again.

        All workers call this. `then` runs on rank 0 after the commit. A small state is copied and written in the
        background. A copy of a large one would cost too much memory, so it is written before this returns.
        """
        self.wait()
        # Only rank 0 looks, as a network file system would cache that the name was missing.
        occupied = self._group.rank == 0 and _holds_unrelated_files(folder)
        token, occupied = self._group.gather([secrets.token_hex(4), occupied])[0]
        if occupied:
            raise InputError(
                f"{os.path.realpath(folder)} holds something that is not a checkpoint. Save under another name."
            )
        part = Part.of(state)
        scratch = folder.with_name(f".{folder.name}.tmp-{token}")
        path = scratch / f"part-{self._group.rank:05d}.safetensors"
        if sum(tensor.nbytes for tensor in part.tensors.values()) <= _MAX_COPIED_BYTES:
            part.tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in part.tensors.items()}
        else:
            _write_part(path, part)
        self._writing = self._pool.submit(self._write, folder, path, token, part, header, then, self.guard)

    def wait(self) -> None:
        """Wait until this worker's share of the last save is on disk, and raise its error if it had one."""
        writing = self._writing
        self._writing = None
        try:
            if writing:
                writing.result(self._group.timeout)
        except TimeoutError:
            raise TrainingError("The disk did not take a checkpoint within `sync.timeout`.") from None

    def check(self) -> None:
        """Raise the error of the last save if it has failed, without waiting for it."""
        if self._writing and self._writing.done():
            self.wait()

    def _write(
        self,
        folder: Path,
        path: Path,
        token: str,
        part: Part,
        header: dict[str, Any],
        then: Callable[[], None] | None,
        guard: Guard | None,
    ) -> None:
        """Finish this worker's part and publish its receipt. Rank 0 then commits the checkpoint."""
        scratch = path.parent
        rank = self._group.rank
        receipt = None  # this tells rank 0 that the part could not be written
        began = time.thread_time()
        try:
            try:
                receipt = _finish_part(path, part)
            finally:
                self._group.store.set(f"saved/{token}/{rank}", json.dumps(receipt))
            if rank == 0:
                content = header | _index_receipts(self._collect_receipts(token), header["per_replica"])
                _commit(scratch, folder, content, guard)
                if then:
                    then()
        except OSError as error:
            if guard:  # a new writer deletes the scratch folder
                guard()
            raise TrainingError(
                f"Cannot write {os.path.realpath(folder)}: {error.strerror or error}. "
                "Earlier checkpoints are whole; make room and resume."
            ) from None
        finally:
            if rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
            self.background_seconds = time.thread_time() - began

    def _collect_receipts(self, token: str) -> list[dict[str, Any]]:
        """Wait for every worker's receipt, and return them in the order of the ranks."""
        store = self._group.store
        keys = [f"saved/{token}/{rank}" for rank in range(self._group.size)]
        with errors_as_peer_lost():
            # The store's own blocking wait would lock other threads out of it.
            if not wait_until(lambda: store.check(keys), self._group.timeout):
                raise PeerLost("Another worker did not finish its part of the checkpoint.")
            receipts = [json.loads(store.get(key)) for key in keys]
            for key in keys:
                store.delete_key(key)
        if None in receipts:
            raise OSError(f"worker {receipts.index(None)} could not write its part")
        return receipts


def _holds_unrelated_files(folder: Path) -> bool:
    """Return whether the path is a file, or a folder that holds anything but a checkpoint."""
    parts = set(folder.glob("part-*.safetensors"))
    checkpoint_files = {folder / NAME, *parts} if parts else set()
    return folder.is_file() or bool(set(folder.glob("*")) - checkpoint_files)


def _write_part(path: Path, part: Part) -> None:
    """Write the part's tensors, if that is not done yet, and release them. An error is kept in `part.error`."""
    tensors = part.tensors
    part.tensors = {}
    try:
        if tensors:
            make_shared_folder(path.parent)
            write_tensors(path, tensors)
    except OSError as error:
        part.error = error


def _finish_part(path: Path, part: Part) -> dict[str, Any]:
    """Get the part onto the disk, and return its receipt: the file's name and checksum, and what the part holds."""
    _write_part(path, part)
    if part.error:
        raise part.error
    if not part.places:
        return {"tensors": {}}
    flush_to_disk(path)
    return {"file": path.name, "sha256": file_digest(path), "tensors": part.places, "state": part.values}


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
    for name in content["files"]:
        if not ((scratch / name).exists() or wait_until_visible(scratch / name, visibility_delay(scratch))):
            raise OSError(f"{name} is not visible to the first worker; all workers must share the folder")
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
