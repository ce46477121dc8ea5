"""Claims a run folder for one launch, and chooses the checkpoint to resume from."""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vbtrain.buckets.local import url_of, with_urls
from vbtrain.checkpoint.manifest import Manifest, latest_checkpoint, read_manifest, read_verified, restore_backups
from vbtrain.checkpoint.share import describe_copy, recreate_copy
from vbtrain.checkpoint.write import UPLOADS
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import InputError
from vbtrain.sharedfs import visibility_delay, wait_until_visible
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.lease import LeaseRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """A run folder that this launch has the lease of, and the checkpoint to resume from, if there is one."""

    folder: RunFolder
    checkpoint: Manifest | None
    restarted: bool = False  # these workers replace others that had begun the run
    code: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each of the user's files that a config names
    config_file: str | None = None


def claim_folder(
    path: Path, group: WorkerGroup, resume: bool | Path, restarted: bool = False, request: LeaseRequest | None = None
) -> Claim:
    """Take the lease and choose the checkpoint on the first worker, and check that all others see the same.

    All workers call this. `resume` is the path of a checkpoint, or says whether to continue a run that the folder
    holds. `restarted` means that earlier workers of this launch have begun the run.
    """
    folder = RunFolder(path)
    request = request or LeaseRequest()
    choice: dict[str, Any] = {}
    if url_of(path):  # workers that were killed have left these
        shutil.rmtree(folder.checkpoints / UPLOADS, ignore_errors=True)
    try:
        if group.rank == 0:
            try:
                choice["token"] = folder.claim(request, group.timeout).token
                manifest = _choose_checkpoint(folder, resume, request.restarted)
                if not request.restarted:
                    Mailbox(path).clear()
                choice["checkpoint"] = manifest.folder.name if manifest else ""
                choice["files"] = manifest.content["files"] if manifest else {}
                choice["copy"] = describe_copy(manifest) if manifest else None
            except InputError as error:
                choice["refusal"] = with_urls(error)
        choice = group.gather(choice)[0]
        if "refusal" in choice:
            raise InputError(choice["refusal"])
        if url_of(path):  # each host has a local copy of its own
            path.mkdir(parents=True, exist_ok=True)
        elif not all(group.gather(folder.sees_token(choice["token"]))):
            raise InputError(f"The nodes do not share {path}. Put `output` on a file system that all of them mount.")
        if choice["copy"]:
            folder.pin()
            return Claim(folder, recreate_copy(choice["copy"]), restarted)
        chosen = resume if isinstance(resume, Path) else folder.checkpoints / choice["checkpoint"]

        def matches_choice(checkpoint: Path) -> bool:
            files = read_manifest(checkpoint).content["files"]
            return files == choice["files"] and all((checkpoint / name).exists() for name in files)

        if choice["checkpoint"] and not wait_until_visible(chosen, visibility_delay(chosen), matches_choice):
            raise InputError(f"This node does not see {chosen} as the first does. Put it where all nodes see it.")
        folder.pin()
        return Claim(folder, read_manifest(chosen) if choice["checkpoint"] else None, restarted)
    except BaseException:
        folder.release()
        raise


def _choose_checkpoint(folder: RunFolder, resume: bool | Path, reclaiming: bool) -> Manifest | None:
    """Check that the run may use the folder, and return the checkpoint to resume from, or None to start at step 0."""
    restore_backups(folder.checkpoints)
    if isinstance(resume, Path):
        if not reclaiming:
            folder.require_free(resume.resolve().parent == folder.checkpoints.resolve())
        return read_verified(resume)
    if not reclaiming:
        folder.require_free(resume)
    manifest = latest_checkpoint(folder.checkpoints)
    if manifest is None and folder.model.exists():
        raise InputError(f"{folder.path} has a model but no checkpoint. To train on from it, use model.weights.")
    if manifest is None and folder.holds_run and not reclaiming:
        log.warning(f"{folder.path} has no checkpoint yet, so the run starts again from step 0.")
    return manifest
