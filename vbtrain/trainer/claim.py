"""Taking a run folder for one launch, and choosing the checkpoint to go on from."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vbtrain.checkpoint.manifest import Manifest, newest_whole, read_manifest, read_whole, restore_displaced
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import InputError
from vbtrain.sharedfs import visibility_delay, wait_until_visible
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    folder: RunFolder
    checkpoint: Manifest | None
    restarted: bool = False  # these workers replace others that had begun the run
    code: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each of the user's files that a config names
    config_file: str | None = None


def claim_folder(
    path: Path, group: WorkerGroup, resume: bool | Path, restarted: bool = False, ours: bool = False
) -> Claim:
    """The first worker locks the folder and picks the checkpoint; the others make sure that they see the same.

    `resume` is a checkpoint, or says whether to continue a run that the folder holds. It is `ours` if earlier workers
    of this launch have claimed it.
    """
    folder, choice = RunFolder(path), dict[str, Any]()
    try:
        if group.rank == 0:
            try:
                choice["token"] = folder.claim(restarted or ours)
                manifest = _choose_checkpoint(folder, resume, restarted, ours)
                if not (restarted or ours):
                    Mailbox(path).clear()
                choice["checkpoint"] = manifest.folder.name if manifest else ""
                choice["files"] = manifest.content["files"] if manifest else {}
            except InputError as error:
                choice["refusal"] = str(error)
        choice = group.gather(choice)[0]
        if "refusal" in choice:
            raise InputError(choice["refusal"])
        if not all(group.gather(folder.shows(choice["token"]))):
            raise InputError(f"The nodes do not share {path}. Put `output` on a file system that all of them mount.")
        chosen = resume if isinstance(resume, Path) else folder.checkpoints / choice["checkpoint"]

        def is_same(checkpoint: Path) -> bool:
            files = read_manifest(checkpoint).content["files"]
            return files == choice["files"] and all((checkpoint / name).exists() for name in files)

        if choice["checkpoint"] and not wait_until_visible(chosen, visibility_delay(chosen), is_same):
            raise InputError(f"This node does not see {chosen} as the first does. Put it where all nodes see it.")
        folder.hold()
        return Claim(folder, read_manifest(chosen) if choice["checkpoint"] else None, restarted)
    except BaseException:
        folder.release()
        raise


def _choose_checkpoint(folder: RunFolder, resume: bool | Path, restarted: bool, ours: bool) -> Manifest | None:
    restore_displaced(folder.checkpoints)
    if isinstance(resume, Path):
        if not ours:
            folder.require_free(resume.resolve().parent == folder.checkpoints.resolve())
        return read_whole(resume)
    if not ours:
        folder.require_free(resume)
    manifest = newest_whole(folder.checkpoints)
    if manifest is None and folder.model.exists():
        raise InputError(f"{folder.path} has a model but no checkpoint. To train on from it, use model.weights.")
    if manifest is None and folder.holds_run and not (restarted or ours):
        log.warning(f"{folder.path} has no checkpoint yet, so the run starts again from step 0.")
    return manifest
