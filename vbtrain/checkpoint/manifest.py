"""Find, verify and prune checkpoints. Nothing here imports torch."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from vbtrain.buckets.local import with_urls
from vbtrain.checkpoint.remote import fetch_part
from vbtrain.errors import InputError
from vbtrain.files import Guard, write_text

FORMAT = 2
NAME = "manifest.json"
TRACE_TENSOR = "run/trace"  # the key of the batch-size trace in a checkpoint

log = logging.getLogger(__name__)


class Damaged(InputError):
    """A checkpoint is incomplete or fails a checksum."""

    def __init__(self, message: str) -> None:
        super().__init__(with_urls(message))


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's folder, and the content of its manifest."""

    folder: Path
    content: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.content["step"])

    @property
    def run(self) -> dict[str, Any]:
        """Return what a Trainer saved beside the engine's state. It is empty if `Engine.save` wrote the checkpoint."""
        return self.content["run"]

    def part(self, name: str) -> Path:
        """Return the path of one of the checkpoint's files. If it is in a bucket, it is first fetched and verified."""
        path = self.folder / name
        try:
            if fetch_part(path) and file_digest(path) != self.content["files"][name]:
                raise Damaged(f"{self.folder} is damaged: {name} fails its checksum.")
        except FileNotFoundError as error:
            raise Damaged(f"{self.folder} is damaged: {name}: {error.strerror}.") from None
        return path

    def trace_sizes(self) -> Any:
        """Return the batch sizes of the trace that the checkpoint holds, as an array."""
        (location,) = self.content["tensors"][TRACE_TENSOR]
        with safe_open(self.part(location["file"]), "numpy") as file:
            return file.get_tensor(TRACE_TENSOR)

    def free(self) -> None:
        """Let go of any tensors that are held in memory, once they have been loaded."""

    def verify(self) -> None:
        """Raise Damaged if a file of the checkpoint is unreadable or fails its checksum."""
        for name, expected in self.content["files"].items():
            try:
                fetch_part(self.folder / name)
                intact = file_digest(self.folder / name) == expected
            except OSError as error:
                raise Damaged(f"{self.folder} is damaged: {name}: {error.strerror}.") from None
            if not intact:
                raise Damaged(f"{self.folder} is damaged: {name} fails its checksum.")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def manifest_text(content: dict[str, Any]) -> str:
    """Return the JSON text of a manifest, with its format version and its own checksum added."""
    content = {"format": FORMAT, **content}
    return json.dumps({**content, "checksum": _checksum(content)}, allow_nan=False)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest and check its own checksum. The tensor files are not checked."""
    try:
        content = json.loads((folder / NAME).read_bytes())
        version = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged or is no checkpoint: it has no readable {NAME}.") from None
    if version > FORMAT:
        raise InputError(f"{folder} has checkpoint format {version}; this vbtrain reads up to {FORMAT}. Upgrade it.")
    if content.pop("checksum", None) != _checksum(content) or any(Path(name).name != name for name in content["files"]):
        raise Damaged(f"{folder} is damaged: {NAME} fails its checksum.")
    return Manifest(folder, content)


def read_verified(folder: Path) -> Manifest:
    """Read a manifest, and verify the checksums of all of the checkpoint's files."""
    manifest = read_manifest(folder)
    manifest.verify()
    return manifest


def update_run_record(folder: Path, changes: dict[str, Any], guard: Guard | None = None) -> None:
    """Change `Manifest.run`, and leave the tensors as they are."""
    manifest = read_manifest(folder)
    write_text(folder / NAME, manifest_text(manifest.content | {"run": manifest.run | changes}), guard)


def backup_path(folder: Path) -> Path:
    """Return the temporary name of a checkpoint while a new one replaces it."""
    return folder.with_name(f".{folder.name}.old")


def restore_backups(checkpoints: Path) -> None:
    """Restore each checkpoint whose replacement was interrupted by a kill."""
    for old in checkpoints.glob(".*.old"):
        folder = old.with_name(old.stem[1:])
        if not folder.exists():
            old.rename(folder)


def step_folder(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:08d}"


def list_steps(checkpoints: Path) -> dict[int, Path]:
    """Return the checkpoints in a folder by step, oldest first."""
    matches = [(re.fullmatch(r"step-(\d+)", path.name), path) for path in checkpoints.glob("step-*")]
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def best_step(checkpoints: Path) -> int:
    """Return the step of the checkpoint `best`, or -1 if there is no readable one."""
    try:
        return read_manifest(checkpoints / "best").step
    except Damaged:
        return -1


def latest_checkpoint(checkpoints: Path, *, verify: bool = True) -> Manifest | None:
    """Return the newest undamaged checkpoint, or None if there is no checkpoint. Raise if all are damaged.

    Without `verify`, only the manifests are checked, and a damaged one is skipped without a warning.
    """
    best = [(best_step(checkpoints), checkpoints / "best")] if (checkpoints / "best").is_dir() else []
    folders = [folder for _, folder in sorted([*best, *list_steps(checkpoints).items()])]
    for folder in reversed(folders):
        try:
            return read_verified(folder) if verify else read_manifest(folder)
        except Damaged as damage:
            if verify:
                log.warning(f"{damage} Passing over it.")
    if folders:
        raise InputError(f"Every checkpoint in {checkpoints} is damaged. Restore one, or start anew in another folder.")
    return None


def remove(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a kill leaves no partial checkpoint under a valid name."""
    renamed = folder.with_name(f".{folder.name}.tmp-removed")
    shutil.rmtree(renamed, ignore_errors=True)
    folder.rename(renamed)
    shutil.rmtree(renamed, ignore_errors=True)


def prune(checkpoints: Path, keep: int, good_steps: Sequence[int], permanent: set[int]) -> None:
    """Remove all but the newest `keep`, the newest at or before each of `good_steps`, and the permanent ones.

    Call this right after a commit, when the newest checkpoint is known to be intact. Steps whose manifests say that
    they are permanent are added to `permanent`, so that each is read only once.
    """
    folders = list_steps(checkpoints)
    good = {max((step for step in folders if step <= limit), default=None) for limit in good_steps}
    for step in [step for step in list(folders)[:-keep] if step not in good and step not in permanent]:
        if not folders[step].is_dir():  # a network file system's cache hides it, until a later call
            continue
        if is_permanent(folders[step]):
            permanent.add(step)
        else:
            remove(folders[step])


def is_permanent(folder: Path) -> bool:
    """Return whether a checkpoint is the last of a finished run, or one of `checkpoint.keep_every`."""
    try:
        return bool(read_manifest(folder).run.get("permanent"))
    except Damaged:
        return False
