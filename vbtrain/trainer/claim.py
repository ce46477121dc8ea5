"""Claims a run folder for one launch, and chooses the checkpoint to resume from."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vbtrain.buckets.local import url_of, with_urls
from vbtrain.checkpoint.local_copy import describe_copy, recreate_copy
from vbtrain.checkpoint.manifest import (
    Manifest,
    best_step,
    latest_checkpoint,
    list_steps,
    read_manifest,
    read_verified,
    restore_backups,
)
from vbtrain.checkpoint.write import UPLOADS
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import FolderTaken, InputError, PeerLost
from vbtrain.sharedfs import visibility_delay, wait_until_visible
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.handover import Handover
from vbtrain.trainer.lease import LeaseRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """A run folder that this launch has the lease of, and the checkpoint to resume from, if there is one."""

    folder: RunFolder
    checkpoint: Manifest | None
    restarted: bool = False  # these workers replace others that had begun the run
    generation: int = 0  # of the lease
    holder: str = ""  # the name under which these workers have it
    newest_step: int = -1  # that of the folder's newest checkpoint
    code: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each of the user's files that a config names
    config_file: str | None = None
    handover: Handover | None = None  # if the launcher gives the survivors of a lost worker a new group

    def with_newest_checkpoint(self, group: WorkerGroup) -> "Claim":
        """Return the claim with the checkpoint that is the folder's newest now. All workers call this."""
        choice = _from_first_worker(group, lambda: _describe(latest_checkpoint(self.folder.checkpoints)))
        checkpoint = _open_choice(self.folder, choice, True)
        return replace(self, checkpoint=checkpoint, newest_step=checkpoint.step if checkpoint else -1)


def claim_folder(
    path: Path,
    group: WorkerGroup,
    resume: bool | Path,
    restarted: bool = False,
    request: LeaseRequest | None = None,
    held_step: int | None = None,
    knows_folder: bool = False,
) -> Claim:
    """Take the lease and choose the checkpoint on the first worker, and check that all others see the same.

    All workers call this. `resume` is the path of a checkpoint, or says whether to continue a run that the folder
    holds. `restarted` means that earlier workers of this launch have begun the run. If they hold `held_step` in memory,
    only a later checkpoint is chosen. `knows_folder` says that this worker's node has shared the folder before.
    """
    folder = RunFolder(path)
    asked = request or LeaseRequest()

    def take_lease() -> dict[str, Any]:
        lease = folder.claim(asked, group.timeout)
        restore_backups(folder.checkpoints)
        newest_step = max([best_step(folder.checkpoints), *list_steps(folder.checkpoints)])
        manifest = None
        if held_step is None or held_step < newest_step:
            manifest = _choose_checkpoint(folder, resume, asked.reclaims)
        if manifest and held_step is not None and manifest.step <= held_step:  # the later ones are damaged
            manifest = None
        if not asked.reclaims:
            Mailbox(path).clear()
        facts = {"token": lease.token, "generation": lease.generation, "holder": asked.holder, "newest": newest_step}
        return facts | _describe(manifest)

    if url_of(path):  # workers that were killed have left these
        shutil.rmtree(folder.checkpoints / UPLOADS, ignore_errors=True)
    try:
        choice = _from_first_worker(group, take_lease)
        if url_of(path):  # each host has a local copy of its own
            path.mkdir(parents=True, exist_ok=True)
        else:
            _require_shared(group, path, knows_folder or folder.sees_token(choice["token"]), restarted)
        checkpoint = _open_choice(folder, choice, resume)
        folder.pin()
        return Claim(folder, checkpoint, restarted, choice["generation"], choice["holder"], choice["newest"])
    except BaseException as error:
        folder.release(hand_over=isinstance(error, PeerLost))
        raise


def _from_first_worker(group: WorkerGroup, choose: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `choose` on the first worker. Return its result, or raise its refusal, on all."""
    choice = {}
    if group.rank == 0:
        try:
            choice = choose()
        except InputError as error:
            choice = {"refusal": with_urls(error), "is_taken": isinstance(error, FolderTaken)}
    choice = group.gather(choice)[0]
    if "refusal" in choice:
        raise (FolderTaken if choice["is_taken"] else InputError)(choice["refusal"])
    return choice


def _require_shared(group: WorkerGroup, path: Path, sees_folder: bool, has_begun: bool) -> None:
    """Refuse a group whose nodes see different folders. Once the run has begun, only the odd nodes are refused."""
    if all(group.gather(sees_folder)):
        return
    if sees_folder and has_begun:
        raise PeerLost(f"Another node does not see {path}.")
    raise InputError(f"The nodes do not share {path}. Put `output` on a file system that all of them mount.")


def _describe(manifest: Manifest | None) -> dict[str, Any]:
    """Return what the other workers need to open this checkpoint."""
    if manifest is None:
        return {}
    return {"checkpoint": manifest.folder.name, "files": manifest.content["files"], "copy": describe_copy(manifest)}


def _open_choice(folder: RunFolder, choice: dict[str, Any], resume: bool | Path) -> Manifest | None:
    """Open the checkpoint that the first worker has chosen, once this one sees it."""
    if "checkpoint" not in choice:
        return None
    if choice["copy"]:
        return recreate_copy(choice["copy"])
    chosen = resume if isinstance(resume, Path) else folder.path / "checkpoints" / choice["checkpoint"]

    def matches_choice(checkpoint: Path) -> bool:
        files = read_manifest(checkpoint).content["files"]
        return files == choice["files"] and all((checkpoint / name).exists() for name in files)

    if not wait_until_visible(chosen, visibility_delay(chosen), matches_choice):
        raise InputError(f"This node does not see {chosen} as the first does. Put it where all nodes see it.")
    return read_manifest(chosen)


def _choose_checkpoint(folder: RunFolder, resume: bool | Path, reclaiming: bool) -> Manifest | None:
    """Check that the run may use the folder, and return the checkpoint to resume from, or None to start at step 0."""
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
